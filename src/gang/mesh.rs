//! Gangs for data, tensor and pipeline parallelism.

use super::{Gang, GangOptions, invalid};
use crate::Result;
use crate::engine::Turn;
use rallier_core::fingerprint::mix;

/// This rank's gangs in a grid of pipeline stages × data replicas × tensor shards.
///
/// The tensor index varies fastest and the pipeline stage slowest. So with eight ranks, `tp` = 2
/// and `pp` = 1, the tp gangs are \[0,1\] \[2,3\] \[4,5\] \[6,7\], and the dp gangs are
/// \[0,2,4,6\] \[1,3,5,7\].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mesh {
    /// Every rank.
    pub root: Gang,
    /// The replicas of this rank's shard of its stage.
    pub dp: Gang,
    /// The shards of this rank's stage in its replica.
    pub tp: Gang,
    /// This rank's counterpart in every stage. Its rank here is its stage.
    pub pp: Gang,
}

/// A data-parallel gang, split for hybrid sharding.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HybridGangs {
    /// Consecutive ranks, which shard one copy of the model between them.
    pub sharded: Gang,
    /// The ranks that hold the same shard.
    pub replicated: Gang,
}

/// Lays `root` out as a [`Mesh`] with `tp` tensor shards and `pp` pipeline stages. Every member
/// calls it with the same sizes, whose product must divide the size of `root`.
pub fn setup_parallel_gangs(
    root: &Gang,
    tp: usize,
    pp: usize,
) -> impl Future<Output = Result<Mesh>> + Send + '_ {
    let mut turn = Turn::take(root.engine(), "setup_parallel_gangs");
    async move {
        let outcome = async {
            let what = format!("tp × pp = {tp} × {pp} = {}", tp.saturating_mul(pp));
            let dp = quotient(&mut turn, root, tp.saturating_mul(pp), &what).await?;
            Ok(Mesh {
                root: root.clone(),
                dp: axis(&mut turn, root, tp, dp).await?,
                tp: axis(&mut turn, root, 1, tp).await?,
                pp: axis(&mut turn, root, tp * dp, pp).await?,
            })
        };
        let outcome = outcome.await;
        turn.finish(outcome)
    }
}

/// A mesh of [fake](Gang::fake) gangs of one rank each, for running parallel code alone. For a
/// larger one, pass a fake gang to [`setup_parallel_gangs`].
pub fn fake_gangs() -> Mesh {
    let alone = || Gang::emulate(0, 1);
    Mesh {
        root: alone(),
        dp: alone(),
        tp: alone(),
        pp: alone(),
    }
}

impl Mesh {
    /// Splits the dp gang into shards of `shard_size` ranks. With eight ranks in shards of four,
    /// the sharded gangs are \[0..3\] \[4..7\], and the replicated ones \[0,4\] … \[3,7\].
    pub fn hybrid(
        &self,
        shard_size: usize,
    ) -> impl Future<Output = Result<HybridGangs>> + Send + '_ {
        let (dp, mut turn) = (&self.dp, Turn::take(self.dp.engine(), "hybrid"));
        async move {
            let outcome = async {
                let what = format!("the shard size {shard_size}");
                let replicas = quotient(&mut turn, dp, shard_size, &what).await?;
                Ok(HybridGangs {
                    sharded: axis(&mut turn, dp, 1, shard_size).await?,
                    replicated: axis(&mut turn, dp, shard_size, replicas).await?,
                })
            };
            let outcome = outcome.await;
            turn.finish(outcome)
        }
    }
}

async fn quotient(turn: &mut Turn<'_>, gang: &Gang, divisor: usize, what: &str) -> Result<usize> {
    turn.first().await?;
    match gang.size().checked_rem(divisor) {
        Some(0) => Ok(gang.size() / divisor),
        _ => Err(invalid(
            turn.operation,
            format!("{what} does not divide the {} ranks", gang.size()),
        )),
    }
}

/// This rank's gang of `length` ranks that lie `stride` apart.
async fn axis(turn: &mut Turn<'_>, gang: &Gang, stride: usize, length: usize) -> Result<Gang> {
    let first = gang.rank() - gang.rank() / stride % length * stride;
    let ranks: Vec<_> = (0..length).map(|index| first + index * stride).collect();
    let agreed = mix(mix(0, stride as u64), length as u64);
    let own = gang
        .make_child(turn, &ranks, GangOptions::new(), agreed)
        .await?;
    own.ok_or_else(|| invalid(turn.operation, "this rank lies on no axis"))
}
