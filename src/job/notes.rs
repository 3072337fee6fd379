//! What control connections carry. Ranks are counted within the gang unless it says otherwise.

use super::Lane;
use crate::Error;
use rallier_core::fingerprint::{HEADER_BYTES, Signature};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The first frame after the handshake: what the connection is for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    Control,
    Link {
        gang: u64,
        lane: Lane,
        backend: String,
    },
}

/// The answer to [`Hello::Link`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Welcome {
    Open,
    /// Both ranks dialled, and the lower one's connection wins.
    Yield,
    /// This rank has yet to make the gang.
    NotYet,
    Refused(String),
}

/// A note about a gang, or a heartbeat.
pub(crate) type Frame = Option<(u64, Note)>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Note {
    /// To the hub: tell me what I have missed, and watch me.
    Enter,
    Gone(usize, Absence),
    Failed(Error),
    /// To the hub.
    Suspect(Suspicion),
    /// From the hub, with the number of its inquiry.
    Ask(u64),
    Tell(u64, Report),
    /// From the hub, for the log of a rank that has waited long.
    Warning(String),
    /// To the hub: I am shrinking, and have completed this many calls.
    Vote(u64),
    Decided(Decision),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Absence {
    /// Its process was seen to end.
    Exited,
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
    /// The job's first error, if it knew of one: the culprit's rank in the job, and the text.
    pub after: Option<(Option<usize>, String)>,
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
    /// The calls just before number `started`, the newest first.
    pub recent: Vec<Packed>,
}

impl Report {
    /// The remembered calls and their numbers, the newest first.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Signature)> {
        (0..self.started)
            .rev()
            .zip(self.recent.iter().map(|&packed| unpack(packed)))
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

/// The outcome of a shrink.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// In ascending order.
    pub survivors: Vec<usize>,
    /// Those who can never take part in another decision.
    pub ended: Vec<usize>,
    /// The fewest calls that a survivor completed.
    pub completed: u64,
}

impl Note {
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
