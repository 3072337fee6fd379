//! The tasks that make control connections and read them. Each reports to the job's task.

use super::connections::Kind;
use super::job::JobControl;
use super::task::Event;
use crate::net::{Connection, DialError, Hello, Route};
use crate::runtime::clock;
use crate::sys::limits::Limit;
use futures::stream::{FuturesUnordered, StreamExt};
use smol::{Timer, future};
use socket2::SockAddr;
use std::io::ErrorKind::ConnectionRefused;
use std::sync::Arc;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// By this pause, a shortage of descriptors has not been a passing one.
const LIMIT_PAUSE: Duration = Duration::from_millis(128);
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
            // Its silence would look like the peer's fault.
            Err(DialError::Io(error)) if kind == Kind::Control && pause >= LIMIT_PAUSE => {
                Limit::of(&error).inspect(|&limit| job.notify(Event::Limit(rank, limit)));
            }
            Err(_) => {}
        }
        Timer::after(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Dials a peer that has fallen silent. TCP doubles its pause each time that it sends again, so
/// after an outage an old connection stays silent for up to as long again.
pub(super) async fn dial_anew(job: Arc<JobControl>, rank: usize, listener: SockAddr) {
    let pause = clock::TICK.max(job.roster.own().heartbeat_timeout / 40);
    loop {
        // An attempt to connect pauses in the same way, so new ones start beside it.
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(clock::within(
                LONGEST_PAUSE.max(pause),
                Connection::connect(&listener),
            ));
            let reached = async {
                while let Some(attempt) = attempts.next().await {
                    if let Some(Ok(_)) = attempt {
                        return true;
                    }
                }
                future::pending().await
            };
            let due = async {
                Timer::after(pause).await;
                false
            };
            if future::or(reached, due).await {
                break;
            }
        }
        drop(attempts);
        if let Ok(connection) = job.roster.dial(rank, Route::Best, Hello::Control).await {
            return job.notify(Event::DialledAnew(rank, connection));
        }
        Timer::after(pause).await;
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
