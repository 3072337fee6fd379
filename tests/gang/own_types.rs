//! Elements that are no numbers, and reductions of the program's own.

use crate::support::{Job, ranks};
use rallier::{ErrorKind, Gang, GangOptions, ReduceOp};

#[test]
fn any_plain_type_is_moved_and_counted_in_its_own_elements() {
    ranks(3, async |gang| {
        let (rank, point) = (gang.rank(), |rank: usize| [rank as f32, 0.5, -1.0]);
        let (own, mut all) = (vec![point(rank); rank], [[0.0; 3]; 3]);
        gang.all_gather_uneven(&mut all, &own, &[0, 1, 2])
            .await
            .unwrap();
        assert_eq!(all, [1, 2, 2].map(point));
        let mut list = [0, 1, 2].map(|count| vec![[0.0; 3]; count]);
        gang.all_gather_to_list(&mut list, &own).await.unwrap();
        assert_eq!(list.concat(), all);

        // Longer than a piece, and of an odd size.
        let mut pages = vec![[[rank as u8; 3]; 4096]; 30];
        gang.broadcast(&mut pages, 1).await.unwrap();
        assert!(pages == vec![[[1; 3]; 4096]; 30]);

        let (next, before) = ((rank + 1) % 3, (rank + 2) % 3);
        let received = gang
            .send_recv(&own, next, &mut all, before, 0)
            .await
            .unwrap();
        assert_eq!(all[..received.len], vec![point(before); before]);

        let error = gang
            .all_gather(&mut all[..2], &[point(0)])
            .await
            .unwrap_err();
        assert!(
            error.message().contains("has 2 elements, but needs 3"),
            "{error}"
        );
        assert_eq!(gang.all_sum(own.len()).await, Ok(3));
        assert_eq!(gang.all_sum(-1isize).await, Ok(-3));
    });
}

#[test]
fn types_of_one_size_are_told_apart() {
    Job::new(2).run_owned(async |gang| {
        gang.send(&[[1f32; 2]], gang.rank(), 0).await.unwrap();
        let error = gang.recv_any(&mut [[0u32; 2]], 0).await.unwrap_err();
        assert!(error.message().contains("another element type"), "{error}");
        gang.recv_any(&mut [[0f32; 2]], 0).await.unwrap();
        let outcome = match gang.rank() {
            0 => gang.all_gather_in_place(&mut [[0f32; 2]; 2]).await,
            _ => gang.all_gather_in_place(&mut [[0u32; 2]; 2]).await,
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.message().contains("their element types"), "{error}");
    });
}

/// The digits of a number and how many there are. Joining them does not commute.
fn join(left: &mut [u32; 3], right: &[u32; 3]) {
    *left = [
        left[0] * 10u32.pow(right[1]) + right[0],
        left[1] + right[1],
        left[2] ^ right[2],
    ];
}

#[test]
fn an_own_reduction_is_applied_in_rank_order() {
    for size in [1, 2, 3, 5] {
        ranks(size, async |gang| {
            let digits = (1..=size as u32).fold(0, |digits, digit| 10 * digits + digit);
            for count in [0, 1, 100_001] {
                let own = |index| [gang.rank() as u32 + 1, 1, index];
                let mut values = Vec::from_iter((0..count).map(own));
                gang.all_reduce_with(&mut values, join).await.unwrap();
                let wanted = |index| [digits, size as u32, index * (size as u32 % 2)];
                assert!(values.into_iter().eq((0..count).map(wanted)));
            }
        });
    }
}

#[test]
fn a_reproducible_gang_scans_and_folds_from_the_left() {
    ranks(4, async |gang| {
        let options = GangOptions::new().reproducible(true);
        let gang = gang.create_gang_with(&[0, 1, 2, 3], options).await;
        let (gang, given) = (gang.unwrap().unwrap(), [1e8f32, 3.0, 3.0, 3.0]);
        let (mut scanned, mut folded) = ([given[gang.rank()]], [given[gang.rank()]]);
        gang.scan(&mut scanned, ReduceOp::Sum).await.unwrap();
        let add = |left: &mut f32, right: &f32| *left += right;
        gang.all_reduce_with(&mut folded, add).await.unwrap();
        // Adding two of the threes first would show.
        assert_eq!((scanned, folded), ([1e8], [1e8]));
    });
}

#[test]
fn a_scan_of_means_is_refused() {
    let gang = Gang::fake(0, 2).unwrap();
    let error = rallier::block_on(gang.scan(&mut [1.0], ReduceOp::Mean)).unwrap_err();
    assert!(error.message().contains("a scan has no Mean"), "{error}");
}
