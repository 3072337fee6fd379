//! A server's shard of every weight.

use super::staging::Piece;
use crate::Result;
use crate::params::aggregator::{WEIGHT, gather};
use crate::params::checks::refusal;
use crate::params::protocol::{Action, Part, Saved, Sequence, Version, WeightId};
use crate::params::registry::Registry;
use crate::params::scalar::Values;
use crate::params::spec::{Origin, Placement, Spec};
use crate::params::{Aggregator, Precision, Scalar, Update};

/// An aggregator of either element type.
trait Shard: Send + Sync {
    /// Returns a buffer that can stage another push.
    fn add(&mut self, client: usize, piece: Piece, part: &Part) -> Values;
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

    fn end_round(&mut self, step: bool) -> Result<()> {
        if step {
            self.set_push_quota(self.pushes())?;
            self.optimize()?;
        }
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
        Ok(gather(
            self.bytes(WEIGHT)?,
            ids,
            self.saved.spec.row_bytes(),
        ))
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

    /// Adds a weight whose buffers are zero, unless `values` or `origin` give the weight itself.
    pub fn insert(
        &mut self,
        saved: Saved,
        origin: Option<Origin>,
        values: Option<Values>,
    ) -> Result<()> {
        let spec = &saved.spec;
        let values =
            values.map_or_else(|| Values::zeroed(spec.precision, self.len_here(spec)), Ok)?;
        let shard = match spec.precision {
            Precision::F32 => self.shard::<f32>(&saved, origin, values)?,
            Precision::F64 => self.shard::<f64>(&saved, origin, values)?,
        };
        let placement = spec.placement(self.servers);
        self.weights.push(StoredWeight {
            saved,
            placement,
            changed_at: 0,
            shard,
        });
        Ok(())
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

    /// Applies `action`, whose `pieces` were staged here. Returns the buffers that are now spare.
    pub fn apply(
        &mut self,
        action: Action,
        mut pieces: Vec<Piece>,
        client: usize,
        at: Sequence,
    ) -> Result<Vec<(WeightId, Values)>> {
        let mut spares = Vec::new();
        match action {
            Action::Init { spec, origin } => {
                let buffers = self.registry.buffers(&spec)?;
                let saved = Saved {
                    spec,
                    round: 0,
                    steps: 0,
                    buffers,
                };
                self.insert(saved, Some(origin), pieces.pop().map(|piece| piece.values))?;
            }
            Action::Push(mut parts) => {
                parts.retain(|part| self.holds(part.weight));
                for (part, piece) in parts.iter().zip(pieces) {
                    let stored = &mut self.weights[part.weight];
                    let spare = stored.shard.add(client, piece, part);
                    spares.extend((!stored.saved.spec.is_table).then_some((part.weight, spare)));
                }
            }
            Action::Set { weight, buffer } => {
                let stored = &mut self.weights[weight];
                stored.changed_at = at;
                if let Some(mut piece) = pieces.pop() {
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
        stored.shard.end_round(step_here)
    }
}
