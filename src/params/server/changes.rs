//! Which rows of a table's shard the latest rounds have changed.

use std::collections::VecDeque;

/// The most row numbers that a log keeps.
const MAX_LOGGED: usize = 1 << 20;

pub(super) struct ChangeLog {
    /// The rows of each of the latest rounds, oldest first.
    rounds: VecDeque<Vec<u64>>,
    /// A round costs one besides its rows. Past the `budget`, the whole shard is as cheap to send.
    cost: usize,
    budget: usize,
    /// Whether the open round began with other values than the shard has now.
    replaced: bool,
}

impl ChangeLog {
    pub fn new(rows: usize) -> Self {
        Self {
            rounds: VecDeque::new(),
            cost: 0,
            budget: rows.min(MAX_LOGGED),
            replaced: false,
        }
    }

    /// Notes that any row may have changed.
    pub fn replace_all(&mut self) {
        self.rounds.clear();
        (self.cost, self.replaced) = (0, true);
    }

    pub fn end_round(&mut self, rows: &[u64]) {
        if std::mem::take(&mut self.replaced) {
            return;
        }
        self.cost += 1 + rows.len();
        self.rounds.push_back(rows.to_vec());
        while self.cost > self.budget {
            self.cost -= 1 + self.rounds.pop_front().map_or(0, |rows| rows.len());
        }
    }

    /// The rows that may have changed since a read that was `rounds` ago, if that is known.
    pub fn since(&self, rounds: u64) -> Option<Vec<u64>> {
        let older = self.rounds.len().checked_sub(rounds.try_into().ok()?)?;
        let mut rows: Vec<_> = self.rounds.range(older..).flatten().copied().collect();
        rows.sort_unstable();
        rows.dedup();
        (!self.replaced).then_some(rows)
    }
}
