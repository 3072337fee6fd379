//! A transport over byte streams of `embedded-io-async`, such as UARTs, with no allocator.
//!
//! Each two ranks have a line of their own. Every frame on it has a checksum, and what is damaged or
//! lost is sent again. A call fails if it makes no progress for the timeout, or if a peer restarts.
//!
//! ```
//! use embassy_futures::select::{Either, select};
//! use embedded_hal_async::delay::DelayNs;
//! use embedded_io_async::{Read, Write};
//! use rallier_core::serial::{SerialNetwork, SerialOptions, raw::NoopRawMutex};
//! use rallier_core::{Call, Collective, Driver, ReduceOp};
//!
//! async fn board(rank: usize, port: (impl Read, impl Write), delay: impl DelayNs) -> ! {
//!     let (mut storage, options) = ([0; 512], SerialOptions::default());
//!     let network = SerialNetwork::<NoopRawMutex>::new(rank, 2, &mut storage, options).unwrap();
//!     let mut driver = Driver::new(network.transport().unwrap(), [0; 64]);
//!     let program = async {
//!         loop {
//!             let mut readings = [20.5f32; 8];
//!             if let Err(error) = driver.run(Call::all_reduce(&mut readings, ReduceOp::Mean)).await {
//!                 break error;
//!             }
//!         }
//!     };
//!     match select(network.run([port], delay), program).await {
//!         Either::First(error) => panic!("{error}"),
//!         Either::Second(error) => panic!("{error}"),
//!     }
//! }
//! ```

mod frame;
mod line;
mod runner;

use core::cell::RefCell;
use core::fmt;
use core::task::{Context, Poll};
use core::time::Duration;

use embassy_sync::blocking_mutex::Mutex;
/// The locks that a [`SerialNetwork`] can use, from `embassy-sync`.
pub use embassy_sync::blocking_mutex::raw;
use embassy_sync::waitqueue::WakerRegistration;
use heapless::Vec;

use self::frame::{Header, Route};
use self::line::{Line, MOST_RING_BYTES};
use self::raw::RawMutex;
use crate::{Interest, LinkCost, LinkError, Topology, Transport};

/// The most ranks that a [`SerialNetwork`] joins.
pub const MAX_RANKS: usize = 16;
/// The most bytes that `peek` copies out from under the lock.
const WINDOW: usize = 64;

/// The times of a [`SerialNetwork`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SerialOptions {
    /// How long a call may go without progress before it fails: 30 s by default. That includes
    /// the time for which a rank waits while others exchange their parts of the call.
    pub timeout: Duration,
    /// The least time after which unacknowledged bytes are sent again, from a microsecond up. The
    /// default of 50 ms suits 57,600 baud and more. A slower line wastes less with the time of 300 bytes.
    pub resend_after: Duration,
}

impl Default for SerialOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            resend_after: Duration::from_millis(50),
        }
    }
}

/// One rank's lines to the others, in storage that the caller owns.
///
/// Give its [`transport`](Self::transport) to a driver, and poll [`run`](Self::run) beside that. `M` is
/// the lock between the two: `NoopRawMutex` on one executor, and otherwise `CriticalSectionRawMutex`.
pub struct SerialNetwork<'s, M: RawMutex> {
    rank: usize,
    size: usize,
    options: SerialOptions,
    state: Mutex<M, RefCell<State<'s>>>,
}

#[derive(Default)]
struct State<'s> {
    /// To each other rank, in rank order.
    lines: Vec<Line<'s>, { MAX_RANKS - 1 }>,
    driver: WakerRegistration,
    runner: WakerRegistration,
    is_taken: bool,
    /// How long the driver has waited, if it waits.
    waited: Option<Duration>,
    has_timed_out: bool,
    ticks: u32,
    needs_tick: bool,
}

impl<'s, M: RawMutex> SerialNetwork<'s, M> {
    /// Divides `storage` among the lines. Two bytes for each are enough, 512 keep it busy, and it uses
    /// at most 32 KiB. The ranks may differ in their storage and options.
    pub fn new(
        rank: usize,
        size: usize,
        storage: &'s mut [u8],
        mut options: SerialOptions,
    ) -> Result<Self, SetupError> {
        if rank >= size || size > MAX_RANKS {
            return Err(SetupError::Place { rank, size });
        }
        let (given, needed) = (storage.len(), 2 * (size - 1));
        if given < needed {
            return Err(SetupError::Storage { given, needed });
        }
        options.resend_after = options.resend_after.max(Duration::from_micros(1));
        let ring = (given / needed.max(1)).clamp(1, MOST_RING_BYTES);
        let route = |to: usize| Route {
            from: rank as u8,
            to: to as u8,
            size: size as u8,
        };
        let lines = (0..size).filter(|&peer| peer != rank).map(route);
        let lines = lines.zip(storage.chunks_exact_mut(2 * ring));
        let state = State {
            lines: lines
                .map(|(route, rings)| Line::new(route, rings))
                .collect(),
            ..State::default()
        };
        Ok(Self {
            rank,
            size,
            options,
            state: Mutex::new(RefCell::new(state)),
        })
    }

    /// This rank's transport, which is handed out once.
    pub fn transport(&self) -> Result<SerialTransport<'_, 's, M>, SetupError> {
        match self.with(|state| core::mem::replace(&mut state.is_taken, true)) {
            true => Err(SetupError::Taken),
            false => Ok(SerialTransport {
                network: self,
                window: [0; WINDOW],
            }),
        }
    }

    fn with<R>(&self, f: impl FnOnce(&mut State<'s>) -> R) -> R {
        self.state.lock(|state| f(&mut state.borrow_mut()))
    }

    fn line_to(&self, peer: usize) -> usize {
        peer - usize::from(peer > self.rank)
    }
}

impl State<'_> {
    fn wake_driver(&mut self) {
        (self.waited, self.has_timed_out) = (None, false);
        self.driver.wake();
    }

    fn receive(&mut self, line: usize, header: Header, payload: &[u8]) {
        if self.lines[line].receive(header, payload) {
            self.wake_driver();
        }
        self.runner.wake();
    }

    fn end(&mut self, line: usize, cause: LinkError) {
        self.lines[line].end(cause);
        self.wake_driver();
        self.runner.wake();
    }

    fn end_all(&mut self) {
        (0..self.lines.len()).for_each(|line| self.end(line, LinkError::Aborted));
    }

    fn is_flushed(&self) -> Result<bool, LinkError> {
        (self.lines.iter()).try_fold(true, |all, line| Ok(all & line.is_flushed()?))
    }

    fn is_timed(&self) -> bool {
        self.needs_tick || self.waited.is_some() || self.is_flushed() == Ok(false)
    }

    fn tick(&mut self, options: SerialOptions) {
        (self.ticks, self.needs_tick) = (self.ticks.wrapping_add(1), false);
        self.lines.iter_mut().for_each(Line::tick);
        // The first tick may come just after the wait began, so it does not count.
        if self.waited.is_some_and(|waited| waited >= options.timeout) {
            self.wake_driver();
            self.has_timed_out = true;
        }
        self.waited = (self.waited).map(|waited| waited.saturating_add(options.resend_after));
        self.runner.wake();
    }
}

/// The driver's side of a [`SerialNetwork`]. Dropping it ends its streams.
pub struct SerialTransport<'n, 's, M: RawMutex> {
    network: &'n SerialNetwork<'s, M>,
    window: [u8; WINDOW],
}

impl<M: RawMutex> Transport for SerialTransport<'_, '_, M> {
    fn rank(&self) -> usize {
        self.network.rank
    }

    fn size(&self) -> usize {
        self.network.size
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        self.network.with(|state| {
            let line = &mut state.lines[self.network.line_to(peer)];
            // If the head does not fit, the ring is full, and takes none of the body.
            let count = line.write(head)? + line.write(body)?;
            if count > 0 {
                state.runner.wake();
            }
            Ok(count)
        })
    }

    fn peek(&mut self, peer: usize, _wanted: usize) -> Result<&[u8], LinkError> {
        let line = self.network.line_to(peer);
        let count = (self.network).with(|state| state.lines[line].read(&mut self.window))?;
        Ok(&self.window[..count])
    }

    fn consume(&mut self, peer: usize, count: usize) {
        if count > 0 {
            self.network.with(|state| {
                state.lines[self.network.line_to(peer)].discard(count);
                state.runner.wake();
            });
        }
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>> {
        self.network.with(|state| {
            let line = |peer| &state.lines[self.network.line_to(peer)];
            if interest.send.is_some_and(|peer| !line(peer).is_full())
                || (interest.recv).is_some_and(|peer| line(peer).read(&mut [0]) != Ok(0))
                || interest.flush && state.is_flushed() != Ok(false)
            {
                return Poll::Ready(Ok(()));
            }
            if core::mem::take(&mut state.has_timed_out) {
                return Poll::Ready(Err(LinkError::Aborted));
            }
            state.driver.register(cx.waker());
            if state.waited.is_none() {
                state.waited = Some(Duration::ZERO);
                state.runner.wake();
            }
            Poll::Pending
        })
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        self.network.with(|state| state.is_flushed())
    }

    fn abort(&mut self) {
        self.network.with(State::end_all);
    }

    fn topology(&self) -> Topology<'_> {
        // Only the ratio matters: a message costs its fingerprint, a frame and an acknowledgement.
        Topology::uniform(LinkCost::new(72.0, 1.0, 0.0))
    }
}

impl<M: RawMutex> Drop for SerialTransport<'_, '_, M> {
    fn drop(&mut self) {
        self.abort();
    }
}

/// Why a [`SerialNetwork`] could not be made or run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SetupError {
    /// The rank is not below the size, or the size is above [`MAX_RANKS`].
    Place { rank: usize, size: usize },
    /// The storage has less than two bytes for each line.
    Storage { given: usize, needed: usize },
    /// There is not one port for each other rank.
    Ports { given: usize, needed: usize },
    /// The transport was handed out before.
    Taken,
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Place { rank, size } => write!(
                f,
                "this is rank {rank} of {size}; the size must be from 1 to {MAX_RANKS}, and the rank below it"
            ),
            Self::Storage { given, needed } => write!(
                f,
                "the storage has {given} bytes, but needs {needed}: two for each other rank"
            ),
            Self::Ports { given, needed } => write!(
                f,
                "{given} ports were given, but {needed} are needed: one for each other rank"
            ),
            Self::Taken => f.write_str("the transport was handed out before"),
        }
    }
}

impl core::error::Error for SetupError {}
