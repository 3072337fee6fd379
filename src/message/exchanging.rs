//! The future of a send and a receive that go together.

use super::{Received, Receiving, Sending};
use crate::{Error, Result};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

/// A message on its way out, and one on its way in. Dropping it drops both.
#[must_use = "dropping an unfinished send fails the gang"]
pub struct Exchanging<'a> {
    /// Each is kept until it has finished.
    sending: Option<Sending<'a>>,
    receiving: Option<Receiving<'a>>,
    outcome: Result<Received>,
}

impl<'a> Exchanging<'a> {
    pub(crate) fn new(both: Result<(Sending<'a>, Receiving<'a>)>) -> Self {
        let nothing = Received {
            source: 0,
            tag: 0,
            len: 0,
        };
        let outcome = both.as_ref().map(|_| nothing).map_err(Error::clone);
        let (sending, receiving) = both.ok().unzip();
        Self {
            sending,
            receiving,
            outcome,
        }
    }

    /// Gives both messages another timeout than the gang's.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            sending: self.sending.map(|sending| sending.timeout(timeout)),
            receiving: self.receiving.map(|receiving| receiving.timeout(timeout)),
            ..self
        }
    }
}

impl Future for Exchanging<'_> {
    type Output = Result<Received>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Received>> {
        let Self {
            sending,
            receiving,
            outcome,
        } = self.get_mut();
        if let Some(Poll::Ready(sent)) = sending.as_mut().map(|it| Pin::new(it).poll(cx)) {
            *sending = None;
            if let Err(error) = sent {
                (*receiving, *outcome) = (None, Err(error));
            }
        }
        if let Some(Poll::Ready(received)) = receiving.as_mut().map(|it| Pin::new(it).poll(cx)) {
            // The peer may be waiting in just the same way.
            sending.take_if(|sending| received.is_err() && !sending.needs_no_receive());
            (*receiving, *outcome) = (None, received);
        }
        match (sending, receiving) {
            (None, None) => Poll::Ready(outcome.clone()),
            _ => Poll::Pending,
        }
    }
}
