//! The order of a gang's collective calls, and running one.

mod fake;
mod host;
pub(crate) mod offload;
mod order;
mod pending;
mod race;
mod rare;
mod run;
mod runner;
mod sequence;
mod trace;
mod transport;
mod turn;
mod waiting;

pub use pending::Pending;
pub(crate) use race::RaceWatch;
pub(crate) use run::Run;
pub use sequence::Sequence;
pub(crate) use trace::Trace;
pub(crate) use turn::{Place, Turn};

use crate::health::GangHealth;
use crate::link::{LinkTable, Port, drain::lock_briefly};
use crate::sys::{lock, process};
use offload::Delegate;
use order::Order;
use rallier_core::Compression;
use runner::Runners;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub(crate) struct Engine {
    pub health: GangHealth,
    pub options: Options,
    pub is_fake: bool,
    pub trace: Option<Trace>,
    /// The backend that runs the collectives, if the driver does not.
    pub delegate: OnceLock<Arc<Delegate>>,
    /// Whether it has two ranks on one segment, and no option adds work to a call.
    is_pair: bool,
    links: Arc<LinkTable>,
    order: Arc<Order>,
    runners: Mutex<Runners>,
}

impl Engine {
    pub fn new(
        health: GangHealth,
        links: Arc<LinkTable>,
        options: Options,
        is_fake: bool,
        trace: Option<Trace>,
    ) -> Self {
        let runners = Runners::new(&health, links.clone(), options.compression, is_fake);
        Self {
            is_pair: runners.is_pair() && !options.monitored && trace.is_none(),
            runners: Mutex::new(runners),
            links,
            order: Arc::default(),
            delegate: OnceLock::new(),
            health,
            options,
            is_fake,
            trace,
        }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.health.members.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.health.members.size()
    }

    /// Visits each open link, with its peer.
    pub fn visit_ports(&self, visit: &mut dyn FnMut(usize, &mut Port)) {
        if let Some(mut runners) = lock_briefly(&self.runners)
            && let Some(links) = runners.links()
        {
            links.ports().for_each(|(peer, port)| visit(peer, port));
        }
        if let Some(delegate) = self.delegate.get() {
            delegate.visit_ports(visit);
        }
    }

    /// An option that came too late would otherwise be ignored, and with it the check that it asks for.
    #[cold]
    fn refuse_late_option(&self, operation: &str) {
        (self.health).cancel(&format!(
            "gave its {operation} an option after it was first polled"
        ));
    }

    /// The running call has failed or was dropped, so peers must no longer write its buffer.
    #[cold]
    fn end_loan(&self) {
        if !process::is_forked()
            && let Some(host) = lock(&self.runners)
                .links()
                .and_then(|links| links.host.as_mut())
        {
            host.abandon();
        }
    }

    pub fn close_links(&self) {
        if let Some(links) = lock(&self.runners).links() {
            links.close();
        }
        if let Some(delegate) = self.delegate.get() {
            delegate.close_links();
        }
    }
}

/// A gang's options, each with its value.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Options {
    pub timeout: Duration,
    pub high_priority: bool,
    pub reproducible: bool,
    pub monitored: bool,
    #[serde(with = "by_name")]
    pub compression: Compression,
}

/// Core knows nothing of serde.
mod by_name {
    use rallier_core::Compression;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &Compression, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(value.name())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Compression, D::Error> {
        String::deserialize(from)?.parse().map_err(Error::custom)
    }
}

impl Default for Options {
    fn default() -> Self {
        let timeout = Duration::from_secs(15 * 60);
        Self {
            timeout,
            high_priority: false,
            reproducible: false,
            monitored: false,
            compression: Compression::None,
        }
    }
}
