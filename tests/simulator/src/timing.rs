//! How long the production driver takes on simulated links, and how well the model chooses.

use rallier_core::{Algorithm, Collective, DataType, Driver, LinkCost, Operation, Transport};

use crate::network::{Conditions, Network};
use crate::symbolic::{Formula, Letters};
use crate::{Buffers, Case, Cluster};

/// 1 Gbit/s, and 20 µs for each message.
pub const LINK: LinkCost = LinkCost::new(20_000.0, 8.0, 0.0);
/// What a `Gang` gives its driver.
const SCRATCH: usize = 1 << 20;

/// A Sum of bytes, in which a rank's largest buffer has `bytes`, or a byte for each rank.
pub fn case(operation: Operation, size: usize, bytes: usize) -> Case {
    let mut case = Case {
        data_type: DataType::U8,
        ..Case::new(operation, size, bytes)
    };
    if case.has_blocks() {
        case.count = bytes.div_ceil(size);
    }
    case
}

/// The simulated nanoseconds of `case`, unless they are more than `deadline`.
pub fn time(cluster: &Cluster, case: &Case, deadline: u64) -> Option<u64> {
    let network = Network::new(
        cluster,
        Conditions {
            deadline,
            ..Conditions::IDEAL
        },
    );
    let run = network.run(|endpoint| {
        Box::pin(async move {
            let mut buffers = Buffers::zeroed(case, endpoint.rank());
            let mut driver = Driver::new(endpoint, vec![0; SCRATCH]);
            driver
                .run(buffers.call())
                .await
                .unwrap_or_else(|error| panic!("{error}: {case:?}"));
        })
    });
    run.time
}

/// The algorithm that the model chooses for `case`.
pub fn chosen(cluster: &Cluster, case: &Case) -> Algorithm {
    use rallier_core::testing::{Plan, Sizes};
    let shape = case.shape(0, &[None, None], cluster.hosts());
    let sizes = Sizes {
        element: 1,
        wide: 1,
        scratch: SCRATCH,
    };
    Plan::choose(&shape, sizes, &cluster.topology(), None, false)
        .expect("there is room")
        .algorithm
}

/// The default's time over that of the fastest algorithm, and that algorithm.
pub fn regret(cluster: &Cluster, case: &Case) -> (f64, Algorithm) {
    let default = time(cluster, case, u64::MAX).expect("it has no deadline");
    let mut best = (default, chosen(cluster, case));
    for &algorithm in case.operation.algorithms() {
        let skipped =
            algorithm == best.1 || algorithm == Algorithm::TwoLevel && cluster.hosts().is_none();
        let named = Case {
            algorithm: Some(algorithm),
            ..case.clone()
        };
        if !skipped && let Some(time) = time(cluster, &named, best.0 - 1) {
            best = (time, algorithm);
        }
    }
    (default as f64 / best.0 as f64, best.1)
}

/// The simulated and the stated nanoseconds of a broadcast over [`LINK`].
pub fn broadcast(algorithm: Algorithm, p: usize, m: usize) -> (f64, f64) {
    let (a, b) = (f64::from(LINK.per_message), f64::from(LINK.per_byte));
    let k = (((p - 2) * m) as f64 * b / a).sqrt().round().max(1.0) as usize;
    let formula = Formula::stated(algorithm, Operation::Broadcast).expect("it broadcasts");
    let case = Case {
        algorithm: Some(algorithm),
        ..case(Operation::Broadcast, p, m)
    };
    let simulated = time(&Cluster::uniform(p, LINK), &case, u64::MAX).expect("it has no deadline");
    (
        simulated as f64,
        formula.evaluate(Letters {
            p,
            k: k.min(m),
            m,
            a,
            b,
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasts_take_their_stated_time_within_5_percent() {
        for algorithm in [
            Algorithm::Naive,
            Algorithm::BinomialTree,
            Algorithm::LinearPipeline,
        ] {
            for size in [2, 3, 6, 16, 50] {
                for bytes in [8, 1000, 30_000, 1 << 18] {
                    let (simulated, stated) = broadcast(algorithm, size, bytes);
                    let error = simulated / stated - 1.0;
                    assert!(
                        error.abs() < 0.05,
                        "{algorithm}, {size} ranks, {bytes} bytes: {error}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_default_is_within_15_percent_of_the_best() {
        for &operation in Operation::ALL {
            for size in [2, 3, 5, 8, 13, 32] {
                for bytes in [8, 2048, 16_384, 1 << 17] {
                    let (cluster, case) =
                        (Cluster::uniform(size, LINK), case(operation, size, bytes));
                    let (ratio, best) = regret(&cluster, &case);
                    assert!(ratio < 1.15, "{best} is {ratio} times as fast on {case:?}");
                }
            }
        }
    }
}
