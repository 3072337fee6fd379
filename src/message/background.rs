//! The progress thread's part in a gang's messages. It takes in what arrives while the program is
//! elsewhere, and wakes the sleeping calls that have a time limit or some news to look at.

use super::{Messages, State};
use crate::Result;
use crate::logging::warn;
use crate::runtime::{Sleeper, clock, control, progress};
use crate::sys::lock;
use smol::Task;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

/// After a link had something to take in, each pause is this part of the time since then.
const PAUSE_DIVISOR: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);

pub(super) fn start_with_first_link(messages: &Arc<Messages>) -> Task<()> {
    let (links, messages) = (messages.links.clone(), Arc::downgrade(messages));
    control::spawn(async move {
        links.first_message_link().await;
        if let Some(messages) = messages.upgrade()
            && let Err(error) = start(&messages, &mut lock(&messages.state), "recv")
        {
            warn!("messages are taken in only by receives: {error}");
        }
    })
}

/// Starts the task, unless it runs already.
pub(super) fn start(
    messages: &Arc<Messages>,
    state: &mut State,
    operation: &'static str,
) -> Result<()> {
    if state.background.is_none() {
        let task = progress::spawn(operation, false, serve(Arc::downgrade(messages)))?;
        state.background = Some(task);
    }
    Ok(())
}

async fn serve(messages: Weak<Messages>) {
    let (mut sleeper, mut moved) = (Sleeper::default(), None);
    let poll = |cx: &mut std::task::Context<'_>| {
        let Some(messages) = messages.upgrade() else {
            return Poll::Ready(());
        };
        let news = &messages.health.failure.news;
        let mut had_news = sleeper.arm(news, clock::TICK, cx);
        // A call looks and goes to sleep under this lock, so it cannot miss news in between.
        let mut state = lock(&messages.state);
        if state.engine.pump_idle_links() {
            moved = Some(Instant::now());
        }
        if let Some(moved) = moved {
            let pause = (moved.elapsed() / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, clock::TICK);
            had_news |= sleeper.arm(news, pause, cx);
        }
        messages.wake_ready(&mut state);
        (messages.sleepers).wake_due(if had_news {
            Duration::MAX
        } else {
            clock::now()
        });
        Poll::Pending
    };
    std::future::poll_fn(poll).await;
}
