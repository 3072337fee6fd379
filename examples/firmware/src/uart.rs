//! The MPS2 board's UARTs and a delay, as a chip's HAL would give them.

use core::convert::Infallible;
use core::future::poll_fn;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use core::task::Poll;

use cortex_m::peripheral::{NVIC, SYST, syst::SystClkSource};
use cortex_m_rt::exception;
use embassy_sync::waitqueue::AtomicWaker;
use embedded_hal_async::delay::DelayNs;
use embedded_io_async::{ErrorType, Read, Write};
use vcell::VolatileCell;

const CLOCK_HERTZ: u32 = 25_000_000;
const BAUD: u32 = 115_200;
const IS_SENDING: u32 = 1;
const HAS_BYTE: u32 = 2;

/// One task serves all the ports, and keeps their time.
static WAKER: AtomicWaker = AtomicWaker::new();
static MILLISECONDS: AtomicU32 = AtomicU32::new(0);

#[repr(C)]
struct Registers {
    data: VolatileCell<u32>,
    state: VolatileCell<u32>,
    control: VolatileCell<u32>,
    interrupts: VolatileCell<u32>,
    divider: VolatileCell<u32>,
}

/// UART 0 or 1. It serves as either half of its port.
#[derive(Clone, Copy)]
pub struct Uart(&'static Registers);

impl Uart {
    fn at(number: usize) -> Self {
        // SAFETY: the board has the registers of its first UARTs here, a page apart.
        Self(unsafe { &*((0x4000_4000 + 0x1000 * number) as *const Registers) })
    }

    pub fn open(number: usize) -> (Self, Self) {
        let uart = Self::at(number);
        uart.0.divider.set(CLOCK_HERTZ / BAUD);
        // Both directions, and an interrupt for each.
        uart.0.control.set(0xf);
        // SAFETY: the handler below shares only a waker, which has its own lock.
        unsafe { (*NVIC::PTR).iser[0].write(3 << (2 * number)) };
        (uart, uart)
    }
}

#[exception]
unsafe fn DefaultHandler(interrupt: i16) {
    assert!((0..4).contains(&interrupt));
    Uart::at(interrupt as usize / 2).0.interrupts.set(3);
    WAKER.wake();
}

#[exception]
fn SysTick() {
    MILLISECONDS.fetch_add(1, Relaxed);
    WAKER.wake();
}

async fn until(holds: impl Fn() -> bool) {
    poll_fn(|cx| {
        WAKER.register(cx.waker());
        match holds() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
    .await;
}

impl ErrorType for Uart {
    type Error = Infallible;
}

impl Read for Uart {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, Infallible> {
        let Some(byte) = into.first_mut() else {
            return Ok(0);
        };
        until(|| self.0.state.get() & HAS_BYTE != 0).await;
        *byte = self.0.data.get() as u8;
        Ok(1)
    }
}

impl Write for Uart {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Infallible> {
        for &byte in bytes {
            self.flush().await?;
            self.0.data.set(byte.into());
        }
        Ok(bytes.len())
    }

    async fn flush(&mut self) -> Result<(), Infallible> {
        until(|| self.0.state.get() & IS_SENDING == 0).await;
        Ok(())
    }
}

pub struct Delay(());

impl Delay {
    pub fn new(mut timer: SYST) -> Self {
        timer.set_clock_source(SystClkSource::Core);
        timer.set_reload(CLOCK_HERTZ / 1000 - 1);
        timer.enable_interrupt();
        timer.enable_counter();
        Self(())
    }
}

impl DelayNs for Delay {
    async fn delay_ns(&mut self, nanos: u32) {
        let start = MILLISECONDS.load(Relaxed);
        until(|| MILLISECONDS.load(Relaxed).wrapping_sub(start) > nanos.div_ceil(1_000_000)).await;
    }
}
