//! The accumulator of a table, which holds only the rows that were pushed.

use crate::params::Scalar;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// Distinct rows, in the order in which they first came.
pub(super) struct Rows {
    pub width: usize,
    ids: Vec<u64>,
    places: HashMap<u64, usize>,
}

impl Rows {
    pub fn new(width: usize) -> Self {
        Self {
            width,
            ids: Vec::new(),
            places: HashMap::new(),
        }
    }

    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// No rows can be merged after this, until it is cleared.
    pub fn renumber(&mut self, mut place: impl FnMut(u64) -> u64) {
        self.ids.iter_mut().for_each(|id| *id = place(*id));
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.places.clear();
    }

    /// Appends new rows to `held`, and combines the others with those that it has.
    pub fn merge<T: Scalar>(
        &mut self,
        held: &mut Vec<T>,
        ids: &[u64],
        values: &[T],
        combine: impl Fn(&mut [T], &[T]),
    ) {
        self.places.reserve(ids.len());
        for (&id, row) in ids.iter().zip(values.chunks_exact(self.width)) {
            match self.places.entry(id) {
                Entry::Occupied(at) => combine(&mut held[*at.get()..][..self.width], row),
                Entry::Vacant(at) => {
                    at.insert(held.len());
                    self.ids.push(id);
                    held.extend_from_slice(row);
                }
            }
        }
    }

    /// Lets `edit` work on these rows of `weight` and `state` as if they lay side by side.
    pub fn edit<T: Scalar>(
        &self,
        weight: &mut [T],
        state: &mut [&mut [T]],
        edit: impl FnOnce(&mut [T], &mut [&mut [T]]),
    ) {
        let pack = |table: &[T]| gather(table, &self.ids, self.width);
        let mut packed_weight = pack(weight);
        let mut packed_state: Vec<_> = state.iter().map(|table| pack(table)).collect();
        let mut views: Vec<_> = packed_state.iter_mut().map(Vec::as_mut_slice).collect();
        edit(&mut packed_weight, &mut views);
        scatter(weight, &self.ids, self.width, &packed_weight);
        for (table, packed) in state.iter_mut().zip(&packed_state) {
            scatter(table, &self.ids, self.width, packed);
        }
    }
}

/// Rows `ids` of `table`, one after another.
pub(in crate::params) fn gather<T: Copy>(table: &[T], ids: &[u64], width: usize) -> Vec<T> {
    let mut rows = Vec::with_capacity(ids.len() * width);
    for &id in ids {
        rows.extend_from_slice(&table[id as usize * width..][..width]);
    }
    rows
}

/// The inverse of [`gather`].
pub(in crate::params) fn scatter<T: Copy>(table: &mut [T], ids: &[u64], width: usize, rows: &[T]) {
    for (&id, row) in ids.iter().zip(rows.chunks_exact(width)) {
        table[id as usize * width..][..width].copy_from_slice(row);
    }
}
