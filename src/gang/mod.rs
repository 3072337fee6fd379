//! A set of ranks that communicate.

mod builder;
mod collectives;
mod costs;
mod engine;
mod fake;
mod lingering;
mod links;
mod mesh;
mod messages;
mod objects;
mod offload;
mod options;
mod order;
mod pending;
mod probe;
mod shrink;
mod stall;
mod subgangs;
mod trace;
mod waiting;

pub use builder::Builder;
pub use mesh::{HybridGangs, Mesh, fake_gangs, setup_parallel_gangs};
#[cfg(fuzzing)]
pub use messages::fuzzing::message_frames;
pub use messages::{MAX_EAGER_BYTES, Received, Receiving, Sending};
pub use objects::MAX_OBJECT_BYTES;
pub use offload::OnStream;
pub use options::GangOptions;
pub use pending::Pending;
pub use shrink::Origin;
pub use waiting::wait_without_spinning;

use crate::control::{lock, process};
use crate::job::{Lane, Membership, Port};
use crate::{Device, Error, ErrorKind, Result};
use engine::Engine;
use messages::Mailroom;
use offload::Delegate;
use options::Resolved;
use order::{Order, Turn};
use rallier_core::fingerprint::Purpose;
use rallier_core::{Call, LinkError, MAX_RANKS};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use trace::Trace;

/// A set of ranks that communicate. Ranks and roots are counted within the gang, from 0.
///
/// Every member makes the same collective calls in the same order. A call takes its place in
/// that order when it is *made*, not when it is first polled, and its bytes move only while it is
/// polled, on the polling thread. Any executor will do.
///
/// A refused argument changes nothing. Any other error, and dropping an unfinished call, fails
/// the gang on every member; [`shrink`](Self::shrink) makes a new one from the survivors.
///
/// Clones are handles to the same gang, which this rank leaves when the last one is dropped.
#[derive(Clone)]
pub struct Gang(Arc<Inner>);

struct Inner {
    membership: Arc<Membership>,
    options: Resolved,
    order: Order,
    engine: Mutex<Engine>,
    mailroom: Mutex<Mailroom>,
    is_fake: bool,
    /// The backend that runs the collectives, if the driver does not.
    delegate: OnceLock<Arc<Delegate>>,
    origin: OnceLock<Origin>,
    shrunk: AtomicBool,
    left: AtomicBool,
    trace: Option<Trace>,
}

impl Gang {
    /// Joins the job that the environment describes. With no launcher's variables, this is a gang
    /// of one.
    pub async fn from_env() -> Result<Self> {
        Self::builder().build().await
    }

    /// Joins a job with options. What is not set comes from the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Emulates rank `rank` of `size` in this process, as if every rank held the same data.
    ///
    /// Sum multiplies by `size` and Product raises to it; Mean, Min and Max change nothing; an
    /// all_gather repeats the input. What would need another rank's own data is an error, such as
    /// a broadcast from it or a message.
    pub fn fake(rank: usize, size: usize) -> Result<Self> {
        check_place("fake", rank, size).map(|()| Self::emulate(rank, size))
    }

    fn emulate(rank: usize, size: usize) -> Self {
        let options = Resolved::default();
        let membership =
            Membership::new(None, 0, rank, (0..size).collect(), options.timeout, false);
        Self::assemble(membership, options, true, None)
    }

    fn assemble(
        membership: Arc<Membership>,
        options: Resolved,
        is_fake: bool,
        trace: Option<Trace>,
    ) -> Self {
        let gang = Arc::new(Inner {
            order: Order::default(),
            engine: Mutex::new(Engine::new(&membership, is_fake)),
            mailroom: Mutex::new(Mailroom::new(membership.clone())),
            membership,
            options,
            is_fake,
            delegate: OnceLock::new(),
            origin: OnceLock::new(),
            shrunk: AtomicBool::new(false),
            left: AtomicBool::new(false),
            trace,
        });
        lingering::at_exit(&gang);
        Self(gang)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.membership.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.membership.size()
    }

    /// Each member's rank in the job, which is its rank in the gang that met at the rendezvous.
    pub fn job_ranks(&self) -> &[usize] {
        &self.0.membership.members
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Duration {
        self.0.options.timeout
    }

    /// Whether it has the option [`high_priority`](GangOptions::high_priority).
    pub fn is_high_priority(&self) -> bool {
        self.0.options.high_priority
    }

    /// How many threads this rank should compute with, if it shares its machine with others.
    #[doc(hidden)]
    pub fn core_share(&self) -> Option<usize> {
        self.0.membership.job.as_ref()?.core_share()
    }

    /// Where its collectives run. Slices lie in the host's memory whatever this is.
    pub fn device(&self) -> Device {
        let delegate = self.0.delegate.get();
        delegate.map_or(Device::Cpu, |delegate| delegate.device)
    }

    /// The name of the backend that reaches `peer`, if that is another member of a real gang.
    pub fn backend(&self, peer: usize) -> Option<String> {
        let links = self.0.membership.backend(peer)?;
        let delegate = self.0.delegate.get();
        Some(delegate.map_or(links, |delegate| delegate.backend.name().into()))
    }

    /// How many collective calls this rank has completed. A method that is made of several, such
    /// as [`all_gather_objects`](Self::all_gather_objects), counts as several.
    pub fn completed_calls(&self) -> u64 {
        self.0.uncounted(self.0.membership.recorder.completed())
    }

    /// Fails the gang on every member, with an error that names this rank and gives `reason`.
    pub fn abort(&self, reason: &str) {
        if !process::is_forked() {
            self.0.cancel(&format!("aborted the gang: {reason}"));
        }
    }

    /// Waits until every member has called this, then closes the links. So `Ok` means that all
    /// members made the same calls, and finished them. Later calls fail, except `close`.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + '_ {
        let mut turn = Turn::take(&self.0, "close");
        async move {
            if self.0.left.load(Relaxed) {
                return turn.finish(Ok(()));
            }
            let outcome = async {
                turn.drain().await?;
                turn.run(Call::barrier().serving(Purpose::Close, 0)).await
            };
            let outcome = outcome.await;
            if outcome.is_ok() {
                self.0.leave(true);
            }
            turn.finish(outcome)
        }
    }
}

impl fmt::Debug for Gang {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gang = f.debug_struct("Gang");
        gang.field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl Drop for Gang {
    fn drop(&mut self) {
        if process::is_forked() && self.0.membership.job.is_some() {
            // The links and the goodbyes belong to the parent.
            std::mem::forget(self.0.clone());
        }
    }
}

impl Inner {
    /// Leaves out the calls that made the gang: the barrier of `shrink`, and a backend's opening.
    fn uncounted(&self, calls: u64) -> u64 {
        let opening = self
            .delegate
            .get()
            .map_or(0, |delegate| delegate.opening_calls);
        calls.saturating_sub(opening + u64::from(self.origin.get().is_some()))
    }

    /// Fails the gang because this rank did `what`.
    fn cancel(&self, what: &str) {
        let gang = &self.membership;
        gang.fail(gang.blame(ErrorKind::Cancelled, gang.rank, what));
    }

    /// Fails the gang because a future was dropped before it was done.
    fn abandon(&self, operation: &str) {
        match std::thread::panicking() {
            _ if process::is_forked() => {}
            true => self.cancel("panicked"),
            false => self.cancel(&format!("dropped its {operation} unfinished")),
        }
    }

    fn leave(&self, closed: bool) {
        if self.left.swap(true, Relaxed) {
            return;
        }
        // It ends when this is dropped, after the goodbye.
        let _delegate = self.delegate.get().map(|delegate| delegate.leave(closed));
        let failed = self.membership.has_failed();
        // The goodbye goes first, so that a peer never finds a link closed with no reason given.
        self.membership.leave(closed);
        if !failed {
            self.linger();
        }
        lock(&self.engine).close_links();
        lock(&self.mailroom).close_links();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.cancel("panicked");
        }
        self.leave(false);
    }
}

fn invalid(operation: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, operation, message)
}

fn check_place(operation: &'static str, rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(invalid(
            operation,
            format!("a gang has 1 to {MAX_RANKS} ranks, not {size}"),
        ));
    }
    check_rank(operation, rank, size)
}

fn check_rank(operation: &'static str, rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(invalid(
        operation,
        format!(
            "rank {rank} is out of range: the ranks are 0 to {}",
            size - 1
        ),
    ))
}

/// Why a link failed: in its backend's words, or the operating system's, where they have some.
fn explain(
    gang: &Membership,
    (lane, peer): (Lane, usize),
    port: Option<&mut Port>,
    cause: LinkError,
) -> String {
    let own = port.and_then(|port| port.link().failure().map(String::from));
    own.or_else(|| gang.opening_failure(lane, peer))
        .unwrap_or_else(|| match cause {
            LinkError::Failed(code) => std::io::Error::from_raw_os_error(code).to_string(),
            cause => cause.to_string(),
        })
}
