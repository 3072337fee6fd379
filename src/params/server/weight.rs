//! A server's shard of one weight.

use super::budget::Claim;
use super::changes::ChangeLog;
use super::keys::{Keys, Pins};
use super::staging::{Piece, broken};
use super::state::{ShardState, Trained, write_row};
use super::stepping::Stepping;
use crate::Result;
use crate::params::Fill;
use crate::params::aggregator::WEIGHT;
use crate::params::protocol::{Counts, Part, Saved, Sequence, Version};
use crate::params::scalar::{Values, reserve, zeroed};
use crate::params::spec::{IDS, Placement};
use std::mem;

pub(super) struct StoredWeight {
    /// With the counts of this shard. Only a holder sees every round.
    pub saved: Saved,
    pub placement: Placement,
    changed_at: Sequence,
    /// Of no elements, on a server that is no holder.
    pub state: Stepping,
    changes: ChangeLog,
    /// Memory that was set aside for a table's next step, and is freed just before it.
    set_aside: Vec<Vec<u8>>,
    keyed: Option<Keyed>,
    _claim: Option<Claim>,
}

struct Keyed {
    keys: Keys,
    fill: Fill,
    /// The id of each row that is stored.
    ids: Vec<u64>,
    /// How many rows can be stored with no allocation.
    room: usize,
    /// Those of the open round's pushes.
    pins: Vec<Pins>,
}

fn trained(state: &mut Stepping) -> &mut dyn Trained {
    state
        .whole_mut()
        .trained()
        .expect("integers are only averaged")
}

impl StoredWeight {
    pub fn new(
        saved: Saved,
        (rank, servers): (usize, usize),
        state: Box<dyn ShardState>,
        claim: Claim,
    ) -> Self {
        let (spec, mut claim) = (&saved.spec, Some(claim));
        // One buffer is the learning rate.
        let keyed = spec.keyed.and_then(|fill| {
            Some(Keyed {
                keys: Keys::new((saved.buffers.len() - 1) * spec.row_bytes(), claim.take()?),
                fill,
                ids: Vec::new(),
                room: 0,
                pins: Vec::new(),
            })
        });
        let placement = spec.placement(servers);
        Self {
            changes: ChangeLog::new(placement.rows(rank).len()),
            saved,
            placement,
            changed_at: 0,
            state: Stepping::new(state),
            set_aside: Vec::new(),
            keyed,
            _claim: claim,
        }
    }

    pub fn version(&self) -> Version {
        let counts = Counts {
            round: self.saved.round,
            steps: self.saved.steps,
            rows: self
                .keyed
                .as_ref()
                .map_or(0, |keyed| keyed.ids.len() as u64),
        };
        let changed_at = self.changed_at;
        Version { changed_at, counts }
    }

    pub fn keys(&self) -> Option<&Keys> {
        self.keyed.as_ref().map(|keyed| &keyed.keys)
    }

    pub fn bytes(&self, buffer: &str) -> Result<&[u8]> {
        match &self.keyed {
            Some(keyed) if buffer == IDS => Ok(bytemuck::cast_slice(&keyed.ids)),
            _ => self.state.whole().bytes(buffer),
        }
    }

    pub fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]> {
        match &mut self.keyed {
            Some(keyed) if buffer == IDS => Ok(bytemuck::cast_slice_mut(&mut keyed.ids)),
            _ => self.state.whole_mut().bytes_mut(buffer),
        }
    }

    /// A row that a keyed table lacks is given as it would start, so that reading takes no memory.
    pub fn rows(&self, ids: &[u64]) -> Result<Values> {
        let (table, spec) = (self.bytes(WEIGHT)?, &self.saved.spec);
        let mut rows = Values::zeroed(spec.precision, ids.len() * spec.width())?;
        let keyed = self
            .keyed
            .as_ref()
            .map(|keyed| (keyed.keys.lock(), keyed.fill));
        let width = spec.row_bytes();
        for (&id, row) in ids.iter().zip(rows.bytes_mut().chunks_exact_mut(width)) {
            let place = match &keyed {
                Some((index, fill)) => index.place(id).ok_or(*fill),
                None => Ok(id as usize),
            };
            match place {
                Ok(place) => row.copy_from_slice(&table[place * width..][..width]),
                Err(fill) => write_row(fill, id, row, spec.element_bytes()),
            }
        }
        Ok(rows)
    }

    /// The rows that have changed since a read in `round`, unless all must be sent.
    pub fn changed_since(&self, round: u64) -> Option<(Vec<u64>, Values)> {
        let ids = self.changes.since(self.saved.round.checked_sub(round)?)?;
        let rows = self.rows(&ids).ok()?;
        Some((ids, rows))
    }

    /// Whether storing the pinned rows of a keyed table would allocate.
    pub fn lacks_room(&self) -> bool {
        (self.keyed.as_ref()).is_some_and(|keyed| keyed.keys.lock().len() > keyed.room)
    }

    pub fn make_room(&mut self) -> Result<()> {
        let Some(keyed) = &mut self.keyed else {
            return Ok(());
        };
        let rows = keyed.keys.lock().len();
        // Some to spare, since this waits for the pulls that are under way.
        let room = keyed.room.max(rows + rows / 8);
        reserve(&mut keyed.ids, room)?;
        trained(&mut self.state).reserve(room * self.saved.spec.width())?;
        keyed.room = room;
        Ok(())
    }

    /// Gives a keyed table `rows` rows of zeros. Fill them, and then call [`Self::index`].
    pub fn make_rows(&mut self, rows: usize) -> Result<()> {
        if let Some(keyed) = &mut self.keyed {
            keyed.keys.lock().make_room(rows)?;
            let (state, len) = (trained(&mut self.state), rows * self.saved.spec.width());
            state.reserve(len)?;
            state.resize(len, len);
            (keyed.ids, keyed.room) = (zeroed(rows)?, rows);
        }
        Ok(())
    }

    pub fn index(&mut self) -> Result<()> {
        let Some(keyed) = &self.keyed else {
            return Ok(());
        };
        let mut index = keyed.keys.lock();
        for (place, &id) in keyed.ids.iter().enumerate() {
            index.set_place(id, place);
        }
        match index.len() == keyed.ids.len() {
            true => Ok(()),
            false => Err(broken(format!(
                "{:?} has an id twice",
                self.saved.spec.name
            ))),
        }
    }

    /// Adds a push, which is empty if it has no `piece`. Returns a buffer that can stage another.
    pub fn add(&mut self, client: usize, part: &Part, piece: Option<Piece>) -> Option<Values> {
        let Some(mut piece) = piece else {
            if !self.saved.spec.rule.is_average() {
                trained(&mut self.state).add_zeros(client, part);
            }
            return None;
        };
        let [for_adding, for_step] = mem::take(&mut piece.set_aside);
        drop(for_adding);
        self.set_aside.push(for_step);
        if let Some(keyed) = &mut self.keyed {
            keyed.pins.extend(piece.pins.take());
        }
        let spare = self.state.whole_mut().add(client, piece, part);
        (!self.saved.spec.is_table).then_some(spare)
    }

    pub fn set(&mut self, buffer: &str, piece: Option<Piece>, at: Sequence) -> Result<()> {
        if buffer == WEIGHT {
            self.changes.replace_all();
        }
        self.changed_at = at;
        if let Some(mut piece) = piece {
            self.bytes_mut(buffer)?
                .copy_from_slice(piece.values.bytes_mut());
        }
        Ok(())
    }

    /// The last row takes the place of each that goes.
    pub fn delete(&mut self, ids: &[u64], at: Sequence) {
        self.changed_at = at;
        let Some(keyed) = &mut self.keyed else { return };
        let (state, width) = (trained(&mut self.state), self.saved.spec.width());
        let mut index = keyed.keys.lock();
        for &id in ids {
            let Some(place) = index.remove(id) else {
                continue;
            };
            keyed.ids.swap_remove(place);
            if let Some(&moved) = keyed.ids.get(place) {
                state.copy_row(keyed.ids.len() * width, place * width, width);
                index.set_place(moved, place);
            }
        }
        index.release();
        keyed.room = keyed.room.min(index.len());
        keyed.ids.shrink_to(keyed.room);
        state.resize(keyed.ids.len() * width, keyed.room * width);
    }

    /// A round that the ledger ends has the sequence of its command. Returns whether its step is
    /// [still under way](Stepping).
    pub fn end_round(&mut self, step: bool, is_held: bool, at: Option<Sequence>) -> Result<bool> {
        self.changed_at = at.unwrap_or(self.changed_at);
        self.saved.round = self.saved.round.saturating_add(1);
        self.saved.steps = self.saved.steps.saturating_add(step.into());
        self.set_aside.clear();
        if self.keyed.is_some() && step {
            self.store_pushed_rows()?;
        } else if self.saved.spec.is_table {
            self.changes
                .end_round(trained(&mut self.state).pushed_rows());
        }
        self.keyed.iter_mut().for_each(|keyed| keyed.pins.clear());
        self.state.end_round(step && is_held)
    }

    /// Makes the pushed rows that a keyed table lacks, and has the step find each by its place.
    fn store_pushed_rows(&mut self) -> Result<()> {
        let (Some(keyed), spec) = (&mut self.keyed, &self.saved.spec) else {
            return Ok(());
        };
        let (state, old) = (trained(&mut self.state), keyed.ids.len());
        let mut index = keyed.keys.lock();
        state.renumber_pushed_rows(&mut |id| {
            index.place(id).unwrap_or_else(|| {
                index.set_place(id, keyed.ids.len());
                keyed.ids.push(id);
                keyed.ids.len() - 1
            }) as u64
        });
        state.resize(keyed.ids.len() * spec.width(), usize::MAX);
        let rows = self
            .state
            .whole_mut()
            .bytes_mut(WEIGHT)?
            .chunks_exact_mut(spec.row_bytes());
        for (&id, row) in keyed.ids[old..].iter().zip(rows.skip(old)) {
            write_row(keyed.fill, id, row, spec.element_bytes());
        }
        Ok(())
    }
}
