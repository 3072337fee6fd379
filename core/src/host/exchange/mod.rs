//! The order in which a rank does its moves, and what it waits for.
//!
//! A call's first slot opens it, with the fingerprint and the offer. No rank touches a peer's
//! memory before it has matched that peer's fingerprint. A rank that has offered nothing stages
//! without waiting, and leaves as soon as it has what it needs. One that has offered pages stays
//! until all who touch them are done.
//!
//! What was read from offered pages counts only if their owner still held them. One that has lent
//! them says so if it takes them back. Any other might have leaked its future and changed them, so
//! it must confirm from a later poll.

mod short;

use super::board::{self, Board, CONFIRMED, FINISHED, WITHDRAWN, WORKED, Wait};
use super::moves::{Moves, Pass, is_sliced, may_push, reads};
use super::{HostCall, HostMemory, Offer, SLOTS, Slots};
use crate::error::Mismatch;
use crate::fingerprint::Fingerprint;
use crate::{Error, LinkError, Operation};
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::task::{Context, Poll, ready};

/// After this many passes without waiting, other tasks get a turn.
const TURN: usize = 64;
/// So many passes that use no slot are taken as one, since publishing each stalls a core for a
/// microsecond. A peer that has taken its pages back is noticed only in between.
const MOST_JOINED: usize = 32;
/// The words of a slot's header, after its stamp.
const FINGERPRINT: usize = 1;
const OFFER: usize = 5;

/// One rank's side of the calls on its host. After an error it must not be used again.
#[derive(Default)]
pub struct Exchange {
    moves: Moves,
    /// The number of the running call's first pass, or of the next call's.
    first: u64,
    /// Every rank is known to have finished this many passes.
    released: u64,
    /// Passes since other tasks last had a turn.
    turn: usize,
    moved: bool,
    run: Option<Run>,
    /// Whether the running call has offered pages.
    is_offering: bool,
    /// Whether the running call is short and has staged, and the peer that one last waited for.
    has_staged: bool,
    awaited: usize,
}

#[derive(Default)]
struct Run {
    /// Where this rank's offer lies.
    position: u64,
    /// An uneven all_to_all knows its passes only once it has met every peer.
    passes: usize,
    /// The ranks before this one have been met.
    met: usize,
    staged: usize,
    worked: usize,
    finished: usize,
    /// How many peers' results have been collected in the pass that comes next.
    collected: usize,
    confirmed: bool,
}

/// Why a rank can go no further for now.
enum Stop {
    Wait(Wait),
    Pending,
    Failed(Error),
}

type Step = Result<(), Stop>;

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

#[inline(always)]
fn reach(memory: &impl HostMemory, peer: usize, word: usize, least: u64) -> Result<(), Wait> {
    let wait = Wait { peer, word, least };
    wait.is_over(memory).then_some(()).ok_or(wait)
}

#[inline(always)]
fn others(memory: &impl HostMemory) -> core::iter::Chain<Range<usize>, Range<usize>> {
    (memory.rank() + 1..memory.size()).chain(0..memory.rank())
}

#[inline(always)]
fn prefetch(memory: &impl HostMemory, pass: u64, len: usize) {
    let slot = (len > 0).then(|| (Slots::of(memory, pass).at(memory.rank(), 0), len));
    memory.prefetch(pass, slot);
}

#[cold]
fn lost(memory: &impl HostMemory, peer: usize, cause: LinkError) -> Error {
    Error::link(memory.gang_rank(peer), cause)
}

/// `peer` is a rank in the gang. `bytes` is the length of the block that this rank expects, if the peer says one.
#[cold]
fn mismatch(peer: usize, ours: &Fingerprint, bytes: usize, theirs: [u64; 4]) -> Error {
    let decode = |words: [u64; 4]| Fingerprint::decode(bytemuck::cast(words.map(u64::to_le)));
    let (ours, theirs) = (decode(ours.words(bytes)), decode(theirs));
    Error::Mismatch(Mismatch { peer, ours, theirs })
}

impl Exchange {
    /// The running call will go no further. Its pages may now be freed, so peers are to stop reading.
    pub fn abandon(&self, board: &impl Board) {
        if self.is_offering {
            board.store(WITHDRAWN, self.first + 1, Relaxed);
        }
    }

    #[inline(never)]
    fn poll_long(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let mut run = self.run.take().unwrap_or_else(|| self.begin(memory, call));
        let outcome = loop {
            match self.advance(&mut run, memory, call, cx) {
                Ok(()) => break Poll::Ready(Ok(())),
                Err(Stop::Failed(error)) => break Poll::Ready(Err(error)),
                Err(Stop::Pending) => break Poll::Pending,
                Err(Stop::Wait(wait)) => match self.wait(memory, wait, cx) {
                    Poll::Ready(Ok(())) => {}
                    outcome => break outcome.map_err(|cause| lost(memory, wait.peer, cause)),
                },
            }
        };
        self.run = outcome.is_pending().then_some(run);
        outcome
    }

    #[inline(always)]
    fn wait(
        &mut self,
        memory: &mut impl HostMemory,
        wait: Wait,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), LinkError>> {
        let turn = core::mem::take(&mut self.turn);
        let waited = ready!(memory.poll_wait(cx, wait, core::mem::take(&mut self.moved)));
        self.turn = turn;
        Poll::Ready(waited)
    }

    #[inline]
    fn begin(&mut self, memory: &mut impl HostMemory, call: &mut HostCall<'_>) -> Run {
        let (rank, moves) = (memory.rank(), &mut self.moves);
        moves.begin(call, rank, memory.size(), memory.slot_bytes());
        let loan = call.lent.then_some(self.first + 1);
        let is_read = others(memory).any(|peer| reads(call, peer, rank));
        // An offer of blocks saves only one copy, which must outweigh its longer waits.
        let is_written =
            call.lent && (is_sliced(call.operation) || call.operation == Operation::Broadcast);
        let may_offer = is_written || moves.longest >= memory.least_offered_block();
        let (output, is_pushed) = (&*call.buffers.output, call.lent && may_push(call));
        let whole = (may_offer && is_pushed).then(|| memory.offer(output, loan));
        let (offer, lent) = match (whole.flatten(), call.buffers.input) {
            (Some(whole), _) => (Some(whole), true),
            (_, Some(input)) if may_offer && is_read => (memory.offer(input, None), false),
            (_, None) if may_offer && !is_pushed && (is_read || call.lent) => {
                (memory.offer(&output[moves.source.clone()], loan), call.lent)
            }
            _ => (None, false),
        };
        let Offer { position, range } = offer.unwrap_or_default();
        let own = &mut moves.peers[rank];
        own.lent = lent && !range.is_empty();
        own.offered = if call.is_aligned(range.start) {
            range
        } else {
            0..0
        };
        let is_pair = call.operation == Operation::AllReduce && memory.size() == 2;
        moves.is_unsliced = is_pair && own.offered.is_empty();
        self.is_offering = !moves.peers[rank].offered.is_empty();
        let is_offering_root = call.root == rank && self.is_offering;
        self.moved = true;
        Run {
            position,
            passes: match call.operation {
                Operation::Broadcast if is_offering_root => moves.widen(memory.slot_bytes()),
                _ => moves.passes(),
            },
            ..Run::default()
        }
    }

    /// Does the oldest phase that it can, again and again. It waits only for the oldest of all, so
    /// some rank can always go on.
    #[inline]
    fn advance(
        &mut self,
        run: &mut Run,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Step {
        while run.finished < run.passes {
            if self.turn >= TURN {
                self.turn = 0;
                cx.waker().wake_by_ref();
                return Err(Stop::Pending);
            }
            let mut oldest = None;
            let mut is_done = |step: Step| match step {
                Err(Stop::Wait(wait)) => {
                    oldest.get_or_insert(wait);
                    Ok(false)
                }
                step => step.map(|()| true),
            };
            let moved = run.finished < run.worked && is_done(self.collect(run, memory, call))?
                || run.worked < run.staged && is_done(self.work(run, memory, call, cx))?
                || run.staged < run.passes && is_done(self.stage(run, memory, call))?;
            match oldest {
                Some(wait) if !moved => return Err(Stop::Wait(wait)),
                _ => self.moved = true,
            }
        }
        self.close(run, memory, call)
    }

    /// Pass `number` of the running call, and its number among all.
    #[inline]
    fn pass(&self, memory: &impl HostMemory, number: usize) -> (Pass, u64) {
        let overall = self.first + number as u64;
        let slots = Slots::of(memory, overall);
        let pass = Pass {
            number,
            count: 1,
            slots,
        };
        (pass, overall)
    }

    /// Waits until nobody needs what lay in the slot of `pass` before. That includes this rank, if
    /// it was the peer's slot then.
    #[inline(always)]
    fn reserve(&mut self, memory: &impl HostMemory, pass: u64) -> Result<(), Wait> {
        let least = (pass + 1).saturating_sub(SLOTS as u64);
        if self.released < least {
            let mut lowest = u64::MAX;
            for peer in 0..memory.size() {
                reach(memory, peer, FINISHED, least)?;
                lowest = lowest.min(memory.load(peer, FINISHED, Acquire));
            }
            self.released = lowest;
        }
        Ok(())
    }

    #[inline]
    fn stage(
        &mut self,
        run: &mut Run,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
    ) -> Step {
        let (pass, overall) = self.pass(memory, run.staged);
        if pass.number == 0 || self.moves.stages(call, pass) {
            self.reserve(memory, overall)?;
            self.moves.stage(memory, call, pass);
            let header = board::header(overall);
            if pass.number == 0 {
                self.open(run, memory, call);
            }
            memory.store_all(header + FINGERPRINT, call.fingerprint.words(0));
            memory.post(header, overall + 1);
            prefetch(memory, overall + 1, 0);
        }
        if pass.number == 0 {
            self.moves.copy_own(memory, call, pass);
        }
        run.staged += 1;
        Ok(())
    }

    #[inline]
    fn open(&self, run: &Run, memory: &impl HostMemory, call: &HostCall<'_>) {
        let peers = &self.moves.peers;
        if call.is_uneven_all_to_all() {
            let ends = peers.iter().map(|peer| peer.given.end);
            for (index, value) in [self.moves.longest, 0].into_iter().chain(ends).enumerate() {
                memory.store(board::table(self.first) + index, value as u64, Relaxed);
            }
        }
        let own = &peers[memory.rank()];
        let (start, end) = (own.offered.start as u64, own.offered.end as u64);
        let offer = [run.position | u64::from(own.lent), start, end];
        memory.store_all(board::header(self.first) + OFFER, offer);
    }

    /// Waits until `peer` has staged `pass`, and checks that it did so for this call.
    #[inline(always)]
    fn check(memory: &impl HostMemory, call: &HostCall<'_>, peer: usize, pass: u64) -> Step {
        let header = board::header(pass);
        reach(memory, peer, header, pass + 1)?;
        let (ours, theirs) = (
            call.fingerprint,
            memory.load_all(peer, header + FINGERPRINT),
        );
        match ours.words(0) == theirs {
            true => Ok(()),
            false => Err(Stop::Failed(mismatch(
                memory.gang_rank(peer),
                ours,
                0,
                theirs,
            ))),
        }
    }

    /// Whether this rank reads or writes the memory of `peer`, given that it may.
    #[inline]
    fn touches(&self, call: &HostCall<'_>, rank: usize, peer: usize) -> bool {
        reads(call, rank, peer)
            || call.operation == Operation::Broadcast
                && rank == call.root
                && !self.moves.peers[rank].offered.is_empty()
    }

    /// Reads the opening of `peer`, and maps what it offers.
    #[inline]
    fn meet(
        &mut self,
        run: &mut Run,
        memory: &mut impl HostMemory,
        call: &HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Step {
        let (peer, header) = (run.met, board::header(self.first));
        Self::check(memory, call, peer, self.first)?;
        let corrupt = |memory| Stop::Failed(lost(memory, peer, LinkError::Corrupt));
        let known = &mut self.moves.peers[peer];
        if call.is_uneven_all_to_all() {
            let word =
                |index| memory.load(peer, board::table(self.first) + index, Relaxed) as usize;
            let (longest, start, end) = (word(0), word(1 + memory.rank()), word(2 + memory.rank()));
            if start > end || end > isize::MAX as usize || longest < end - start {
                return Err(corrupt(memory));
            } else if end - start != known.block.len() {
                let (ours, bytes) = (call.fingerprint, known.block.len());
                let error = mismatch(memory.gang_rank(peer), ours, bytes, ours.words(end - start));
                return Err(Stop::Failed(error));
            }
            known.block = start..end;
            run.passes = run.passes.max(longest.div_ceil(self.moves.window));
        }
        let [position, start, end] = memory.load_all(peer, header + OFFER);
        let (start, end) = (start as usize, end as usize);
        if start > end || !call.is_aligned(start | end) {
            return Err(corrupt(memory));
        }
        (known.offered, known.lent) = (start..end, position & 1 == 1);
        self.moves.is_unsliced &= start == end;
        if call.operation == Operation::Broadcast && peer == call.root && start < end {
            run.passes = self.moves.widen(memory.slot_bytes());
        }
        let offer = Offer {
            position: position & !1,
            range: start..end,
        };
        match (start < end).then(|| memory.poll_map(cx, peer, &offer)) {
            Some(Poll::Pending) => Err(Stop::Pending),
            Some(Poll::Ready(Err(cause))) => Err(Stop::Failed(lost(memory, peer, cause))),
            _ => Ok(()),
        }
    }

    #[inline]
    fn work(
        &mut self,
        run: &mut Run,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Step {
        let rank = memory.rank();
        while run.met < memory.size() {
            if run.met != rank && self.touches(call, rank, run.met) {
                self.meet(run, memory, call, cx)?;
            }
            run.met += 1;
        }
        let (mut pass, overall) = self.pass(memory, run.worked);
        let (mut uses_slot, mut collects) = (false, false);
        for peer in others(memory) {
            if pass.number > 0 && self.moves.needs_staged(call, peer, pass) {
                Self::check(memory, call, peer, overall)?;
            }
            uses_slot |= self.moves.collects(call, peer, rank, pass);
            collects |= self.moves.collects(call, rank, peer, pass);
        }
        if uses_slot {
            self.reserve(memory, overall)?;
        }
        pass.count = self.joined(call, pass, MOST_JOINED.min(run.passes - pass.number));
        if pass.number + pass.count > 1 {
            // Pages that were freed would be made anew by every touch.
            self.check_loans(memory, overall + 1)?;
        }
        self.moves.work(memory, call, pass);
        let end = overall + pass.count as u64;
        if !collects && run.finished == run.worked {
            run.finished += pass.count;
            memory.store(FINISHED, end, Release);
        }
        (run.worked, self.turn) = (run.worked + pass.count, self.turn + pass.count);
        run.staged = run.staged.max(run.worked);
        memory.post(WORKED, end);
        Ok(())
    }

    /// How many passes from `pass` on can be taken as one, up to `most`.
    #[inline]
    fn joined(&self, call: &HostCall<'_>, pass: Pass, most: usize) -> usize {
        let is_direct = |count| self.moves.is_direct(call, Pass { count, ..pass });
        if most == 1 || !is_direct(2) {
            return 1;
        }
        let (mut direct, mut beyond, mut count) = (2, most + 1, most);
        while direct < count {
            match is_direct(count) {
                true => direct = count,
                false => beyond = count,
            }
            count = direct.midpoint(beyond);
        }
        direct
    }

    #[inline]
    fn collect(
        &self,
        run: &mut Run,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
    ) -> Step {
        let (pass, overall) = self.pass(memory, run.finished);
        for peer in others(memory).skip(run.collected) {
            if self.moves.collects(call, memory.rank(), peer, pass) {
                reach(memory, peer, WORKED, overall + 1)?;
                self.moves.collect(memory, call, peer, pass);
            }
            run.collected += 1;
        }
        (run.finished, run.collected) = (run.finished + 1, 0);
        memory.post(FINISHED, overall + 1);
        Ok(())
    }

    /// Fails if some rank has taken back its pages in a call that starts before pass `end`.
    #[inline]
    fn check_loans(&self, memory: &impl HostMemory, end: u64) -> Step {
        // What was read before this cannot be newer than the words that are read after it.
        memory.fence(Acquire);
        for (rank, peer) in self.moves.peers.iter().enumerate() {
            if !peer.offered.is_empty()
                && (1..=end).contains(&memory.load(rank, WITHDRAWN, Relaxed))
            {
                return Err(Stop::Failed(lost(memory, rank, LinkError::Closed)));
            }
        }
        Ok(())
    }

    #[inline]
    fn close(&mut self, run: &mut Run, memory: &mut impl HostMemory, call: &HostCall<'_>) -> Step {
        let (rank, end) = (memory.rank(), self.first + run.passes as u64);
        let own = &self.moves.peers[rank];
        if !own.offered.is_empty() && !run.confirmed {
            for peer in others(memory).filter(|&peer| self.touches(call, peer, rank)) {
                reach(memory, peer, WORKED, end)?;
            }
            if !own.lent {
                memory.post(CONFIRMED, end);
            }
            (run.confirmed, self.moved) = (true, true);
        }
        for peer in others(memory) {
            let known = &self.moves.peers[peer];
            if !known.offered.is_empty() && !known.lent {
                reach(memory, peer, CONFIRMED, end)?;
            }
        }
        self.check_loans(memory, end)?;
        if own.lent {
            memory.end_loan();
        }
        (self.first, self.is_offering) = (end, false);
        Ok(())
    }
}
