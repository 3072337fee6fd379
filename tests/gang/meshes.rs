use crate::subgangs::has_members;
use crate::support::{Job, ranks};
use rallier::{ErrorKind, Gang, setup_parallel_gangs};

/// Checks that `gang` is the one of `groups` that holds this process.
async fn is_among<const N: usize>(gang: &Gang, groups: &[[usize; N]]) {
    let own = gang.job_ranks()[gang.rank()];
    let group = groups.iter().find(|group| group.contains(&own));
    has_members(gang, group.unwrap()).await;
}

#[test]
fn tp_varies_fastest_pp_slowest_and_dp_splits_into_shards() {
    ranks(8, async |root| {
        let alone = [0, 1, 2, 3, 4, 5, 6, 7].map(|rank| [rank]);
        let neighbours = [[0, 1], [2, 3], [4, 5], [6, 7]];
        let across = [[0, 4], [1, 5], [2, 6], [3, 7]];

        let mesh = setup_parallel_gangs(root, 2, 1).await.unwrap();
        is_among(&mesh.root, &[[0, 1, 2, 3, 4, 5, 6, 7]]).await;
        is_among(&mesh.tp, &neighbours).await;
        is_among(&mesh.dp, &[[0, 2, 4, 6], [1, 3, 5, 7]]).await;
        is_among(&mesh.pp, &alone).await;
        let hybrid = mesh.hybrid(2).await.unwrap();
        is_among(&hybrid.replicated, &across).await;

        let mesh = setup_parallel_gangs(root, 2, 2).await.unwrap();
        is_among(&mesh.tp, &neighbours).await;
        is_among(&mesh.dp, &[[0, 2], [1, 3], [4, 6], [5, 7]]).await;
        is_among(&mesh.pp, &across).await;

        let mesh = setup_parallel_gangs(root, 1, 1).await.unwrap();
        let hybrid = mesh.hybrid(4).await.unwrap();
        is_among(&hybrid.sharded, &[[0, 1, 2, 3], [4, 5, 6, 7]]).await;
        is_among(&hybrid.replicated, &across).await;
    });
}

#[test]
fn a_size_that_does_not_divide_is_refused_with_both_numbers() {
    ranks(3, async |root| {
        let mesh = setup_parallel_gangs(root, 1, 1).await.unwrap();
        for (outcome, number) in [
            (setup_parallel_gangs(root, 2, 1).await.map(drop), "= 2"),
            (setup_parallel_gangs(root, 3, 2).await.map(drop), "= 6"),
            (setup_parallel_gangs(root, 0, 1).await.map(drop), "= 0"),
            (mesh.hybrid(2).await.map(drop), "size 2"),
            (mesh.hybrid(0).await.map(drop), "size 0"),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            let said = format!("{number} does not divide the 3 ranks");
            assert!(error.to_string().contains(&said), "{error}");
        }
    });
}

#[test]
fn meshes_that_differ_are_a_mismatch() {
    Job::new(2).run_owned(async |root| {
        let (tp, pp) = [(1, 2), (2, 1)][root.rank()];
        let error = setup_parallel_gangs(&root, tp, pp).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}
