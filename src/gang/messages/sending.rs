//! The future of a send.

use super::channel::MAX_ANNOUNCED;
use super::errand::Errand;
use super::frame::Label;
use super::mailroom::Mailroom;
use crate::control::lock;
use crate::gang::{Inner, invalid};
use crate::{DataType, Result};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

/// A message on its way out. Dropping it while it waits for its receive, or is partly sent, fails
/// the gang.
#[must_use = "dropping an unfinished send fails the gang"]
pub struct Sending<'a> {
    errand: Errand<'a>,
    to: usize,
    payload: &'a [u8],
    stage: Stage,
}

enum Stage {
    /// It was announced, and this many bytes have gone.
    Granted(usize),
    /// It is done when the link has taken this much.
    Posted(u64),
}

impl<'a> Sending<'a> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.errand.timeout = timeout;
        self
    }

    pub(super) fn new(
        gang: &'a Inner,
        payload: &'a [u8],
        data_type: DataType,
        to: usize,
        tag: u64,
    ) -> Self {
        let errand = Errand::new(gang, "send", Some(to), tag);
        let mut sending = Self {
            errand,
            to,
            payload,
            stage: Stage::Granted(0),
        };
        if sending.errand.refusal.is_none() {
            let label = Label {
                tag,
                data_type,
                bytes: payload.len() as u64,
            };
            sending.errand.refusal = sending.begin(&mut lock(&gang.mailroom), label).err();
        }
        sending
    }

    /// Whether it can finish with no answer from the receiver.
    pub(super) fn needs_no_receive(&self) -> bool {
        !self.errand.finished && matches!(self.stage, Stage::Posted(_))
    }

    /// Takes the message's place in the order, now.
    fn begin(&mut self, room: &mut Mailroom, label: Label) -> Result<()> {
        let (to, gang) = (self.to, &self.errand.gang.membership);
        if gang.has_left(to) && gang.fail_if_left(to) {
            return Err(gang.error("send"));
        }
        self.errand.id = room.next_id();
        if !room.channel(to).has_credit_for(self.payload.len()) {
            room.pump(Some(to), None);
        }
        let channel = room.channel(to);
        if channel.outflows.len() >= MAX_ANNOUNCED {
            let message =
                format!("{MAX_ANNOUNCED} sends to rank {to} are in flight: await some first");
            return Err(invalid("send", message));
        }
        if channel.begin_send(self.errand.id, label, self.payload) {
            self.stage = Stage::Posted(channel.outbox.posted);
        }
        room.stir();
        Ok(())
    }
}

impl Future for Sending<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self {
            errand,
            to,
            payload,
            stage,
        } = self.get_mut();
        errand.poll(cx, |errand, room| {
            let is_done = |stage: &Stage, room: &mut Mailroom| {
                matches!(*stage, Stage::Posted(end) if room.channel(*to).outbox.sent >= end)
            };
            if !is_done(stage, room) {
                room.pump(Some(*to), None);
            }
            if let Stage::Granted(sent) = stage {
                let (channel, before) = (room.channel(*to), *sent);
                let all_gone = channel.continue_send(errand.id, payload, sent);
                if *sent > before {
                    errand.idle_since = None;
                }
                if all_gone {
                    *stage = Stage::Posted(channel.outbox.posted);
                }
            }
            is_done(stage, room).then(|| {
                errand.trace(*to, payload.len());
                Ok(())
            })
        })
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if self.errand.is_under_way() {
            let sent = lock(&self.errand.gang.mailroom)
                .channel(self.to)
                .outbox
                .sent;
            if !matches!(self.stage, Stage::Posted(end) if sent >= end) {
                self.errand.gang.abandon("send");
            }
        }
    }
}
