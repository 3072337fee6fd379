use crate::support::{Job, ranks};
use rallier::{Algorithm, Error, ErrorKind, Gang, Operation, Pending, ReduceOp};

/// What rank `from` has for rank `to`.
fn block(from: usize, to: usize, count: usize) -> Vec<i32> {
    let first = (from * 1_000_000 + to * 100_000) as i32;
    (first..first + count as i32).collect()
}

fn joined(size: usize, block: impl Fn(usize) -> Vec<i32>) -> Vec<i32> {
    Vec::from_iter((0..size).map(block)).concat()
}

/// False if the algorithm needs equal blocks.
async fn run(call: Pending<'_>, algorithm: Option<Algorithm>) -> bool {
    let Some(algorithm) = algorithm else {
        call.await.unwrap();
        return true;
    };
    let outcome = call.algorithm(algorithm).await;
    let refused =
        |error: &Error| assert!(error.message().contains("needs equal blocks"), "{error}");
    outcome.inspect_err(refused).is_ok()
}

fn choices(operation: Operation) -> impl Iterator<Item = Option<Algorithm>> {
    let named = operation.algorithms().iter().copied();
    named.map(Some).chain([None])
}

async fn check(gang: &Gang, counts: &[usize]) {
    let (rank, size, own) = (gang.rank(), gang.size(), counts[gang.rank()]);
    let (input, all) = (
        block(rank, 0, own),
        joined(size, |r| block(r, 0, counts[r])),
    );
    for algorithm in choices(Operation::AllGather) {
        let mut output = vec![-1; all.len()];
        let ran = run(
            gang.all_gather_uneven(&mut output, &input, counts),
            algorithm,
        )
        .await;
        assert!(!ran || output == all, "{algorithm:?} {counts:?}");
    }
    let mut list = Vec::from_iter(counts.iter().map(|&count| vec![-1; count]));
    gang.all_gather_to_list(&mut list, &input).await.unwrap();
    assert!(list.concat() == all);

    for (algorithm, root) in choices(Operation::Gather).zip((0..size).cycle()) {
        let mut output = vec![-1; if rank == root { all.len() } else { 0 }];
        let ran = run(
            gang.gather_uneven(&mut output, &input, counts, root),
            algorithm,
        )
        .await;
        assert!(!ran || rank != root || output == all, "{counts:?}");
        let mut part = vec![-1; own];
        let ran = run(
            gang.scatter_uneven(&mut part, &output, counts, root),
            algorithm,
        )
        .await;
        assert!(!ran || part == input, "{counts:?}");
    }

    let input = joined(size, |to| block(rank, to, counts[to]));
    for algorithm in choices(Operation::ReduceScatter) {
        let mut output = vec![-1; own];
        let call = gang.reduce_scatter_uneven(&mut output, &input, counts, ReduceOp::Max);
        let ran = run(call, algorithm).await;
        assert!(
            !ran || output == block(size - 1, rank, own),
            "{algorithm:?} {counts:?}"
        );
    }

    let count = |from: usize, to: usize| counts[(from + 2 * to) % size];
    let sent = Vec::from_iter((0..size).map(|to| count(rank, to)));
    let arriving = Vec::from_iter((0..size).map(|from| count(from, rank)));
    let input = joined(size, |to| block(rank, to, sent[to]));
    let wanted = joined(size, |from| block(from, rank, arriving[from]));
    for algorithm in choices(Operation::AllToAll) {
        let mut output = vec![-1; wanted.len()];
        let call = gang.all_to_all_uneven(&mut output, &arriving, &input, &sent);
        let ran = run(call, algorithm).await;
        assert!(!ran || output == wanted, "{algorithm:?} {counts:?}");
    }
}

#[test]
fn uneven_blocks_give_the_reference() {
    for size in [1, 4] {
        ranks(size, async |gang| {
            for counts in [[0; 4], [3, 0, 1, 700], [0, 270_001, 5, 0]] {
                check(gang, &counts[..size]).await;
            }
        });
    }
}

#[test]
fn counts_that_do_not_fit_the_buffers_are_refused() {
    ranks(2, async |gang| {
        let (mut output, sum) = ([0; 4], ReduceOp::Sum);
        for (outcome, said) in [
            (
                gang.all_gather_uneven(&mut output, &[1; 2], &[4]).await,
                "1 counts",
            ),
            (
                gang.all_gather_uneven(&mut output, &[1; 3], &[2, 2]).await,
                "rank's count",
            ),
            (
                gang.reduce_scatter_uneven(&mut output, &[1], &[usize::MAX, 2], sum)
                    .await,
                "sum of its counts",
            ),
            (
                gang.all_to_all_uneven(&mut output, &[2, 2], &[1; 2], &[1, 1])
                    .await,
                "sends itself 1",
            ),
            (
                gang.all_gather_to_list(&mut [[0; 2]; 3], &[1; 2]).await,
                "must be 2 of them",
            ),
            (
                gang.all_gather_to_list(&mut [[0; 2]; 2], &[1]).await,
                "input's length, 1",
            ),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains(said), "{error}");
        }
    });
}

#[test]
fn counts_on_which_ranks_disagree_are_a_mismatch() {
    for operation in [Operation::AllGather, Operation::AllToAll] {
        Job::new(2).run_owned(async |gang| {
            let (counts, mut output) = ([[1, 2], [2, 1]][gang.rank()], [0; 3]);
            let outcome = match operation {
                Operation::AllGather => gang.all_gather_uneven(&mut output, &[7], &counts),
                _ => gang.all_to_all_uneven(&mut output, &counts, &[7; 2], &[1, 1]),
            };
            assert_eq!(outcome.await.unwrap_err().kind(), ErrorKind::Mismatch);
        });
    }
}
