//! A server's shard of every weight.

use super::changes::ChangeLog;
use super::staging::{Piece, Staged};
use crate::Result;
use crate::params::aggregator::WEIGHT;
use crate::params::checks::refusal;
use crate::params::protocol::{Action, Part, Saved, Sequence, Version, WeightId};
use crate::params::registry::Registry;
use crate::params::scalar::{Values, zeroed};
use crate::params::spec::{Origin, Placement, Spec};
use crate::params::{Aggregator, Precision, Scalar, Update};
use std::mem;

/// An aggregator of either element type.
trait Shard: Send + Sync {
    /// Returns a buffer that can stage another push.
    fn add(&mut self, client: usize, piece: Piece, part: &Part) -> Values;
    fn add_zeros(&mut self, client: usize, part: &Part);
    fn pushed_rows(&self) -> &[u64];
    fn end_round(&mut self, step: bool) -> Result<()>;
    fn bytes(&self, buffer: &str) -> Result<&[u8]>;
    fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]>;
}

impl<T: Scalar> Shard for Aggregator<T> {
    fn add(&mut self, client: usize, piece: Piece, part: &Part) -> Values {
        let mut update = Update {
            values: T::from_values(piece.values),
            ids: Some(piece.ids),
            samples: part.samples,
            learning_rate: part.learning_rate,
        };
        self.add(client, &mut update, piece.largest);
        T::into_values(update.values)
    }

    fn add_zeros(&mut self, client: usize, part: &Part) {
        self.add_zeros(client, part.samples, part.learning_rate);
    }

    fn pushed_rows(&self) -> &[u64] {
        self.pushed_rows()
    }

    fn end_round(&mut self, step: bool) -> Result<()> {
        if step {
            self.set_push_quota(self.pushes())?;
            self.optimize()?;
        }
        // A round of empty pushes makes no step, but may bring a rate.
        self.adopt_learning_rate();
        self.reset();
        // Only the ledger knows when the next round is complete.
        self.set_push_quota(usize::MAX)
    }

    fn bytes(&self, buffer: &str) -> Result<&[u8]> {
        self.buffer(buffer).map(bytemuck::cast_slice)
    }

    fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]> {
        self.buffer_mut(buffer).map(bytemuck::cast_slice_mut)
    }
}

pub(super) struct StoredWeight {
    pub saved: Saved,
    pub placement: Placement,
    changed_at: Sequence,
    /// Of no elements, on a server that is no holder.
    shard: Box<dyn Shard>,
    changes: ChangeLog,
    /// Memory that was set aside for a table's next step, and is freed just before it.
    set_aside: Vec<Vec<u8>>,
}

impl StoredWeight {
    pub fn version(&self) -> Version {
        Version {
            changed_at: self.changed_at,
            round: self.saved.round,
        }
    }

    pub fn bytes(&self, buffer: &str) -> Result<&[u8]> {
        self.shard.bytes(buffer)
    }

    pub fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]> {
        self.shard.bytes_mut(buffer)
    }

    pub fn rows(&self, ids: &[u64]) -> Result<Vec<u8>> {
        let (table, width) = (self.bytes(WEIGHT)?, self.saved.spec.row_bytes());
        let mut rows = zeroed(ids.len() * width)?;
        for (&id, row) in ids.iter().zip(rows.chunks_exact_mut(width)) {
            row.copy_from_slice(&table[id as usize * width..][..width]);
        }
        Ok(rows)
    }

    /// The rows that have changed since a read in `round`, unless all must be sent.
    pub fn changed_since(&self, round: u64) -> Option<(Vec<u64>, Vec<u8>)> {
        let ids = self.changes.since(self.saved.round.checked_sub(round)?)?;
        let rows = self.rows(&ids).ok()?;
        Some((ids, rows))
    }
}

pub(super) struct Store {
    pub weights: Vec<StoredWeight>,
    pub rank: usize,
    pub servers: usize,
    registry: Registry,
}

impl Store {
    pub fn new(rank: usize, servers: usize, registry: Registry) -> Self {
        Self {
            weights: Vec::new(),
            rank,
            servers,
            registry,
        }
    }

    pub fn get(&self, id: WeightId) -> Result<&StoredWeight> {
        let unknown = || refusal("pull", format!("there is no weight number {id}"));
        self.weights.get(id).ok_or_else(unknown)
    }

    pub fn holds(&self, id: WeightId) -> bool {
        self.weights[id].placement.holders.contains(&self.rank)
    }

    /// How many elements of `spec` this server has.
    pub fn len_here(&self, spec: &Spec) -> usize {
        spec.placement(self.servers).rows(self.rank).len() * spec.width()
    }

    /// The weight of an `init`. Without `values`, `origin` gives them.
    pub fn make(&self, spec: Spec, origin: Origin, values: Option<Values>) -> Result<StoredWeight> {
        let buffers = self.registry.buffers(&spec)?;
        let saved = Saved {
            spec,
            round: 0,
            steps: 0,
            buffers,
        };
        self.allocate(saved, Some(origin), values)
    }

    /// A weight whose buffers are zero, unless `values` or `origin` give the weight itself.
    pub fn allocate(
        &self,
        saved: Saved,
        origin: Option<Origin>,
        values: Option<Values>,
    ) -> Result<StoredWeight> {
        let spec = &saved.spec;
        let values =
            values.map_or_else(|| Values::zeroed(spec.precision, self.len_here(spec)), Ok)?;
        let shard = match spec.precision {
            Precision::F32 => self.shard::<f32>(&saved, origin, values)?,
            Precision::F64 => self.shard::<f64>(&saved, origin, values)?,
        };
        let placement = spec.placement(self.servers);
        Ok(StoredWeight {
            changes: ChangeLog::new(placement.rows(self.rank).len()),
            saved,
            placement,
            changed_at: 0,
            shard,
            set_aside: Vec::new(),
        })
    }

    fn shard<T: Scalar>(
        &self,
        saved: &Saved,
        origin: Option<Origin>,
        values: Values,
    ) -> Result<Box<dyn Shard>> {
        let (spec, mut values) = (&saved.spec, T::from_values(values));
        if let Some(Origin::Fill(fill)) = origin {
            let first_row = spec.placement(self.servers).rows(self.rank).start;
            fill.write(&mut values, first_row * spec.width());
        }
        let mut aggregator = self.registry.aggregator(spec, values)?;
        aggregator.set_steps(saved.steps);
        aggregator.end_round(false)?;
        Ok(Box::new(aggregator))
    }

    /// Applies `action` with what was `staged` for it. Returns the buffers that are now spare.
    pub fn apply(
        &mut self,
        action: Action,
        staged: Staged,
        client: usize,
        at: Sequence,
    ) -> Result<Vec<(WeightId, Values)>> {
        let (mut spares, mut pieces) = (Vec::new(), staged.pieces.into_iter());
        match action {
            Action::Init { spec, origin } => {
                let weight = staged
                    .weight
                    .map_or_else(|| self.make(spec, origin, None), Ok)?;
                self.weights.push(weight);
            }
            Action::Push(mut parts) => {
                parts.retain(|part| self.holds(part.weight));
                for part in parts {
                    let stored = &mut self.weights[part.weight];
                    let spec = &stored.saved.spec;
                    if part.is_empty && !spec.rule.is_average() {
                        stored.shard.add_zeros(client, &part);
                    } else if let Some(mut piece) =
                        (!part.is_empty).then(|| pieces.next()).flatten()
                    {
                        let [for_adding, for_step] = mem::take(&mut piece.set_aside);
                        drop(for_adding);
                        stored.set_aside.push(for_step);
                        let spare = stored.shard.add(client, piece, &part);
                        spares.extend((!spec.is_table).then_some((part.weight, spare)));
                    }
                }
            }
            Action::Set { weight, buffer } => {
                let stored = &mut self.weights[weight];
                if buffer == WEIGHT {
                    stored.changes.replace_all();
                }
                stored.changed_at = at;
                if let Some(mut piece) = pieces.next() {
                    stored
                        .bytes_mut(&buffer)?
                        .copy_from_slice(piece.values.bytes_mut());
                }
            }
        }
        Ok(spares)
    }

    pub fn end_round(&mut self, id: WeightId, step: bool, at: Sequence) -> Result<()> {
        let step_here = step && self.holds(id);
        let stored = &mut self.weights[id];
        stored.changed_at = at;
        stored.saved.round = stored.saved.round.saturating_add(1);
        stored.saved.steps = stored.saved.steps.saturating_add(step.into());
        stored.set_aside.clear();
        if stored.saved.spec.is_table {
            stored.changes.end_round(stored.shard.pushed_rows());
        }
        stored.shard.end_round(step_here)
    }
}
