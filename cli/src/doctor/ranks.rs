//! One rank's part of the conformance suite, on the backend that `RALLIER_BACKEND` names.

use super::print;
use rallier::{Error, ErrorKind, Gang, ReduceOp, Result};
use smol::future::try_zip;
use std::time::Duration;

pub const RANKS: usize = 3;
const COUNTS: [usize; 6] = [0, 1, 7, 1030, 20_001, 300_003];

/// Depends on rank and position.
fn block(rank: usize, number: usize, count: usize) -> Vec<u32> {
    let value = |at: usize| {
        (at as u32)
            .wrapping_mul(0x9e37_79b9)
            .rotate_left(rank as u32 + 1)
    };
    (number * count..(number + 1) * count).map(value).collect()
}

fn joined(each: impl Fn(usize) -> Vec<u32>, size: usize) -> Vec<u32> {
    (0..size).flat_map(each).collect()
}

fn expect(what: &'static str, got: &[u32], wanted: &[u32]) -> Result<()> {
    match got
        .iter()
        .zip(wanted)
        .position(|(got, wanted)| got != wanted)
    {
        None => Ok(()),
        Some(at) => Err(Error::new(
            ErrorKind::Protocol,
            what,
            format!("element {at} of {} is wrong", got.len()),
        )),
    }
}

async fn collectives(gang: &Gang, count: usize) -> Result<()> {
    let (rank, size) = (gang.rank(), gang.size());
    let (root, given) = (
        count % size,
        joined(|number| block(rank, number, count), size),
    );
    let column = |number| joined(|from| block(from, number, count), size);
    let sum = |number| {
        let column = column(number);
        Vec::from_iter((0..count).map(|at| {
            column[at..]
                .iter()
                .step_by(count)
                .copied()
                .fold(0, u32::wrapping_add)
        }))
    };
    let (mut one, mut all) = (given[..count].to_vec(), given.clone());
    gang.barrier().await?;
    gang.all_gather(&mut all, &one).await?;
    expect("all_gather", &all, &column(0))?;
    gang.broadcast(&mut one, root).await?;
    expect("broadcast", &one, &block(root, 0, count))?;
    gang.reduce_scatter(&mut one, &given, ReduceOp::Sum).await?;
    expect("reduce_scatter", &one, &sum(rank))?;
    gang.gather(&mut all, &one, root).await?;
    expect(
        "gather",
        &all,
        &if rank == root {
            joined(sum, size)
        } else {
            column(0)
        },
    )?;
    gang.scatter(&mut one, &given, root).await?;
    expect("scatter", &one, &block(root, rank, count))?;
    gang.all_to_all(&mut all, &given).await?;
    expect("all_to_all", &all, &column(rank))?;
    all.copy_from_slice(&given);
    gang.reduce(&mut all, ReduceOp::Sum, root).await?;
    expect(
        "reduce",
        &all,
        &if rank == root {
            joined(sum, size)
        } else {
            given.clone()
        },
    )?;
    all.copy_from_slice(&given);
    gang.all_reduce(&mut all, ReduceOp::Sum).await?;
    expect("all_reduce", &all, &joined(sum, size))
}

async fn messages(gang: &Gang, count: usize) -> Result<()> {
    let (rank, size) = (gang.rank(), gang.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (given, mut got) = (block(rank, 0, count), vec![0; count]);
    try_zip(
        gang.send_recv(&given, next, &mut got, previous, 0),
        collectives(gang, 7),
    )
    .await?;
    expect("send_recv", &got, &block(previous, 0, count))
}

pub async fn take_part() -> Result<()> {
    let gang = Gang::from_env().await?;
    let passed = |what: &str| (gang.rank() == 0).then(|| print("passed", what));
    for count in COUNTS {
        collectives(&gang, count).await?;
    }
    passed("every collective, of many lengths");
    for count in COUNTS {
        messages(&gang, count).await?;
    }
    passed("messages beside collectives");
    for late in 0..RANKS {
        std::thread::sleep(Duration::from_millis(if gang.rank() == late {
            100
        } else {
            0
        }));
        collectives(&gang, 20_001).await?;
    }
    passed("ranks that come late");
    if let Some(pair) = gang.create_gang(&[2, 0]).await? {
        collectives(&pair, 1030).await?;
        pair.close().await?;
    }
    passed("a sub-gang");

    let finished = gang.barrier().await;
    if gang.rank() == 1 {
        finished?;
        let _ =
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
    match collectives(&gang, 300_003).await {
        Err(error) if error.kind() == ErrorKind::Died && error.culprit() == Some(1) => {}
        outcome => outcome.and(Err(Error::new(
            ErrorKind::Protocol,
            "doctor",
            "a death went unnoticed",
        )))?,
    }
    let survivors = gang.shrink().await?;
    collectives(&survivors, 1030).await?;
    survivors.close().await?;
    passed("the kill of rank 1 is named, and the others shrink");
    Ok(())
}
