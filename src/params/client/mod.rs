//! The parameter server's client.

mod calls;
mod direct;
mod parts;
mod reading;
mod rows;
mod session;
mod weight;

pub use parts::{Pull, Push};

use super::protocol::Status;
use super::spec::{Origin, Spec};
use super::{Fill, Number, Precision, Rule};
use crate::roles::{self, Member, Role};
use crate::{Error, ErrorKind, Result};
use calls::Calls;
use session::Session;
use smol::Timer;
use smol::future::or;
use std::time::Duration;

/// Pushes to and pulls from the servers of its job.
///
/// A call that is refused, is late or times out changes nothing, and the client goes on working.
/// Dropping an unfinished call ends the client, and the servers count it as dead.
pub struct Client {
    calls: Calls,
}

/// The type and the shape of a weight.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The element type.
    pub precision: Precision,
    /// The dimensions. A table has two: its rows, and their width. A keyed table gives 0 rows.
    pub shape: Vec<usize>,
    /// Whether it is a table that takes any id.
    pub is_keyed: bool,
}

impl Client {
    /// Joins the job that the environment describes, as [`Member::from_env`] does.
    pub async fn from_env() -> Result<Self> {
        Self::new(roles::Client::new(Member::with_servers_from_env().await?)?).await
    }

    /// A client that makes its calls through `requests`.
    pub async fn new(requests: roles::Client) -> Result<Self> {
        let timeout = requests.member().gang().timeout();
        let mut client = Self {
            calls: Calls::new(Session::new(requests, timeout)),
        };
        // Servers that could not start say why.
        client
            .run("connect", async |calls| {
                calls.session.settle(Vec::new()).await
            })
            .await?;
        Ok(client)
    }

    /// For calls to the servers' other handlers.
    pub fn requests(&self) -> &roles::Client {
        &self.calls.session.requests
    }

    /// This client's context, and the gang of all clients.
    pub fn member(&self) -> &Member {
        self.requests().member()
    }

    /// Sets how long a call waits for other clients. It starts as the gang's timeout.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.calls.session.timeout = timeout;
    }

    /// Makes a weight, unless it exists, and gives the number of rounds that it has had.
    ///
    /// Every client may call it with the same arguments. Other arguments are refused, except that
    /// the values are ignored for a weight that comes from a checkpoint, and by a client that joins
    /// late. That client is given the round that its first push will count in.
    pub async fn init<T: Number>(
        &mut self,
        name: &str,
        values: &[T],
        rule: impl Into<Rule>,
    ) -> Result<u64> {
        self.init_shaped(name, &[values.len()], values, rule).await
    }

    /// [`Self::init`], with a shape for checkpoints to record.
    pub async fn init_shaped<T: Number>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: &[T],
        rule: impl Into<Rule>,
    ) -> Result<u64> {
        self.init_from(spec::<T>(name, shape, false, rule.into()), values)
            .await
    }

    /// [`Self::init_table`], with given first values.
    pub async fn init_table_from<T: Number>(
        &mut self,
        name: &str,
        shape: [usize; 2],
        values: &[T],
        rule: impl Into<Rule>,
    ) -> Result<u64> {
        self.init_from(spec::<T>(name, &shape, true, rule.into()), values)
            .await
    }

    async fn init_from<T: Number>(&mut self, spec: Spec, values: &[T]) -> Result<u64> {
        let bytes = bytemuck::cast_slice(values);
        let origin = Origin::Values {
            checksum: crc32fast::hash(bytes),
        };
        self.run("init", async |calls| calls.init(spec, origin, bytes).await)
            .await
    }

    /// [`Self::init`] for an embedding table of `[rows, width]`, which takes pushes by row.
    pub async fn init_table<T: Number>(
        &mut self,
        name: &str,
        shape: [usize; 2],
        fill: Fill,
        rule: impl Into<Rule>,
    ) -> Result<u64> {
        let spec = spec::<T>(name, &shape, true, rule.into());
        self.run("init", async |calls| {
            calls.init(spec, Origin::Fill(fill), &[]).await
        })
        .await
    }

    /// [`Self::init`] for an embedding table that has a row of `width` for every 64-bit id.
    ///
    /// A row starts as [`Fill::write_row`] gives it, and takes memory from its first step on. Rows are
    /// spread over the servers by a hash of their ids.
    pub async fn init_keyed_table<T: Number>(
        &mut self,
        name: &str,
        width: usize,
        fill: Fill,
        rule: impl Into<Rule>,
    ) -> Result<u64> {
        let spec = Spec {
            keyed: Some(fill),
            ..spec::<T>(name, &[0, width], true, rule.into())
        };
        self.run("init", async |calls| {
            calls.init(spec, Origin::Fill(fill), &[]).await
        })
        .await
    }

    /// Waits for the round that this client pushed to, and then frees these rows of a keyed table with
    /// their optimizer state. A row that is used again starts afresh. Ids with no row are passed over.
    pub async fn delete_rows(&mut self, name: &str, ids: &[u64]) -> Result<()> {
        self.run("delete_rows", async |calls| calls.delete(name, ids).await)
            .await
    }

    /// Pushes a gradient. In synchronous mode this does not wait for the other clients, unless 128
    /// pushes, or one of the same weight, still wait for their turn.
    pub async fn push<T: Number>(&mut self, name: &str, gradient: &[T]) -> Result<()> {
        self.push_pull(&[Push::dense(name, gradient)], &mut [])
            .await
    }

    /// Waits for the round that this client pushed to, reads the weight, and gives the number of
    /// rounds that have ended.
    pub async fn pull<T: Number>(&mut self, name: &str, out: &mut [T]) -> Result<u64> {
        self.read(Pull::dense(name, out), true).await
    }

    /// Pushes one row of `gradient` for each of `ids`. Rows with the same id are summed.
    pub async fn push_rows<T: Number>(
        &mut self,
        name: &str,
        ids: &[u64],
        gradient: &[T],
    ) -> Result<()> {
        self.push_pull(&[Push::rows(name, ids, gradient)], &mut [])
            .await
    }

    /// [`Self::pull`], for one row of a table for each of `ids`.
    pub async fn pull_rows<T: Number>(
        &mut self,
        name: &str,
        ids: &[u64],
        out: &mut [T],
    ) -> Result<u64> {
        self.read(Pull::rows(name, ids, out), true).await
    }

    /// Makes all of `pushes` or none, and then `pulls`. Either list may be empty.
    ///
    /// If it fails after the pushes have counted, making the same call again counts them once.
    pub async fn push_pull(&mut self, pushes: &[Push<'_>], pulls: &mut [Pull<'_>]) -> Result<()> {
        let operation = if pushes.is_empty() { "pull" } else { "push" };
        self.run(operation, async |calls| {
            calls.exchange(pushes, pulls, true).await
        })
        .await
    }

    /// Reads the weight as it is now, without waiting for a round.
    pub async fn get<T: Number>(&mut self, name: &str, out: &mut [T]) -> Result<u64> {
        self.read(Pull::dense(name, out), false).await
    }

    /// [`Self::get`] for any buffer: `weight`, `learning_rate` or one of the optimizer's.
    pub async fn get_buffer<T: Number>(
        &mut self,
        name: &str,
        buffer: &str,
        out: &mut [T],
    ) -> Result<u64> {
        self.read(
            Pull {
                buffer,
                ..Pull::dense(name, out)
            },
            false,
        )
        .await
    }

    /// Replaces a buffer of a weight, on all shards at once.
    pub async fn set<T: Number>(&mut self, name: &str, buffer: &str, values: &[T]) -> Result<()> {
        self.run("set", async |calls| calls.set(name, buffer, values).await)
            .await
    }

    /// The type and the shape of a weight.
    pub async fn layout(&mut self, name: &str) -> Result<Layout> {
        let layout = |spec: &Spec| Layout {
            precision: spec.precision,
            shape: spec.shape.clone(),
            is_keyed: spec.keyed.is_some(),
        };
        self.run("find", async |calls| {
            Ok(layout(&calls.learn(name).await?.spec))
        })
        .await
    }

    /// Where a weight's training stands.
    pub async fn status(&mut self, name: &str) -> Result<Status> {
        self.run("status", async |calls| calls.status(name).await)
            .await
    }

    /// Waits for the rounds that this client pushed to, and then until a checkpoint is on disk.
    ///
    /// It is refused inside a step that this client declares. It waits for other clients to end
    /// theirs, and fails if they do not.
    pub async fn checkpoint(&mut self) -> Result<()> {
        self.run("checkpoint", async |calls| calls.checkpoint().await)
            .await
    }

    /// Says that this client's training step ends here.
    ///
    /// From the first call on, checkpoints hold each of this client's steps whole or not at all.
    /// When one is due, the call waits briefly for the other clients to end their steps.
    pub async fn end_step(&mut self) -> Result<()> {
        self.run("end_step", async |calls| calls.end_step().await)
            .await
    }

    /// Stops taking part: no round and no bound waits for this client. It can still pull.
    pub async fn leave(&mut self) -> Result<()> {
        self.take_part("leave", false).await
    }

    /// Takes part again, from the next round that opens.
    pub async fn join(&mut self) -> Result<()> {
        self.take_part("join", true).await
    }

    /// Hands over the pushes that wait for their turn, and tells the servers that this client's last
    /// step is complete. It fails if one of its pushes can never make a step.
    ///
    /// For a client that calls [`Self::end_step`], only that call completes a step.
    pub async fn close(mut self) -> Result<()> {
        let closed = self.run("close", async |calls| calls.close().await).await;
        closed.and(self.requests().close().await)
    }

    /// [`Self::close`] for a client that may be inside a step, such as after an error. No job
    /// resumes from a partial step of its.
    pub async fn abandon(mut self) -> Result<()> {
        let flushed = self.run("close", async |calls| calls.flush().await).await;
        flushed.and(self.requests().abandon().await)
    }

    async fn take_part(&mut self, operation: &'static str, part: bool) -> Result<()> {
        self.run(operation, async |calls| calls.take_part(part).await)
            .await
    }

    async fn read(&mut self, pull: Pull<'_>, settle: bool) -> Result<u64> {
        let mut pulls = [pull];
        self.run("pull", async |calls| {
            calls.exchange(&[], &mut pulls, settle).await
        })
        .await?;
        Ok(pulls[0].round)
    }

    async fn run<R>(
        &mut self,
        operation: &'static str,
        work: impl AsyncFnOnce(&mut Calls) -> Result<R>,
    ) -> Result<R> {
        let session = &self.calls.session;
        // The ledger times each of a call's three waits. This is for a server that is itself stuck.
        let limit = session
            .timeout
            .saturating_mul(3)
            .saturating_add(self.member().gang().timeout());
        let mut unfinished = Unfinished(Some(session.requests.clone()));
        let finished = async {
            let outcome = work(&mut self.calls).await;
            unfinished.0 = None;
            outcome
        };
        let expiry = async {
            // Counted in seconds, so that the time of a suspended job does not count.
            for _ in 0..=limit.as_secs() {
                Timer::after(Duration::from_secs(1)).await;
            }
            let message = format!("the servers are alive, but did not finish within {limit:?}");
            Err(Error::new(ErrorKind::Timeout, operation, message))
        };
        or(finished, expiry)
            .await
            .inspect_err(|error| self.member().global().health().tell_launcher(error))
            .map_err(|error| match error.operation() {
                // Those come from layers that do not know what the user called.
                "call" | "find" | "serve" => Error::new(error.kind(), operation, error.message())
                    .blaming(error.culprits().to_vec()),
                _ => error,
            })
    }
}

/// Keeps a call that was dropped halfway from holding a slot or a weight on the servers.
struct Unfinished(Option<roles::Client>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(requests) = &self.0 {
            let context = requests.member().context();
            let client = roles::describe(Role::Client, context.rank(), context.servers());
            requests.abort(&format!("{client} gave up an unfinished call"));
        }
    }
}

fn spec<T: Number>(name: &str, shape: &[usize], is_table: bool, rule: Rule) -> Spec {
    Spec {
        name: name.into(),
        precision: T::TYPE,
        shape: shape.into(),
        is_table,
        rule,
        keyed: None,
    }
}
