//! A server's shard of every weight.

use super::budget::{Budget, Claim};
use super::integers::Integers;
use super::staging::Staged;
use super::state::ShardState;
use super::weight::StoredWeight;
use crate::Result;
use crate::params::Scalar;
use crate::params::checks::refusal;
use crate::params::protocol::{Action, Saved, Sequence, WeightId};
use crate::params::registry::Registry;
use crate::params::scalar::Values;
use crate::params::spec::{Origin, Spec};
use smol::channel::Sender;

pub(super) struct Store {
    pub weights: Vec<StoredWeight>,
    pub rank: usize,
    pub servers: usize,
    /// How many of them share this machine.
    pub servers_here: usize,
    /// How many pushes may be staged at once.
    pub slots: usize,
    pub budget: Budget,
    pub registry: Registry,
    /// Is told of each weight whose step is left to be made in pieces.
    pub in_step: Sender<WeightId>,
}

impl Store {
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

    /// Takes the share of the memory limit that a new weight needs.
    pub fn claim(&self, spec: &Spec) -> Result<Claim> {
        let buffers = self.registry.buffers(spec)?;
        (self.budget).claim(spec.footprint(&buffers, self.rank, self.servers, self.slots))
    }

    /// The weight of an `init`. Without `values`, `origin` gives them.
    pub fn make(
        &self,
        (spec, origin): (Spec, Origin),
        values: Option<Values>,
        claim: Claim,
    ) -> Result<StoredWeight> {
        let buffers = self.registry.buffers(&spec)?;
        let saved = Saved {
            spec,
            round: 0,
            steps: 0,
            buffers,
            rows: 0,
        };
        self.allocate(saved, Some(origin), values, claim)
    }

    /// A weight whose buffers are zero, unless `values` or `origin` give the weight itself.
    pub fn allocate(
        &self,
        saved: Saved,
        origin: Option<Origin>,
        values: Option<Values>,
        claim: Claim,
    ) -> Result<StoredWeight> {
        let spec = &saved.spec;
        let values =
            values.map_or_else(|| Values::zeroed(spec.precision, self.len_here(spec)), Ok)?;
        let state = match values {
            Values::F32(values) => self.aggregator(&saved, origin, values)?,
            Values::F64(values) => self.aggregator(&saved, origin, values)?,
            Values::I64(values) => Box::new(Integers::new(values)?),
        };
        Ok(StoredWeight::new(
            saved,
            (self.rank, self.servers),
            state,
            claim,
        ))
    }

    fn aggregator<T: Scalar>(
        &self,
        saved: &Saved,
        origin: Option<Origin>,
        mut values: Vec<T>,
    ) -> Result<Box<dyn ShardState>> {
        let spec = &saved.spec;
        if let Some(Origin::Fill(fill)) = origin {
            let first_row = spec.placement(self.servers).rows(self.rank).start;
            fill.write(&mut values, first_row * spec.width());
        }
        let mut aggregator = self.registry.aggregator(spec, values)?;
        aggregator.share_weight();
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
                let unheld = || {
                    let claim = self.claim(&spec)?;
                    self.make((spec, origin), None, claim)
                };
                let weight = staged.weight.map_or_else(unheld, Ok)?;
                self.weights.push(weight);
            }
            Action::Push(mut parts) => {
                parts.retain(|part| self.holds(part.weight));
                for part in parts {
                    let piece = (!part.is_empty).then(|| pieces.next()).flatten();
                    let spare = self.weights[part.weight].add(client, &part, piece);
                    spares.extend(spare.map(|spare| (part.weight, spare)));
                }
            }
            Action::Set { weight, buffer } => {
                self.weights[weight].set(&buffer, pieces.next(), at)?
            }
            Action::Delete(weight) => {
                pieces.for_each(|piece| self.weights[weight].delete(&piece.ids, at));
            }
        }
        Ok(spares)
    }

    pub fn end_round(&mut self, id: WeightId, step: bool, at: Option<Sequence>) -> Result<()> {
        let is_held = self.holds(id);
        if self.weights[id].end_round(step, is_held, at)? {
            // The receiver goes only when the server does.
            let _ = self.in_step.try_send(id);
        }
        Ok(())
    }
}
