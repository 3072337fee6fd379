//! Ranks that are threads of one process.

use crate::support::Job;
use rallier::{Error, ErrorKind, Gang, ReduceOp, SharedBuffer, block_on};
use std::time::Duration;

/// Runs `test` in a process of its own, under a time limit.
fn alone(test: impl Fn()) {
    Job::new(1).backend("tcp").run_main(test);
}

/// The lines of the kernel's tables that show a socket of this process with a name or a port.
fn named_sockets() -> Vec<String> {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = targets.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    let own = Vec::from_iter(targets.map(|target| target.display().to_string()));
    let is_own = |inode: &str| own.contains(&format!("socket:[{inode}]"));
    let table = |name| std::fs::read_to_string(format!("/proc/self/net/{name}"));
    let mut found = Vec::new();
    for (name, inode, fields) in [("unix", 6, 8), ("tcp", 9, 0), ("tcp6", 9, 0)] {
        for line in table(name).unwrap_or_default().lines() {
            let words = Vec::from_iter(line.split_whitespace());
            found.extend((is_own(words[inode]) && words.len() >= fields).then(|| line.into()));
        }
    }
    found
}

#[test]
fn threads_make_every_kind_of_call_with_no_port_and_leave_nothing_behind() {
    alone(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let run = |size: usize| {
            let ranks = Gang::on_threads(size, async |gang| {
                let (rank, mut values) = (gang.rank(), vec![1; 300_000]);
                gang.all_reduce(&mut values, ReduceOp::Sum).await?;
                assert!(values == vec![size; 300_000]);
                let mut shared = SharedBuffer::<usize>::zeroed(300_000)?;
                shared.fill(1);
                assert!(*gang.start_all_reduce(shared, ReduceOp::Sum).await? == values);
                let half = gang.split(Some(rank as u64 % 2), 0).await?.unwrap();
                assert_eq!(
                    half.start_all_reduce(vec![1usize], ReduceOp::Sum).await?,
                    [half.size()]
                );
                gang.send_object(&rank, (rank + 1) % size, 0).await?;
                let (before, _) = gang.recv_object::<usize>(None, 0).await?;
                assert!(gang.grow().await?.is_none());
                assert_eq!(named_sockets(), [""; 0]);
                gang.close().await.map(|()| (before + 1) % size)
            });
            assert_eq!(ranks, Ok(Vec::from_iter(0..size)));
        };
        run(1);
        let before = descriptors();
        run(5);
        while descriptors() > before {
            std::thread::sleep(Duration::from_millis(10));
        }
        // The check can see a port.
        let _listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert_eq!(named_sockets().len(), 1);
    });
}

#[test]
fn the_first_error_or_panic_of_a_thread_is_passed_on() {
    alone(|| {
        let error = Error::new(ErrorKind::Io, "load", "the disk is gone");
        let outcome = Gang::on_threads(3, async |gang| match gang.rank() {
            1 => Err(error.clone()),
            _ => gang.barrier().await,
        });
        assert_eq!(outcome, Err(error.clone()));
        for has_call in [false, true] {
            let outcome = Gang::on_threads(3, async |gang| {
                if gang.rank() == 2 {
                    let _dropped = has_call.then(|| gang.barrier());
                    return Err(error.clone());
                }
                gang.barrier().await.unwrap();
                Ok(())
            });
            assert_eq!(outcome, Err(error.clone()));
        }
        let panic = std::panic::catch_unwind(|| {
            Gang::on_threads(3, async |gang| {
                let call = gang.barrier();
                assert!(gang.rank() != 2, "this one");
                call.await
            })
        });
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"this one"));
    });
}

#[test]
fn local_ranks_see_one_leave_and_shrink_as_tasks_of_one_thread() {
    alone(|| {
        let refusal = Gang::builder().backend("tcp").build_local(2).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Config);
        assert_eq!(
            Gang::local(0).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
        let survivors = Gang::local(3).unwrap().split_off(1);
        block_on(futures::future::join_all(survivors.iter().map(
            async |gang| {
                let error = gang.barrier().await.unwrap_err();
                assert_eq!((error.kind(), error.culprit()), (ErrorKind::Left, Some(0)));
                assert_eq!(gang.shrink().await.unwrap().all_sum(1).await, Ok(2));
            },
        )));
    });
}
