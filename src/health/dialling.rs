//! The tasks that make control connections and read them. Each reports to the job's task.

use super::connections::Kind;
use super::job::JobControl;
use super::task::Event;
use crate::net::{Connection, Hello, Route};
use crate::runtime::clock;
use smol::Timer;
use socket2::SockAddr;
use std::io::ErrorKind::ConnectionRefused;
use std::sync::Arc;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Dials until it is through, and reports each refusal of a control connection. `listener` is an
/// address that has reached the peer before.
pub(super) async fn dial(
    job: Arc<JobControl>,
    rank: usize,
    kind: Kind,
    listener: Option<SockAddr>,
) {
    let mut pause = FIRST_PAUSE;
    loop {
        // A whole dial would first wait for every address that leads nowhere.
        if let Some(listener) = &listener
            && let Some(Err(error)) =
                clock::within(LONGEST_PAUSE, Connection::connect(listener)).await
            && error.kind() == ConnectionRefused
        {
            job.notify(Event::Refused(rank));
        }
        let hello = match kind {
            Kind::Control => Hello::Control,
            Kind::Idle => Hello::Idle,
        };
        match job.roster.dial(rank, Route::Best, hello).await {
            Ok(connection) => return job.notify(Event::Dialled(rank, kind, connection)),
            Err(error) if error.is_absence() && kind == Kind::Control => {
                job.notify(Event::Refused(rank))
            }
            Err(_) => {}
        }
        Timer::after(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

pub(super) async fn read(job: Arc<JobControl>, rank: usize, connection: Arc<Connection>) {
    let error = loop {
        match connection.recv().await {
            Ok(frame) => job.notify(Event::Frame(rank, frame)),
            Err(error) => break error,
        }
        // The events are handled before more are read, which bounds their queue.
        smol::future::yield_now().await;
    };
    let closed_by_peer = connection.was_closed_by_peer(&error);
    job.notify(Event::Ended {
        rank,
        connection,
        closed_by_peer,
    });
}
