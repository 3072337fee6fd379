//! What a send and a receive have in common: waiting, and giving up.

use super::engine::{MessageEngine, Progress};
use super::sleepers::POLLERS;
use super::{Messages, State, background};
use crate::error::{check_rank, invalid};
use crate::health::{FaultReport, warn_after};
use crate::link::{Lane, LinkTable};
use crate::logging::warn;
use crate::runtime::clock;
use crate::sys::{lock, process};
use crate::{Error, ErrorKind, Result, text};
use rallier_core::LinkError;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub(super) type Engine = MessageEngine<Arc<LinkTable>>;

/// A call with its own state `S`, unless it was refused.
pub(super) struct Request<'a, S> {
    pub messages: &'a Arc<Messages>,
    operation: &'static str,
    tag: u64,
    pub timeout: Duration,
    /// A refusal is kept until the first poll gives it.
    call: Option<Result<(Progress, S)>>,
    began: Option<Instant>,
    waiting: Waiting,
}

#[derive(Default)]
struct Waiting {
    /// Its number among the calls that have begun to spin, while it does.
    spinner: Option<u64>,
    /// The peer on whose link it has slept.
    slept_on: Option<Option<usize>>,
    /// The clock's tick at which it last looked for a reason to give up.
    checked: Duration,
    warned: bool,
    must_stop: bool,
    fault: Option<Box<FaultReport>>,
}

impl<'a, S> Request<'a, S> {
    /// `begin` gives the call its place in the order.
    pub fn new(
        messages: &'a Arc<Messages>,
        (operation, peer, tag): (&'static str, Option<usize>, u64),
        begin: impl FnOnce(&mut Engine) -> Result<(Progress, S)>,
    ) -> Self {
        let call = check_start(messages, operation, peer).and_then(|()| {
            let mut state = lock(&messages.state);
            let call = begin(&mut state.engine);
            state.waiter.reset();
            messages.wake_ready(&mut state);
            call
        });
        Self {
            messages,
            operation,
            tag,
            timeout: messages.health.timeout,
            call: Some(call),
            began: messages.trace.as_ref().map(|_| Instant::now()),
            waiting: Waiting {
                checked: clock::now(),
                ..Waiting::default()
            },
        }
    }

    /// The call's state, while it is under way.
    pub fn state(&self) -> Option<&S> {
        Some(&self.call.as_ref()?.as_ref().ok()?.1)
    }

    /// How long it has waited since it last got anywhere.
    pub fn idle(&self) -> Duration {
        match &self.call {
            Some(Ok((progress, _))) => progress.idle(clock::now()),
            _ => Duration::ZERO,
        }
    }

    pub fn trace(&self, peer: usize, bytes: usize) {
        if let (Some(trace), Some(began)) = (&self.messages.trace, self.began) {
            trace.message(self.operation, peer, self.tag, bytes, began);
        }
    }

    /// Polls the call, which `advance` moves on. That returns its outcome once there is one.
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        advance: impl FnOnce(&mut Engine, &mut Progress, &mut S, Duration) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        let finished = || {
            Err(invalid(
                self.operation,
                "it was polled again after it had finished",
            ))
        };
        let (mut progress, mut own) = self.call.take().unwrap_or_else(finished)?;
        process::refuse_if_forked(self.operation)?;
        let (messages, peer, now) = (self.messages, progress.peer, clock::now());
        let mut state = lock(&messages.state);
        // Asked first, since what a peer sent before the failure still counts.
        self.waiting.must_stop = messages.health.failure.stops_waiting();
        let before = state.engine.activity(peer);
        let mut outcome = advance(&mut state.engine, &mut progress, &mut own, now);
        let moved = state.engine.activity(peer) != before;
        if moved {
            state.waiter.reset();
        }
        messages.wake_ready(&mut state);
        if outcome.is_none() {
            outcome = self.wait(&mut state, &progress, moved, cx).err().map(Err);
        }
        if let Some(slept_on) = (self.waiting.slept_on)
            .take_if(|slept_on| outcome.is_some() || *slept_on != progress.peer)
        {
            messages.sleepers.hand_over(progress.id, slept_on);
        }
        if outcome.is_none() {
            self.call = Some(Ok((progress, own)));
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends a call whose future is dropped. `withdraw` says whether that has lost nothing.
    pub fn cancel(&mut self, withdraw: impl FnOnce(&mut Engine, &S) -> bool) {
        let Some(Ok((progress, own))) = self.call.take().filter(|_| !process::is_forked()) else {
            return;
        };
        let mut state = lock(&self.messages.state);
        if !withdraw(&mut state.engine, &own) {
            self.messages.health.abandon(self.operation);
        }
        // Its message may now be another receive's.
        self.messages.sleepers.hand_over(progress.id, progress.peer);
    }

    /// Has the call polled again: at once while it may spin, and else when it can go on.
    fn wait(
        &mut self,
        state: &mut State,
        progress: &Progress,
        moved: bool,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        let spinner = *self.waiting.spinner.get_or_insert_with(|| {
            state.spinners += 1;
            state.spinners
        });
        if moved {
            cx.waker().wake_by_ref();
        }
        let stays_awake =
            moved || state.spinners - spinner < POLLERS as u64 && state.waiter.give_way(cx);
        // Other messages may keep it from ever sleeping, and it must still be able to give up.
        let now = clock::now();
        if stays_awake && (moved || self.waiting.checked == now) {
            return Ok(());
        }
        self.waiting.checked = now;
        let due = now.saturating_add(self.check_failure(&mut state.engine, progress, now)?);
        if stays_awake {
            return Ok(());
        }
        background::start(self.messages, state, self.operation)?;
        let sleepers = &self.messages.sleepers;
        sleepers.insert(progress.id, progress.peer, cx.waker(), due);
        self.waiting.spinner = None;
        if let Some(old) = self
            .waiting
            .slept_on
            .replace(progress.peer)
            .filter(|&old| old != progress.peer)
        {
            sleepers.hand_over(0, old);
        }
        for channel in state.engine.channels(progress.peer) {
            let waker = sleepers.link_waker(channel.peer);
            if !channel.sleep(progress.id, &waker) {
                waker.wake();
            }
        }
        Ok(())
    }

    /// Fails if there is no point in waiting. Otherwise returns how soon to look again.
    fn check_failure(
        &mut self,
        engine: &mut Engine,
        progress: &Progress,
        now: Duration,
    ) -> Result<Duration> {
        let (health, links, waited) = (
            &self.messages.health,
            &self.messages.links,
            progress.idle(now),
        );
        let (gang, failure) = (&health.members, &health.failure);
        let mut failed =
            self.waiting.must_stop && !progress.peer.is_some_and(|peer| links.has_incoming(peer));
        if let Some(peer) = progress.peer {
            let channel = engine.channel(peer);
            match (channel.ended).or(channel.outbox.broken.filter(|_| self.operation == "send")) {
                Some(LinkError::Corrupt) => {
                    health.blame(ErrorKind::Protocol, peer, "broke the message protocol")
                }
                Some(cause) => {
                    let fault = self.waiting.fault.get_or_insert_with(|| {
                        let reason =
                            links.explain((Lane::Messages, peer), channel.port.as_mut(), cause);
                        FaultReport::lost(health, peer, reason)
                    });
                    failed |= fault.check(health);
                }
                None => {}
            }
        } else if failure.is_alarmed() {
            // Whether nothing more can come from `peer`.
            let mut is_drained = |peer: usize| match engine.channels(Some(peer)).next() {
                Some(channel) if channel.port.is_some() || channel.ended.is_some() => {
                    channel.ended.is_some()
                }
                _ => failure.has_left(peer) && !links.has_incoming(peer),
            };
            let mut others = (0..gang.size()).filter(|&rank| rank != gang.rank);
            failed |=
                others.clone().all(&mut is_drained) && others.any(|rank| health.fail_if_left(rank));
        }
        let warns = self.timeout != Duration::MAX && !self.waiting.warned;
        if waited >= self.timeout {
            health.fail(self.timed_out(progress.peer, waited));
        } else if warns && waited >= warn_after(self.timeout) {
            self.waiting.warned = true;
            warn!("{}", self.timed_out(progress.peer, waited).message());
        }
        health.stay_watched();
        if failed || failure.stops_start(true) {
            return Err(health.error(self.operation));
        }
        Ok(match self.waiting.fault {
            Some(_) => Duration::ZERO,
            None if warns => warn_after(self.timeout).saturating_sub(waited),
            None => self.timeout - waited,
        })
    }

    fn timed_out(&self, peer: Option<usize>, waited: Duration) -> Error {
        let (gang, tag) = (&self.messages.health.members, self.tag);
        let whom = peer.map_or("any rank".into(), |peer| gang.name(peer));
        let answer = if self.operation == "send" {
            "receive"
        } else {
            "send"
        };
        let (rank, waited) = (gang.rank, text::seconds(waited));
        let message = format!(
            "rank {rank} has waited {waited} for {whom} to {answer} a message with tag {tag}"
        );
        Error::new(ErrorKind::Timeout, "gang", message).blaming(peer)
    }
}

fn check_start(messages: &Messages, operation: &'static str, peer: Option<usize>) -> Result<()> {
    let (health, gang) = (&messages.health, &messages.health.members);
    process::refuse_if_forked(operation)?;
    peer.map_or(Ok(()), |peer| check_rank(operation, peer, gang.size()))?;
    if messages.is_fake && gang.size() > 1 && peer != Some(gang.rank) {
        let problem = "a fake gang has no other ranks to exchange messages with";
        return Err(invalid(operation, problem));
    }
    let sends = operation == "send";
    let has_left = |peer| sends && health.failure.has_left(peer) && health.fail_if_left(peer);
    match health.failure.stops_start(!sends) || peer.is_some_and(has_left) {
        true => Err(health.error(operation)),
        false => Ok(()),
    }
}
