//! Entry points for the fuzz targets.

use super::checkpoint::{Reader, tensors};
use super::ledger::{Departure, Ledger, Limits, Schedule};
use super::protocol::{
    Action, Answer, Command, Direct, Event, EventKind, Part, Query, Read, Request, Stage,
};
use super::registry::Registry;
use super::spec::{Origin, Spec};
use super::{Asynchronous, Federated, Fill, Mode, Precision, Rule, Sgd, Synchronous};
use crate::roles::wire::{Envelope, decode, open_head};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

const CLIENTS: usize = 4;
const SLOTS: usize = 2;

fn ledger(now: Instant) -> Ledger {
    let limits = Limits {
        clients: CLIENTS,
        slots: SLOTS,
        memory: vec![1 << 30; 2],
    };
    let period = Some(Duration::from_secs(5));
    Ledger::new(limits, Registry::default(), Some(Schedule { period }), now)
}

/// Reads `bytes` as a checkpoint, and says whether they are a sound one.
pub fn params_checkpoint(bytes: &[u8]) -> bool {
    let Ok(mut file) = Reader::new(bytes, bytes.len() as u64, "fuzz".into()) else {
        return false;
    };
    let weights = file.weights.clone();
    let _ = ledger(Instant::now()).restore(&weights);
    for (id, buffer) in tensors(&weights) {
        let mut tensor = vec![0; weights[id].bytes(buffer)];
        file.read(&mut tensor)
            .expect("the header agrees with the length");
    }
    file.finish().is_ok()
}

/// Reads `bytes` as each thing that a peer can send, and gives the ledger what it can take.
pub fn params_request(bytes: &[u8]) {
    let _ = (
        open_head(bytes),
        Envelope::open(bytes),
        decode::<Stage>(bytes),
        decode::<Read>(bytes),
        decode::<Direct>(bytes),
    );
    let _ = (
        decode::<crate::Result<Answer>>(bytes),
        decode::<Vec<Command>>(bytes),
    );
    let (mut run, mut rest) = (Run::new(), bytes);
    while let Ok(((client, query), after)) = postcard::take_from_bytes::<(usize, Query)>(rest) {
        run.history = query.history;
        run.ask(client % CLIENTS, query.request, query.timeout);
        rest = after;
    }
    run.finish();
}

/// Lets `bytes` choose what clients do and when they die or come back, and checks the ledger's promises.
pub fn params_schedule(bytes: &[u8]) {
    let mut run = Run::new();
    let (mut keys, mut gone) = ([[0; MODES]; CLIENTS], [false; CLIENTS]);
    for &[choice, detail] in bytes.as_chunks().0 {
        let (client, weight) = (usize::from(choice) % CLIENTS, usize::from(detail) % MODES);
        let request = match (usize::from(choice) / CLIENTS, run.owed[client].pop_first()) {
            (0, _) if !gone[client] && detail < 64 => {
                gone[client] = true;
                let (died, is_awaited) = (detail % 2 == 0, detail % 3 == 0);
                run.ledger.depart(
                    Departure {
                        client,
                        died,
                        is_awaited,
                    },
                    run.now,
                );
                continue;
            }
            (0, _) if gone[client] => {
                gone[client] = !run.replace(client);
                continue;
            }
            (1..4, None) => {
                run.now += Duration::from_secs(2);
                run.ledger.tick(run.now);
                continue;
            }
            (_, Some((transaction, false))) => Request::Turn(transaction),
            (4, Some((transaction, true))) => Request::Cancel(transaction),
            (_, Some((transaction, true))) => Request::Commit(transaction),
            (16..20, None) => Request::EndStep,
            (20..24, None) if !gone[client] => {
                let weight = [DIRECT, TABLE][usize::from(detail % 2)];
                let part = part(weight, keys[client][weight]);
                keys[client][weight] += u64::from(run.push_directly(client, part));
                continue;
            }
            // Chance alone would seldom give the plain rounds after which a table is delegated.
            (24..32, None) => {
                for client in (0..CLIENTS)
                    .cycle()
                    .take(usize::from(detail) % (8 * CLIENTS))
                {
                    if !gone[client] && run.owed[client].is_empty() {
                        run.push_to_table(client, keys[client][TABLE]);
                        keys[client][TABLE] += 1;
                    }
                }
                continue;
            }
            (4..8, None) => Request::TakePart(detail > 64),
            (8..16, None) => Request::Settle(vec![weight]),
            (_, None) => {
                let fused = weight..MODES.min(weight + 1 + usize::from(detail > 200));
                let next = |weight: usize| {
                    let is_retry = detail % 7 == 0 && keys[client][weight] > 0;
                    keys[client][weight] += u64::from(!is_retry);
                    let round = keys[client][weight] - 1;
                    Part {
                        is_empty: detail % 5 == 0,
                        ..part(weight, round)
                    }
                };
                let action = Action::Push(fused.map(next).collect());
                Request::Offer {
                    action,
                    may_defer: detail % 3 != 0,
                }
            }
        };
        run.ask(client, request, Duration::from_secs(10));
    }
    run.finish();
}

fn part(weight: usize, round: u64) -> Part {
    Part {
        weight,
        round,
        samples: 1,
        learning_rate: None,
        is_empty: false,
    }
}

const MODES: usize = 8;
/// The weight that can be delegated.
const TABLE: usize = 0;
/// The weight that takes direct pushes.
const DIRECT: usize = MODES - 1;

fn modes() -> [Mode; MODES] {
    [
        Synchronous::new().shrink(true).into(),
        Synchronous::new().into(),
        Synchronous::new().shrink(true).into(),
        Synchronous::new().quota(2).into(),
        Asynchronous::new().max_lead(1).into(),
        Federated::new().into(),
        Federated::new()
            .quorum(3)
            .deadline(Duration::from_secs(3))
            .into(),
        Asynchronous::new().into(),
    ]
}

/// A ledger with one weight of each mode, and what a server would make of its commands.
struct Run {
    ledger: Ledger,
    now: Instant,
    calls: u64,
    unanswered: BTreeMap<u64, usize>,
    /// For each client, the transactions that it must act on, and whether they were granted.
    owed: [BTreeSet<(u64, bool)>; CLIENTS],
    reserved: BTreeMap<u64, Action>,
    counted: BTreeSet<(usize, usize, u64)>,
    /// For each weight, who has been added to its open round.
    added: BTreeMap<usize, Vec<usize>>,
    /// What goes with the next query.
    history: Vec<Event>,
    /// The direct pushes since the last recall, while the servers take them.
    direct: Option<Vec<(usize, Event)>>,
    serial: u64,
    /// The members of the table's rounds while it is delegated, and the pushes that its holders have.
    members: Vec<usize>,
    held: BTreeMap<usize, Part>,
    /// The transactions that were such pushes, and take no slot.
    adopted: BTreeSet<u64>,
}

impl Run {
    fn new() -> Self {
        let now = Instant::now();
        let (calls, unanswered, owed, reserved, counted, added) = Default::default();
        let mut run = Self {
            ledger: ledger(now),
            now,
            calls,
            unanswered,
            owed,
            reserved,
            counted,
            added,
            history: Vec::new(),
            direct: None,
            serial: 0,
            members: Vec::new(),
            held: BTreeMap::new(),
            adopted: BTreeSet::new(),
        };
        for (id, mode) in modes().into_iter().enumerate() {
            let rule = match mode {
                Mode::Federated(mode) => mode.into(),
                _ => Rule::from(Sgd::new(1.0)).mode(mode),
            };
            let (name, precision) = (id.to_string(), Precision::F32);
            let spec = Spec {
                name,
                precision,
                shape: if id == TABLE { vec![0, 1] } else { vec![1] },
                is_table: id == TABLE,
                rule,
                keyed: (id == TABLE).then_some(Fill::Zeros),
            };
            let action = Action::Init {
                spec,
                origin: Origin::Values { checksum: 0 },
            };
            run.ask(
                0,
                Request::Offer {
                    action,
                    may_defer: false,
                },
                Duration::MAX,
            );
            let (transaction, _) = run.owed[0].pop_first().expect("an init is granted at once");
            run.ask(0, Request::Commit(transaction), Duration::MAX);
        }
        run
    }

    fn ask(&mut self, client: usize, request: Request, timeout: Duration) {
        self.calls += 1;
        self.unanswered.insert(self.calls, client);
        let mut history = std::mem::take(&mut self.history);
        let direct = self.direct.iter().flatten();
        history.extend(direct.filter(|(c, _)| *c == client).map(|(_, e)| e.clone()));
        let query = Query {
            request,
            timeout,
            history,
        };
        self.ledger.request(self.calls, client, query, self.now);
        self.check();
    }

    /// Returns whether a newcomer was let in for `client`.
    fn replace(&mut self, client: usize) -> bool {
        self.check();
        self.calls += 1;
        self.unanswered.insert(self.calls, client);
        self.ledger.arrive(self.calls, client, self.now);
        let mut answers = self.ledger.answers.iter();
        let is_in = answers.any(|(call, answer)| *call == self.calls && answer.is_ok());
        self.owed[client].clear();
        self.check();
        is_in
    }

    /// Returns whether the servers take it.
    fn push_directly(&mut self, client: usize, part: Part) -> bool {
        self.check();
        let has_room = self.members.contains(&client) && !self.held.contains_key(&client);
        let is_taken = part.weight == DIRECT || has_room;
        let Some(events) = self.direct.as_mut().filter(|_| is_taken) else {
            return false;
        };
        self.serial += 1;
        let (serial, kind) = (self.serial, EventKind::Push(vec![part.clone()]));
        events.push((client, Event { serial, kind }));
        if part.weight == DIRECT {
            self.count(client, &part);
            return true;
        }
        self.held.insert(client, part);
        if self.held.len() == self.members.len() {
            for (client, part) in std::mem::take(&mut self.held) {
                self.count(client, &part);
            }
        }
        true
    }

    fn count(&mut self, client: usize, part: &Part) {
        let is_new = self.counted.insert((part.weight, client, part.round));
        assert!(is_new, "a push counted twice");
    }

    fn push_to_table(&mut self, client: usize, round: u64) {
        if !self.push_directly(client, part(TABLE, round)) {
            let (action, may_defer) = (Action::Push(vec![part(TABLE, round)]), true);
            let timeout = Duration::from_secs(10);
            self.ask(client, Request::Offer { action, may_defer }, timeout);
            if let Some(&(transaction, true)) = self.owed[client].first() {
                self.owed[client].pop_first();
                self.ask(client, Request::Commit(transaction), timeout);
            }
        }
    }

    fn check(&mut self) {
        while !self.ledger.commands.is_empty() {
            let command = self.ledger.commands.remove(0);
            match command {
                Command::Reserve(transaction, action) => {
                    assert!(self.reserved.insert(transaction, action).is_none())
                }
                Command::Release(transaction) => {
                    assert!(self.reserved.remove(&transaction).is_some())
                }
                Command::Apply {
                    transaction,
                    client,
                } => self.apply(transaction, client),
                Command::Step(weight) | Command::Skip(weight) => {
                    assert!(self.added.remove(&weight).is_some(), "a round ended empty");
                }
                Command::Open => assert!(self.direct.replace(Vec::new()).is_none()),
                Command::Recall => {
                    let events = self.direct.take().expect("a recall follows an opening");
                    self.members.clear();
                    self.ledger.recalled(events, self.now);
                }
                Command::Delegate(weight, members) => {
                    let is_idle = self.held.is_empty() && !self.added.contains_key(&weight);
                    assert!(weight == TABLE && self.direct.is_some() && is_idle);
                    self.members = members;
                }
                Command::Adopt {
                    transaction,
                    client,
                    ..
                } => {
                    let part = self.held.remove(&client).expect("the holders have it");
                    self.reserved.insert(transaction, Action::Push(vec![part]));
                    self.adopted.insert(transaction);
                }
                Command::Checkpoint { .. } => {
                    assert!(self.direct.is_none(), "a checkpoint may split a push");
                    self.ledger.saved(Ok(()), self.now);
                }
                Command::Stop => {}
            }
            let in_slots = self.reserved.keys().filter(|id| !self.adopted.contains(id));
            assert!(in_slots.count() <= SLOTS, "too many pushes are staged");
        }
        assert!(
            self.held.is_empty() || !self.members.is_empty(),
            "a recall lost a push"
        );
        for (call, answer) in self.ledger.answers.drain(..) {
            let client = self
                .unanswered
                .remove(&call)
                .expect("a call is answered once");
            match answer {
                Ok(Answer::Granted(transaction, _)) => {
                    self.owed[client].insert((transaction, true))
                }
                Ok(Answer::Later(transaction)) => self.owed[client].insert((transaction, false)),
                _ => continue,
            };
        }
    }

    fn apply(&mut self, transaction: u64, client: usize) {
        for part in self
            .reserved
            .remove(&transaction)
            .expect("it was reserved")
            .parts()
        {
            self.count(client, part);
            assert!(
                part.weight != TABLE || self.members.is_empty(),
                "the ledger added to a delegated round"
            );
            let added = self.added.entry(part.weight).or_default();
            assert!(
                !added.contains(&client),
                "a round has two pushes of one client"
            );
            added.push(client);
        }
    }

    fn finish(mut self) {
        for client in 0..CLIENTS {
            let (died, is_awaited) = (true, false);
            self.ledger.depart(
                Departure {
                    client,
                    died,
                    is_awaited,
                },
                self.now,
            );
        }
        self.check();
        assert_eq!(self.unanswered, BTreeMap::new(), "a call hangs");
    }
}

#[cfg(test)]
mod tests {
    use super::{Action, Departure, Duration, Request, Run, part};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_deferred_push_fails_if_its_round_lost_a_client_before_it_asked_for_its_turn() {
        let (mut run, strict, timeout) = (Run::new(), 1, Duration::MAX);
        // The first takes the one slot for pushes that come early.
        let [(staged, true), (deferred, false)] = [2, 1].map(|client| {
            let (action, may_defer) = (Action::Push(vec![part(strict, 0)]), true);
            run.ask(client, Request::Offer { action, may_defer }, timeout);
            run.owed[client].pop_first().unwrap()
        }) else {
            panic!("one push is granted, and the other deferred");
        };
        run.ask(2, Request::Commit(staged), timeout);
        let departure = Departure {
            client: 0,
            died: false,
            is_awaited: false,
        };
        run.ledger.depart(departure, run.now);
        run.check();
        run.ask(1, Request::Turn(deferred), timeout);
        assert!(run.unanswered.is_empty() && run.owed[1].is_empty());
        run.finish();
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 300, failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_ledger_keeps_its_promises(bytes in prop::collection::vec(any::<u8>(), 0..400)) {
            super::params_schedule(&bytes);
            super::params_request(&bytes);
            super::params_checkpoint(&bytes);
        }
    }
}
