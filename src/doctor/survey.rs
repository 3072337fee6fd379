//! What this process finds on its own host.

use crate::env::{JobId, MeetingPlace, Settings};
use crate::net::{Encryption, Exposure, Secret};
use crate::{Error, ErrorKind, MAX_EAGER_BYTES, MAX_OBJECT_BYTES, MAX_RANKS, Result, link};
use rallier_core::link::Backend;
use rustix::process::{Resource, getrlimit};
use std::sync::Arc;

/// The findings.
pub struct Survey {
    /// This process's rank, or 0.
    pub rank: usize,
    /// The number of ranks, or 1.
    pub size: usize,
    /// A topic, and what there is to say about it.
    pub lines: Vec<(&'static str, String)>,
}

/// Fails on what would make `Gang::from_env` fail before it meets another rank.
pub fn survey() -> Result<Survey> {
    let settings = Settings::from_env()?;
    let master = settings.meeting.as_ref().and_then(MeetingPlace::host);
    let interfaces = settings.interfaces.as_deref();
    let exposure = Exposure::new(master, interfaces, settings.ports.clone())?;
    let secret = match Secret::load(settings.secret.as_deref()).map(|secret| secret.file) {
        Ok(Some(file)) => file.display().to_string(),
        Ok(None) => "RALLIER_SECRET".into(),
        Err(error) => format!("unusable: {}", error.message()),
    };
    let mut lines = vec![
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("launcher", launcher(&settings)),
    ];
    let job = |size| ("job", JobId::from_env(0..size, size).to_string());
    lines.extend(settings.place.map(|place| job(place.size)));
    lines.extend(settings.meeting.as_ref().map(|at| ("meeting", meeting(at))));
    lines.extend([("addresses", addresses(&exposure)), ("secret", secret)]);
    lines.push(("encryption", encryption(&settings)?));
    lines.extend(
        settings
            .network
            .map(|given| ("network", format!("{given} (RALLIER_NETWORK)"))),
    );
    lines.extend(backend_lines(&settings).map(|line| ("backend", line)));
    lines.extend(limits().map(|line| ("limit", line)));
    let (rank, size) = settings.place.map_or((0, 1), |at| (at.rank, at.size));
    Ok(Survey { rank, size, lines })
}

fn launcher(settings: &Settings) -> String {
    let Some(place) = settings.place else {
        return "none, so this is a gang of one".into();
    };
    let local = settings.local.map(|local| local.size);
    let local = local.map_or(String::new(), |size| format!(", {size} on this host"));
    let (launcher, rank, size) = (settings.launcher, place.rank, place.size);
    format!("{launcher}, rank {rank} of {size}{local}")
}

fn meeting(meeting: &MeetingPlace) -> String {
    match meeting {
        MeetingPlace::Address { hosts, port } => format!("{}, port {port}", hosts.join(" or ")),
        MeetingPlace::TorchStore { .. } => "torchrun's store".into(),
        MeetingPlace::Folder { .. } => "the folder in RALLIER_STORE".into(),
    }
}

fn addresses(exposure: &Exposure) -> String {
    let addresses: Vec<_> = exposure.addresses.iter().map(|ip| ip.to_string()).collect();
    let reason = match (exposure.only, exposure.pinned) {
        (Some(_), _) => " (loopback only)",
        (None, true) => " (RALLIER_INTERFACE)",
        (None, false) => "",
    };
    let ports = exposure.ports.as_ref().map_or("any port".into(), |ports| {
        format!("ports {} to {}", ports.start(), ports.end())
    });
    format!("{}{reason}; {ports}", addresses.join(", "))
}

fn encryption(settings: &Settings) -> Result<String> {
    let extent = match Encryption::new(settings.encrypt)? {
        Encryption::Off => return Ok("off (RALLIER_ENCRYPT=0)".into()),
        _ if !cfg!(feature = "encryption") => {
            return Ok("not in this build, so a job of several hosts is refused".into());
        }
        Encryption::BetweenHosts => "between hosts",
        Encryption::Everywhere => "between hosts and on loopback",
    };
    Ok(format!("{extent}; NCCL's own traffic is never encrypted"))
}

fn backend_lines(settings: &Settings) -> impl Iterator<Item = String> {
    let chosen = settings.backend.as_deref();
    let known = link::select::KNOWN
        .into_iter()
        .chain([link::collective::NCCL]);
    let known: Vec<_> = known.map(String::from).collect();
    let others = chosen.unwrap_or_default().iter();
    let others: Vec<_> = others.filter(|it| !known.contains(it)).cloned().collect();
    known
        .into_iter()
        .chain(others)
        .map(move |name| match probe(&name) {
            Ok(()) if chosen.is_none_or(|chosen| chosen.contains(&name)) => {
                format!("{name}: usable")
            }
            Ok(()) => format!("{name}: usable, but not in RALLIER_BACKEND"),
            Err(reason) => format!("{name}: unusable: {reason}"),
        })
}

fn probe(name: &str) -> Result<(), String> {
    let text = |error: crate::Error| error.message().to_owned();
    let probed = match link::collective::find(name).map_err(text)? {
        Some(backend) => backend.devices().map(drop),
        None => link::select::find_backend(name).map_err(text)?.probe(),
    };
    probed.map_err(|error| error.to_string())
}

/// The transport that `entry` of `RALLIER_BACKEND` stands for, unless it brings whole collectives.
pub fn transport(entry: &str) -> Result<Option<Arc<dyn Backend>>> {
    let refuse = |reason| Error::new(ErrorKind::Config, "doctor", format!("{entry}: {reason}"));
    let is_transport = link::collective::find(entry)?.is_none();
    let transport = is_transport
        .then(|| link::select::find_backend(entry))
        .transpose()?;
    probe(entry).map(|()| transport).map_err(refuse)
}

fn limits() -> impl Iterator<Item = String> {
    let show = |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
    let (files, locked) = (getrlimit(Resource::Nofile), getrlimit(Resource::Memlock));
    let (now, ceiling) = (show(files.current), show(files.maximum));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    [
        format!("cores: {cores}"),
        format!("open files: {now}, and at most {ceiling}"),
        format!("bytes of locked memory, for rdma: {}", show(locked.current)),
        format!("ranks: {MAX_RANKS}"),
        format!("bytes in a message that is sent eagerly: {MAX_EAGER_BYTES}"),
        format!("bytes in an object: {MAX_OBJECT_BYTES}"),
    ]
    .into_iter()
}
