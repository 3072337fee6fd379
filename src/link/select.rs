//! Chooses backends, among those that are compiled in and those that plugins bring.

use super::collective;
use crate::logging::{self, debug, warn};
use crate::{Error, ErrorKind, Result};
use rallier_core::link::Backend;
use std::io;
use std::sync::Arc;

/// The default choice, the best first. Each is named like its cargo feature.
pub(crate) const KNOWN: [&str; 3] = ["shm", "rdma", "tcp"];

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

pub(crate) fn names_of(backends: &[Arc<dyn Backend>]) -> Vec<String> {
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

/// The backends that `choice` names, in that order. One that this host cannot use is left out,
/// unless none would remain.
pub(crate) fn select(choice: Option<&[String]>) -> Result<Vec<Arc<dyn Backend>>> {
    let Some(choice) = choice else {
        return Ok(by_default());
    };
    let (mut usable, mut problems) = (Vec::new(), Vec::new());
    for entry in choice {
        let backend = find_backend(entry)?;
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
    let named = |backend: &Arc<dyn Backend>| backend.name().eq_ignore_ascii_case(entry);
    if let Some(backend) = compiled_in().into_iter().find(named) {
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
