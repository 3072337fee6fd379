//! A server's life: it starts, runs the stream of commands beside the clients' requests, and ends.

use super::budget::Budget;
use super::group::ServerGroup;
use super::handle::LedgerHandle;
use super::shards::Shards;
use super::snapshot::{self, Contents, Snapshot};
use super::store::Store;
use super::{LedgerOptions, Options, loading};
use crate::logging::{info, warn};
use crate::params::checkpoint::Folder;
use crate::params::ledger::{Departure, Ledger, Limits, Schedule};
use crate::params::protocol::{
    AWAIT, Command, DECIDE, DIRECT, LEDGER, LEDGER_SERVER, READ, RESERVE, STAGE,
};
use crate::roles::{self, Member, without_timeout};
use crate::sys::memory;
use crate::{Error, ErrorKind, Gang, Result};
use futures::StreamExt;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::FuturesUnordered;
use smol::lock::OnceCell;
use smol::{Task, Timer};
use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How late a deadline or a timeout may be noticed.
const TICK: Duration = Duration::from_millis(25);

struct Service {
    group: ServerGroup,
    /// The same servers, for the tensors of checkpoints, so that those hold up no command.
    saving_group: ServerGroup,
    shards: Shards,
    /// Only on server 0.
    handle: Option<LedgerHandle>,
    /// Set when this server has no more reason to stay.
    stopping: OnceCell<()>,
}

/// The latest checkpoint. The inner error of its outcome is the file's.
enum Save {
    Writing(Task<Result<Result<()>>>),
    Ended(Result<()>),
}

impl Save {
    async fn outcome(self) -> Result<Result<()>> {
        match self {
            Self::Writing(task) => task.await,
            Self::Ended(outcome) => Ok(outcome),
        }
    }
}

pub(super) async fn run(
    requests: roles::Server,
    options: Options,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let service = Arc::new(Service::new(requests.member(), &options).await?);
    let folder = service.resume(&options.ledger).await;
    if let Err(error) = &folder {
        service.fail(error);
    }
    let requests = add_handlers(requests, &service);
    let commands = async {
        let outcome = async { service.run_commands(folder?.map(Arc::new)).await }.await;
        if let Err(error) = &outcome {
            service.fail(error);
            warn!("{}", error.message());
            service.stopping.wait().await;
        }
        outcome
    };
    let clients = async {
        requests.serve().await?;
        service.stop(false).await
    };
    let background = [
        clients.boxed(),
        service.run_timer().boxed(),
        service.watch_group().boxed(),
        service.shards.finish_steps().boxed(),
    ];
    // Each is polled only when it is woken: one that waits on a gang spins a little at every poll.
    let mut tasks: FuturesUnordered<BoxFuture<_>> = background.into_iter().collect();
    tasks.push(commands.boxed());
    let stop = async {
        stop.await;
        service.stop(true).await
    };
    smol::future::or(async { tasks.next().await.unwrap_or(Ok(())) }, stop).await
}

fn add_handlers(requests: roles::Server, service: &Arc<Service>) -> roles::Server {
    let [
        staging,
        reading,
        reserving,
        directing,
        deciding,
        awaiting,
        asking,
        noting,
        admitting,
    ] = std::array::from_fn(|_| service.clone());
    requests
        .handle_with(STAGE, move |stream, request| {
            let service = staging.clone();
            Box::pin(async move { service.shards.stage(stream, request).await })
        })
        .handle_with(READ, move |stream, request| {
            let service = reading.clone();
            Box::pin(async move { service.shards.read(stream, request).await })
        })
        .handle(RESERVE, move |client, timeout| {
            let service = reserving.clone();
            async move { service.shards.direct.reserve(client, timeout).await }
        })
        .handle_with(DIRECT, move |stream, request| {
            let service = directing.clone();
            Box::pin(async move { service.shards.stage_direct(stream, request).await })
        })
        .handle(DECIDE, move |client, decision| {
            let service = deciding.clone();
            async move { service.shards.decide(client, decision).await }
        })
        .handle(AWAIT, move |client, (tables, patience)| {
            let service = awaiting.clone();
            async move { service.shards.await_rounds(client, &tables, patience).await }
        })
        .handle(LEDGER, move |client, query| {
            let service = asking.clone();
            async move {
                let handle = service.handle.as_ref();
                let handle =
                    handle.ok_or_else(|| config("only server 0 keeps the ledger".into()))?;
                handle.ask(client, query).await
            }
        })
        .on_arrival(move |client| {
            let service = admitting.clone();
            async move {
                if let Some(handle) = &service.handle {
                    handle.admit(client).await?;
                }
                service.shards.direct.arrive(client);
                Ok(())
            }
        })
        .on_departure_with(move |client, failure, is_awaited| {
            noting.shards.direct.depart(client);
            if let Some(handle) = &noting.handle {
                let departure = Departure {
                    client,
                    died: failure.is_some(),
                    is_awaited,
                };
                handle.with(|ledger, now| ledger.depart(departure, now));
            }
        })
}

impl Service {
    async fn new(member: &Member, options: &Options) -> Result<Self> {
        let (rank, servers) = (member.context().rank(), member.context().servers());
        let (gang, saving_gang) = (copy_of(member.gang()).await?, copy_of(member.gang()).await?);
        let slots = gang
            .all_gather_objects(&options.ledger.staged_pushes())
            .await?[LEDGER_SERVER];
        let memory = options.memory_limit.unwrap_or_else(memory::limit);
        let all = gang
            .all_gather_objects(&(memory, options.registry.names()))
            .await?;
        if let Some(odd) = all.iter().position(|(_, kernels)| *kernels != all[0].1) {
            let (first, other) = (&all[0].1, &all[odd].1);
            return Err(config(format!(
                "server 0 has the kernels {first:?}, and server {odd} has {other:?}"
            )));
        }
        let handle = (rank == LEDGER_SERVER).then(|| {
            let limits = Limits {
                clients: member.context().clients(),
                slots,
                memory: all.iter().map(|&(memory, _)| memory).collect(),
            };
            let schedule = options.ledger.checkpoint_dir.as_ref().map(|_| Schedule {
                period: options.ledger.checkpoint_period,
            });
            LedgerHandle::new(Ledger::new(
                limits,
                options.registry.clone(),
                schedule,
                Instant::now(),
            ))
        });
        let machine = crate::sys::host::machine_key();
        let machines = gang.all_gather_objects(&machine).await?;
        let (in_step, stepping) = smol::channel::unbounded();
        let store = Store {
            weights: Vec::new(),
            rank,
            servers,
            servers_here: machines.iter().filter(|&&other| other == machine).count(),
            slots,
            budget: Budget::new(memory),
            registry: options.registry.clone(),
            in_step,
        };
        Ok(Self {
            group: ServerGroup(gang),
            saving_group: ServerGroup(saving_gang),
            shards: Shards::new(store, stepping),
            handle,
            stopping: OnceCell::new(),
        })
    }

    /// Loads the last checkpoint. Gives the folder on server 0, if it has one.
    async fn resume(&self, options: &LedgerOptions) -> Result<Option<Folder>> {
        let all = self.group.0.all_gather_objects(options).await?;
        let store = &mut *self.shards.store.write().await;
        let Some(handle) = &self.handle else {
            return loading::receive_shards(&self.group, store)
                .await
                .map(|()| None);
        };
        options.check(&all).map_err(config)?;
        let folder = options
            .checkpoint_dir
            .as_deref()
            .map(|path| Folder::open(Path::new(path)))
            .transpose()?;
        let file = folder.as_ref().map(Folder::read).transpose()?.flatten();
        if let Some(file) = &file {
            let restored = handle.with(|ledger, _| ledger.restore(&file.weights));
            restored.map_err(|error| file.refuse(error.message()))?;
            info!("resuming {} weights from a checkpoint", file.weights.len());
        }
        if let Some(newer) = folder.as_ref().and_then(Folder::newer_mid_step) {
            warn!(
                "{} has later weights than this job starts from, but may hold part of a training step. \
                 To resume from it, put it in the checkpoint's place",
                newer.display()
            );
        }
        loading::load(&self.group, store, file).await?;
        Ok(folder)
    }

    async fn run_commands(self: &Arc<Self>, folder: Option<Arc<Folder>>) -> Result<()> {
        let mut last_save = Save::Ended(Ok(()));
        loop {
            let commands: Vec<Command> = match &self.handle {
                None => self.group.recv().await?,
                Some(handle) => {
                    let commands = handle.next_commands().await?;
                    self.group.broadcast(&commands).await?;
                    commands
                }
            };
            let _turn = self.shards.direct.turn.lock().await;
            for command in commands {
                match command {
                    // A direct push that waits for its turn must see the failure.
                    Command::Recall => self
                        .recall()
                        .await
                        .inspect_err(|e| self.shards.fail(e.clone()))?,
                    Command::Checkpoint { mid_step } => {
                        // The file's error has been reported, and this one replaces it.
                        let _ = last_save.outcome().await?;
                        last_save = self.start_save(folder.clone(), mid_step).await?;
                    }
                    Command::Stop => {
                        let saved = last_save.outcome().await?;
                        self.group.barrier().await?;
                        let ledger = self.handle.as_ref();
                        let kept = ledger
                            .map(|handle| handle.with(|ledger, _| ledger.check_no_push_is_lost()));
                        return saved.and(kept.unwrap_or(Ok(())));
                    }
                    _ => {}
                }
                self.shards.run(command).await?;
            }
        }
    }

    async fn recall(&self) -> Result<()> {
        let events = self.shards.direct.close();
        // Only a client's last event can be undecided anywhere.
        let latest = BTreeMap::from_iter(events.iter().map(|(client, e)| (*client, e.serial)));
        let counted = self.group.share(&latest).await?.into_iter().flatten();
        self.shards.resolve(&BTreeSet::from_iter(counted)).await?;
        let events = self.group.collect(events).await?;
        if let Some(handle) = &self.handle {
            handle.with(|ledger, now| ledger.recalled(events, now));
        }
        Ok(())
    }

    /// Takes a snapshot for another thread to write. With no memory for one, it writes the weights.
    async fn start_save(
        self: &Arc<Self>,
        folder: Option<Arc<Folder>>,
        mid_step: bool,
    ) -> Result<Save> {
        let store = self.shards.store.read().await;
        let (parts, held) = (
            snapshot::parts(&store)?,
            self.shards.snapshot.lock_arc().await,
        );
        let snapshot = Snapshot::take(&store, &parts);
        let (contents, all_have_one) =
            Contents::agree(&self.group, &store, snapshot.is_some()).await?;
        let Some(snapshot) = snapshot.filter(|_| all_have_one) else {
            if self.handle.is_some() {
                info!(
                    "a server has no memory for a snapshot, so training waits for this checkpoint"
                );
            }
            let saved = self.save(&contents, &parts, folder, mid_step);
            return saved.await.map(Save::Ended);
        };
        let service = self.clone();
        Ok(Save::Writing(smol::unblock(move || {
            let saved =
                crate::block_on(service.save(&contents, &snapshot.parts(), folder, mid_step));
            drop((snapshot, held));
            saved.inspect_err(|error| service.fail(error))
        })))
    }

    /// The inner error is the file's, which training can go on after.
    async fn save(
        &self,
        contents: &Contents,
        parts: &[&[u8]],
        folder: Option<Arc<Folder>>,
        mid_step: bool,
    ) -> Result<Result<()>> {
        let (Some(handle), Some(folder)) = (&self.handle, folder) else {
            return snapshot::send(&self.saving_group, parts).await.map(Ok);
        };
        let outcome = contents
            .write(&self.saving_group, parts, &folder, mid_step)
            .await?;
        match &outcome {
            Ok(()) if mid_step => warn!(
                "the weights may hold part of a training step, so they went to {}, which is not resumed from",
                folder.file(mid_step).display()
            ),
            Ok(()) => info!("wrote {}", folder.file(mid_step).display()),
            Err(error) => warn!("a checkpoint failed: {}", error.message()),
        }
        handle.with(|ledger, now| ledger.saved(outcome.clone(), now));
        Ok(outcome)
    }

    fn fail(&self, error: &Error) {
        self.shards.fail(error.clone());
        if let Some(handle) = &self.handle {
            handle.fail(error.clone());
        }
        self.group.0.abort(error.message());
        self.saving_group.0.abort(error.message());
    }

    /// Never ends: the server does, at [`Command::Stop`].
    async fn stop(&self, everybody: bool) -> Result<()> {
        let _ = self.stopping.set(()).await;
        match &self.handle {
            Some(handle) => handle.with(Ledger::stop),
            // If the group has failed, the stream of commands says so.
            None if everybody => drop(self.group.ask_to_stop().await),
            None => {}
        }
        pending().await
    }

    async fn run_timer(&self) -> Result<()> {
        while let Some(handle) = &self.handle {
            Timer::after(TICK).await;
            handle.with(Ledger::tick);
        }
        pending().await
    }

    async fn watch_group(&self) -> Result<()> {
        while let Some(handle) = &self.handle {
            if let Err(error) = self.group.recv_stop().await {
                handle.fail(error);
                break;
            }
            handle.with(Ledger::stop);
        }
        pending().await
    }
}

async fn copy_of(gang: &Gang) -> Result<Gang> {
    let ranks = Vec::from_iter(0..gang.size());
    let copy = gang.create_gang_with(&ranks, without_timeout()).await?;
    Ok(copy.expect("the list holds every server"))
}

fn config(message: String) -> Error {
    Error::new(ErrorKind::Config, "serve", message)
}
