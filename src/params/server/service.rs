//! A server's life: it starts, runs the stream of commands beside the clients' requests, and ends.

use super::group::ServerGroup;
use super::handle::LedgerHandle;
use super::shards::Shards;
use super::store::Store;
use super::{LedgerOptions, Options};
use crate::logging::{info, warn};
use crate::params::checkpoint::Folder;
use crate::params::ledger::{Ledger, Limits, Schedule};
use crate::params::protocol::{Command, LEDGER, LEDGER_SERVER, READ, STAGE};
use crate::roles::{self, Member, without_timeout};
use crate::{Error, ErrorKind, Result};
use futures::StreamExt;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::FuturesUnordered;
use smol::Timer;
use smol::lock::OnceCell;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How late a deadline or a timeout may be noticed.
const TICK: Duration = Duration::from_millis(25);

struct Service {
    group: ServerGroup,
    shards: Shards,
    /// Only on server 0.
    handle: Option<LedgerHandle>,
    /// Set when this server has no more reason to stay.
    stopping: OnceCell<()>,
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
        let outcome = async { service.run_commands(folder?.as_ref()).await }.await;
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
    let [staging, reading, asking, noting] = std::array::from_fn(|_| service.clone());
    requests
        .handle_with(STAGE, move |stream, request| {
            let service = staging.clone();
            Box::pin(async move { service.shards.stage(stream, request).await })
        })
        .handle_with(READ, move |stream, request| {
            let service = reading.clone();
            Box::pin(async move { service.shards.read(stream, request).await })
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
        .on_departure(move |client, failure| {
            if let Some(handle) = &noting.handle {
                handle.with(|ledger, now| ledger.depart(client, failure.is_some(), now));
            }
        })
}

impl Service {
    async fn new(member: &Member, options: &Options) -> Result<Self> {
        let (rank, servers) = (member.context().rank(), member.context().servers());
        let gang = member
            .gang()
            .create_gang_with(&Vec::from_iter(0..servers), without_timeout())
            .await?;
        let gang = gang.expect("the list holds every server");
        let memory = options
            .memory_limit
            .unwrap_or_else(crate::sys::memory::limit);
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
                slots: options.ledger.staged_pushes(),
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
        Ok(Self {
            group: ServerGroup(gang),
            shards: Shards::new(Store::new(rank, servers, options.registry.clone())),
            handle,
            stopping: OnceCell::new(),
        })
    }

    /// Loads the last checkpoint. Gives the folder on server 0, if it has one.
    async fn resume(&self, options: &LedgerOptions) -> Result<Option<Folder>> {
        let all = self.group.0.all_gather_objects(options).await?;
        let store = &mut *self.shards.store.write().await;
        let Some(handle) = &self.handle else {
            return self.group.receive_shards(store).await.map(|()| None);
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
        self.group.load(store, file).await?;
        Ok(folder)
    }

    async fn run_commands(&self, folder: Option<&Folder>) -> Result<()> {
        let mut last_save = Ok(());
        loop {
            let commands = match &self.handle {
                None => self.group.recv_commands().await?,
                Some(handle) => {
                    let commands = handle.next_commands().await?;
                    self.group.broadcast(&commands).await?;
                    commands
                }
            };
            for command in commands {
                match command {
                    Command::Checkpoint { mid_step } => {
                        last_save = self.save(folder, mid_step).await?
                    }
                    Command::Stop => {
                        self.group.barrier().await?;
                        let ledger = self.handle.as_ref();
                        let kept = ledger
                            .map(|handle| handle.with(|ledger, _| ledger.check_no_push_is_lost()));
                        return last_save.and(kept.unwrap_or(Ok(())));
                    }
                    _ => {}
                }
                self.shards.run(command).await?;
            }
        }
    }

    /// The inner error is the file's, which training can go on after.
    async fn save(&self, folder: Option<&Folder>, mid_step: bool) -> Result<Result<()>> {
        let store = self.shards.store.read().await;
        let (Some(handle), Some(folder)) = (&self.handle, folder) else {
            return self.group.send_shards(&store).await.map(Ok);
        };
        let outcome = self.group.save(&store, folder, mid_step).await?;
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

fn config(message: String) -> Error {
    Error::new(ErrorKind::Config, "serve", message)
}
