//! The backends that this build has.

use crate::{Error, ErrorKind, Result};
use rallier_core::link::Backend;
use std::sync::Arc;

/// The backends of this crate, each named like its cargo feature, the best first.
const KNOWN: [&str; 2] = ["shm", "tcp"];

fn compiled_in() -> Vec<Arc<dyn Backend>> {
    vec![
        #[cfg(feature = "shm")]
        Arc::new(rallier_shm::Shm),
        #[cfg(feature = "tcp")]
        Arc::new(rallier_tcp::Tcp),
    ]
}

/// The names of the backends in this build, in the order in which they are preferred.
pub fn backends() -> Vec<String> {
    compiled_in()
        .iter()
        .map(|backend| backend.name().into())
        .collect()
}

/// The backends called `names`, in that order; by default all.
pub(crate) fn select(names: Option<&[String]>) -> Result<Vec<Arc<dyn Backend>>> {
    let all = compiled_in();
    let Some(names) = names else { return Ok(all) };
    let find = |name: &String| {
        all.iter()
            .find(|backend| backend.name() == name)
            .cloned()
            .ok_or_else(|| {
                let problem = match KNOWN.contains(&name.as_str()) {
                    true => format!("is not compiled in: turn on the cargo feature {name:?}"),
                    false => "is unknown".into(),
                };
                let have = if all.is_empty() {
                    "none".into()
                } else {
                    backends().join(", ")
                };
                let message = format!("the backend {name:?} {problem}; this build has {have}");
                Error::new(ErrorKind::Config, "rendezvous", message)
            })
    };
    names.iter().map(find).collect()
}
