use crate::messages::{LARGE, bytes, expect};
use crate::support::{Job, ranks};
use rallier::{ErrorKind, Gang, ReduceOp};
use smol::future::try_zip;
use std::time::{Duration, Instant};

/// Checks, by gathering them, that `gang` has these ranks of the job in this order.
pub async fn has_members(gang: &Gang, members: &[usize]) {
    let own: u64 = std::env::var("RANK").unwrap().parse().unwrap();
    let mut gathered = vec![0; gang.size()];
    gang.all_gather(&mut gathered, &[own]).await.unwrap();
    assert!(
        gathered
            .iter()
            .map(|&rank| rank as usize)
            .eq(members.iter().copied())
    );
    assert_eq!(gang.job_ranks(), members);
    assert_eq!(members[gang.rank()], own as usize);
}

#[test]
fn some_members_make_a_gang_without_the_others() {
    ranks(3, async |gang| {
        for tag in 0..2 {
            match gang
                .create_gang_among(&[2, 0], tag, Default::default())
                .await
            {
                Ok(pair) => has_members(&pair, &[2, 0]).await,
                Err(error) => {
                    assert_eq!((gang.rank(), error.kind()), (1, ErrorKind::InvalidArgument))
                }
            }
        }
        gang.close().await.unwrap();
    });
}

#[test]
fn ranks_follow_the_list_and_are_local_to_the_gang_however_deep() {
    ranks(5, async |gang| {
        assert!(gang.create_gang(&[]).await.unwrap().is_none());
        let child = gang.create_gang(&[4, 0, 3, 1]).await.unwrap();
        assert_eq!(child.is_none(), gang.rank() == 2);
        let Some(child) = child else { return };
        has_members(&child, &[4, 0, 3, 1]).await;
        let mut roots = [gang.rank() as u8];
        child.broadcast(&mut roots, 2).await.unwrap();
        assert_eq!(roots, [3]);

        if let Some(pair) = child.create_gang(&[3, 0]).await.unwrap() {
            has_members(&pair, &[1, 4]).await;
            let (peer, mut theirs) = (1 - pair.rank(), [0]);
            let own = [gang.rank() as u32];
            let got = pair.send_recv(&own, peer, &mut theirs, peer, 0).await;
            assert_eq!((got.unwrap().source, own[0] + theirs[0]), (peer, 5));
            if let Some(alone) = pair.create_gang(&[1]).await.unwrap() {
                has_members(&alone, &[4]).await;
                alone.close().await.unwrap();
            }
        }
        child.close().await.unwrap();
    });
}

#[test]
fn duplicates_and_ranks_out_of_range_are_refused() {
    ranks(2, async |gang| {
        for (list, said) in [
            (&[0, 1, 0][..], "rank 0 is in the list twice"),
            (&[0, 2], "rank 2 is out of range"),
        ] {
            let error = gang.create_gang(list).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_eq!(error.operation(), "create_gang");
            assert!(error.to_string().contains(said), "{error}");
        }
    });
}

#[test]
fn lists_that_differ_are_a_mismatch() {
    Job::new(2).run_owned(async |gang| {
        let list = [gang.rank(), 1 - gang.rank()];
        let error = gang.create_gang(&list).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}

#[test]
fn split_groups_by_colour_and_orders_by_key_and_then_by_rank() {
    ranks(6, async |gang| {
        let colours = [
            Some(0),
            Some(u64::MAX),
            Some(0),
            None,
            Some(0),
            Some(u64::MAX),
        ];
        let (rank, keys) = (gang.rank(), [5, 1, -5, 0, 5, i64::MIN]);
        let part = gang.split(colours[rank], keys[rank]).await.unwrap();
        match colours[rank] {
            None => assert!(part.is_none()),
            Some(0) => has_members(&part.unwrap(), &[2, 0, 4]).await,
            Some(_) => has_members(&part.unwrap(), &[5, 1]).await,
        }
    });
}

#[test]
fn gangs_that_are_both_polled_never_block_each_other() {
    ranks(2, async |gang| {
        let one = gang.create_gang(&[0, 1]).await.unwrap().unwrap();
        let two = gang.create_gang(&[0, 1]).await.unwrap().unwrap();
        let (mut ones, mut twos) = (vec![1i32; LARGE / 4], vec![2i32; LARGE / 4]);
        let first = one.all_reduce(&mut ones, ReduceOp::Sum);
        let second = two.all_reduce(&mut twos, ReduceOp::Sum);
        let (to_one, to_two) = (bytes(1, LARGE), bytes(2, LARGE));
        // Rank 1 finishes with the second gang before it turns to the first.
        if gang.rank() == 0 {
            let sends = try_zip(one.send(&to_one, 1, 0), two.send(&to_two, 1, 0));
            try_zip(try_zip(first, second), sends).await.unwrap();
        } else {
            second.await.unwrap();
            expect(&two, 0, 0, &to_two).await;
            first.await.unwrap();
            expect(&one, 0, 0, &to_one).await;
        }
        assert!(ones == vec![2; LARGE / 4] && twos == vec![4; LARGE / 4]);
    });
}

#[test]
fn a_gang_outlives_its_parent_and_the_failure_of_its_sibling() {
    Job::new(3).run_owned(async |gang| {
        let kept = gang.create_gang(&[2, 1]).await.unwrap();
        let doomed = gang.create_gang(&[0, 1, 2]).await.unwrap().unwrap();
        if gang.rank() == 1 {
            doomed.abort("a test");
        }
        assert_eq!(doomed.barrier().await.unwrap_err().culprit(), Some(1));
        gang.close().await.unwrap();
        drop((gang, doomed));
        if let Some(kept) = kept {
            has_members(&kept, &[2, 1]).await;
            kept.close().await.unwrap();
        }
    });
}

/// This process's descriptors, its mappings of shared memory, and its resident KiB.
fn holdings() -> [usize; 3] {
    let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let status = read("status");
    let resident = status.split("VmRSS:").nth(1).unwrap();
    [
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        read("maps").matches("memfd:").count(),
        resident.split_whitespace().next().unwrap().parse().unwrap(),
    ]
}

#[test]
fn a_dropped_gang_releases_its_descriptors_and_memory() {
    // Otherwise glibc keeps large freed blocks, in as many arenas as threads happened to overlap.
    let job = Job::new(2).env("MALLOC_MMAP_THRESHOLD_", 64 << 10);
    job.run(async |gang| {
        let (rank, peer) = (gang.rank(), 1 - gang.rank());
        let (input, mut output) = (bytes(1, 1 << 20), vec![0u8; 1 << 20]);
        let mut use_a_gang = async |round: usize| {
            let child = gang.create_gang(&[0, 1]).await.unwrap().unwrap();
            child.all_reduce(&mut output, ReduceOp::Max).await.unwrap();
            for other in [rank, peer] {
                let both = child.send_recv(&input, other, &mut output, other, 0);
                both.await.unwrap();
                child.send(&input[..30_000], other, 1).await.unwrap();
            }
            match round % 2 {
                0 => child.close().await.unwrap(),
                _ => gang.barrier().await.unwrap(),
            }
        };
        for round in 0..4 {
            use_a_gang(round).await;
        }
        let before = holdings();
        for round in 0..24 {
            use_a_gang(round).await;
        }
        // The control thread closes what it still holds a moment later.
        let deadline = Instant::now() + Duration::from_secs(20);
        let limits = [before[0], before[1], before[2] + (12 << 10)];
        while holdings()
            .iter()
            .zip(limits)
            .any(|(&now, limit)| now > limit)
        {
            assert!(Instant::now() < deadline, "{before:?} to {:?}", holdings());
            std::thread::sleep(Duration::from_millis(10));
        }
    });
}
