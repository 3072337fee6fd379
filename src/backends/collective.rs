//! The backends that bring their own collectives.

use crate::{Device, Error, ErrorKind, Result};
use rallier_core::communicator::CollectiveBackend;
use std::sync::Arc;

type Chosen = Option<Arc<dyn CollectiveBackend>>;

const NCCL: &str = "nccl";

/// The backend called `name`, if it is of this kind.
fn find(name: &str) -> Result<Chosen> {
    match name {
        #[cfg(feature = "nccl")]
        NCCL => Ok(Some(Arc::new(rallier_nccl::Nccl))),
        #[cfg(not(feature = "nccl"))]
        NCCL => Err(config(
            "the backend \"nccl\" is not compiled in: turn on the cargo feature \"nccl\"",
        )),
        _ => Ok(None),
    }
}

/// The one among `names`, or else the one for `device`; and the other names, if there are any.
pub(crate) fn select(
    names: Option<Vec<String>>,
    device: Option<Device>,
) -> Result<(Chosen, Option<Vec<String>>)> {
    let (mut chosen, mut others): (Chosen, _) = (None, Vec::new());
    for name in names.into_iter().flatten() {
        match (find(&name)?, &chosen) {
            (None, _) => others.push(name),
            (Some(second), Some(first)) => {
                let (first, second) = (first.name(), second.name());
                return Err(config(format!(
                    "{first} and {second} each bring their own collectives: name only one"
                )));
            }
            (found, None) => chosen = found,
        }
    }
    if chosen.is_none() && matches!(device, Some(Device::Cuda(_))) {
        chosen = find(NCCL)?;
    }
    Ok((chosen, (!others.is_empty()).then_some(others)))
}

fn config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, "rendezvous", message)
}
