//! The host's side: C tables, checked, behind Rust traits.

mod collectives;
mod file;
mod table;
mod transport;

use crate::abi::*;
use rallier_core::communicator::CollectiveBackend;
use rallier_core::link::Backend;
use rallier_core::log::{self, Level};
use std::ffi::{CStr, c_char};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The variable that lists the folders in which plugins are looked for, with colons between.
const PATH_VARIABLE: &str = "RALLIER_PLUGIN_PATH";

/// The size of a plugin's table when version 1 was new.
const LEAST_SIZE: usize = std::mem::offset_of!(RallierPlugin, collectives) + size_of::<usize>();

pub(crate) static HOST: RallierHost = RallierHost {
    size: size_of_table::<RallierHost>(),
    version: RALLIER_ABI_VERSION,
    log: Some(log_for_plugin),
};

unsafe extern "C" fn log_for_plugin(level: u32, text: *const c_char) {
    let level = match level {
        ..=RALLIER_LOG_WARN => Level::Warn,
        RALLIER_LOG_INFO => Level::Info,
        _ => Level::Debug,
    };
    if !text.is_null() {
        // SAFETY: the plugin passes a C string.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        // The program's own logger may panic, and that must not cross the plugin.
        let _ = std::panic::catch_unwind(|| log::write(level, format_args!("{text}")));
    }
}

/// A plugin whose tables have been checked. It stays loaded until the process ends.
///
/// Loading a plugin runs its code, so it is as trusted as the program.
#[derive(Clone)]
pub struct Plugin {
    name: String,
    transport: Option<Arc<transport::Transport>>,
    collectives: Option<Arc<collectives::Collectives>>,
}

/// Why a plugin could not be loaded. Its text names the file.
#[derive(Clone, Debug)]
pub struct LoadError {
    path: PathBuf,
    problem: String,
}

impl Plugin {
    /// Loads the file `path`. No folder is searched.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        let path = path.as_ref();
        // SAFETY: a library that exports the entry point promises to keep the ABI.
        let loaded = file::open(path).and_then(|entry| unsafe { Self::enter(entry) });
        loaded.map_err(|problem| LoadError::new(path, problem))
    }

    /// Loads the first `librallier_plugin_NAME.so` in the folders of `RALLIER_PLUGIN_PATH`, if there
    /// is one. An empty entry does not mean the working directory.
    pub fn find(name: &str) -> Result<Option<Self>, LoadError> {
        let folders = std::env::var_os(PATH_VARIABLE).unwrap_or_default();
        let found = std::env::split_paths(&folders)
            .filter(|folder| is_name(name) && !folder.as_os_str().is_empty())
            .map(|folder| folder.join(format!("librallier_plugin_{name}.so")))
            .find(|path| path.symlink_metadata().is_ok());
        let Some(path) = found else { return Ok(None) };
        let plugin = Self::load(&path)?;
        if plugin.name != name {
            let problem = format!("it calls itself {:?}, not {name:?}", plugin.name);
            return Err(LoadError::new(&path, problem));
        }
        Ok(Some(plugin))
    }

    /// A plugin that is linked into the program, as in a test of [`export!`](crate::export).
    ///
    /// # Safety
    ///
    /// `entry`, and all that it returns, must keep the rules of the [ABI](crate::abi).
    pub unsafe fn from_entry(entry: RallierEntry) -> Result<Self, LoadError> {
        // SAFETY: the caller's promise.
        let entered = unsafe { Self::enter(entry) };
        entered.map_err(|problem| LoadError::new(Path::new("in this program"), problem))
    }

    unsafe fn enter(entry: RallierEntry) -> Result<Self, String> {
        let mut error = RallierError::EMPTY;
        // SAFETY: the plugin keeps the ABI, so its pointers are null, or tables and a C string.
        unsafe {
            let plugin = entry(&HOST, &mut error);
            if plugin.is_null() {
                let reason = error.take().unwrap_or("it gave no reason".into());
                return Err(format!("it refused to start: {reason}"));
            }
            let plugin = table::read(plugin, "plugin", LEAST_SIZE)?;
            let name = (!plugin.name.is_null()).then(|| CStr::from_ptr(plugin.name));
            let name = table::required(name, "plugin", "name")?.to_string_lossy();
            if !is_name(&name) {
                return Err(format!(
                    "its name is {name:?}, but must be 1 to {RALLIER_MAX_NAME} of a-z, 0-9 and _"
                ));
            }
            if plugin.transport.is_null() && plugin.collectives.is_null() {
                return Err("its `transport` and `collectives` tables are both null".into());
            }
            let transport = (!plugin.transport.is_null())
                .then(|| transport::Transport::check(&name, plugin.transport).map(Arc::new));
            let collectives = (!plugin.collectives.is_null())
                .then(|| collectives::Collectives::check(&name, plugin.collectives).map(Arc::new));
            Ok(Self {
                transport: transport.transpose()?,
                collectives: collectives.transpose()?,
                name: name.into(),
            })
        }
    }

    /// Its name in `RALLIER_BACKEND`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its transport, if it has that table.
    pub fn transport(&self) -> Option<Arc<dyn Backend>> {
        Some(self.transport.clone()?)
    }

    /// Its whole collectives, if it has that table.
    pub fn collectives(&self) -> Option<Arc<dyn CollectiveBackend>> {
        Some(self.collectives.clone()?)
    }
}

fn is_name(name: &str) -> bool {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    (1..=RALLIER_MAX_NAME).contains(&name.len()) && name.bytes().all(allowed)
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut plugin = f.debug_struct("Plugin");
        plugin.field("name", &self.name).finish_non_exhaustive()
    }
}

impl LoadError {
    fn new(path: &Path, problem: String) -> Self {
        let path = path.into();
        Self { path, problem }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, problem } = self;
        write!(f, "cannot load the plugin {}: {problem}", path.display())
    }
}

impl std::error::Error for LoadError {}
