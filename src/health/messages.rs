//! What control connections carry. Ranks are counted within the gang unless it says otherwise.

use crate::Error;
use rallier_core::fingerprint::{Fingerprint, HEADER_BYTES, Signature};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Messages to one peer are numbered from 0, so that they can be sent again after a reset.
    Message {
        number: u64,
        gang: u64,
        message: ControlMessage,
    },
    /// It also acknowledges that many messages.
    Heartbeat { received: u64 },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    /// To the hub: tell me what I have missed, and watch me.
    Enter,
    Gone(usize, Absence),
    Failed(Error),
    /// To the hub.
    Suspect(Suspicion),
    /// From the hub: say that you are there, or what was decided, or that you have left.
    RollCall,
    Present,
    /// From the hub: report your calls, also those up to number `call`.
    Ask {
        round: u64,
        call: u64,
    },
    Tell(u64, Report),
    /// From the hub, for the log of a rank that has waited long.
    Warning(#[serde(deserialize_with = "crate::text::read_printable")] String),
    /// To the hub: I am shrinking.
    Vote(Ballot),
    Decided(Decision),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Absence {
    /// Its process was seen to end.
    Exited,
    /// So was this one's, but it may have said its goodbye to a hub that has left.
    Vanished,
    /// Like `Vanished`, but it was only seen to refuse connections, so it may be running.
    Unreachable,
    /// Nothing came from it for this long.
    Silent(Duration),
    Left(Departure),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// It completed this many calls, and nobody needs more of it for those.
    pub calls: u64,
    /// Every member has called `close`.
    pub closed: bool,
    /// It knows the outcome of a shrink, and may live on in another gang.
    pub moved_on: bool,
    pub after: Option<Cause>,
}

/// The first error that a rank's caller was given, in any gang of the job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cause {
    /// Counted in the job.
    pub culprit: Option<usize>,
    pub text: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Suspicion {
    /// A call has made no progress for a while.
    Stalled {
        call: u64,
        waited: Duration,
        urgency: Urgency,
    },
    /// A peer's fingerprint is not the one expected in `call`.
    Clash {
        call: u64,
        peer: usize,
        theirs: [u8; HEADER_BYTES],
        text: String,
    },
    /// A link ended or could not be opened.
    Lost { peer: usize, reason: String },
}

impl Suspicion {
    /// The earliest call that it casts doubt on.
    pub fn call(&self) -> Option<u64> {
        match *self {
            Self::Stalled { call, .. } => Some(call),
            Self::Clash { call, theirs, .. } => Some(call.min(their_call(call, theirs).0)),
            Self::Lost { .. } => None,
        }
    }
}

/// The number and signature of the call whose fingerprint arrived during our call number `ours`.
pub(super) fn their_call(ours: u64, fingerprint: [u8; HEADER_BYTES]) -> (u64, Signature) {
    let theirs = Fingerprint::decode(fingerprint);
    let ahead = theirs.sequence.wrapping_sub(ours as u32) as i32;
    (ours.saturating_add_signed(ahead.into()), theirs.signature)
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Urgency {
    /// Look for a mismatch.
    Check,
    /// Also say who is missing.
    Warn,
    /// Fail the gang.
    GiveUp,
}

/// A member's latest calls.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub started: u64,
    pub completed: u64,
    /// Some of its calls and their numbers, the newest first.
    pub recent: Vec<(u64, Packed)>,
}

impl Report {
    /// The remembered calls and their numbers, the newest first.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Signature)> {
        let calls = self.recent.iter();
        calls.map(|&(number, packed)| (number, unpack(packed)))
    }
}

/// A signature in two words.
pub(crate) type Packed = [u64; 2];

#[inline]
pub(super) fn pack(
    Signature {
        kind,
        detail,
        count,
        root,
    }: Signature,
) -> Packed {
    [
        u64::from(kind) << 32 | u64::from(detail),
        count << 16 | u64::from(root),
    ]
}

fn unpack([first, second]: Packed) -> Signature {
    let (kind, detail) = ((first >> 32) as u32, first as u32);
    Signature {
        kind,
        detail,
        count: second >> 16,
        root: second as u16,
    }
}

/// What a member brings to a shrink.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ballot {
    /// How many calls it has completed.
    pub completed: u64,
    /// The [`Decision::outsiders`] of the attempt before, if this shrink has made one.
    pub outsiders: u32,
    /// It was frozen, and cannot tell whether it was removed meanwhile.
    pub stood_still: bool,
}

/// The outcome of a shrink.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// In ascending order.
    pub survivors: Vec<usize>,
    /// Those who can never take part in another decision.
    pub ended: Vec<usize>,
    /// The fewest calls that a survivor completed.
    pub completed: u64,
    /// The fewest and the most that a survivor, or a member that said goodbye, completed.
    pub known_calls: (u64, u64),
    /// How many are left out but may go on, by this attempt and those before.
    pub outsiders: u32,
    /// Every survivor stood still, so no rank counts as ended.
    pub all_stood_still: bool,
}

impl Decision {
    pub fn has_quorum(&self) -> bool {
        self.survivors.len() > self.outsiders as usize
    }
}

impl ControlMessage {
    /// Whether its sender waits for something from the receiver.
    pub fn expects_answer(&self) -> bool {
        matches!(
            self,
            Self::Enter | Self::Suspect(_) | Self::RollCall | Self::Ask { .. } | Self::Vote(_)
        )
    }

    /// Whether every rank that it names is in a gang of `size`.
    pub fn fits(&self, size: usize) -> bool {
        let within = |ranks: &[usize]| ranks.iter().all(|&rank| rank < size);
        match self {
            Self::Gone(rank, _) => *rank < size,
            Self::Failed(error) => within(error.culprits()),
            Self::Suspect(Suspicion::Clash { peer, .. } | Suspicion::Lost { peer, .. }) => {
                *peer < size
            }
            Self::Decided(Decision {
                survivors, ended, ..
            }) => within(survivors) && within(ended) && survivors.is_sorted_by(|a, b| a < b),
            _ => true,
        }
    }
}
