//! Runs every rank's steps on terms, over links that hold nothing.
//!
//! A message moves only while its sender and its receiver are both at the steps that name it, and
//! no send runs ahead. Whatever finishes here also finishes over real links, which only allow more.

use rallier_core::Operation;
use rallier_core::testing::{Sizes, Source, Step};

use super::clock::{Clock, Cost};
use super::memory::Memory;
use super::term::{Algebra, Term};
use super::{Verdict, ensure};
use crate::{Case, Cluster};

/// What a correct run took.
#[derive(Debug)]
pub struct Report {
    /// The longest path.
    pub cost: Cost,
    /// The elements that each host sent to other hosts.
    pub exported: Vec<usize>,
    /// The elements that each host got from other hosts.
    pub imported: Vec<usize>,
}

struct Rank {
    memory: Memory,
    clock: Clock,
    /// How many steps have begun, and what is left of the last.
    begun: usize,
    left: Step,
    /// The message on offer, as it was when its step began.
    payload: Vec<Term>,
    arrival: Cost,
    /// In a barrier, the ranks that this one knows to have entered, and those its message names.
    heard: Vec<bool>,
    tells: Option<Vec<bool>>,
}

struct Machine<'a, F> {
    cluster: &'a Cluster,
    step: F,
    ranks: Vec<Rank>,
    report: Report,
}

/// Checks the schedule whose step `index` at `rank` is `step(rank, index)`, until that is `None`.
pub fn check_steps(
    case: &Case,
    cluster: &Cluster,
    sizes: Sizes,
    step: impl Fn(usize, usize) -> Option<Step>,
) -> Verdict<Report> {
    let algebra = Algebra::new(case.size, !case.operation.is_scan());
    let entrants = if case.operation == Operation::Barrier {
        case.size
    } else {
        0
    };
    let start = |rank| Rank {
        memory: Memory::new(case, rank, algebra, sizes),
        clock: Clock::default(),
        begun: 0,
        left: Step::default(),
        payload: Vec::new(),
        arrival: Cost::default(),
        heard: (0..entrants).map(|other| other == rank).collect(),
        tells: None,
    };
    let none = vec![0; cluster.hosts().map_or(case.size, |hosts| hosts.count())];
    let report = Report {
        cost: Cost::default(),
        exported: none.clone(),
        imported: none,
    };
    let mut machine = Machine {
        cluster,
        step,
        ranks: (0..case.size).map(start).collect(),
        report,
    };
    machine.run()?;
    machine.finish(case)
}

impl<F: Fn(usize, usize) -> Option<Step>> Machine<'_, F> {
    fn run(&mut self) -> Verdict {
        let mut changed: Vec<usize> = (0..self.ranks.len()).collect();
        while let Some(rank) = changed.pop() {
            self.advance(rank)
                .map_err(|problem| self.locate(rank, problem))?;
            for from in [Some(rank), self.awaited(rank)].into_iter().flatten() {
                if let Some(to) = self.receiver(from).filter(|&to| self.can_land(to)) {
                    self.deliver(from, to)
                        .map_err(|problem| self.locate(to, problem))?;
                    changed.extend([from, to]);
                }
            }
        }
        match self
            .ranks
            .iter()
            .position(|rank| rank.left != Step::default())
        {
            Some(rank) => Err(self.locate(rank, "it waits for ever".into())),
            None => Ok(()),
        }
    }

    fn locate(&self, rank: usize, problem: String) -> String {
        let index = self.ranks[rank].begun - 1;
        format!(
            "step {index} of rank {rank}: {problem}: {:?}",
            (self.step)(rank, index)
        )
    }

    /// Takes the steps of rank `me` until one needs a peer.
    fn advance(&mut self, me: usize) -> Verdict {
        let size = self.ranks.len();
        let rank = &mut self.ranks[me];
        while rank.left == Step::default() {
            let index = rank.begun;
            let Some(step) = (self.step)(me, index) else {
                break;
            };
            (rank.begun, rank.left) = (index + 1, step);
            rank.clock.begin_step();
            rank.memory.admit(&step)?;
            if let Some(send) = step.send {
                ensure!(send.to < size && send.to != me, "it sends to no peer");
                let earliest = index.saturating_sub(send.lead);
                rank.payload.clear();
                for offset in 0..send.from.len {
                    let term = rank.memory.read(send.from, offset)?;
                    ensure!(
                        term.written as usize <= earliest,
                        "its send runs ahead of its data"
                    );
                    rank.payload.push(term);
                }
                rank.arrival = rank.clock.send(send.from.len, earliest);
                rank.tells = (send.lead == 0).then(|| rank.heard.clone());
            }
            match step.work.map(|work| (work, work.source)) {
                Some((_, Source::Peer(peer))) => {
                    ensure!(peer < size && peer != me, "it receives from no peer");
                }
                Some((work, Source::Local(_))) => {
                    rank.memory.work(&work, &[], index)?;
                    rank.left.work = None;
                }
                None => {}
            }
        }
        Ok(())
    }

    fn awaited(&self, rank: usize) -> Option<usize> {
        match self.ranks[rank].left.work?.source {
            Source::Peer(peer) => Some(peer),
            Source::Local(_) => None,
        }
    }

    /// The rank that waits for the message that `from` offers.
    fn receiver(&self, from: usize) -> Option<usize> {
        let to = self.ranks[from].left.send?.to;
        (self.awaited(to) == Some(from)).then_some(to)
    }

    /// A message that overwrites what its receiver is sending moves only as that send moves. A
    /// cycle of such messages moves together, a byte at a time.
    fn can_land(&self, first: usize) -> bool {
        let mut rank = first;
        loop {
            let Step {
                send: Some(send),
                work: Some(work),
            } = self.ranks[rank].left
            else {
                return true;
            };
            match self.receiver(rank) {
                _ if send.from != work.into => return true,
                Some(next) if next == first => return true,
                Some(next) => rank = next,
                None => return false,
            }
        }
    }

    fn deliver(&mut self, from: usize, to: usize) -> Verdict {
        let [sender, receiver] = self
            .ranks
            .get_disjoint_mut([from, to])
            .expect("they differ");
        let work = receiver.left.work.take().expect("it waits");
        sender.left.send = None;
        receiver
            .memory
            .work(&work, &sender.payload, receiver.begun - 1)?;
        receiver.clock.receive(work.into.len, sender.arrival);
        // A send that may run ahead vouches for its own rank alone.
        if let Some(heard) = receiver.heard.get_mut(from) {
            *heard = true;
        }
        for (heard, told) in receiver
            .heard
            .iter_mut()
            .zip(sender.tells.as_deref().unwrap_or(&[]))
        {
            *heard |= told;
        }
        let (from, to) = (self.cluster.host_of(from), self.cluster.host_of(to));
        if from != to {
            self.report.exported[from] += work.into.len;
            self.report.imported[to] += work.into.len;
        }
        Ok(())
    }

    fn finish(mut self, case: &Case) -> Verdict<Report> {
        for (me, rank) in self.ranks.iter().enumerate() {
            rank.memory.verify(&case.origins(me))?;
            ensure!(
                !rank.heard.contains(&false),
                "rank {me} can leave before all have entered"
            );
            let mut pairs = rank.memory.output.iter().zip(&self.ranks[0].memory.output);
            ensure!(
                !matches!(
                    case.operation,
                    Operation::AllReduce | Operation::AllReduceWith
                ) || pairs.all(|(a, b)| a.order == b.order),
                "ranks 0 and {me} reduce in different orders, so their bits may differ"
            );
            self.report.cost = self.report.cost.max(rank.clock.now);
        }
        Ok(self.report)
    }
}
