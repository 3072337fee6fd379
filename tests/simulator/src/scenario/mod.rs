//! A few calls over awkward links, perhaps with something wrong, and the judgement of the result.

mod generate;
mod own_transport;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use rallier_core::{Collective, Driver, Error, Operation, ReduceOp, Transport};

use crate::network::{Conditions, Fault, Network, Run};
use crate::symbolic::{Verdict, ensure};
use crate::{Buffers, Case, Cluster, Layout};

/// The kinds of scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Nothing goes wrong.
    None,
    /// A link is cut, or a rank is dropped or frozen.
    Fault,
    /// One rank makes another call, skips one, or has another scratch size.
    Mismatch,
}

/// What one rank does.
#[derive(Clone, Debug)]
pub struct Program {
    /// The bytes of its driver's scratch space.
    pub scratch: usize,
    /// Its calls, in order.
    pub calls: Vec<Case>,
}

/// All that decides a run.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Scenario {
    pub cluster: Cluster,
    pub conditions: Conditions,
    pub program: Program,
    /// A rank that does something else.
    pub odd: Option<(usize, Program)>,
}

/// How one call ended: the driver's error, or whether the output was right.
pub type Ending = Result<Verdict, Error>;

/// How a scenario that passed went.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// What the network saw.
    pub run: Run,
    /// Each rank's calls that ended.
    pub endings: Vec<Vec<Ending>>,
}

impl Scenario {
    fn program(&self, rank: usize) -> &Program {
        self.odd
            .as_ref()
            .filter(|(odd, _)| *odd == rank)
            .map_or(&self.program, |(_, program)| program)
    }

    /// Makes one rank's calls, also after one has failed, and notes how each ends.
    pub async fn play(&self, transport: impl Transport, endings: &RefCell<Vec<Ending>>) {
        let rank = transport.rank();
        let Program { scratch, calls } = self.program(rank);
        // The scratch starts at an odd address, and holds rubbish.
        let mut scratch = vec![0xA5; scratch + 1];
        let mut driver = Driver::new(transport, &mut scratch[1..]);
        for case in calls {
            let mut buffers = Buffers::new(case, rank);
            let result = driver.run(buffers.call()).await;
            endings.borrow_mut().push(result.map(|()| buffers.verify()));
        }
    }

    /// Runs the scenario on the simulated network, and judges it.
    pub fn simulate(&self) -> Verdict<Outcome> {
        let endings = vec![RefCell::new(Vec::new()); self.cluster.size];
        let network = Network::new(&self.cluster, self.conditions);
        let run = network.run(|endpoint| {
            let endings = &endings[endpoint.rank()];
            Box::pin(self.play(endpoint, endings))
        });
        let endings: Vec<_> = endings.into_iter().map(RefCell::into_inner).collect();
        self.judge(&endings)?;
        // At this level only a timeout ends a wait for a frozen rank or for one in another call.
        let may_stall =
            self.odd.is_some() || matches!(self.conditions.fault, Some((Fault::Frozen(_), _)));
        ensure!(
            may_stall || run.timeouts == 0,
            "the ranks wait on each other: {endings:?}"
        );
        ensure!(
            self.is_troubled() || run.unread == 0,
            "{} bytes were never read",
            run.unread
        );
        Ok(Outcome { run, endings })
    }

    fn is_troubled(&self) -> bool {
        self.odd.is_some() || self.conditions.fault.is_some()
    }

    /// Checks what [`play`](Self::play) noted at every rank.
    pub fn judge(&self, endings: &[Vec<Ending>]) -> Verdict {
        // A call that is refused takes no place in the order.
        let placed = |rank: usize| {
            let calls = self.program(rank).calls.iter().zip(&endings[rank]);
            calls.filter(|(_, ending)| !matches!(ending, Err(Error::Invalid(_))))
        };
        for (rank, own) in endings.iter().enumerate() {
            let mut failed = false;
            for (case, ending) in self.program(rank).calls.iter().zip(own) {
                let allowed = match ending {
                    Err(Error::Poisoned) => failed,
                    _ if failed => false,
                    Ok(verdict) => verdict.is_ok(),
                    Err(Error::Invalid(_)) => case.algorithm.is_some(),
                    Err(Error::Mismatch(_)) => self.odd.is_some(),
                    Err(_) => self.is_troubled(),
                };
                ensure!(allowed, "rank {rank} ends {case:?} with {ending:?}");
                failed |= !matches!(ending, Ok(_) | Err(Error::Invalid(_)));
            }
            let finished = own.len() == self.program(rank).calls.len();
            ensure!(
                finished || self.conditions.fault.is_some(),
                "rank {rank} did not finish"
            );
        }
        let Some((odd, _)) = self.odd else {
            return Ok(());
        };
        for (rank, other) in (0..endings.len()).flat_map(|each| [(each, odd), (odd, each)]) {
            let (mut theirs, mut agreed) = (placed(other), true);
            for (case, ending) in placed(rank) {
                agreed &= theirs
                    .next()
                    .is_some_and(|(theirs, _)| agree(case, theirs, rank));
                ensure!(
                    agreed || ending.is_err() || !case.needs(rank, other),
                    "rank {rank} finishes {case:?}, though rank {other} has made other calls"
                );
            }
        }
        Ok(())
    }
}

/// Whether two calls ask for the same result at `rank`. Their algorithms may differ.
fn agree(a: &Case, b: &Case, rank: usize) -> bool {
    let meaning = |case: &Case| {
        let Case {
            operation,
            data_type,
            op,
            ..
        } = *case;
        let order_matters = data_type.is_float() && !matches!(op, ReduceOp::Min | ReduceOp::Max);
        let [received, sent] = case.counts(rank);
        (
            operation,
            operation.has_root().then_some(case.root),
            (operation != Operation::Barrier).then_some((!case.records).then_some(data_type)),
            operation
                .reduces()
                .then_some((op, order_matters && case.reproducible)),
            (!matches!(case.layout, Layout::Uneven(_))).then_some(case.count),
            received.or(sent),
        )
    };
    meaning(a) == meaning(b)
}
