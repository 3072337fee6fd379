//! One of three boards that are joined by their UARTs, under embassy's executor.
//!
//! `./boards.py` starts the three under QEMU, with noise on their wires. See `docs/embedding.md`.

#![no_std]
#![no_main]

mod uart;

use core::time::Duration;

use cortex_m_semihosting::hprintln;
use embassy_executor::Spawner;
use embassy_futures::join::join;
use panic_semihosting as _;
use rallier_core::serial::{SerialNetwork, SerialOptions, raw::NoopRawMutex};
use rallier_core::{Call, Collective, Driver, Error, ReduceOp, Transport};
use uart::{Delay, Uart};

const BOARDS: usize = 3;

/// Stands for switches on the board: QEMU loads the rank and the timeout just past this program's RAM.
fn switches() -> [u8; 2] {
    // SAFETY: the board has RAM there, and `memory.x` leaves it out.
    unsafe { (0x2000_8000 as *const [u8; 2]).read_volatile() }
}

async fn average(driver: &mut Driver<impl Transport, [u8; 128]>) -> Result<(), Error> {
    let rank = driver.rank();
    for round in 0..10 {
        let mut readings: [f32; 60] = core::array::from_fn(|i| (rank * i + round) as f32);
        let mean = Call::all_reduce(&mut readings, ReduceOp::Mean);
        driver.run(mean).await?;
        assert!(readings == core::array::from_fn(|i| (i + round) as f32));
    }
    Ok(())
}

#[embassy_executor::main]
async fn main(_spawner: Spawner) {
    let ([rank, seconds], mut storage) = (switches(), [0; 512 * (BOARDS - 1)]);
    let mut options = SerialOptions::default();
    options.timeout = Duration::from_secs(seconds.into());
    let network = SerialNetwork::<NoopRawMutex>::new(rank.into(), BOARDS, &mut storage, options);
    let network = network.unwrap_or_else(|error| panic!("{error}"));
    let transport = network
        .transport()
        .unwrap_or_else(|error| panic!("{error}"));
    let mut driver = Driver::new(transport, [0; 128]);

    let delay = Delay::new(cortex_m::Peripherals::take().unwrap().SYST);
    // This goes on after the last call, since a peer may have missed an acknowledgement.
    let serving = async { panic!("{}", network.run([0, 1].map(Uart::open), delay).await) };
    let program = async {
        match average(&mut driver).await {
            Ok(()) => hprintln!("board {}: the means are right", rank),
            Err(error) => hprintln!("board {}: {}", rank, error),
        }
    };
    join(serving, program).await;
}
