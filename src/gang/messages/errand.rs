//! What a send and a receive have in common: waiting, and giving up.

use super::mailroom::Mailroom;
use crate::control::{self, Registration, clock, lock, process};
use crate::gang::stall::{Complaint, warn_after};
use crate::gang::{Inner, check_rank, explain, invalid};
use crate::job::Lane;
use crate::logging::warn;
use crate::{Error, ErrorKind, Result, text};
use rallier_core::LinkError;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub(super) struct Errand<'a> {
    pub gang: &'a Inner,
    pub operation: &'static str,
    /// None for a receive from any rank, until it has matched.
    pub peer: Option<usize>,
    pub tag: u64,
    pub id: u64,
    pub timeout: Duration,
    /// Why the call was refused, until the first poll says so.
    pub refusal: Option<Error>,
    pub finished: bool,
    /// When this message last moved, once it has had to wait.
    pub idle_since: Option<Duration>,
    /// The clock's tick at which it last looked for a reason to give up.
    attended: Duration,
    warned: bool,
    began: Option<Instant>,
    registration: Registration,
    complaint: Option<Box<Complaint>>,
}

impl<'a> Errand<'a> {
    pub fn new(gang: &'a Inner, operation: &'static str, peer: Option<usize>, tag: u64) -> Self {
        Self {
            refusal: Self::check(gang, operation, peer).err(),
            began: gang.trace.as_ref().map(|_| Instant::now()),
            gang,
            operation,
            peer,
            tag,
            id: 0,
            timeout: gang.options.timeout,
            finished: false,
            idle_since: None,
            attended: clock::now(),
            warned: false,
            registration: Registration::default(),
            complaint: None,
        }
    }

    fn check(gang: &Inner, operation: &'static str, peer: Option<usize>) -> Result<()> {
        let membership = &gang.membership;
        process::refuse_if_forked(operation)?;
        peer.map_or(Ok(()), |peer| {
            check_rank(operation, peer, membership.size())
        })?;
        if gang.is_fake && membership.size() > 1 && peer != Some(membership.rank) {
            return Err(invalid(
                operation,
                "a fake gang has no other ranks to exchange messages with",
            ));
        }
        match membership.is_alarmed() && membership.stops_start(operation != "send") {
            true => Err(membership.error(operation)),
            false => Ok(()),
        }
    }

    /// Whether dropping it now must tell the mailroom.
    pub fn is_under_way(&self) -> bool {
        !self.finished && self.refusal.is_none() && !process::is_forked()
    }

    pub fn trace(&self, peer: usize, bytes: usize) {
        if let (Some(trace), Some(began)) = (&self.gang.trace, self.began) {
            trace.message(self.operation, peer, self.tag, bytes, began);
        }
    }

    /// Polls the message, which `advance` moves on. That returns its outcome once there is one.
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut advance: impl FnMut(&mut Self, &mut Mailroom) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        if std::mem::replace(&mut self.finished, true) {
            return Poll::Ready(Err(invalid(
                self.operation,
                "it was polled again after it had finished",
            )));
        }
        self.refusal.take().map_or(Ok(()), Err)?;
        process::refuse_if_forked(self.operation)?;
        let gang = self.gang;
        let mut room = lock(&gang.mailroom);
        let mut registered = false;
        loop {
            let (peer, before) = (self.peer, room.activity(self.peer));
            let outcome = advance(self, &mut room);
            let moved = room.activity(peer) != before;
            if moved {
                room.stir();
            }
            if let Some(outcome) = outcome {
                return Poll::Ready(outcome);
            }
            // Other messages may keep it from ever sleeping, and it must still be able to give up.
            let now = clock::now();
            if !moved && (registered || self.attended != now) {
                self.attended = now;
                self.attend(&mut room)?;
                room.sweep();
            }
            if moved {
                cx.waker().wake_by_ref();
            } else if registered {
                if !room.sleep(self.peer) {
                    gang.membership.wakers.wake_all();
                }
            } else if !room.give_way(cx) {
                // A link that opened just now would not wake this task, so look once more.
                control::start(self.operation)?;
                gang.membership
                    .wakers
                    .register(cx.waker(), &mut self.registration);
                registered = true;
                continue;
            }
            self.finished = false;
            return Poll::Pending;
        }
    }

    /// Fails if there is no point in waiting.
    fn attend(&mut self, room: &mut Mailroom) -> Result<()> {
        let gang = &self.gang.membership;
        let waited = clock::since(*self.idle_since.get_or_insert_with(clock::now));
        let mut failed =
            gang.stops_waiting() && !self.peer.is_some_and(|peer| gang.has_incoming(peer));
        if let Some(peer) = self.peer {
            let channel = room.channel(peer);
            match channel
                .ended
                .or(channel.outbox.broken.filter(|_| self.operation == "send"))
            {
                Some(LinkError::Corrupt) => {
                    gang.fail(gang.blame(ErrorKind::Protocol, peer, "broke the message protocol"));
                }
                Some(cause) => {
                    let complaint = self.complaint.get_or_insert_with(|| {
                        let reason =
                            explain(gang, (Lane::Messages, peer), channel.port.as_mut(), cause);
                        Complaint::lost(gang, peer, reason)
                    });
                    failed |= complaint.attend(gang);
                }
                None => {}
            }
        } else if gang.is_alarmed() {
            let mut others = (0..gang.size()).filter(|&rank| rank != gang.rank);
            failed |= others.clone().all(|rank| room.is_drained(rank))
                && others.any(|rank| gang.fail_if_left(rank));
        }
        if waited >= self.timeout {
            gang.fail(self.timeout(waited));
        } else if waited >= warn_after(self.timeout)
            && self.timeout != Duration::MAX
            && !std::mem::replace(&mut self.warned, true)
        {
            warn!("{}", self.timeout(waited).message());
        }
        gang.stay_watched();
        match failed || gang.is_alarmed() && gang.stops_start(true) {
            true => Err(gang.error(self.operation)),
            false => Ok(()),
        }
    }

    fn timeout(&self, waited: Duration) -> Error {
        let (gang, tag) = (&self.gang.membership, self.tag);
        let whom = self.peer.map_or("any rank".into(), |peer| gang.name(peer));
        let answer = if self.operation == "send" {
            "receive"
        } else {
            "send"
        };
        let (rank, waited) = (gang.rank, text::seconds(waited));
        let message = format!(
            "rank {rank} has waited {waited} for {whom} to {answer} a message with tag {tag}"
        );
        Error::new(ErrorKind::Timeout, "gang", message).blaming(self.peer)
    }
}
