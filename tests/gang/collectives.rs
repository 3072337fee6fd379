use crate::support::ranks;
use rallier::{Algorithm, Call, Collective, Gang, Operation, Pending, ReduceOp};

/// Depends on rank and position, and sums exactly in any order.
fn value(rank: usize, index: usize) -> f32 {
    ((rank * 7919 + index * 31 + index / 251) % 2003) as f32 - 1001.0
}

fn values(rank: usize, range: std::ops::Range<usize>) -> Vec<f32> {
    range.map(|index| value(rank, index)).collect()
}

fn sums(size: usize, range: std::ops::Range<usize>) -> Vec<f32> {
    range
        .map(|index| (0..size).map(|rank| value(rank, index)).sum())
        .collect()
}

async fn check(gang: &Gang, operation: Operation, algorithm: Option<Algorithm>, count: usize) {
    let (rank, size) = (gang.rank(), gang.size());
    let root = count % size;
    let run = async |call: Pending<'_>| match algorithm {
        Some(algorithm) => call.algorithm(algorithm).await.unwrap(),
        None => call.await.unwrap(),
    };
    let (block, own) = (0..count, rank * count..(rank + 1) * count);
    let (mut one, mut all) = (values(rank, block.clone()), values(rank, 0..size * count));
    let from_each = |range: std::ops::Range<usize>| -> Vec<f32> {
        (0..size)
            .flat_map(|rank| values(rank, range.clone()))
            .collect()
    };
    let (got, wanted) = match operation {
        Operation::Barrier => return run(gang.barrier()).await,
        Operation::Broadcast => {
            run(gang.broadcast(&mut one, root)).await;
            (one, values(root, block))
        }
        Operation::Reduce => {
            run(gang.reduce(&mut one, ReduceOp::Sum, root)).await;
            (
                one,
                if rank == root {
                    sums(size, block)
                } else {
                    values(rank, block)
                },
            )
        }
        Operation::AllReduce => {
            run(gang.all_reduce(&mut one, ReduceOp::Sum)).await;
            (one, sums(size, block))
        }
        Operation::Gather => {
            let mut output = if rank == root { all } else { Vec::new() };
            run(gang.gather(&mut output, &one, root)).await;
            (
                output,
                if rank == root {
                    from_each(block)
                } else {
                    Vec::new()
                },
            )
        }
        Operation::Scatter => {
            run(gang.scatter(&mut one, if rank == root { &all } else { &[] }, root)).await;
            (one, values(root, own))
        }
        Operation::AllGather => {
            let mut in_place = all.clone();
            in_place[own].copy_from_slice(&one);
            run(gang.all_gather(&mut all, &one)).await;
            run(gang.all_gather_in_place(&mut in_place)).await;
            assert!(in_place == all);
            (all, from_each(block))
        }
        Operation::ReduceScatter => {
            run(gang.reduce_scatter(&mut one, &all, ReduceOp::Sum)).await;
            let mut in_place = all.clone();
            run(gang.reduce_scatter_in_place(&mut in_place, ReduceOp::Sum)).await;
            all[own.clone()].copy_from_slice(&one);
            assert!(in_place == all);
            (one, sums(size, own))
        }
        Operation::AllToAll => {
            let mut output = vec![f32::NAN; all.len()];
            run(gang.all_to_all(&mut output, &all)).await;
            (output, from_each(own))
        }
        Operation::Scan => {
            run(gang.scan(&mut one, ReduceOp::Sum)).await;
            (one, sums(rank + 1, block))
        }
        Operation::ExclusiveScan => {
            run(gang.exclusive_scan(&mut one, ReduceOp::Sum)).await;
            (one, sums(rank, block))
        }
        Operation::AllReduceWith => {
            let call = Call::all_reduce_with(&mut one, &|left, right| *left += right);
            let call = algorithm.into_iter().fold(call, Call::algorithm);
            gang.clone().run(call).await.unwrap();
            (one, sums(size, block))
        }
        other => panic!("{other} has no test"),
    };
    assert!(got == wanted, "{operation} by {algorithm:?} of {count}");
}

#[test]
fn every_algorithm_of_every_operation_gives_the_reference() {
    for size in [1, 2, 3, 4, 5] {
        ranks(size, async |gang| {
            for &operation in Operation::ALL {
                let named = operation.algorithms().iter().copied().map(Some);
                for algorithm in named.chain([None]) {
                    for count in [0, 1, 7, 1030] {
                        check(gang, operation, algorithm, count).await;
                    }
                }
            }
        });
    }
}

#[test]
fn buffers_longer_than_a_link_holds_give_the_reference() {
    ranks(3, async |gang| {
        for &operation in Operation::ALL {
            check(gang, operation, None, 200_003).await;
        }
    });
}
