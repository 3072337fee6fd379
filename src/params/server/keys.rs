//! The index of a keyed table's shard, which also keeps the table within the memory limit.
//!
//! A row is stored at its first step. By then nothing may fail, so a push is charged for its new rows
//! when it is staged, and *pins* its ids until its step.

use super::budget::Claim;
use super::lock;
use crate::Result;
use crate::params::scalar::{no_memory, reserve};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard};

/// The most that a row's id and its entry take, while the index grows or is a quarter full.
const INDEX_BYTES: usize = 96;
const MAX_ROWS: usize = NOWHERE as usize;
const NOWHERE: u32 = u32::MAX;

#[derive(Clone)]
pub(super) struct Keys(Arc<Mutex<Index>>);

pub(super) struct Index {
    /// The rows that are stored or pinned. Each is charged for.
    rows: HashMap<u64, Row>,
    row_bytes: u64,
    claim: Claim,
}

struct Row {
    place: u32,
    pins: u32,
}

pub(super) struct Pins {
    keys: Keys,
    ids: Vec<u64>,
}

impl Keys {
    /// `row_bytes` are those of a row in all its buffers.
    pub fn new(row_bytes: usize, claim: Claim) -> Self {
        Self(Arc::new(Mutex::new(Index {
            rows: HashMap::new(),
            row_bytes: (row_bytes + INDEX_BYTES) as u64,
            claim,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Index> {
        lock(&self.0)
    }

    pub fn pin(&self, ids: &[u64]) -> Result<Pins> {
        let mut pins = Pins {
            keys: self.clone(),
            ids: Vec::new(),
        };
        reserve(&mut pins.ids, ids.len())?;
        // It is unlocked before a refusal drops the pins.
        let mut index = self.lock();
        for &id in ids {
            if let Some(row) = index.rows.get_mut(&id) {
                row.pins += 1;
            } else {
                index.make_room(1)?;
                index.rows.insert(
                    id,
                    Row {
                        place: NOWHERE,
                        pins: 1,
                    },
                );
            }
            pins.ids.push(id);
        }
        Ok(pins)
    }
}

impl Index {
    /// How many rows the table must have room for.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn make_room(&mut self, more: usize) -> Result<()> {
        let rows = self.rows.len() + more;
        self.claim
            .grow_to((rows as u64).saturating_mul(self.row_bytes))?;
        if rows > MAX_ROWS || self.rows.try_reserve(more).is_err() {
            return Err(no_memory(rows.saturating_mul(INDEX_BYTES)));
        }
        Ok(())
    }

    pub fn place(&self, id: u64) -> Option<usize> {
        let place = self.rows.get(&id)?.place;
        (place != NOWHERE).then_some(place as usize)
    }

    pub fn set_place(&mut self, id: u64, place: usize) {
        let place = place as u32;
        self.rows.entry(id).or_insert(Row { place, pins: 0 }).place = place;
    }

    /// Gives the place that the row had. Call [`Self::release`] after the last one.
    pub fn remove(&mut self, id: u64) -> Option<usize> {
        let place = self.place(id)?;
        self.change(id, |row| row.place = NOWHERE);
        Some(place)
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Row)) {
        if let Entry::Occupied(mut row) = self.rows.entry(id) {
            change(row.get_mut());
            if (row.get().place, row.get().pins) == (NOWHERE, 0) {
                row.remove();
            }
        }
    }

    /// Gives back the memory of rows that have gone.
    pub fn release(&mut self) {
        if self.rows.capacity() > 4 * self.rows.len() {
            self.rows.shrink_to_fit();
        }
        self.claim
            .shrink_to(self.rows.len() as u64 * self.row_bytes);
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let mut index = self.keys.lock();
        for &id in &self.ids {
            index.change(id, |row| row.pins -= 1);
        }
        index.release();
    }
}
