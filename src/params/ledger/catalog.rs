//! The weights that exist, and the memory that they take on each server.

use super::rounds::Rounds;
use crate::params::checkpoint::{MAX_HEADER_BYTES, header_bytes};
use crate::params::checks::refusal;
use crate::params::protocol::{Saved, WeightId};
use crate::params::registry::Registry;
use crate::params::spec::{Origin, Spec};
use crate::roles::{Role, describe};
use crate::{Error, Result};
use bytesize::ByteSize;
use std::collections::HashMap;

const MAX_WEIGHTS: usize = 65_536;

/// What the ledger needs to know about the job.
pub(in crate::params) struct Limits {
    pub clients: usize,
    /// How many actions may be staged at once.
    pub slots: usize,
    /// For each server, its limit in bytes.
    pub memory: Vec<u64>,
}

pub(super) struct Weight {
    pub spec: Spec,
    pub buffers: Vec<String>,
    pub rounds: Rounds,
    /// Unknown if the weight comes from a checkpoint.
    origin: Option<Origin>,
}

impl Weight {
    pub fn refuse(&self, operation: &'static str, message: String) -> Error {
        refusal(operation, format!("{:?}: {message}", self.spec.name))
    }
}

pub(super) struct Catalog {
    pub weights: Vec<Weight>,
    pub limits: Limits,
    ids: HashMap<String, WeightId>,
    used: Vec<u64>,
    registry: Registry,
    /// How much of a checkpoint's header is left, if there are checkpoints.
    header_room: Option<u64>,
}

impl Catalog {
    pub fn new(limits: Limits, registry: Registry, checkpoints: bool) -> Self {
        Self {
            weights: Vec::new(),
            ids: HashMap::new(),
            used: vec![0; limits.memory.len()],
            limits,
            registry,
            header_room: checkpoints.then_some(MAX_HEADER_BYTES),
        }
    }

    pub fn find(&self, name: &str) -> Result<WeightId> {
        self.ids.get(name).copied().ok_or_else(|| {
            let known: Vec<_> = self.weights.iter().take(8).map(|w| &w.spec.name).collect();
            let count = self.weights.len();
            let message = format!(
                "there is no weight {name:?}: call init first. The servers have {count}, \
                 starting with {known:?}"
            );
            refusal("find", message)
        })
    }

    pub fn get(&self, id: WeightId) -> Result<&Weight> {
        let unknown = || refusal("find", format!("there is no weight number {id}"));
        self.weights.get(id).ok_or_else(unknown)
    }

    /// Whether this very weight exists. Another by the same name is an error. With no `origin`, any
    /// first values will do.
    pub fn has(&self, spec: &Spec, origin: Option<Origin>) -> Result<bool> {
        let Some(first) = self.ids.get(&spec.name).map(|&id| &self.weights[id]) else {
            return Ok(false);
        };
        let layout = |spec: &Spec| {
            let kind = if spec.is_table { "a table" } else { "an array" };
            match spec.keyed {
                Some(fill) => format!(
                    "a keyed table of {} whose rows of {} start as {fill:?}",
                    spec.precision,
                    spec.width()
                ),
                None => format!("{kind} of {} with shape {:?}", spec.precision, spec.shape),
            }
        };
        let conflict = if layout(&first.spec) != layout(spec) {
            format!("as {}, not {}", layout(&first.spec), layout(spec))
        } else if first.spec.rule != spec.rule {
            format!("with {:?}, not {:?}", first.spec.rule, spec.rule)
        } else if first
            .origin
            .zip(origin)
            .is_some_and(|(first, own)| first != own)
        {
            "with other first values: seed the clients alike, call init on only one, or use set"
                .into()
        } else {
            return Ok(true);
        };
        Err(first.refuse("init", format!("it exists already, {conflict}")))
    }

    /// Checks that a new weight works, and fits in memory and in a checkpoint.
    pub fn admit(&self, spec: &Spec) -> Result<()> {
        let buffers = self.check(spec)?;
        if self
            .header_room
            .is_some_and(|room| header_bytes(spec, &buffers) > room)
        {
            let message = format!(
                "{:?}: a checkpoint has no room to describe another weight, in its header of \
             {}: use fewer weights or shorter names",
                spec.name,
                ByteSize(MAX_HEADER_BYTES).display().si()
            );
            return Err(refusal("init", message));
        }
        Ok(())
    }

    /// Checks that a weight works and fits in memory. Returns its buffers.
    fn check(&self, spec: &Spec) -> Result<Vec<String>> {
        let name: String = spec.name.chars().take(512).collect();
        let refuse = |message: &str| refusal("init", format!("{name:?}: {message}"));
        let checked = spec
            .check()
            .and_then(|()| spec.rule.check(self.limits.clients));
        checked.map_err(|message| refuse(&message))?;
        if self.weights.len() >= MAX_WEIGHTS || self.ids.contains_key(&spec.name) {
            return Err(refuse(&format!(
                "a job holds up to {MAX_WEIGHTS} weights, each once"
            )));
        }
        let buffers = self
            .registry
            .buffers(spec)
            .map_err(|e| refuse(e.message()))?;
        for (server, (&used, &limit)) in self.used.iter().zip(&self.limits.memory).enumerate() {
            let needed = self.bytes_on(server, spec, &buffers);
            if needed > limit - used {
                return Err(refuse(&format!(
                    "it needs {} on {}, which has {} left of its memory limit of {}",
                    ByteSize(needed),
                    describe(Role::Server, server, self.used.len()),
                    ByteSize(limit - used),
                    ByteSize(limit)
                )));
            }
        }
        Ok(buffers)
    }

    fn bytes_on(&self, server: usize, spec: &Spec, buffers: &[String]) -> u64 {
        spec.footprint(buffers, server, self.used.len(), self.limits.slots)
    }

    pub fn create(&mut self, spec: Spec, origin: Origin) -> Result<()> {
        let rounds = Rounds::new(spec.rule.mode, self.limits.clients, 0, 0);
        self.insert(spec, Some(origin), rounds)
    }

    pub fn restore(&mut self, saved: &Saved) -> Result<()> {
        let buffers = self.check(&saved.spec)?;
        if buffers != saved.buffers {
            let (name, stored) = (&saved.spec.name, &saved.buffers);
            let message = format!("{name:?} has the buffers {stored:?}, and needs {buffers:?}");
            return Err(refusal("init", message));
        }
        let mode = saved.spec.rule.mode;
        let rounds = Rounds::new(mode, self.limits.clients, saved.round, saved.steps);
        self.insert(saved.spec.clone(), None, rounds)
    }

    fn insert(&mut self, spec: Spec, origin: Option<Origin>, rounds: Rounds) -> Result<()> {
        let buffers = self.check(&spec)?;
        if let Some(room) = &mut self.header_room {
            *room = room.saturating_sub(header_bytes(&spec, &buffers));
        }
        for server in 0..self.used.len() {
            self.used[server] += self.bytes_on(server, &spec, &buffers);
        }
        self.ids.insert(spec.name.clone(), self.weights.len());
        self.weights.push(Weight {
            spec,
            buffers,
            rounds,
            origin,
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::params::{Fill, Precision, Sgd};

    #[test]
    fn a_weight_that_no_checkpoint_could_describe_is_refused() {
        let limits = Limits {
            clients: 1,
            slots: 1,
            memory: vec![u64::MAX],
        };
        let mut catalog = Catalog::new(limits, Registry::default(), true);
        catalog.header_room = Some(4000);
        let spec = |letter: &str| Spec {
            name: letter.repeat(512),
            precision: Precision::F32,
            shape: vec![1],
            is_table: false,
            rule: Sgd::new(0.1).into(),
            keyed: None,
        };
        catalog.admit(&spec("a")).unwrap();
        catalog
            .create(spec("a"), Origin::Fill(Fill::Zeros))
            .unwrap();
        let error = catalog.admit(&spec("b")).unwrap_err();
        assert!(error.message().contains("no room to describe"), "{error}");
    }
}
