//! How a client carries out its calls: it checks, then pushes, then pulls.

use super::session::{Payload, Session, unexpected};
use super::weight::WeightInfo;
use super::{Pull, Push};
use crate::params::Scalar;
use crate::params::aggregator::{LEARNING_RATE, WEIGHT};
use crate::params::checks::{check_len, check_rate, refusal};
use crate::params::protocol::{Action, Answer, Description, Request, Sequence, WeightId};
use crate::params::spec::{Origin, Spec};
use crate::roles::wire::MAX_IN_FLIGHT;
use crate::roles::{self, Role};
use crate::runtime::clock;
use crate::{Error, ErrorKind, Result, text};
use smol::Task;
use std::collections::{BTreeSet, HashMap};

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
}

impl Calls {
    pub fn new(session: Session) -> Self {
        Self {
            session,
            known: HashMap::new(),
            deferred: Vec::new(),
            unconfirmed: false,
        }
    }

    pub async fn describe(&self, name: &str) -> Result<Description> {
        match self
            .session
            .ask(Request::Describe { name: name.into() })
            .await?
        {
            Answer::Described(description) => Ok(*description),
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

    /// Gives the number of rounds that have ended. `bytes` are ignored if `origin` is a fill.
    pub async fn init(&mut self, spec: Spec, origin: Origin, bytes: &[u8]) -> Result<u64> {
        let (name, servers) = (spec.name.clone(), self.session.servers());
        let refuse = |message| refusal("init", format!("{name:.512?}: {message}"));
        spec.check().map_err(refuse)?;
        let mut payload = Payload::new(servers);
        if let Origin::Values { .. } = origin {
            check_len(bytes.len() / spec.precision.bytes(), spec.len()).map_err(refuse)?;
            spec.precision.check_finite(bytes).map_err(refuse)?;
            payload.add(&spec.placement(servers), WEIGHT, bytes);
        } else {
            payload.add_nothing(&spec.placement(servers));
        }
        self.session
            .act(Action::Init { spec, origin }, &payload, false)
            .await?;
        let description = self.describe(&name).await?;
        let round = description.status.round;
        self.known
            .entry(name)
            .or_insert_with(|| WeightInfo::new(description, servers));
        Ok(round)
    }

    pub async fn set<T: Scalar>(&mut self, name: &str, buffer: &str, values: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice(values);
        let mut payload = Payload::new(self.session.servers());
        let weight = self.learn(name).await?;
        let checked = weight
            .check_layout(buffer, None, T::PRECISION, bytes)
            .and_then(|()| match buffer {
                LEARNING_RATE => check_rate("learning rate", values[0].to_f64(), T::PRECISION),
                _ => T::PRECISION.check_finite(bytes),
            });
        checked.map_err(|message| weight.refuse("set", message))?;
        payload.add(&weight.placement, buffer, bytes);
        let action = Action::Set {
            weight: weight.id,
            buffer: buffer.into(),
        };
        self.session.act(action, &payload, false).await.map(drop)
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
                None => payload.add(&weight.placement, WEIGHT, push.bytes),
                Some(ids) => payload.add_rows(&weight.spec, &weight.placement, ids, push.bytes),
            }
        }
        let weights: Vec<_> = parts.iter().map(|part| part.weight).collect();
        let rounds: Vec<_> = parts.iter().map(|part| part.round).collect();
        self.collect(|deferred| deferred.delivery.is_finished())
            .await?;
        if self
            .deferred
            .iter()
            .any(|deferred| deferred.touches(&weights))
        {
            self.settle(weights.clone()).await?;
        }
        // A call that pulls what it pushes waits for the round anyway, and so needs no copy.
        let waits_anyway = pulls.iter().any(|pull| pull.name == pushes[0].name);
        let may_defer = !waits_anyway && self.deferred.len() < MAX_DEFERRED;
        if let Some(transaction) = self
            .session
            .act(Action::Push(parts), &payload, may_defer)
            .await?
        {
            let delivery = self
                .session
                .clone()
                .resume(transaction, payload.into_owned());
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
        for (push, round) in pushes.iter().zip(rounds) {
            self.edit(push.name, |weight| weight.note_pushed(push, round));
        }
        Ok(())
    }

    async fn pull(&mut self, pulls: &mut [Pull<'_>], settle: bool) -> Result<()> {
        if pulls.is_empty() {
            return Ok(());
        }
        let awaited = pulls
            .iter()
            .filter(|_| settle)
            .map(|pull| self.known[pull.name].id);
        let after = self.settle(awaited.collect()).await?;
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
        let after = self.session.settle(weights.clone()).await?;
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
