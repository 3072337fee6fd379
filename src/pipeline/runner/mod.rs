//! Runs a plan under a schedule, on a mesh.

mod average;
mod buffer;
mod failure;
mod overlapped;
mod stage;
mod step;
mod tensor;
mod transfers;
mod transport;
mod watchdog;
mod weights;

use super::{Edge, Placement, Plan, Schedule, invalid};
use crate::{Error, ErrorKind, Gang, GangOptions, Mesh, Result};
use failure::Unfinished;
use serde::{Deserialize, Serialize};
pub use stage::{MicroBatch, Stage, StageResult, Values};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Duration;
use step::Walk;
pub use tensor::Tensor;

const OPERATION: &str = "pipeline";

/// One rank's part in running a [`Plan`].
///
/// With P ranks in the mesh's pp gang, stage s runs on pp rank s mod P. The pipeline has gangs of
/// its own, so a failed stage leaves the mesh's root, dp and pp gangs working.
pub struct Pipeline {
    plan: Plan,
    /// The size of the pp gang.
    ranks: usize,
    placement: Placement,
    /// The ranks of the mesh's root, in the same order.
    everyone: Gang,
    replicas: Gang,
    /// The mesh's tp gang, in which this rank's counterparts may be waiting for it.
    shards: Gang,
    /// How long one call of a stage's method may take.
    patience: Duration,
    has_stepped: bool,
    spares: buffer::Spares,
}

/// What a step found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The mean loss over all samples of all replicas, if the last stage returned the plan's
    /// loss. Every rank gets it.
    pub loss: Option<f64>,
}

/// What a rank says before a step, so that all ranks refuse a bad one alike.
#[derive(Serialize, Deserialize)]
struct Intent {
    schedule: u64,
    samples: usize,
}

impl Pipeline {
    /// Every rank of the mesh calls this, with the same plan.
    pub async fn new(plan: &Plan, mesh: &Mesh) -> Result<Self> {
        let digests = mesh
            .root
            .all_gather_objects(&digest(&plan.to_json()))
            .await?;
        all_alike("plan", digests)?;
        plan.check()?;
        let (stages, ranks) = (plan.stages.len(), mesh.pp.size());
        if !stages.is_multiple_of(ranks) {
            let problem =
                format!("the plan's {stages} stages do not divide among {ranks} pp ranks");
            return Err(invalid(OPERATION, problem));
        }

        // A stuck stage must time out before the healthy ones that wait for it blame each other.
        // A stage waits for a forward and a backward pass of every other.
        let patience = mesh.root.timeout();
        let options = GangOptions::new().timeout(patience.saturating_mul(2 * stages.max(1) as u32));
        let everyone = copy_of(&mesh.root, options).await?;
        let replicas = copy_of(&mesh.dp, options).await?;
        Ok(Self {
            plan: plan.clone(),
            ranks,
            placement: Placement::new(everyone.size(), ranks, everyone.rank())?,
            shards: mesh.tp.clone(),
            everyone,
            replicas,
            patience,
            has_stepped: false,
            spares: Default::default(),
        })
    }

    /// Takes a batch of `samples` through the stages. Every rank calls this, with the same
    /// schedule. Replicas may have batches of different sizes.
    ///
    /// After a schedule that trains, each stage holds the gradients of the mean loss over all
    /// samples of all replicas, added to any that it held before. Applying them is up to you.
    ///
    /// If a stage fails or a rank dies, this and every later step names the stage on every rank.
    /// A forward or backward pass that outlasts the root gang's timeout counts as failed.
    pub async fn step<S: Stage + ?Sized>(
        &mut self,
        schedule: &Schedule,
        stage: &mut S,
        samples: usize,
    ) -> Result<StepReport> {
        let intent = Intent {
            schedule: digest(schedule),
            samples,
        };
        let intents = self.everyone.all_gather_objects(&intent).await;
        let mean = match intents {
            Ok(intents) => self.mean_samples(schedule, &intents)?,
            Err(error) => return Err(self.fail(error).await),
        };
        let is_first = !std::mem::replace(&mut self.has_stepped, true);

        // The walk outlives the failure: dropping its sends would tell the peers less.
        let mut walk = Walk::new(self, schedule, stage, samples, mean);
        let mut unfinished = Unfinished(Some(self));
        let result = walk.run(is_first).await;
        unfinished.0 = None;
        match result {
            Ok(report) => Ok(report),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// The replicas' mean number of samples, if the ranks agree on a step that can run.
    fn mean_samples(&self, schedule: &Schedule, intents: &[Intent]) -> Result<f64> {
        all_alike("schedule", intents.iter().map(|intent| intent.schedule))?;
        let (stages, ranks) = (schedule.stages(), schedule.actions().len());
        if (stages, ranks) != (self.plan.stages.len(), self.ranks) {
            return Err(invalid(
                OPERATION,
                format!(
                    "the schedule has {stages} stages on {ranks} ranks, but the pipeline has {} on {}",
                    self.plan.stages.len(),
                    self.ranks
                ),
            ));
        }
        for (rank, &Intent { samples, .. }) in intents.iter().enumerate() {
            let first = Placement::new(intents.len(), ranks, rank)?.peer(0)?;
            let (expected, count) = (intents[first].samples, schedule.micro_batches());
            let problem = if samples != expected {
                format!("but rank {first} of the same replica has {expected}")
            } else if samples < count {
                format!("too few for {count} micro-batches")
            } else {
                continue;
            };
            let problem = format!("rank {rank} has {samples} samples, {problem}");
            return Err(invalid(OPERATION, problem).blaming([rank]));
        }
        Ok(intents
            .iter()
            .map(|intent| intent.samples as f64)
            .sum::<f64>()
            / intents.len() as f64)
    }

    fn runs(&self, stage: usize) -> bool {
        stage % self.ranks == self.placement.stage()
    }

    /// The rank in this replica that runs `stage`, unless that is this one.
    fn other_rank_of(&self, stage: usize) -> Option<usize> {
        self.placement
            .peer(stage % self.ranks)
            .ok()
            .filter(|_| !self.runs(stage))
    }

    fn edges_to(&self, stage: usize) -> impl Iterator<Item = &Edge> {
        self.plan.edges.iter().filter(move |edge| edge.to == stage)
    }

    fn edges_from(&self, stage: usize) -> impl Iterator<Item = &Edge> {
        self.plan
            .edges
            .iter()
            .filter(move |edge| edge.from == stage)
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("placement", &self.placement)
            .finish_non_exhaustive()
    }
}

async fn copy_of(gang: &Gang, options: GangOptions) -> Result<Gang> {
    let copy = gang
        .create_gang_with(&Vec::from_iter(0..gang.size()), options)
        .await?;
    Ok(copy.expect("every rank is in the list"))
}

fn all_alike(what: &str, digests: impl IntoIterator<Item = u64>) -> Result<()> {
    let digests = Vec::from_iter(digests);
    let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) else {
        return Ok(());
    };
    let problem = format!("rank {rank} has another {what} than rank 0");
    Err(Error::new(ErrorKind::Mismatch, OPERATION, problem).blaming([rank]))
}

/// FNV-1a, since the standard library's hash may differ between two ranks' builds.
fn digest(value: &impl Hash) -> u64 {
    struct Fnv(u64);
    impl Hasher for Fnv {
        fn write(&mut self, bytes: &[u8]) {
            let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            self.0 = bytes.iter().fold(self.0, mix);
        }
        fn finish(&self) -> u64 {
            self.0
        }
    }
    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    value.hash(&mut hasher);
    hasher.finish()
}
