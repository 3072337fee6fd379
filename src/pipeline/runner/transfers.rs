//! One step's transfers between stages, whether or not they are on the same rank.

use super::Pipeline;
use super::overlapped::Overlapped;
use super::tensor::Tensor;
use super::transport;
use crate::Result;
use std::collections::{HashMap, VecDeque, hash_map::Entry};

/// What a transfer carries. Both ends derive its tag from the plan.
#[derive(Clone, Copy)]
pub(super) enum Item {
    /// An edge's tag, and a micro-batch.
    Value(u32, usize),
    Gradient(u32, usize),
    /// A shared parameter's place in the plan, and a stage that borrows it.
    Parameter(usize, usize),
    ParameterGradient(usize, usize),
}

impl Item {
    fn tag(self) -> u64 {
        let (kind, major, minor) = match self {
            Self::Value(edge, micro_batch) => (0, edge as usize, micro_batch),
            Self::Gradient(edge, micro_batch) => (1, edge as usize, micro_batch),
            Self::Parameter(shared, borrower) => (2, shared, borrower),
            Self::ParameterGradient(shared, borrower) => (3, shared, borrower),
        };
        // The limits on stages and micro-batches keep `minor` within its 24 bits.
        kind << 56 | (major as u64) << 24 | minor as u64
    }
}

pub(super) struct Transfers<'a> {
    pipeline: &'a Pipeline,
    /// Between two stages of this rank.
    local: HashMap<u64, Option<Tensor>>,
    incoming: HashMap<u64, Overlapped<Option<Tensor>>>,
    outgoing: VecDeque<(Item, Overlapped<()>)>,
}

impl<'a> Transfers<'a> {
    pub fn new(pipeline: &'a Pipeline) -> Self {
        Self {
            pipeline,
            local: HashMap::new(),
            incoming: HashMap::new(),
            outgoing: VecDeque::new(),
        }
    }

    /// Queues `tensor` for stage `to`, and never waits.
    pub fn send(&mut self, item: Item, to: usize, tensor: Option<Tensor>) -> Result<()> {
        match self.pipeline.other_rank_of(to) {
            Some(rank) => {
                let task = transport::send(&self.pipeline.everyone, tensor, rank, item.tag())?;
                self.outgoing.push_back((item, task));
            }
            None => drop(self.local.insert(item.tag(), tensor)),
        }
        Ok(())
    }

    /// Lets `item` from stage `from` arrive in the background.
    pub fn expect(&mut self, item: Item, from: usize) -> Result<()> {
        if let Some(rank) = self.pipeline.other_rank_of(from)
            && let Entry::Vacant(entry) = self.incoming.entry(item.tag())
        {
            entry.insert(transport::receive(
                &self.pipeline.everyone,
                self.pipeline.spares.clone(),
                rank,
                item.tag(),
            )?);
        }
        Ok(())
    }

    pub async fn receive(&mut self, item: Item, from: usize) -> Result<Option<Tensor>> {
        self.expect(item, from)?;
        match self.incoming.remove(&item.tag()) {
            Some(task) => task.finish().await,
            None => Ok(self.local.remove(&item.tag()).flatten()),
        }
    }

    /// Collects the sends that have ended, and waits for the oldest ones while they are `due`.
    pub async fn settle(&mut self, due: impl Fn(Item) -> bool) -> Result<()> {
        while let Some((_, task)) = self
            .outgoing
            .pop_front_if(|(item, task)| task.is_finished() || due(*item))
        {
            task.finish().await?;
        }
        Ok(())
    }
}
