//! Places where ranks that know no address can find each other.

mod folder;
mod torch;

use crate::Result;
use async_trait::async_trait;
pub use folder::FolderStore;
pub(crate) use torch::TorchStore;

/// The longest value in the library's own stores.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// A table that every rank can reach. Rank 0 publishes its address there, and the others poll
/// for it. Nothing else about the job passes through it.
///
/// Jobs that a launcher or `RALLIER_JOB_ID` names can share a table, unless it has a
/// [`host`](Self::host). What a finished job left behind does no harm.
///
/// ```
/// use std::{collections::HashMap, sync::Mutex};
///
/// /// For ranks that are threads of one process.
/// struct Table(Mutex<HashMap<String, Vec<u8>>>);
///
/// #[rallier::async_trait]
/// impl rallier::Store for Table {
///     async fn set(&self, key: &str, value: &[u8]) -> rallier::Result<()> {
///         self.0.lock().unwrap().insert(key.into(), value.into());
///         Ok(())
///     }
///
///     async fn get(&self, key: &str) -> rallier::Result<Option<Vec<u8>>> {
///         Ok(self.0.lock().unwrap().get(key).cloned())
///     }
/// }
/// ```
#[async_trait]
pub trait Store: Send + Sync {
    /// Sets `key`, replacing its old value. A reader must get one whole value, never a part.
    async fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key`, or `None` if it has none yet. Never waits for the key.
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// The host that serves the store, in place of `MASTER_ADDR`. If that is `localhost` or a
    /// loopback address, the job listens only there.
    fn host(&self) -> Option<String> {
        None
    }
}
