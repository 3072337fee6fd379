//! What waiting costs: `cargo bench --bench waiting`.
//!
//! It times round trips beside a busy process, and calls in flight by the thousand. It fails if a
//! figure is over its target.

use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use rallier::{Gang, Launch, MAX_EAGER_BYTES, ReduceOp, block_on};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::{Duration, Instant};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUND_TRIPS: usize = 1000;
/// What rank 1 computes before it answers.
const WORK: Duration = Duration::from_micros(100);

/// The median in microseconds. `step` sends if it is given true, and otherwise receives.
fn round_trip(gang: &Gang, mut step: impl FnMut(bool) -> Result) -> Result<f64> {
    block_on(gang.barrier())?;
    let mut times = Vec::new();
    for _ in 0..ROUND_TRIPS {
        let began = Instant::now();
        step(gang.rank() == 0)?;
        let asked = Instant::now();
        while gang.rank() == 1 && asked.elapsed() < WORK {}
        step(gang.rank() == 1)?;
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[ROUND_TRIPS / 2].as_secs_f64() * 1e6)
}

/// Over a Unix socket and over the gang, while another process computes on this rank's core.
fn beside_a_busy_process(gang: &Gang) -> Result<[f64; 2]> {
    let mut name = format!("rallier-waiting-{}", std::process::id());
    block_on(gang.broadcast_objects(&mut name, 0))?;
    let address = SocketAddr::from_abstract_name(name)?;
    let listener = (gang.rank() == 0).then(|| UnixListener::bind_addr(&address));
    block_on(gang.barrier())?;
    let mut socket = match listener {
        Some(listener) => listener?.accept()?.0,
        None => UnixStream::connect_addr(&address)?,
    };
    // The launcher ends it with the job, if this does not.
    let mut busy = Command::new("sh")
        .args(["-c", "while :; do :; done"])
        .spawn()?;
    let (peer, mut byte) = (1 - gang.rank(), [0u8]);
    let plain = round_trip(gang, |sends| match sends {
        true => Ok(socket.write_all(&byte)?),
        false => Ok(socket.read_exact(&mut byte)?),
    })?;
    let ours = round_trip(gang, |sends| match sends {
        true => Ok(block_on(gang.send(&byte, peer, 0))?),
        false => Ok(block_on(gang.recv(&mut byte, peer, 0)).map(drop)?),
    })?;
    busy.kill()?;
    busy.wait()?;
    Ok([plain, ours])
}

/// The processor seconds of both ranks for `calls`.
async fn processor_time(
    gang: &Gang,
    calls: impl Future<Output = rallier::Result<()>>,
) -> Result<f64> {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    gang.barrier().await?;
    let began = now()?;
    calls.await?;
    Ok(gang.all_sum((now()? - began).as_secs_f64()).await?)
}

async fn all_reduces(gang: &Gang, count: usize) -> rallier::Result<()> {
    let mut values = vec![[1f32; 4]; count];
    let calls = values
        .iter_mut()
        .map(|value| gang.all_reduce(value, ReduceOp::Sum));
    // Each is polled, and must sleep, before the first can run.
    let last_first = Vec::from_iter(calls).into_iter().rev();
    FuturesUnordered::from_iter(last_first).try_collect().await
}

/// Each waits for its receive, and the last is received first.
async fn sends(gang: &Gang, count: usize) -> rallier::Result<()> {
    let (mut message, tags) = (vec![1u8; MAX_EAGER_BYTES + 1], 0..count as u64);
    if gang.rank() == 0 {
        let sends = tags.map(|tag| gang.send(&message, 1, tag));
        return FuturesUnordered::from_iter(sends).try_collect().await;
    }
    for tag in tags.rev() {
        gang.recv(&mut message, 0, tag).await?;
    }
    Ok(())
}

fn main() -> Result {
    Launch::new(2).relaunch()?;
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(
        (0..CpuSet::MAX_CPU)
            .find(|&core| allowed.is_set(core))
            .ok_or("no core")?,
    );
    sched_setaffinity(None, &one)?;
    let (gang, mut missed) = (block_on(Gang::from_env())?, false);
    let mut report = |what: &str, [less, more]: [f64; 2], target: f64| {
        if gang.rank() == 0 {
            let ratio = more / less;
            println!("{what}: {less:.3} and {more:.3}, {ratio:.2} times (target: under {target})");
            missed |= ratio >= target;
        }
    };
    block_on(async {
        sends(&gang, 100).await?;
        let few = processor_time(&gang, all_reduces(&gang, 6_000)).await?;
        let many = processor_time(&gang, all_reduces(&gang, 60_000)).await?;
        report(
            "processor seconds for 6,000 and 60,000 all_reduces",
            [few, many],
            15.0,
        );
        let few = processor_time(&gang, sends(&gang, 2_000)).await?;
        let many = processor_time(&gang, sends(&gang, 20_000)).await?;
        report(
            "processor seconds for 2,000 and 20,000 sends",
            [few, many],
            15.0,
        );
        Result::Ok(())
    })?;
    let medians = beside_a_busy_process(&gang)?;
    report(
        "µs for a round trip over a socket and over the gang",
        medians,
        2.0,
    );
    block_on(gang.close())?;
    if missed {
        Err("a figure is over its target".into())
    } else {
        Ok(())
    }
}
