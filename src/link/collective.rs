//! The backends that bring their own collectives.

use super::Backend;
use super::select::{config, is_named};
use crate::{Device, Result};
use rallier_core::communicator::CollectiveBackend;
use std::sync::Arc;

type Chosen = Option<Arc<dyn CollectiveBackend>>;

/// A backend, and the device that was asked for.
pub(crate) type Choice = (Arc<dyn CollectiveBackend>, Option<Device>);

pub(crate) const NCCL: &str = "nccl";

/// The backend that `entry` names, if it is of this kind.
pub(crate) fn find(entry: &str) -> Result<Chosen> {
    #[cfg(feature = "nccl")]
    if entry.eq_ignore_ascii_case(NCCL) {
        return Ok(Some(Arc::new(rallier_nccl::Nccl)));
    }
    #[cfg(feature = "plugins")]
    if !super::select::KNOWN
        .iter()
        .any(|name| name.eq_ignore_ascii_case(entry))
    {
        crate::logging::init();
        return Ok(super::select::plugin(entry)?.and_then(|plugin| plugin.collectives()));
    }
    let _ = entry;
    Ok(None)
}

/// The one among `names`, or else the one for `device`; and the other names, if there are any.
pub(crate) fn select(
    names: Option<Vec<String>>,
    device: Option<Device>,
    given: &[Arc<dyn Backend>],
) -> Result<(Chosen, Option<Vec<String>>)> {
    let (mut chosen, mut others): (Chosen, _) = (None, Vec::new());
    for name in names.into_iter().flatten() {
        let is_given = given.iter().any(|backend| is_named(backend, &name));
        match (if is_given { None } else { find(&name)? }, &chosen) {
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
        // With none, the search for a transport of that name says what is missing.
        others.extend(chosen.is_none().then(|| NCCL.into()));
    }
    Ok((chosen, (!others.is_empty()).then_some(others)))
}
