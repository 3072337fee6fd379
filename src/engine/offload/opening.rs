//! Gives a gang its communicator: from a unique id, or by splitting its parent's.

use super::delegate::{State, failure};
use super::{Delegate, Offload};
use crate::engine::Engine;
use crate::engine::Turn;
use crate::link::collective::Choice;
use crate::runtime::{control, unblock};
use crate::sys::lock;
use crate::{Device, ErrorKind, Result, env, text};
use rallier_core::Call;
use rallier_core::communicator::{CollectiveBackend, Communicator, CommunicatorOptions, UniqueId};
use rallier_core::fingerprint::{Purpose, mix};
use std::io;
use std::sync::{Arc, Condvar, Mutex};

impl Engine {
    /// Hands the collectives of this new gang to `backend`, on `device` or else the local rank's.
    pub(crate) async fn delegate_to(
        &self,
        operation: &'static str,
        backend: Arc<dyn CollectiveBackend>,
        device: Option<Device>,
    ) -> Result<()> {
        control::start(operation)?;
        let mut turn = Turn::take(self, operation);
        let outcome = self.open(&mut turn, backend, device).await;
        turn.finish(outcome)
    }

    async fn open(
        &self,
        turn: &mut Turn<'_>,
        backend: Arc<dyn CollectiveBackend>,
        wanted: Option<Device>,
    ) -> Result<()> {
        let (gang, operation) = (&self.health, turn.operation);
        // Every member learns why, instead of waiting for this one.
        let fail = |error| {
            gang.fail(error);
            gang.error(operation)
        };
        let unusable = |problem: String| {
            let what = format!("cannot use {}: {problem}", backend.name());
            fail(
                gang.members
                    .blame(ErrorKind::Config, gang.members.rank, &what),
            )
        };
        let broken = |error: io::Error| fail(failure(gang, &*backend, &error.to_string()));
        // Loading libraries and starting a device take seconds.
        let own = backend.clone();
        let devices = unblock(move || own.devices()).await;
        let device = (devices.map_err(|error| error.to_string()))
            .and_then(|devices| choose(&devices, wanted, self.size()))
            .map_err(unusable)?;
        let mut id: UniqueId = [0; _];
        if self.rank() == 0 {
            let own = backend.clone();
            id = unblock(move || own.unique_id()).await.map_err(broken)?;
        }
        let name = (backend.name().bytes()).fold(0, |digest, byte| mix(digest, byte.into()));
        turn.run(Call::broadcast(&mut id, 0).serving(Purpose::Rendezvous, name))
            .await?;
        // From here on only the backend is waited for, and it cannot say who is absent.
        turn.run(Call::barrier().serving(Purpose::Rendezvous, name))
            .await?;
        let (own, options) = (backend.clone(), self.communicator_options(device));
        let opened = unblock(move || own.open(&id, options)).await;
        let installed = opened.and_then(|opened| self.install(backend.clone(), device, opened, 2));
        let delegate = installed.map_err(broken)?;
        turn.ready(&delegate, self.options.timeout).await
    }

    /// Gives this gang, which `shrink` has made, a communicator like that of `old`, or else the one
    /// that `old` was to get.
    pub(crate) async fn inherit_delegate(&self, old: &Self, meant: Option<Choice>) -> Result<()> {
        let Some(old) = old.delegate.get().cloned() else {
            return match meant {
                Some((backend, device)) => self.delegate_to("shrink", backend, device).await,
                None => Ok(()),
            };
        };
        let (backend, device) = (old.backend.clone(), old.device);
        // Until then the old one's work may occupy the device.
        let ended = unblock(move || {
            old.await_end();
            Ok(())
        });
        if let Err(error) = ended.await {
            self.health
                .fail(failure(&self.health, &*backend, &error.to_string()));
            return Err(self.health.error("shrink"));
        }
        self.delegate_to("shrink", backend, Some(device)).await
    }

    /// Splits the communicator, if there is one. `child` has this rank's new gang and its colour.
    pub(crate) async fn split_delegate(
        &self,
        turn: &mut Turn<'_>,
        child: Option<(&Self, usize)>,
    ) -> Result<()> {
        let Some(parent) = self.delegate.get() else {
            return Ok(());
        };
        let (backend, device) = (&parent.backend, parent.device);
        let member = child.map(|(gang, colour)| (colour as u32, gang.communicator_options(device)));
        let delegate = parent.with(|communicator| {
            let made = child.zip(communicator.split(member)?);
            let install =
                |((gang, _), made): ((&Self, _), _)| gang.install(backend.clone(), device, made, 0);
            match made.map(install).transpose()? {
                None if child.is_some() => Err(io::Error::other("a split gave no communicator")),
                delegate => Ok(delegate),
            }
        });
        let outcome = async {
            turn.ready(parent, self.options.timeout).await?;
            let made = match delegate.flatten() {
                Some(delegate) => turn.ready(&delegate, delegate.gang.timeout).await,
                None => Ok(()),
            };
            // Or what a quick member does with the new gang could fail a slow one's making of it.
            let all_made = turn.run(Call::barrier().serving(Purpose::CreateGang, 0));
            all_made.await.and(made)
        };
        let outcome = outcome.await;
        if let (Err(_), Some((child, _))) = (&outcome, child) {
            child.health.cancel("could not make the gang");
        }
        outcome
    }

    fn communicator_options(&self, device: Device) -> CommunicatorOptions {
        let mut options = CommunicatorOptions::new(self.rank(), self.size(), device);
        options.high_priority = self.options.high_priority;
        options
    }

    fn install(
        &self,
        backend: Arc<dyn CollectiveBackend>,
        device: Device,
        communicator: Box<dyn Communicator>,
        opening_calls: u64,
    ) -> io::Result<Arc<Delegate>> {
        let delegate = Arc::new(Delegate {
            backend,
            device,
            opening_calls,
            gang: self.health.clone(),
            state: Mutex::new(State::new(self.links.clone(), communicator)),
            ending: Condvar::new(),
        });
        delegate.clone().start_watchdog()?;
        Offload::install(&mut lock(&self.runners).runner, delegate.clone());
        Ok(self.delegate.get_or_init(|| delegate).clone())
    }
}

fn choose(devices: &[Device], wanted: Option<Device>, size: usize) -> Result<Device, String> {
    let have = || text::list(devices.iter().map(Device::to_string));
    match (wanted, devices) {
        (_, []) => Err("it finds no device".into()),
        (Some(wanted), _) if devices.contains(&wanted) => Ok(wanted),
        (Some(wanted), _) => Err(format!("it has no device {wanted}, only {}", have())),
        // Launchers often show each rank only its own.
        (None, &[only]) => Ok(only),
        (None, &[first, ..]) => {
            match env::local_rank().map_err(|error| error.message().to_owned())? {
                Some(local) => devices.get(local).copied().ok_or_else(|| {
                    format!(
                        "the local rank is {local}, but the devices are only {}",
                        have()
                    )
                }),
                None if size == 1 => Ok(first),
                None => Err(format!(
                    "set LOCAL_RANK, or name a device, to choose among {}",
                    have()
                )),
            }
        }
    }
}
