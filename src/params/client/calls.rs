//! How a client carries out its calls: it checks, then pushes, then pulls.

use super::direct::{DirectPushes, await_rounds};
use super::session::{Payload, Session, unexpected};
use super::weight::WeightInfo;
use super::{Pull, Push};
use crate::params::aggregator::{LEARNING_RATE, WEIGHT};
use crate::params::checks::{check_len, check_rate, check_rows_size, refusal};
use crate::params::protocol::{
    Action, Answer, Description, EventKind, Part, Read, Request, Sequence, Status,
    UNRESERVED_BYTES, WeightId,
};
use crate::params::spec::{Origin, Spec};
use crate::params::{Mode, Number, Precision};
use crate::roles::wire::MAX_IN_FLIGHT;
use crate::roles::{self, Role};
use crate::runtime::clock;
use crate::{Error, ErrorKind, Result, text};
use smol::Task;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

/// Each deferred push keeps a call in flight, and the other calls need room too.
const MAX_DEFERRED: usize = MAX_IN_FLIGHT / 2;

/// A push that came before its turn. The servers have no room for it, so a copy waits here.
struct Deferred {
    weights: BTreeSet<WeightId>,
    delivery: Task<Result<()>>,
}

pub(super) struct Calls {
    pub session: Session,
    known: HashMap<String, WeightInfo>,
    deferred: Vec<Deferred>,
    /// Whether the last push has been followed by neither a pull nor an error.
    unconfirmed: bool,
    direct: DirectPushes,
    /// Whether the last push was direct, so that the end of its step can be too.
    pushes_directly: bool,
    has_left: bool,
    step_began: Instant,
    steps: usize,
}

impl Calls {
    pub fn new(session: Session) -> Self {
        let generation = session.requests.member().generation();
        Self {
            session,
            known: HashMap::new(),
            deferred: Vec::new(),
            unconfirmed: false,
            direct: DirectPushes::of_generation(generation),
            pushes_directly: false,
            has_left: false,
            step_began: Instant::now(),
            steps: 0,
        }
    }

    async fn describe(&mut self, name: &str) -> Result<Description> {
        match self
            .session
            .ask(Request::Describe { name: name.into() })
            .await?
        {
            Answer::Described(description) => {
                self.direct.after = description.after;
                Ok(*description)
            }
            other => Err(unexpected(other)),
        }
    }

    pub async fn learn(&mut self, name: &str) -> Result<&WeightInfo> {
        if !self.known.contains_key(name) {
            let known = WeightInfo::new(self.describe(name).await?, self.session.servers());
            self.known.insert(name.into(), known);
        }
        Ok(&self.known[name])
    }

    pub async fn status(&mut self, name: &str) -> Result<Status> {
        let description = self.describe(name).await?;
        let mut status = description.status.clone();
        let weight = WeightInfo::new(description, self.session.servers());
        // The ledger hears of direct pushes late, and of rows never.
        if weight.spec.is_direct() || weight.spec.keyed.is_some() {
            let shards = self.session.counts(&weight, self.direct.after).await?;
            status.rows = shards.iter().map(|shard| shard.rows).sum();
            let slowest = shards.iter().min_by_key(|shard| shard.round);
            if let Some(shard) = slowest.filter(|_| weight.spec.is_direct()) {
                (status.round, status.steps) = (shard.round, shard.steps);
            }
        }
        Ok(status)
    }

    /// Gives the number of rounds that have ended. `bytes` are ignored if `origin` is a fill.
    pub async fn init(&mut self, spec: Spec, origin: Origin, bytes: &[u8]) -> Result<u64> {
        let (name, servers) = (spec.name.clone(), self.session.servers());
        let refuse = |message| refusal("init", format!("{name:.512?}: {message}"));
        spec.check().map_err(refuse)?;
        let mut payload = Payload::new(servers);
        if let Origin::Values { .. } = origin {
            check_len(bytes.len() / spec.precision.bytes(), spec.len()).map_err(refuse)?;
            spec.precision.check_finite(bytes).map_err(refuse)?;
            payload.add(&spec.placement(servers), WEIGHT, spec.precision, bytes);
        } else {
            // Its holders still have to allocate it.
            payload.add_rows(&spec.placement(servers), &[], spec.precision, &[]);
        }
        self.session
            .act(Action::Init { spec, origin }, &payload, false)
            .await?;
        let description = self.describe(&name).await?;
        let (mut round, is_direct) = (description.status.round, description.spec.is_direct());
        // The client that it replaces may have pushed to the open round.
        let has_rounds = !matches!(description.spec.rule.mode, Mode::Asynchronous(_));
        if has_rounds && self.session.requests.member().is_newcomer() {
            round = round.max(description.next_round);
        }
        self.known
            .entry(name.clone())
            .or_insert_with(|| WeightInfo::new(description, servers));
        match is_direct {
            true => Ok(self.status(&name).await?.round),
            false => Ok(round),
        }
    }

    pub async fn set<T: Number>(&mut self, name: &str, buffer: &str, values: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice(values);
        let mut payload = Payload::new(self.session.servers());
        let weight = self.learn(name).await?;
        let checked =
            weight
                .check_layout(buffer, None, T::TYPE, bytes)
                .and_then(|()| match buffer {
                    LEARNING_RATE => check_rate("learning rate", rate_in(T::TYPE, bytes), T::TYPE),
                    _ => T::TYPE.check_finite(bytes),
                });
        checked.map_err(|message| weight.refuse("set", message))?;
        payload.add(&weight.placement, buffer, T::TYPE, bytes);
        let action = Action::Set {
            weight: weight.id,
            buffer: buffer.into(),
        };
        self.session.act(action, &payload, false).await?;
        self.publish(&[name]).await;
        Ok(())
    }

    pub async fn delete(&mut self, name: &str, ids: &[u64]) -> Result<()> {
        let mut payload = Payload::new(self.session.servers());
        let weight = self.learn(name).await?;
        let checked = (weight.spec.check_is_keyed()).and_then(|()| check_rows_size(ids.len(), 0));
        checked.map_err(|message| weight.refuse("delete_rows", message))?;
        payload.add_rows(&weight.placement, ids, weight.spec.precision, &[]);
        let id = weight.id;
        self.settle(vec![id]).await?;
        self.session
            .act(Action::Delete(id), &payload, false)
            .await?;
        self.publish(&[name]).await;
        Ok(())
    }

    /// Waits until the holders of the direct weights among `names` have run all commands so far, since
    /// other clients use those without asking the ledger. The next call reports a failure of theirs.
    async fn publish(&mut self, names: &[&str]) {
        let weights = names.iter().map(|&name| &self.known[name]);
        let holders = holders(weights.filter(|weight| weight.spec.is_direct()));
        if !holders.is_empty()
            && let Ok((after, _)) = self.session.settle(Vec::new()).await
        {
            let selections = Vec::new();
            let _ = self
                .session
                .ask_holders(holders, Read { after, selections })
                .await;
        }
    }

    pub async fn end_step(&mut self) -> Result<()> {
        let (servers, began) = (self.session.servers(), self.step_began);
        (self.step_began, self.steps) = (Instant::now(), self.steps + 1);
        // Any server can note it, so they take turns.
        let (kind, server) = (EventKind::EndStep(began.elapsed()), [self.steps % servers]);
        let nothing = Payload::new(servers);
        if !(self.pushes_directly
            && self
                .direct
                .send(&self.session, kind, &server, &nothing)
                .await?)
        {
            self.session.ask(Request::EndStep).await?;
        }
        Ok(())
    }

    pub async fn take_part(&mut self, part: bool) -> Result<()> {
        self.session.ask(Request::TakePart(part)).await?;
        self.has_left = !part;
        Ok(())
    }

    /// Without `settle`, the pulls wait for no round and leave no trace.
    pub async fn exchange(
        &mut self,
        pushes: &[Push<'_>],
        pulls: &mut [Pull<'_>],
        settle: bool,
    ) -> Result<()> {
        for pull in pulls.iter_mut() {
            self.learn(pull.name).await?.check_pull(pull)?;
        }
        self.push(pushes, pulls)
            .await
            .inspect_err(|_| self.unconfirmed = false)?;
        self.unconfirmed = pulls.is_empty() || (self.unconfirmed && !settle);
        let pulled = self.pull(pulls, settle).await;
        for push in pushes.iter().filter(|_| pulled.is_err()) {
            self.edit(push.name, |weight| weight.note_doubt(push));
        }
        pulled
    }

    async fn push(&mut self, pushes: &[Push<'_>], pulls: &mut [Pull<'_>]) -> Result<()> {
        if pushes.is_empty() {
            return Ok(());
        }
        let (mut parts, mut payload) = (Vec::new(), Payload::new(self.session.servers()));
        for push in pushes {
            let weight = self.learn(push.name).await?;
            parts.push(weight.check_push(push)?);
            match push.ids {
                _ if push.is_empty => {}
                None => payload.add(&weight.placement, WEIGHT, push.precision, push.bytes),
                Some(ids) => payload.add_rows(&weight.placement, ids, push.precision, push.bytes),
            }
        }
        // A call that pulls what it pushes waits for the round anyway, and so needs no copy.
        let waits_anyway = pulls.iter().any(|pull| pull.name == pushes[0].name);
        // Such a call gets the servers' refusal, which spares a large one a pass over its values.
        let bytes: usize = pushes.iter().map(|push| push.bytes.len()).sum();
        if !waits_anyway || bytes <= UNRESERVED_BYTES {
            self.check_finite(pushes)?;
        }
        let rounds: Vec<_> = parts.iter().map(|part| part.round).collect();
        self.collect(|deferred| deferred.delivery.is_finished())
            .await?;
        let delivered = async {
            self.pushes_directly = self.push_directly(pushes, &parts, &payload).await?;
            if !self.pushes_directly {
                self.push_through_ledger(parts, payload, waits_anyway)
                    .await?;
                self.publish(&Vec::from_iter(pushes.iter().map(|push| push.name)))
                    .await;
            }
            Ok(())
        };
        if let Err(error) = delivered.await {
            return self.check_finite(pushes).and(Err(error));
        }
        for (push, round) in pushes.iter().zip(rounds) {
            self.edit(push.name, |weight| weight.note_pushed(push, round));
        }
        Ok(())
    }

    fn check_finite(&self, pushes: &[Push<'_>]) -> Result<()> {
        (pushes.iter()).try_for_each(|push| self.known[push.name].check_finite(push))
    }

    /// False if they must go through the ledger, which also gives any refusal.
    async fn push_directly(
        &mut self,
        pushes: &[Push<'_>],
        parts: &[Part],
        payload: &Payload<'_>,
    ) -> Result<bool> {
        let weights = Vec::from_iter(pushes.iter().map(|push| &self.known[push.name]));
        let mut seen = BTreeSet::new();
        let is_plain = |(weight, part): (&&WeightInfo, &Part)| {
            weight.needs_no_ledger(part) && seen.insert(weight.id)
        };
        let is_in_round = parts.len() == 1
            && self.direct.delegated.contains(&parts[0].weight)
            && weights[0].is_next(&parts[0]);
        if self.has_left || !(is_in_round || weights.iter().zip(parts).all(is_plain)) {
            return Ok(false);
        }
        let (kind, servers) = (EventKind::Push(parts.into()), holders(weights.into_iter()));
        self.direct
            .send(&self.session, kind, &servers, payload)
            .await
    }

    async fn push_through_ledger(
        &mut self,
        parts: Vec<Part>,
        payload: Payload<'_>,
        waits_anyway: bool,
    ) -> Result<()> {
        let weights: Vec<_> = parts.iter().map(|part| part.weight).collect();
        if self
            .deferred
            .iter()
            .any(|deferred| deferred.touches(&weights))
        {
            self.settle(weights.clone()).await?;
        }
        self.direct
            .delegated
            .retain(|table| !weights.contains(table));
        let may_defer = !waits_anyway && self.deferred.len() < MAX_DEFERRED;
        if let Some(transaction) = self
            .session
            .act(Action::Push(parts), &payload, may_defer)
            .await?
        {
            let delivery = self.session.resume(transaction, payload.into_owned());
            match self.session.requests.spawn(delivery) {
                Ok(delivery) => self.deferred.push(Deferred {
                    weights: weights.into_iter().collect(),
                    delivery,
                }),
                Err(error) => {
                    return self
                        .session
                        .ask(Request::Cancel(transaction))
                        .await
                        .and(Err(error));
                }
            }
        }
        Ok(())
    }

    async fn pull(&mut self, pulls: &mut [Pull<'_>], settle: bool) -> Result<()> {
        if pulls.is_empty() {
            return Ok(());
        }
        let pulled = pulls.iter().map(|pull| &self.known[pull.name]);
        let in_rounds = pulled.filter(|weight| !weight.spec.is_direct());
        let (delegated, mut awaited): (Vec<_>, Vec<_>) = (in_rounds.map(|weight| weight.id))
            .partition(|id| settle && self.direct.delegated.contains(id));
        if !delegated.is_empty() && !await_rounds(&self.session, &delegated).await? {
            awaited.extend(delegated);
        }
        let after = match (awaited.is_empty(), settle) {
            (true, _) => self.direct.after,
            (false, true) => self.settle(awaited).await?,
            (false, false) => self.settle(Vec::new()).await?,
        };
        let weights: Vec<_> = pulls.iter().map(|pull| &self.known[pull.name]).collect();
        self.session.read(pulls, &weights, after).await?;
        for pull in pulls.iter().filter(|_| settle) {
            self.edit(pull.name, |weight| weight.note_pulled(pull.round));
        }
        Ok(())
    }

    pub async fn checkpoint(&mut self) -> Result<()> {
        self.settle(self.known.values().map(|weight| weight.id).collect())
            .await?;
        self.session.ask(Request::Checkpoint).await.map(drop)
    }

    async fn settle(&mut self, weights: Vec<WeightId>) -> Result<Sequence> {
        let after = self.direct.settle(&self.session, weights.clone()).await?;
        // A deferred push that failed holds no round up, so its error is found only here.
        self.collect(|deferred| deferred.touches(&weights)).await?;
        Ok(after)
    }

    pub async fn close(&mut self) -> Result<()> {
        self.flush().await?;
        match self.session.ask(Request::Close).await {
            Ok(Answer::Closed(Some(lost))) => {
                let message = format!("a push made no step: {}", lost.message());
                Err(Error::new(lost.kind(), "close", message).blaming(lost.culprits().to_vec()))
            }
            // Servers that are gone matter only to a push that may not have counted.
            Err(error) if self.unconfirmed => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits until the servers have every deferred push.
    pub async fn flush(&mut self) -> Result<()> {
        let first = self
            .deferred
            .last()
            .and_then(|deferred| deferred.weights.first().copied());
        let timeout = self.session.timeout;
        if let Some(outcome) = clock::within(timeout, self.collect(|_| true)).await {
            return outcome;
        }
        let known = self.known.values().find(|known| Some(known.id) == first);
        let name = known
            .map(|known| known.spec.name.clone())
            .unwrap_or_default();
        let (missing, servers) = (
            self.describe(&name).await?.status.waiting_for,
            self.session.servers(),
        );
        let names = text::list(
            missing
                .iter()
                .map(|&client| roles::describe(Role::Client, client, servers)),
        );
        let message = format!(
            "the last push of {name:?} is lost: it waited {} for its turn, and its round lacks {names}",
            text::seconds(timeout)
        );
        Err(Error::new(ErrorKind::Timeout, "close", message)
            .blaming(missing.iter().map(|client| client + servers)))
    }

    /// Waits for the deferred pushes that are `chosen`, and gives the first error among them.
    async fn collect(&mut self, chosen: impl Fn(&Deferred) -> bool) -> Result<()> {
        let mut outcome = Ok(());
        for deferred in Vec::from_iter(self.deferred.extract_if(.., |deferred| chosen(deferred))) {
            outcome = outcome.and(deferred.delivery.await);
        }
        outcome
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut WeightInfo)) {
        self.known.get_mut(name).map(edit);
    }
}

/// The servers that hold any of `weights`, in order.
fn holders<'a>(weights: impl Iterator<Item = &'a WeightInfo>) -> Vec<usize> {
    let all = weights.flat_map(|weight| weight.placement.holders.clone());
    Vec::from_iter(BTreeSet::from_iter(all))
}

/// The one element in `bytes`, which were cast from a master type of floats.
fn rate_in(precision: Precision, bytes: &[u8]) -> f64 {
    match precision {
        Precision::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

impl Deferred {
    fn touches(&self, weights: &[WeightId]) -> bool {
        weights.iter().any(|id| self.weights.contains(id))
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        if self
            .deferred
            .iter()
            .any(|deferred| !deferred.delivery.is_finished())
        {
            let reason =
                "a client ended without `close`, and pushes that waited for their turn are lost";
            crate::logging::warn!("{reason}");
            self.session.requests.abort(reason);
        }
    }
}
