//! What a client knows of a weight, which lets it check a call before it sends any of it.

use super::{Pull, Push};
use crate::params::aggregator::{LEARNING_RATE, WEIGHT, no_buffer};
use crate::params::checks::{
    check_ids, check_len, check_rate, check_rows_size, check_samples, refusal,
};
use crate::params::protocol::{Description, Part, WeightId};
use crate::params::spec::{Placement, Spec};
use crate::params::{Mode, Precision};
use crate::{Error, ErrorKind, Result};
use std::collections::VecDeque;

/// How many of a weight's latest pushes can be retried.
const REMEMBERED_PUSHES: usize = 64;

pub(super) struct WeightInfo {
    pub id: WeightId,
    pub spec: Spec,
    pub placement: Placement,
    buffers: Vec<String>,
    next_round: u64,
    /// The checksum of the last push, if it counted but its call failed later and may be retried.
    in_doubt: Option<u32>,
    /// The rounds of the latest pushes, with the checksums of those that named theirs.
    recent: VecDeque<(u64, Option<u32>)>,
}

impl WeightInfo {
    pub fn new(description: Description, servers: usize) -> Self {
        Self {
            id: description.id,
            placement: description.spec.placement(servers),
            spec: description.spec,
            buffers: description.buffers,
            next_round: description.next_round,
            in_doubt: None,
            recent: VecDeque::new(),
        }
    }

    pub fn refuse(&self, operation: &'static str, message: String) -> Error {
        refusal(operation, format!("{:?}: {message}", self.spec.name))
    }

    /// Checks the type and length of `bytes`, which stand for `buffer` or for some rows of it.
    pub fn check_layout(
        &self,
        buffer: &str,
        ids: Option<&[u64]>,
        precision: Precision,
        bytes: &[u8],
    ) -> Result<(), String> {
        let spec = &self.spec;
        let master = spec.precision.master();
        let own = if buffer == WEIGHT {
            spec.precision
        } else {
            master
        };
        if precision != own && precision != master {
            let or = if own == master {
                String::new()
            } else {
                format!(" or {master}")
            };
            return Err(format!(
                "the type given is {precision}, and it takes {own}{or}"
            ));
        } else if !self.buffers.iter().any(|name| name == buffer) {
            return Err(no_buffer(buffer, &self.buffers));
        }
        let len = match ids {
            None if spec.keyed.is_some() && buffer != LEARNING_RATE => {
                return Err("a keyed table is read and written by row".into());
            }
            None => spec.buffer_len(buffer),
            Some(_) if !spec.is_table => return Err("only a table has rows".into()),
            Some(ids) => {
                check_rows_size(ids.len(), spec.row_bytes())?;
                if spec.keyed.is_none() {
                    check_ids(ids, spec.shape[0])?;
                }
                ids.len() * spec.width()
            }
        };
        check_len(bytes.len() / precision.bytes(), len)
    }

    pub fn check_pull(&self, pull: &Pull) -> Result<()> {
        if pull.changed_since.is_some() && !self.spec.is_table {
            return Err(self.refuse("pull", "only a table has rows".into()));
        }
        let checked = self.check_layout(pull.buffer, pull.ids, pull.precision, pull.bytes);
        checked.map_err(|message| self.refuse("pull", message))
    }

    /// The servers check this too, but cannot say which element of the whole is at fault.
    pub fn check_finite(&self, push: &Push) -> Result<()> {
        let checked = push.precision.check_finite(push.bytes);
        checked.map_err(|message| self.refuse("push", message))
    }

    /// Whether the ledger would do nothing but count `part`.
    pub fn needs_no_ledger(&self, part: &Part) -> bool {
        self.spec.is_direct() && part.round >= self.next_round && self.spec.check_push(part).is_ok()
    }

    /// Whether `part` is simply this client's push for the next round.
    pub fn is_next(&self, part: &Part) -> bool {
        part.round == self.next_round && self.spec.check_push(part).is_ok()
    }

    /// Checks all but [`Self::check_finite`].
    pub fn check_push(&self, push: &Push) -> Result<Part> {
        let samples = push.samples.unwrap_or(1);
        let check = || {
            let rate = push.learning_rate.unwrap_or(0.0);
            check_samples(samples)?;
            check_rate("learning rate", rate, self.spec.precision)?;
            if push.is_empty {
                return Ok(());
            } else if self.spec.is_table && push.ids.is_none() {
                return Err("a table takes rows, with their ids".into());
            }
            self.check_layout(WEIGHT, push.ids, push.precision, push.bytes)
        };
        check().map_err(|message| self.refuse("push", message))?;
        push.round
            .map_or(Ok(()), |round| self.check_named_round(push, round))?;
        let is_retry = self.in_doubt.is_some_and(|last| last == checksum(push));
        Ok(Part {
            weight: self.id,
            round: push.round.unwrap_or(self.next_round - u64::from(is_retry)),
            samples,
            learning_rate: push.learning_rate,
            is_empty: push.is_empty,
        })
    }

    /// The servers skip a push for a round that this client is past, so it must be a true retry.
    fn check_named_round(&self, push: &Push, round: u64) -> Result<()> {
        let next = self.next_round;
        let message = match self.recent.iter().find(|(other, _)| *other == round) {
            Some((_, Some(first))) if *first != checksum(push) => {
                format!("this client has pushed other values for round {round}")
            }
            None if round < next => {
                format!("round {round} is over: the next push is for round {next}")
            }
            _ => return Ok(()),
        };
        let kind = match self.spec.rule.mode {
            Mode::Federated(_) => ErrorKind::Late,
            _ => ErrorKind::InvalidArgument,
        };
        Err(Error::new(
            kind,
            "push",
            format!("{:?}: {message}", self.spec.name),
        ))
    }

    pub fn note_pushed(&mut self, push: &Push, round: u64) {
        if round >= self.next_round {
            if self.recent.len() == REMEMBERED_PUSHES {
                self.recent.pop_front();
            }
            self.recent
                .push_back((round, push.round.map(|_| checksum(push))));
        }
        self.next_round = self.next_round.max(round.saturating_add(1));
        // Equal gradients may follow each other, but the same model again is a retry.
        let is_model = matches!(self.spec.rule.mode, Mode::Federated(_));
        self.in_doubt = is_model.then(|| checksum(push));
    }

    /// The caller saw a call fail whose `push` had counted, so the same push again is a retry.
    pub fn note_doubt(&mut self, push: &Push) {
        self.in_doubt = Some(checksum(push));
    }

    pub fn note_pulled(&mut self, round: u64) {
        self.in_doubt = None;
        if let Mode::Federated(_) = self.spec.rule.mode {
            self.next_round = self.next_round.max(round);
        }
    }
}

fn checksum(push: &Push) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(bytemuck::cast_slice(push.ids.unwrap_or_default()));
    hasher.update(push.bytes);
    hasher.update(&push.samples.unwrap_or(1).to_le_bytes());
    hasher.update(&push.learning_rate.unwrap_or(-1.0).to_le_bytes());
    hasher.update(&[push.is_empty.into()]);
    hasher.finalize()
}
