//! One step's transfers between stages, whether or not they are on the same rank.

use super::Pipeline;
use super::tensor::Tensor;
use crate::Result;
use async_executor::Task;
use std::collections::{HashMap, VecDeque};

/// What a transfer carries. Both ends derive its tag from the plan.
#[derive(Clone, Copy)]
pub(super) enum Parcel {
    /// An edge's tag, and a micro-batch.
    Value(u32, usize),
    Gradient(u32, usize),
    /// A shared parameter's place in the plan, and a stage that borrows it.
    Parameter(usize, usize),
    ParameterGradient(usize, usize),
}

impl Parcel {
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

pub(super) struct Mail<'a> {
    pipeline: &'a Pipeline,
    /// Between two stages of this rank.
    local: HashMap<u64, Option<Tensor>>,
    incoming: HashMap<u64, Task<Result<Option<Tensor>>>>,
    outgoing: VecDeque<(Parcel, Task<Result<()>>)>,
}

impl<'a> Mail<'a> {
    pub fn new(pipeline: &'a Pipeline) -> Self {
        Self {
            pipeline,
            local: HashMap::new(),
            incoming: HashMap::new(),
            outgoing: VecDeque::new(),
        }
    }

    /// Queues `tensor` for stage `to`, and never waits.
    pub fn send(&mut self, parcel: Parcel, to: usize, tensor: Option<Tensor>) {
        match self.pipeline.other_rank_of(to) {
            Some(rank) => {
                let task = self.pipeline.courier.send(tensor, rank, parcel.tag());
                self.outgoing.push_back((parcel, task));
            }
            None => drop(self.local.insert(parcel.tag(), tensor)),
        }
    }

    /// Lets `parcel` from stage `from` arrive in the background.
    pub fn expect(&mut self, parcel: Parcel, from: usize) {
        if let Some(rank) = self.pipeline.other_rank_of(from) {
            let receive = || self.pipeline.courier.receive(rank, parcel.tag());
            self.incoming.entry(parcel.tag()).or_insert_with(receive);
        }
    }

    pub async fn receive(&mut self, parcel: Parcel, from: usize) -> Result<Option<Tensor>> {
        self.expect(parcel, from);
        match self.incoming.remove(&parcel.tag()) {
            Some(task) => task.await,
            None => Ok(self.local.remove(&parcel.tag()).flatten()),
        }
    }

    /// Collects the sends that have ended, and waits for the oldest ones while they are `due`.
    pub async fn settle(&mut self, due: impl Fn(Parcel) -> bool) -> Result<()> {
        while let Some((_, task)) = self
            .outgoing
            .pop_front_if(|(parcel, task)| task.is_finished() || due(*parcel))
        {
            task.await?;
        }
        Ok(())
    }
}
