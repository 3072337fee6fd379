//! Chooses backends, among those that are compiled in and those that plugins bring.

use super::collective;
use crate::logging::{self, debug, warn};
use crate::{Error, ErrorKind, Result};
use rallier_core::link::{Backend, Capabilities};
use std::io;
use std::sync::Arc;

/// The default choice, the best first. Each is named like its cargo feature.
pub(crate) const KNOWN: [&str; 3] = ["shm", "rdma", "tcp"];
/// The most nanoseconds in a field of a declared cost.
const MAX_COST: f32 = 1e12;

fn compiled_in() -> Vec<Arc<dyn Backend>> {
    vec![
        #[cfg(feature = "shm")]
        Arc::new(rallier_shm::Shm),
        #[cfg(feature = "rdma")]
        Arc::new(rallier_rdma::Rdma),
        #[cfg(feature = "tcp")]
        Arc::new(rallier_tcp::Tcp),
    ]
}

/// The names of the backends that a gang uses here by default, the best first: those of shm, rdma
/// and tcp that are compiled in or found in `RALLIER_PLUGIN_PATH`, and that work on this host.
pub fn backends() -> Vec<String> {
    names_of(&by_default())
}

fn names_of(backends: &[Arc<dyn Backend>]) -> Vec<String> {
    backends.iter().map(|each| each.name().into()).collect()
}

fn by_default() -> Vec<Arc<dyn Backend>> {
    let usable = |name: &str| {
        let backend = look_up(name).inspect_err(|error| warn!("{}", error.message()));
        let backend = backend.ok()??;
        match backend.probe() {
            Ok(()) => return Some(backend),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                debug!("{name} is left out: {error}");
            }
            Err(error) => warn!("{name} is left out: {error}"),
        }
        None
    };
    KNOWN.into_iter().filter_map(usable).collect()
}

/// The backends that `choice` names, in that order, behind those of `given` that it does not name.
/// One that this host cannot use is left out, unless none would remain.
pub(crate) fn select(
    choice: Option<&[String]>,
    given: &[Arc<dyn Backend>],
) -> Result<Vec<Arc<dyn Backend>>> {
    if choice.is_none() && given.is_empty() {
        return Ok(by_default());
    }
    let choice = choice.unwrap_or_default();
    let is_unnamed =
        |backend: &&Arc<dyn Backend>| !choice.iter().any(|entry| is_named(backend, entry));
    let unnamed = given.iter().filter(is_unnamed).cloned().map(Ok);
    let named = choice.iter().map(|entry| {
        let own = given.iter().find(|backend| is_named(backend, entry));
        own.cloned().map_or_else(|| find_backend(entry), Ok)
    });
    let (mut usable, mut problems) = (Vec::new(), Vec::new());
    for backend in unnamed.chain(named) {
        let backend = backend?;
        check_costs(&*backend)?;
        match backend.probe() {
            Ok(()) => usable.push(backend),
            Err(error) => problems.push(format!("{} cannot be used: {error}", backend.name())),
        }
    }
    match problems.join("; ") {
        problems if problems.is_empty() => {}
        problems if usable.is_empty() => return Err(config(format!("the backend {problems}"))),
        problems => warn!("the backend {problems}"),
    }
    Ok(usable)
}

/// The error of a job of several ranks that has no backend to join them.
pub(crate) fn no_backend() -> Error {
    config(
        "this build has no backend that works here: turn on the cargo feature \"tcp\", and \"shm\" \
         for speed within a host; or turn on \"plugins\" and set RALLIER_PLUGIN_PATH; or give your \
         own to Gang::builder().with_backend()"
            .into(),
    )
}

pub(crate) fn is_named(backend: &Arc<dyn Backend>, name: &str) -> bool {
    backend.name().eq_ignore_ascii_case(name)
}

fn check_costs(backend: &dyn Backend) -> Result<()> {
    let Capabilities {
        local_cost,
        remote_cost,
        ..
    } = backend.capabilities();
    let fields =
        [local_cost, remote_cost].map(|cost| [cost.per_message, cost.per_byte, cost.delay]);
    match fields
        .as_flattened()
        .iter()
        .find(|field| !(0.0..=MAX_COST).contains(*field))
    {
        None => Ok(()),
        Some(field) => Err(config(format!(
            "the backend {} declares a cost of {field}, but each must be from 0 to {MAX_COST} ns",
            backend.name()
        ))),
    }
}

/// The backend that one entry of `RALLIER_BACKEND` stands for: a name, or a plugin's path.
pub(crate) fn find_backend(entry: &str) -> Result<Arc<dyn Backend>> {
    look_up(entry)?.ok_or_else(|| {
        let name = entry.to_lowercase();
        let mut remedies = Vec::new();
        if KNOWN.contains(&name.as_str()) || name == collective::NCCL {
            remedies.push(format!("turn on the cargo feature {name:?}"));
        }
        remedies.push(match cfg!(feature = "plugins") {
            true => format!(
                "put librallier_plugin_{name}.so in a folder of RALLIER_PLUGIN_PATH (now {:?})",
                std::env::var_os("RALLIER_PLUGIN_PATH").unwrap_or_default()
            ),
            false => "turn on the cargo feature \"plugins\" to load it".into(),
        });
        let have = match names_of(&compiled_in()) {
            names if names.is_empty() => "none".into(),
            names => names.join(", "),
        };
        config(format!(
            "the backend {entry:?} is unknown to this build, which has {have}: {}",
            remedies.join(", or ")
        ))
    })
}

fn look_up(entry: &str) -> Result<Option<Arc<dyn Backend>>> {
    logging::init();
    if let Some(backend) = compiled_in().into_iter().find(|each| is_named(each, entry)) {
        return Ok(Some(backend));
    }
    #[cfg(feature = "plugins")]
    if let Some(plugin) = plugin(entry)? {
        let lacks = || {
            config(format!(
                "the plugin {entry} has no transport for host memory"
            ))
        };
        return plugin.transport().ok_or_else(lacks).map(Some);
    }
    Ok(None)
}

/// The plugin at the path `entry`, if that has a slash, or else the one of that name.
#[cfg(feature = "plugins")]
pub(crate) fn plugin(entry: &str) -> Result<Option<rallier_plugin::Plugin>> {
    use rallier_plugin::Plugin;
    let loaded = match entry.contains('/') {
        true => Plugin::load(entry).map(Some),
        false => Plugin::find(&entry.to_lowercase()),
    };
    loaded.map_err(|error| config(error.to_string()))
}

pub(super) fn config(message: String) -> Error {
    Error::new(ErrorKind::Config, "rendezvous", message)
}
