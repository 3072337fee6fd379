//! What wakes a call that sleeps, besides its links.

use event_listener::{Event, EventListener};
use smol::Timer;
use smol::future::FutureExt;
use std::task::Context;
use std::time::{Duration, Instant};

/// Wakes a task on news of its gang, and now and then, so that it can check its time limits.
/// It allocates only after news.
#[derive(Default)]
pub(crate) struct Sleeper {
    listener: Option<EventListener>,
    timer: Option<(Timer, Instant)>,
}

impl Sleeper {
    /// Has the task woken by `news`, or within `limit`. Look at what is awaited *after* this, or
    /// news may slip between the two. True if there may have been news since the last time.
    pub fn arm(&mut self, news: &Event, limit: Duration, cx: &mut Context<'_>) -> bool {
        let mut had_news = false;
        while (self.listener.as_mut()).is_none_or(|listener| listener.poll(cx).is_ready()) {
            (self.listener, had_news) = (Some(news.listen()), true);
        }
        let latest = Instant::now() + limit;
        let is_set =
            |(timer, due): &mut (Timer, Instant)| *due <= latest && timer.poll(cx).is_pending();
        if !self.timer.as_mut().is_some_and(is_set) {
            let mut timer = Timer::at(latest);
            // One that has fired never fires again, so it is not kept.
            self.timer = timer.poll(cx).is_pending().then_some((timer, latest));
            if self.timer.is_none() {
                cx.waker().wake_by_ref();
            }
        }
        had_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::task::Poll;

    #[test]
    fn a_limit_that_has_passed_already_does_not_stop_the_later_ones() {
        let (news, mut sleeper) = (Event::new(), Sleeper::default());
        let mut limits = [0, 5, 0, 0, 5, 5].map(Duration::from_millis).into_iter();
        let woken = std::future::poll_fn(|cx| {
            let limit = limits
                .next()
                .inspect(|&limit| _ = sleeper.arm(&news, limit, cx));
            limit.map_or(Poll::Ready(true), |_| Poll::Pending)
        });
        let late = async {
            Timer::after(Duration::from_secs(20)).await;
            false
        };
        assert!(smol::future::block_on(late.or(woken)));
    }
}
