//! Times all_reduce on two ranks, beside a bare NCCL loop in the same processes.
//!
//! `tests/nccl/on-gpu` runs it on one card. With two cards: `cargo bench --features nccl --bench nccl`.

#![allow(unsafe_code)]

#[allow(dead_code, reason = "it is the tests' module")]
#[path = "../tests/nccl/cuda.rs"]
mod cuda;

use libloading::Library;
use rallier::{DeviceBuffer, Gang, Launch, ReduceOp, Result, Stream};
use std::process::{Command, ExitCode};
use std::time::Instant;

const RANKS: usize = 2;
const TURNS: usize = 7;
const CALLS: usize = 20;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// A communicator as NCCL's own examples make it: blocking, with the default configuration.
struct Bare {
    all_reduce: unsafe extern "C" fn(u64, u64, usize, u32, u32, usize, usize) -> u32,
    comm: usize,
}

impl Bare {
    async fn join(gang: &Gang) -> Result<Self> {
        type Init = unsafe extern "C" fn(&mut usize, i32, UniqueId, i32) -> u32;
        type GetId = unsafe extern "C" fn(&mut UniqueId) -> u32;
        let (mut id, mut comm) = (UniqueId([0; _]), 0);
        // SAFETY: the types are those of `nccl.h`, and the library is never unloaded.
        unsafe {
            let nccl = Box::leak(Box::new(Library::new("libnccl.so.2").unwrap()));
            if gang.rank() == 0 {
                assert_eq!(nccl.get::<GetId>(b"ncclGetUniqueId").unwrap()(&mut id), 0);
            }
            gang.broadcast(&mut id.0, 0).await?;
            let init = nccl.get::<Init>(b"ncclCommInitRank").unwrap();
            assert_eq!(init(&mut comm, RANKS as i32, id, gang.rank() as i32), 0);
            let all_reduce = *nccl.get(b"ncclAllReduce").unwrap();
            Ok(Self { all_reduce, comm })
        }
    }

    fn sum(&self, buffer: DeviceBuffer<f32>, stream: Stream) {
        let (at, count, float32, sum) = (buffer.address(), buffer.len(), 7, 0);
        // SAFETY: the buffer and the stream are never freed.
        let status =
            unsafe { (self.all_reduce)(at, at, count, float32, sum, self.comm, stream.handle()) };
        assert_eq!(status, 0);
    }
}

async fn take_part() -> Result<()> {
    let gang = Gang::builder().backend("nccl").build().await?;
    let stream = cuda::stream_for(&gang);
    let bare = Bare::join(&gang).await?;
    let say = |line: &str| (gang.rank() == 0).then(|| println!("{line}"));
    say(&format!(
        "f32 Sum on {RANKS} ranks, in µs a call: the median of {TURNS} turns of {CALLS} calls (least to most)"
    ));
    say("| Bytes | Waiting after | Bare NCCL | Rallier | Ratio |\n|--:|---|--:|--:|--:|");
    for bytes in [4, 64 << 10, 1 << 20, 16 << 20] {
        for (batch, waiting) in [(1, "each call"), (CALLS, "all calls")] {
            let mut times = [const { Vec::new() }; 2];
            // The first turn connects, and is not counted.
            for turn in 0..=TURNS {
                for (is_ours, times) in [false, true].into_iter().zip(&mut times) {
                    let buffer = cuda::upload(&vec![1f32; bytes / 4], stream);
                    cuda::wait_for(stream);
                    gang.barrier().await?;
                    let began = Instant::now();
                    for call in 1..=CALLS {
                        match is_ours {
                            true => gang.on(stream).all_reduce(buffer, ReduceOp::Sum).await?,
                            false => bare.sum(buffer, stream),
                        }
                        match call % batch {
                            0 if is_ours => gang.synchronize().await?,
                            0 => cuda::wait_for(stream),
                            _ => {}
                        }
                    }
                    let time = began.elapsed().as_secs_f64() * 1e6 / CALLS as f64;
                    times.extend((turn > 0).then_some(time));
                    let sum = (RANKS as f32).powi(CALLS as i32);
                    assert!(cuda::download(buffer, stream).iter().all(|&x| x == sum));
                }
            }
            let [(bare, theirs), (own, ours)] = times.map(|mut times| {
                times.sort_by(f64::total_cmp);
                let (least, median, most) = (times[0], times[TURNS / 2], times[TURNS - 1]);
                (median, format!("{median:.0} ({least:.0} to {most:.0})"))
            });
            let ratio = own / bare;
            say(&format!(
                "| {bytes} | {waiting} | {theirs} | {ours} | {ratio:.2} |"
            ));
        }
    }
    gang.close().await
}

fn main() -> Result<ExitCode> {
    if Launch::is_rank()? {
        return rallier::block_on(take_part()).map(|()| ExitCode::SUCCESS);
    }
    // NCCL's threads need cores too.
    let outcome = Launch::new(RANKS).pin(false).label(false).run(|rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .envs(std::env::var("NCCL_HOSTID").map(|id| ("NCCL_HOSTID", format!("{id}-{rank}"))));
        command
    })?;
    Ok(u8::from(!outcome.success()).into())
}
