//! The side of rank 0: it waits for every rank, and then hands out the roster.

use super::client::find_rival;
use super::listener::{Arrival, EXCHANGE_LIMIT, MeetingListener, duplicate, open, version_failure};
use super::{CARD, JoinReply, JoinRequest, Joined, Meeting, Rendezvous, failure, key_exchange};
use crate::logging::warn;
use crate::net::{Connection, Inbound, Member, PROTOCOL, Roster, frame};
use crate::runtime::clock;
use crate::sys::descriptors;
use crate::{Error, ErrorKind, Result, text};
use smol::channel::Receiver;
use smol::future;
use std::collections::BTreeSet;
use std::time::Duration;

/// How long a failed rendezvous goes on telling ranks that arrive late.
const REFUSING: Duration = Duration::from_secs(2);
const WARN_AFTER: Duration = Duration::from_secs(60);
const RIVAL_PAUSE: Duration = Duration::from_millis(500);
/// The descriptors that rank 0 needs besides one for each rank.
const OWN_DESCRIPTORS: u64 = 24;

pub(super) async fn host(rendezvous: &Rendezvous, started: Duration) -> Result<Joined> {
    check_descriptors(rendezvous.place.size)?;
    let (door, arrivals) = open(rendezvous, started).await?;
    let (listener, own) = rendezvous.listen(door.key)?;
    let mut hall = Server {
        rendezvous,
        door: &door,
        own,
        seats: (0..rendezvous.place.size).map(|_| None).collect(),
        empty_seats: rendezvous.place.size - 1,
        contested: BTreeSet::new(),
        reached_itself: false,
        started,
        limit: rendezvous.timeout,
    };
    if let Err(error) = future::or(hall.fill(&arrivals), lose_to_rival(rendezvous, &door)).await {
        hall.refuse_all(&arrivals, &error).await;
        return Err(error);
    }
    // Whoever applies from now on is a duplicate, or early for the next rendezvous.
    drop(arrivals);
    let seated = (0..)
        .zip(hall.seats)
        .filter_map(|(rank, seat)| seat.map(|seat| (rank, seat)));
    let (connections, others): (Vec<_>, Vec<_>) = seated
        .map(|(rank, (connection, member))| ((rank, connection), member))
        .unzip();
    let roster = [vec![hall.own], others].concat();
    let answer = frame(&JoinReply::Roster(roster.clone()));
    for (_, connection) in &connections {
        // A rank that cannot take it is soon found dead or silent.
        clock::within(EXCHANGE_LIMIT, connection.write(&answer)).await;
    }
    let roster = Roster::new(0, roster, door.key);
    door.serve(&roster);
    Ok(Joined {
        roster,
        listener,
        connections,
        meeting_listener: Some(door),
    })
}

fn check_descriptors(size: usize) -> Result<()> {
    let (needed, limit) = (size as u64 + OWN_DESCRIPTORS, descriptors::limit());
    if needed <= limit {
        return Ok(());
    }
    let message = format!(
        "rank 0 needs over {needed} descriptors for {size} ranks, but may open {limit}; \
         raise `ulimit -Hn`"
    );
    Err(Error::new(ErrorKind::Io, "rendezvous", message))
}

/// A second rank 0 on another host finds its own port free, so it has to go and look.
async fn lose_to_rival(rendezvous: &Rendezvous, door: &MeetingListener) -> Result<()> {
    loop {
        clock::sleep(RIVAL_PAUSE).await;
        let looking = find_rival(rendezvous, door.listener.contact.identity);
        if let Some(refusal) = clock::within(EXCHANGE_LIMIT, looking).await.flatten() {
            return Err(refusal);
        }
    }
}

/// Where the applicants wait.
struct Server<'a> {
    rendezvous: &'a Rendezvous,
    door: &'a MeetingListener,
    own: Member,
    seats: Vec<Option<(Connection, Member)>>,
    empty_seats: usize,
    contested: BTreeSet<usize>,
    /// Whether the meeting place has been seen to lead to this door.
    reached_itself: bool,
    started: Duration,
    /// When the least patient rank gives up, from `started`.
    limit: Duration,
}

impl Server<'_> {
    async fn fill(&mut self, arrivals: &Receiver<Arrival>) -> Result<()> {
        let Rendezvous {
            meeting, secret, ..
        } = self.rendezvous;
        let contact = &self.door.listener.contact;
        let silent = || failure("the store does not answer");
        let mut may_share_key = None;
        if let Meeting::Store { store, .. } = meeting {
            may_share_key =
                Some(store).filter(|store| store.may_carry_secret() && secret.file.is_some());
            let card = frame(&(contact, may_share_key.is_some()));
            clock::within(self.limit, store.set(CARD, &card[4..]))
                .await
                .ok_or_else(silent)??;
        }
        let mut warned = false;
        while self.empty_seats > 0 {
            if let Some(Ok(arrival)) = clock::within(clock::TICK, arrivals.recv()).await {
                self.seat(arrival).await?;
                if self.empty_seats == 0 || !arrivals.is_empty() {
                    continue;
                }
            }
            let waited = clock::since(self.started);
            if waited >= self.limit {
                return Err(self.absence(waited));
            }
            if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                warn!("{}", self.absence(waited));
            }
            if let Some(store) = may_share_key.filter(|_| self.door.listener.wrong_secrets() > 0) {
                let [wanted, given] = key_exchange(&contact.identity);
                if clock::within(self.limit, store.get(&wanted))
                    .await
                    .ok_or_else(silent)??
                    .is_some()
                {
                    super::warn_of_open_store();
                    let giving = store.set(&given, &self.door.key.0);
                    clock::within(self.limit, giving)
                        .await
                        .ok_or_else(silent)??;
                    may_share_key = None;
                }
            }
        }
        Ok(())
    }

    async fn seat(&mut self, (dialler, application): Arrival) -> Result<()> {
        let Inbound {
            connection,
            rank,
            version,
        } = dialler;
        let Some(JoinRequest {
            size,
            member,
            patience,
        }) = application
        else {
            return Err(version_failure(rank, version, PROTOCOL));
        };
        if member.contact.identity == self.door.listener.contact.identity {
            self.reached_itself = true;
            return Ok(());
        }
        // A rank that was restarted may take the seat of its dead self.
        let seated = self.seats.get(rank).and_then(Option::as_ref);
        let seated = seated.filter(|(connection, _)| !connection.has_ended());
        let own = (rank == 0).then_some(&self.own);
        // This comes first, so that a stray from another job, of any size, does no harm.
        if let Some(first) = own.or(seated.map(|(_, member)| member)) {
            let error = duplicate(rank, first, &member);
            warn!("{error}");
            refuse(&connection, &error).await;
            self.contested.insert(rank);
            return Ok(());
        }
        let ours = self.seats.len();
        if size != ours || rank >= size {
            let message = format!(
                "rank {rank} ({}) expects {size} ranks, but rank 0 expects {ours}; \
                 give every rank the same WORLD_SIZE",
                member.name
            );
            let error = failure(message).blaming([rank]);
            refuse(&connection, &error).await;
            return Err(error);
        }
        self.limit = self
            .limit
            .min(clock::since(self.started).saturating_add(patience));
        self.empty_seats -= usize::from(self.seats[rank].replace((connection, member)).is_none());
        Ok(())
    }

    fn absence(&self, waited: Duration) -> Error {
        let absent: Vec<_> = (1..self.seats.len())
            .filter(|&rank| self.seats[rank].is_none())
            .collect();
        let (names, size) = (text::ranks(&absent), self.seats.len());
        let mut message = format!(
            "{names} of {size} did not join in {}",
            text::seconds(waited)
        );
        if !self.contested.is_empty() {
            let contested: Vec<_> = self.contested.iter().copied().collect();
            message += &format!("; two processes claimed {}", text::ranks(&contested));
        }
        if self.door.listener.wrong_secrets() > 0 {
            let advice = self.rendezvous.secret.advice();
            message += &format!("; a process with another secret was refused: {advice}");
        }
        if let Some(hint) = self.unreachability(waited) {
            message += &format!("; {hint}");
        }
        failure(message).blaming(absent)
    }

    /// Why other hosts may have been unable to reach this one.
    fn unreachability(&self, waited: Duration) -> Option<String> {
        let is_lost = !self.reached_itself && waited > 3 * RIVAL_PAUSE;
        match (self.rendezvous.exposure.only, &self.rendezvous.meeting) {
            (Some(only), _) => Some(format!(
                "the job listens only on {only}, so ranks on other hosts need another MASTER_ADDR \
                 on every rank"
            )),
            (None, Meeting::Address { host, .. }) if is_lost => Some(format!(
                "{host} does not seem to be the host of rank 0 ({}): check MASTER_ADDR",
                self.own.name
            )),
            _ => None,
        }
    }

    async fn refuse_all(&self, arrivals: &Receiver<Arrival>, error: &Error) {
        for (connection, _) in self.seats.iter().flatten() {
            refuse(connection, error).await;
        }
        // One of those who are missing is the culprit, and knows.
        let latecomers = async {
            for _ in 1..self.empty_seats {
                let Ok((dialler, _)) = arrivals.recv().await else {
                    return;
                };
                refuse(&dialler.connection, error).await;
            }
        };
        if clock::since(self.started) < self.limit {
            clock::within(REFUSING, latecomers).await;
        }
    }
}

async fn refuse(connection: &Connection, error: &Error) {
    clock::within(
        REFUSING,
        connection.send(&JoinReply::Refused(error.clone())),
    )
    .await;
}
