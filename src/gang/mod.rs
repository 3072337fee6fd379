//! A set of ranks that communicate.

mod background;
mod builder;
mod collectives;
mod generic;
mod grow;
mod lists;
mod mesh;
mod messages;
mod object_shape;
mod objects;
mod options;
mod shared;
mod shrink;
mod started;
mod started_recv;
mod starting;
mod stream;
mod subgangs;
mod threads;

pub use background::Background;
pub use builder::Builder;
pub use mesh::{HybridGangs, Mesh, fake_gangs, setup_parallel_gangs};
pub use objects::{MAX_OBJECT_BYTES, ReceivingObject};
pub use options::GangOptions;
pub use shared::Shared;
pub use shrink::Origin;
pub use started::{OwnedBuffer, Started};
pub use starting::{OwnedInput, Starting};
pub use stream::OnStream;

use crate::engine::{Engine, Options, Trace, Turn};
use crate::error::{check_rank, invalid};
use crate::health::{GangHealth, Members};
use crate::link::drain::{self, PortOwner};
use crate::link::{Connector, LinkTable, Port};
use crate::message::Messages;
use crate::sys::process;
use crate::{Device, Result};
use rallier_core::fingerprint::Purpose;
use rallier_core::{Call, Collective, MAX_RANKS};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A set of ranks that communicate. Ranks and roots are counted within the gang, from 0.
///
/// Every member makes the same collective calls in the same order. A call takes its place in
/// that order when it is *made*, not when it is first polled, and its bytes move only while it is
/// polled, on the polling thread. Any executor will do. To overlap a call with computing,
/// [start](Self::start_all_reduce) it instead.
///
/// A refused argument changes nothing. Any other error, and dropping an unfinished call, fails
/// the gang on every member; [`shrink`](Self::shrink) makes a new one from the survivors.
///
/// Clones are handles to the same gang, which this rank leaves when the last one is dropped.
pub struct Gang(Arc<Inner>, Option<Box<generic::Slot>>);

impl Clone for Gang {
    fn clone(&self) -> Self {
        Self(self.0.clone(), None)
    }
}

struct Inner {
    engine: Engine,
    messages: Arc<Messages>,
    links: Arc<LinkTable>,
    origin: OnceLock<Origin>,
    /// How many barriers showed that all its members have made it.
    opening_barriers: AtomicU64,
    growth: grow::Growth,
    shrunk: AtomicBool,
    left: AtomicBool,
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
        let (members, options) = (
            Members::new(0, rank, (0..size).collect(), None),
            Options::default(),
        );
        Self::assemble(
            GangHealth::alone(members, options.timeout),
            None,
            options,
            true,
            None,
        )
    }

    /// A gang that this process has a rank in, and no connection to. Every call fails with `why`.
    #[cfg(feature = "params")]
    pub(crate) fn apart(rank: usize, size: usize, timeout: Duration, why: &str) -> Self {
        let members = Members::new(0, rank, (0..size).collect(), None);
        let (health, mut options) = (GangHealth::alone(members, timeout), Options::default());
        health.retire(crate::Error::new(crate::ErrorKind::Closed, "gang", why));
        options.timeout = timeout;
        Self::assemble(health, None, options, true, None)
    }

    fn assemble(
        health: GangHealth,
        connector: Option<Arc<Connector>>,
        options: Options,
        is_fake: bool,
        trace: Option<Trace>,
    ) -> Self {
        let links = LinkTable::new(&health, connector, options.high_priority);
        let gang = Arc::new(Inner {
            messages: Messages::new(health.clone(), links.clone(), is_fake, trace.clone()),
            engine: Engine::new(health, links.clone(), options, is_fake, trace),
            links,
            origin: OnceLock::new(),
            opening_barriers: AtomicU64::new(0),
            growth: grow::Growth::default(),
            shrunk: AtomicBool::new(false),
            left: AtomicBool::new(false),
        });
        if gang.engine.health.has_peers() {
            drain::at_exit(&gang);
        }
        Self(gang, None)
    }

    #[inline]
    fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn health(&self) -> &GangHealth {
        &self.0.engine.health
    }

    pub(crate) fn links(&self) -> &Arc<LinkTable> {
        &self.0.links
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.engine().rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.engine().size()
    }

    /// Each member's rank in the job, which is its rank in the gang that met at the rendezvous.
    /// Newcomers get the numbers after those, and none is used twice.
    pub fn job_ranks(&self) -> &[usize] {
        &self.health().members.job_ranks
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Duration {
        self.engine().options.timeout
    }

    /// Whether it has the option [`high_priority`](GangOptions::high_priority).
    pub fn is_high_priority(&self) -> bool {
        self.engine().options.high_priority
    }

    /// How many threads this rank should compute with, if it shares its machine with others, or
    /// has a CPU quota.
    pub fn core_share(&self) -> Option<usize> {
        let members = &self.health().members;
        members.crowding.core_share(members.member(self.rank())?)
    }

    /// Where its collectives run. Slices lie in the host's memory whatever this is.
    pub fn device(&self) -> Device {
        let delegate = self.engine().delegate.get();
        delegate.map_or(Device::Cpu, |delegate| delegate.device)
    }

    /// The name of the backend that reaches `peer`, if that is another member of a real gang.
    pub fn backend(&self, peer: usize) -> Option<String> {
        let links = self.0.links.backend(peer)?;
        let delegate = self.engine().delegate.get();
        Some(delegate.map_or(links, |delegate| delegate.backend.name().into()))
    }

    /// How many collective calls this rank has completed. A method that is made of several, such
    /// as [`all_gather_objects`](Self::all_gather_objects), counts as several. A
    /// [stream-ordered](Self::on) call counts once every member's device has finished it.
    pub fn completed_calls(&self) -> u64 {
        self.0.uncounted(self.health().recorder.confirmed())
    }

    /// Whether this rank has closed the gang, or knows that it has failed. It learns that even
    /// between calls.
    pub fn has_failed(&self) -> bool {
        self.health().failure.has_failed()
    }

    /// Fails the gang on every member, with an error that names this rank and gives `reason`.
    pub fn abort(&self, reason: &str) {
        if !process::is_forked() {
            self.health().cancel(&format!("aborted the gang: {reason}"));
        }
    }

    /// Waits until every member has called this, then closes the links. So `Ok` means that all
    /// members made the same calls, and finished them. Later calls fail, except `close`.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + '_ {
        let mut turn = Turn::take(self.engine(), "close");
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
        Collective::cancel(self);
        if process::is_forked() && self.health().has_peers() {
            // The links and the goodbyes belong to the parent.
            std::mem::forget(self.0.clone());
        }
    }
}

impl Inner {
    /// Leaves out the calls that made the gang: its first barriers, and a backend's opening.
    fn uncounted(&self, calls: u64) -> u64 {
        let opening = self
            .engine
            .delegate
            .get()
            .map_or(0, |delegate| delegate.opening_calls);
        calls.saturating_sub(opening + self.opening_barriers.load(Relaxed))
    }

    fn leave(&self, closed: bool) {
        if self.left.swap(true, Relaxed) {
            return;
        }
        // It ends when this is dropped, after the goodbye.
        let _delegate = self
            .engine
            .delegate
            .get()
            .map(|delegate| delegate.leave(closed));
        drain::drain(self);
        if !self.engine.health.failure.has_failed() {
            self.messages.warn_of_unreceived();
        }
        // The goodbye goes before the links close, so that a peer never finds a link closed with no reason given.
        self.engine.health.leave(closed);
        self.links.close();
        self.engine.close_links();
        self.messages.close_links();
    }
}

impl PortOwner for Inner {
    fn health(&self) -> &GangHealth {
        &self.engine.health
    }

    fn visit_ports(&self, visit: &mut dyn FnMut(usize, &mut Port)) {
        self.engine.visit_ports(visit);
        self.messages.visit_ports(visit);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.engine.health.cancel("panicked");
        }
        self.leave(false);
    }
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
