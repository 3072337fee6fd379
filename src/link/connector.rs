//! Opens the links of a job's gangs, on the control thread. Either rank may dial.

use super::encrypted::Encrypted;
use super::table::LinkKey;
use super::{Lane, LinkTable, Port};
use crate::logging::{debug, warn};
use crate::net::{Connection, DialError, Hello, Roster, Route};
use crate::runtime::{control, unblock};
use crate::sys::{limits::Limit, lock};
use crate::{Error, ErrorKind, Result, text};
use rallier_core::link::{Backend, LinkOptions, Reach};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::channel::Receiver;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How long a backend may wait for its other end, in any one call on the socket.
const OPEN_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How often a dial that broke off is tried again before the next backend gets its turn.
const RETRIES: usize = 8;
/// How many left gangs are remembered, to refuse members that have not heard.
const REMEMBERED: usize = 1024;

/// What follows [`Hello::Link`].
#[derive(Serialize, Deserialize)]
pub(super) struct LinkRequest {
    pub gang: u64,
    pub lane: Lane,
    pub backend: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum LinkReply {
    Open,
    /// Both ranks dialled, and the lower one's connection wins.
    Yield,
    /// This rank has yet to make the gang.
    NotYet,
    Refused(String),
}

pub(crate) struct Connector {
    roster: Arc<Roster>,
    backends: Vec<Arc<dyn Backend>>,
    gangs: Mutex<Gangs>,
}

#[derive(Default)]
struct Gangs {
    tables: HashMap<u64, Weak<LinkTable>>,
    left: VecDeque<u64>,
}

impl Connector {
    /// Fails if some peer shares no backend with this rank, or prices the links differently.
    pub fn new(roster: Arc<Roster>, backends: Vec<Arc<dyn Backend>>) -> Result<Arc<Self>> {
        super::costs::check_agreement(&roster)?;
        let this = Self {
            roster,
            backends,
            gangs: Mutex::default(),
        };
        let is_cut_off = |&(peer, _): &(usize, _)| {
            peer != this.roster.rank && this.backends_for(peer).next().is_none()
        };
        let Some((peer, member)) = this.roster.members().into_iter().find(is_cut_off) else {
            return Ok(Arc::new(this));
        };
        let [ours, theirs] = [this.roster.own(), &member]
            .map(|member| text::list(member.backends.iter().map(|offer| offer.name.clone())));
        let message = format!(
            "no backend joins this rank (which has: {ours}) to rank {peer} (which has: {theirs}); \
             shm needs one host, so leave RALLIER_BACKEND unset or give both tcp"
        );
        Err(Error::new(ErrorKind::Config, "rendezvous", message).blaming([peer]))
    }

    /// Answers the peers that dial, until the job ends.
    pub fn serve(self: Arc<Self>, requests: Receiver<(usize, Connection)>) {
        let serving = async move {
            while let Ok((from, connection)) = requests.recv().await {
                control::spawn(self.clone().accept(from, connection)).detach();
            }
        };
        control::spawn(serving).detach();
    }

    pub(super) fn register(&self, table: &Arc<LinkTable>) {
        let tables = &mut lock(&self.gangs).tables;
        tables.insert(table.members.id, Arc::downgrade(table));
    }

    pub(super) fn unregister(&self, gang: u64) {
        let mut gangs = lock(&self.gangs);
        gangs.tables.remove(&gang);
        if gangs.left.len() == REMEMBERED {
            gangs.left.pop_front();
        }
        gangs.left.push_back(gang);
    }

    /// Those that can reach the job's rank `peer`, the best first.
    pub(super) fn backends_for(&self, peer: usize) -> impl Iterator<Item = &Arc<dyn Backend>> {
        let (own, peer) = (self.roster.own(), self.roster.member(peer));
        let reaches = move |backend: &&Arc<dyn Backend>| {
            own.can_link(&peer, backend.name(), backend.reach() == Reach::Host)
        };
        self.backends.iter().filter(reaches)
    }

    /// Starts to open a link of `table`.
    pub(super) fn dial(self: &Arc<Self>, table: &Arc<LinkTable>, key: LinkKey) {
        let dialler = Dialler {
            connector: self.clone(),
            table: Arc::downgrade(table),
            gang: table.members.id,
            key,
            job_peer: table.members.job_ranks[key.1],
        };
        control::spawn(dialler.run()).detach();
    }

    async fn accept(self: Arc<Self>, from: usize, connection: Connection) -> io::Result<()> {
        let request: LinkRequest = connection.recv().await?;
        let (table, has_left) = {
            let gangs = lock(&self.gangs);
            let table = gangs.tables.get(&request.gang).and_then(Weak::upgrade);
            (table, gangs.left.contains(&request.gang))
        };
        if table.is_none() && !has_left {
            return connection.send(&LinkReply::NotYet).await;
        }
        if let (Some(table), Lane::Segment | Lane::Buffers) = (&table, request.lane) {
            return super::shared::serve(table, request.lane, connection).await;
        }
        let backend = (self.backends.iter()).find(|ours| ours.name() == request.backend);
        let peer = table.as_ref().and_then(|table| table.members.rank_of(from));
        let (Some(table), Some(peer), Some(backend)) = (table, peer, backend) else {
            let refusal = LinkReply::Refused("it has left the gang".into());
            return connection.send(&refusal).await;
        };
        let key = (request.lane, peer);
        if !table.begin_accepting(key) {
            return connection.send(&LinkReply::Yield).await;
        }
        let opened = async {
            connection.send(&LinkReply::Open).await?;
            open(&table, backend, connection, key, false).await
        };
        if let Err(error) = opened.await {
            let rank = table.members.rank;
            debug!("rank {rank} could not accept a link from rank {peer}: {error}");
            // Short of memory alone, a later backend may do.
            let is_last =
                (self.backends_for(from).last()).is_some_and(|last| Arc::ptr_eq(last, backend));
            if let Some(limit) = Limit::behind(&error).filter(|&it| is_last || it != Limit::Memory)
            {
                table.health.reach_limit(limit);
            }
            table.stop_accepting(key);
        }
        Ok(())
    }
}

async fn open(
    table: &LinkTable,
    backend: &Arc<dyn Backend>,
    connection: Connection,
    key: LinkKey,
    dialled: bool,
) -> io::Result<()> {
    let mut options = LinkOptions::default();
    (options.dialled, options.high_priority) = (dialled, table.high_priority);
    let ((socket, session), own) = (connection.into_blocking(OPEN_LIMIT)?, backend.clone());
    if session.is_some() {
        table.record_encrypted(key);
    }
    let port = unblock(move || {
        let (link, capabilities) = (own.open(socket, options)?, own.capabilities());
        let (link, capabilities) = match session {
            Some(session) => Encrypted::wrap(link, capabilities, session),
            None => (link, capabilities),
        };
        Ok(Port::new(link, capabilities))
    });
    let port: io::Result<Port> = port.await;
    table.record_opened(key, port?, backend.name());
    Ok(())
}

struct Dialler {
    connector: Arc<Connector>,
    table: Weak<LinkTable>,
    gang: u64,
    key: LinkKey,
    job_peer: usize,
}

impl Dialler {
    async fn run(self) {
        let (mut reasons, mut limit) = (Vec::new(), None);
        let backends: Vec<_> = self.connector.backends_for(self.job_peer).collect();
        for backend in backends {
            match self.dial(backend).await {
                Ok(()) if reasons.is_empty() => return,
                Ok(()) => {
                    let (name, peer, reasons) = (backend.name(), self.key.1, reasons.join("; "));
                    return warn!("the link to rank {peer} falls back to {name} ({reasons})");
                }
                Err(error) => {
                    limit = Limit::of(&error);
                    reasons.push(format!("{}: {error}", backend.name()));
                }
            }
        }
        if let Some(table) = self.wanted() {
            if let Some(limit) = limit {
                table.health.reach_limit(limit);
            }
            let reason = format!("it could not be opened ({})", reasons.join("; "));
            table.record_failed(self.key, reason);
        }
    }

    /// The gang's table, while it still waits for this dial.
    fn wanted(&self) -> Option<Arc<LinkTable>> {
        (self.table.upgrade()).filter(|table| table.is_dialling(self.key))
    }

    /// `Ok` once the link is open, or no longer this dial's to open.
    async fn dial(&self, backend: &Arc<dyn Backend>) -> io::Result<()> {
        let route = match backend.reach() {
            Reach::Host => Route::Unix,
            _ => Route::Tcp,
        };
        let request = LinkRequest {
            gang: self.gang,
            lane: self.key.0,
            backend: backend.name().into(),
        };
        let (mut pause, mut retries) = (FIRST_PAUSE, 0);
        while self.wanted().is_some() {
            let answered = async {
                let roster = &self.connector.roster;
                let connection = roster.dial(self.job_peer, route, Hello::Link).await?;
                connection.send(&request).await?;
                Ok::<_, DialError>((connection.recv().await?, connection))
            };
            match (answered.await, self.wanted()) {
                (_, None) => break,
                (Ok((LinkReply::Open, connection)), Some(table)) => {
                    return open(&table, backend, connection, self.key, true).await;
                }
                (Ok((LinkReply::Refused(reason), _)), _) => return Err(io::Error::other(reason)),
                (Ok((LinkReply::Yield | LinkReply::NotYet, _)), _) => {}
                // Only the heartbeats can tell a frozen peer from a link that cannot be made.
                (Err(error), _) if error.is_absence() || retries == RETRIES => {
                    return Err(error.into_io());
                }
                (Err(_), _) => retries += 1,
            }
            Timer::after(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(())
    }
}
