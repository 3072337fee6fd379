//! Which rank runs which stage.

use super::invalid;
use crate::Result;

/// One rank's place among the ranks of a pipelined job.
///
/// Each stage has a block of consecutive ranks, as in a mesh, where pp varies slowest.
///
/// ```
/// let place = rallier::pipeline::Placement::new(8, 2, 5)?;
/// assert_eq!((place.stage(), place.peer(0)?), (1, 1));
/// # rallier::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    rank: usize,
    stages: usize,
    width: usize,
}

impl Placement {
    /// The place of `rank` when `ranks` ranks run `stages` stages.
    pub fn new(ranks: usize, stages: usize, rank: usize) -> Result<Self> {
        let problem = if stages == 0 {
            format!("0 stages cannot be placed on {ranks} ranks; give at least 1")
        } else if !ranks.is_multiple_of(stages) {
            format!("{ranks} ranks do not divide into {stages} stages")
        } else if rank >= ranks {
            format!("there is no rank {rank} among {ranks} ranks")
        } else {
            let width = ranks / stages;
            return Ok(Self {
                rank,
                stages,
                width,
            });
        };
        Err(invalid("placement", problem))
    }

    /// The stage that this rank runs.
    pub fn stage(&self) -> usize {
        self.rank / self.width
    }

    /// The rank that has this rank's place in `stage`.
    pub fn peer(&self, stage: usize) -> Result<usize> {
        if stage >= self.stages {
            let problem = format!("there is no stage {stage} among {} stages", self.stages);
            return Err(invalid("placement", problem));
        }
        Ok(stage * self.width + self.rank % self.width)
    }
}
