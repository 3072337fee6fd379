//! Four ranks run every collective as tasks on one Cortex-M4, with no allocator.
//!
//! `cargo run --release` in this folder runs it under QEMU. See `docs/embedding.md`.

#![no_std]
#![no_main]

use core::pin::pin;

use cortex_m_rt::entry;
use cortex_m_semihosting::{debug, hprintln};
use embassy_futures::{block_on, join::join_array};
use panic_semihosting as _;
use rallier_core::memory::{MemoryNetwork, raw::NoopRawMutex};
use rallier_core::{Call, Collective, Driver, Error, Operation, ReduceOp, Transport};

const RANKS: usize = 4;

/// One rank's program. Only the kernels of `f32` and `i16`, the types that it reduces, are linked.
async fn run(transport: impl Transport) -> Result<(), Error> {
    let rank = transport.rank();
    let mut driver = Driver::new(transport, [0; 64]);

    for &algorithm in Operation::AllReduce.algorithms() {
        let mut gradients: [f32; 50] = core::array::from_fn(|i| (rank * i) as f32);
        let mean = Call::all_reduce(&mut gradients, ReduceOp::Mean);
        driver.run(mean.algorithm(algorithm)).await?;
        assert!(
            gradients == core::array::from_fn(|i| 1.5 * i as f32),
            "{algorithm}"
        );
    }

    let me = rank as i16;
    let mut settings = [me; 3];
    driver.run(Call::broadcast(&mut settings, 2)).await?;
    assert!(settings == [2; 3]);

    let mut readings = [30_000 + me];
    driver
        .run(Call::reduce(&mut readings, ReduceOp::Mean, 0))
        .await?;
    assert!(rank != 0 || readings == [30_001]);

    let (mut all, mut one) = ([0; RANKS], [0]);
    driver.run(Call::gather(&mut all, &[10 * me], 1)).await?;
    driver.run(Call::scatter(&mut one, &all, 1)).await?;
    assert!(one == [10 * me]);

    driver.run(Call::all_gather(&mut all, &[me])).await?;
    assert!(all == [0, 1, 2, 3]);

    driver
        .run(Call::reduce_scatter(&mut one, &all, ReduceOp::Sum))
        .await?;
    assert!(one == [4 * me]);

    driver
        .run(Call::all_to_all(
            &mut all,
            &[0, 1, 2, 3].map(|to| 10 * me + to),
        ))
        .await?;
    assert!(all == [0, 10, 20, 30].map(|from| from + me));

    driver.run(Call::barrier()).await
}

/// The most stack that was ever in use: what no longer holds the pattern painted at reset.
fn stack_used() -> usize {
    unsafe extern "C" {
        static _stack_start: u32;
        static _stack_end: u32;
    }
    let (top, mut word) = (&raw const _stack_start, &raw const _stack_end);
    // SAFETY: the words from `_stack_end` up are RAM, and this function's own frame ends the run.
    while unsafe { word.read_volatile() } == 0xcccc_cccc {
        word = word.wrapping_add(1);
    }
    top.addr() - word.addr()
}

#[entry]
fn main() -> ! {
    // 48 bytes for each of the twelve streams: less than most of the messages.
    let mut storage = [0; 48 * RANKS * (RANKS - 1)];
    let network = MemoryNetwork::<NoopRawMutex>::new(RANKS, &mut storage);
    let network = network.unwrap_or_else(|error| panic!("{error}"));
    let transport = |rank| {
        network
            .transport(rank)
            .unwrap_or_else(|error| panic!("{error}"))
    };
    // Pinned where they are made, so that the stack holds one copy of each.
    let ranks = [
        pin!(run(transport(0))),
        pin!(run(transport(1))),
        pin!(run(transport(2))),
        pin!(run(transport(3))),
    ];
    for (rank, result) in block_on(join_array(ranks)).into_iter().enumerate() {
        result.unwrap_or_else(|error| panic!("rank {rank}: {error}"));
    }
    hprintln!("{} ranks agree; stack: {} bytes", RANKS, stack_used());
    loop {
        debug::exit(debug::EXIT_SUCCESS);
    }
}
