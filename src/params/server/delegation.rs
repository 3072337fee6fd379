//! The rounds of the tables that the ledger has delegated to their holders.
//!
//! A push is held whole until its round has one from every member. So all holders add the same pushes
//! in the same order, whenever they get them, and a recall finds the same ones left over on each.

use super::staging::Staged;
use crate::params::protocol::{Part, WeightId};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The pushes of one round, by client.
pub(super) type Held = BTreeMap<usize, (Part, Staged)>;

#[derive(Default)]
pub(super) struct Delegations {
    tables: HashMap<WeightId, Round>,
    /// What the last recall has left, until the ledger adopts it.
    left_over: HashMap<WeightId, Held>,
}

struct Round {
    members: BTreeSet<usize>,
    held: Held,
}

impl Delegations {
    pub fn begin(&mut self, table: WeightId, members: Vec<usize>) {
        let (members, held) = (members.into_iter().collect(), Held::new());
        self.tables.insert(table, Round { members, held });
    }

    /// Whether `client` has a push in the open round, unless `table` is not delegated.
    pub fn has_pushed(&self, table: WeightId, client: usize) -> Option<bool> {
        Some(self.tables.get(&table)?.held.contains_key(&client))
    }

    /// Whether `part` can join its round, beside the `staged` parts of other clients. The ledger
    /// deals with any other, such as one with another learning rate.
    pub fn takes<'a>(
        &'a self,
        client: usize,
        part: &Part,
        staged: impl Iterator<Item = &'a Part>,
    ) -> bool {
        let Some(Round { members, held }) = self.tables.get(&part.weight) else {
            return false;
        };
        let others = held.values().map(|(other, _)| other).chain(staged);
        let mut rates = (others.filter(|other| other.weight == part.weight))
            .filter_map(|other| other.learning_rate);
        members.contains(&client)
            && !held.contains_key(&client)
            && (part.learning_rate).is_none_or(|own| rates.all(|rate| rate == own))
    }

    /// Gives the pushes of the round, if this one completes it.
    pub fn hold(&mut self, client: usize, part: Part, staged: Staged) -> Option<Held> {
        let Round { members, held } = self.tables.get_mut(&part.weight)?;
        held.insert(client, (part, staged));
        (held.len() == members.len()).then(|| std::mem::take(held))
    }

    pub fn end_all(&mut self) {
        let rounds = self.tables.drain();
        self.left_over = rounds.map(|(table, round)| (table, round.held)).collect();
    }

    pub fn take_left_over(&mut self, table: WeightId, client: usize) -> Option<(Part, Staged)> {
        self.left_over.get_mut(&table)?.remove(&client)
    }
}
