//! Joins a job.

use super::grow::{Source, Terms};
use super::{Gang, GangOptions, check_place, invalid};
use crate::engine::Options;
use crate::engine::Trace;
use crate::env::{JobId, Place, Settings, parse_address};
use crate::health::{GangHealth, Members, changes};
use crate::link::collective::{self, Choice};
use crate::link::{Backend, Connector, offer, select};
use crate::net::rendezvous::{Admitted, Joined, Meeting, Rendezvous, join_locally};
use crate::net::{Crowding, Encryption, Exposure, PROTOCOL, Secret};
use crate::runtime::{clock, control};
use crate::sys::blame::{Verdict, own_slot, report_blame};
use crate::{Device, Error, ErrorKind, Result, Store, logging};
use futures::future::try_join_all;
use rallier_core::link::Reach;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Each pair of them may take several descriptors.
const MAX_LOCAL_RANKS: usize = 1024;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// The clock that measures heartbeats is too coarse for less.
const LEAST_HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(200);

/// How often a newcomer is let in and fails to reach the members, before it gives up.
const JOIN_ATTEMPTS: usize = 8;

/// How to join a job. What is not set here comes from the environment.
///
/// ```no_run
/// # rallier::block_on(async {
/// let builder = rallier::Gang::builder().rank(1).size(2).address("localhost:29500");
/// let gang = builder.backend("tcp").build().await?;
/// # gang.close().await }).unwrap();
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    rank: Option<usize>,
    size: Option<usize>,
    launched_together: Option<std::ops::Range<usize>>,
    address: Option<String>,
    store: Option<Arc<dyn Store>>,
    backend: Option<String>,
    own_backends: Vec<Arc<dyn Backend>>,
    device: Option<Device>,
    secret: Option<String>,
    encrypt: Option<bool>,
    interfaces: Option<String>,
    heartbeat_timeout: Option<Duration>,
    timeout: Option<Duration>,
    options: GangOptions,
    newcomer: Option<bool>,
}

impl Builder {
    /// This process's rank.
    pub fn rank(self, rank: usize) -> Self {
        Self {
            rank: Some(rank),
            ..self
        }
    }

    /// The number of ranks, up to 65,536.
    pub fn size(self, size: usize) -> Self {
        Self {
            size: Some(size),
            ..self
        }
    }

    /// This process's launcher counts only `ranks`, and another may start the rest.
    #[cfg(feature = "params")]
    pub(crate) fn launched_together(self, ranks: std::ops::Range<usize>) -> Self {
        Self {
            launched_together: Some(ranks),
            ..self
        }
    }

    /// Where rank 0 listens: `host:port`, or `[address]:port` for IPv6.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self {
            address: Some(address.into()),
            store: None,
            ..self
        }
    }

    /// Meets through `store` instead of at an address.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self {
            store: Some(store),
            address: None,
            ..self
        }
    }

    /// The backends that may be used, the best first, with commas between. By default each peer
    /// gets the best one that reaches it.
    ///
    /// One of them may bring its own collectives, as `nccl` does. It runs on the device that
    /// `LOCAL_RANK` numbers, and the others, or else the default ones, carry the messages.
    pub fn backend(self, names: impl Into<String>) -> Self {
        Self {
            backend: Some(names.into()),
            ..self
        }
    }

    /// Uses a backend of your own, in place of the default ones and of `RALLIER_BACKEND`. Sub-gangs
    /// and [`shrink`](Gang::shrink) inherit it. Two ranks are joined by a backend whose name they share.
    ///
    /// To fall back on others, name those with [`backend`](Self::backend). Yours comes first, unless
    /// that list names it too.
    pub fn with_backend(mut self, backend: impl Backend + 'static) -> Self {
        self.own_backends.push(Arc::new(backend));
        self
    }

    /// The network interfaces to use, by name or address, with commas between. By default, all.
    pub fn interfaces(self, names: impl Into<String>) -> Self {
        Self {
            interfaces: Some(names.into()),
            ..self
        }
    }

    /// Runs the collectives on `device`. A CUDA device picks `nccl`, unless another backend with
    /// its own collectives is named.
    pub fn device(self, device: Device) -> Self {
        Self {
            device: Some(device),
            ..self
        }
    }

    /// What every connection must prove that it knows.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self {
            secret: Some(secret.into()),
            ..self
        }
    }

    /// With `false`, encrypts nothing, which is for a private network. With `true`, encrypts on
    /// loopback too. By default, all that leaves the host is encrypted. Every rank must choose alike.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self {
            encrypt: Some(encrypt),
            ..self
        }
    }

    /// See [`GangOptions::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// How long a rank may be silent before it counts as frozen: 30 s by default, at least 0.2 s.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self {
            heartbeat_timeout: Some(timeout),
            ..self
        }
    }

    /// The options of the gang.
    pub fn options(self, options: GangOptions) -> Self {
        Self { options, ..self }
    }

    /// Whether to join a job that runs already, when one of its gangs [grows](Gang::grow). The job
    /// then gives the rank and the gang's options. The default is `RALLIER_JOIN`.
    pub fn newcomer(self, newcomer: bool) -> Self {
        Self {
            newcomer: Some(newcomer),
            ..self
        }
    }

    /// Waits until every rank has joined. They may start in any order.
    pub async fn build(self) -> Result<Gang> {
        logging::init();
        let plan = self.plan(false)?;
        if let Some(rendezvous) = plan.rendezvous.as_ref().filter(|_| plan.is_newcomer) {
            return Box::pin(plan.join_late(rendezvous)).await;
        }
        let gang = plan.meet().await?;
        report_blame(own_slot(), Verdict::Met);
        if plan.rendezvous.is_none() {
            let source = Source::Alone(Arc::new((self, OnceLock::new())));
            let _ = gang.0.growth.source.set(source);
        }
        if let Some((backend, device)) = plan.delegate {
            (gang.engine().delegate_to("rendezvous", backend, device)).await?;
        }
        Ok(gang)
    }

    /// [`Gang::local`], with these options. The ranks are joined by `shm`, or by a backend that you
    /// name or give and that reaches one host. With a CUDA device, rank `r` takes the one `r` after it.
    pub fn build_local(self, size: usize) -> Result<Vec<Gang>> {
        logging::init();
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            let message = format!("one process holds 1 to {MAX_LOCAL_RANKS} ranks, not {size}");
            return Err(invalid("rendezvous", message));
        }
        let mut builder = self.rank(0).size(1).newcomer(false);
        if builder.backend.is_none() && builder.own_backends.is_empty() {
            builder = builder.backend("shm");
        }
        let mut plan = builder.plan(false)?;
        plan.backends
            .retain(|backend| backend.reach() == Reach::Host);
        if plan.backends.is_empty() {
            return Err(config(
                "the ranks of one process need a backend for one host, such as shm",
            ));
        }
        control::start("rendezvous")?;
        let offers = Vec::from_iter(plan.backends.iter().map(|each| offer(&**each, None)));
        let ranks = join_locally(size, &offers, plan.heartbeat_timeout).map_err(|error| {
            Error::new(
                ErrorKind::Io,
                "rendezvous",
                format!("cannot join {size} ranks: {error}"),
            )
        })?;
        let start = |joined: Joined| {
            let (rank, roster) = (joined.roster.rank, Some(joined.roster.clone()));
            let members = Members::new(0, rank, (0..size).collect(), roster);
            let members = members.crowding(&Crowding::default());
            plan.start(joined, members, plan.options, plan.trace(rank)?)
        };
        let gangs: Vec<_> = ranks.into_iter().map(start).collect::<Result<_>>()?;
        if let Some((backend, first)) = &plan.delegate {
            let devices = backend.devices().unwrap_or_default();
            let open = |(rank, gang): (usize, &Gang)| {
                let device = match first {
                    Some(Device::Cuda(first)) => Some(Device::Cuda(first.saturating_add(rank))),
                    _ => first.or(devices.iter().cycle().nth(rank).copied()),
                };
                let (gang, backend) = (gang.clone(), backend.clone());
                async move {
                    gang.engine()
                        .delegate_to("rendezvous", backend, device)
                        .await
                }
            };
            crate::block_on(try_join_all(gangs.iter().enumerate().map(open)))?;
        }
        Ok(gangs)
    }

    /// A gang of one that newcomers can find, if there is a place to meet.
    pub(super) async fn listen_alone(self) -> Result<Gang> {
        let mut plan = self.plan(true)?;
        plan.trace = None;
        plan.meet().await
    }

    /// With `listens_alone`, even a job of one process has a rendezvous.
    fn plan(&self, listens_alone: bool) -> Result<Plan> {
        let is_alone = self.size == Some(1);
        let by_variable = !is_alone && Settings::options_from_env()?.is_newcomer;
        let is_newcomer = self.newcomer.unwrap_or(by_variable);
        let told_where = self.address.is_some() || self.store.is_some();
        let given = self.rank.zip(self.size).map(|(rank, size)| {
            check_place("rendezvous", rank, size).map(|()| Place { rank, size })
        });
        let settings = match is_newcomer {
            true => Settings::of_newcomer(told_where)?,
            false => Settings::beside(given.transpose()?, told_where || is_alone)?,
        };
        let place = self.place(&settings)?;
        let list = |names: &str| Vec::from_iter(names.split(',').map(|name| name.trim().into()));
        let names = self.backend.as_deref().map(list);
        let interfaces = self.interfaces.as_deref().map(list);
        let names = names.or_else(|| {
            settings
                .backend
                .clone()
                .filter(|_| self.own_backends.is_empty())
        });
        let (delegate, names) = collective::select(names, self.device, &self.own_backends)?;
        let backends = select::select(names.as_deref(), &self.own_backends)?;
        let mut base = Options::default();
        base.timeout = self.timeout.or(settings.timeout).unwrap_or(base.timeout);
        let options = self.options.over(base, "rendezvous")?;
        let heartbeat_timeout = self.heartbeat_timeout.or(settings.heartbeat_timeout);
        let heartbeat_timeout = heartbeat_timeout.unwrap_or(HEARTBEAT_TIMEOUT);
        if heartbeat_timeout < LEAST_HEARTBEAT_TIMEOUT {
            return Err(config(format!(
                "a heartbeat timeout of {heartbeat_timeout:?} is too short: the least is \
                 {LEAST_HEARTBEAT_TIMEOUT:?}"
            )));
        }
        let meeting = self.meeting(&settings)?;
        let mut plan = Plan {
            rendezvous: None,
            is_newcomer,
            delegate: delegate.map(|backend| (backend, self.device)),
            backends,
            options,
            heartbeat_timeout,
            trace: settings.trace,
        };
        if place.size == 1 && !is_newcomer && !(listens_alone && meeting.is_some()) {
            return Ok(plan);
        }
        if plan.backends.is_empty() {
            return Err(select::no_backend());
        }
        let meeting = meeting.ok_or_else(|| {
            config("the ranks have no place to meet: give an address, or set MASTER_ADDR and MASTER_PORT")
        })?;
        let given = self.secret.as_deref().or(settings.secret.as_deref());
        if given.is_some_and(|secret| secret.trim().is_empty()) {
            return Err(config(
                "the secret is empty: give some text, or none for the user's own",
            ));
        }
        let encryption = Encryption::new(self.encrypt.or(settings.encrypt))?;
        let together = self.launched_together.clone();
        plan.rendezvous = Some(Arc::new(Rendezvous {
            exposure: Exposure::new(
                meeting.host(),
                interfaces.or(settings.interfaces).as_deref(),
                settings.ports,
            )?,
            secret: Secret::load(given)?.with_encryption(encryption),
            version: PROTOCOL,
            job: JobId::from_env(together.unwrap_or(0..place.size), place.size),
            place,
            meeting,
            backends: plan
                .backends
                .iter()
                .map(|each| offer(&**each, settings.network))
                .collect(),
            timeout: options.timeout,
            heartbeat_timeout,
        }));
        Ok(plan)
    }

    fn place(&self, settings: &Settings) -> Result<Place> {
        let size = self.size.or(settings.place.map(|place| place.size));
        let alone = size.is_none_or(|size| size <= 1).then_some(0);
        let launched = settings
            .place
            .map(|place| place.rank)
            .filter(|_| self.size != Some(1));
        let Some(rank) = self.rank.or(launched).or(alone) else {
            return Err(invalid(
                "rendezvous",
                "a size was given without a rank: give both",
            ));
        };
        let size = size.unwrap_or(1);
        check_place("rendezvous", rank, size).map(|()| Place { rank, size })
    }

    fn meeting(&self, settings: &Settings) -> Result<Option<Meeting>> {
        Ok(match (&self.address, &self.store) {
            (Some(address), _) => {
                let (host, port) = parse_address(address)?;
                Some(Meeting::Address {
                    hosts: vec![host],
                    port,
                })
            }
            (None, Some(store)) => {
                // It says only whether the job may stay on loopback, and where rank 0 may be.
                let host = store.host().or_else(|| std::env::var("MASTER_ADDR").ok());
                let host = host.map(|host| host.trim().trim_matches(['[', ']']).to_owned());
                Some(Meeting::Store {
                    store: store.clone(),
                    host: host.filter(|host| !host.is_empty()),
                })
            }
            (None, None) => settings.meeting.clone().map(Meeting::from),
        })
    }
}

/// What a builder and the environment come to.
struct Plan {
    /// None for a job of one process.
    rendezvous: Option<Arc<Rendezvous>>,
    is_newcomer: bool,
    backends: Vec<Arc<dyn Backend>>,
    delegate: Option<Choice>,
    options: Options,
    heartbeat_timeout: Duration,
    trace: Option<PathBuf>,
}

impl Plan {
    fn trace(&self, rank: usize) -> Result<Option<Trace>> {
        let folder = self.trace.as_deref();
        folder.map(|folder| Trace::create(folder, rank)).transpose()
    }

    async fn meet(&self) -> Result<Gang> {
        let Some(rendezvous) = &self.rendezvous else {
            let alone = GangHealth::alone(Members::new(0, 0, vec![0], None), self.options.timeout);
            return Ok(Gang::assemble(
                alone,
                None,
                self.options,
                false,
                self.trace(0)?,
            ));
        };
        let Place { rank, size } = rendezvous.place;
        let (trace, joined) = (self.trace(rank)?, rendezvous.meet().await?);
        let members = Members::new(0, rank, (0..size).collect(), Some(joined.roster.clone()));
        let members = members.crowding(&Crowding::default());
        let gang = self.start(joined, members, self.options, trace)?;
        gang.expect_newcomers().await;
        Ok(gang)
    }

    async fn join_late(&self, rendezvous: &Rendezvous) -> Result<Gang> {
        let (started, mut attempts) = (clock::now(), 0);
        loop {
            let Admitted {
                joined,
                job_ranks,
                terms,
            } = rendezvous.join_late(started).await?;
            let (terms, roster) = (Terms::read(&terms, job_ranks.len())?, joined.roster.clone());
            let rank = job_ranks.iter().take_while(|&&each| each != roster.rank);
            let trace = self.trace(roster.rank)?;
            let members = Members::new(terms.id, rank.count(), job_ranks, Some(roster));
            let members = members.crowding(&terms.crowding);
            let gang = self.start(joined, members, terms.options, trace)?;
            if changes::confirm_growth(&gang).await == Ok(true) {
                gang.health().note_joined();
                gang.finish_growth(terms.founders, self.delegate.clone())
                    .await;
                return Ok(gang);
            }
            attempts += 1;
            if attempts == JOIN_ATTEMPTS {
                return Err(gang.health().error("rendezvous"));
            }
        }
    }

    /// Makes this rank's first gang of the job.
    fn start(
        &self,
        joined: Joined,
        members: Members,
        options: Options,
        trace: Option<Trace>,
    ) -> Result<Gang> {
        let connector = Connector::new(joined.roster.clone(), self.backends.clone())?;
        let (health, requests) = GangHealth::of_job(joined, members, options.timeout);
        connector.clone().serve(requests);
        let gang = Gang::assemble(health, Some(connector), options, false, trace);
        if let Some(rendezvous) = self.rendezvous.clone() {
            let _ = gang.0.growth.source.set(Source::Job(rendezvous));
        }
        Ok(gang)
    }
}

fn config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, "rendezvous", message)
}
