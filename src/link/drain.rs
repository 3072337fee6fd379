//! Keeps links open until their last bytes have arrived.

use super::Port;
use crate::sys::{lock, process};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_secs(2);

static OWNERS: Mutex<Vec<Weak<dyn PortOwner>>> = Mutex::new(Vec::new());

/// A gang, as far as draining goes.
pub(crate) trait PortOwner: Send + Sync {
    fn has_failed(&self) -> bool;

    /// Visits each open link, but for those that another thread is using: a call that is still
    /// being polled has handed nothing over.
    fn visit_ports(&self, visit: &mut dyn FnMut(&mut Port));
}

/// Drains the links of `owner` also if the process exits without dropping it.
pub(crate) fn at_exit(owner: &Arc<impl PortOwner + 'static>) {
    let mut owners = lock(&OWNERS);
    if owners.is_empty() {
        process::on_exit(|| {
            let owners: Vec<_> = lock(&OWNERS).iter().filter_map(Weak::upgrade).collect();
            let healthy = owners.iter().filter(|owner| !owner.has_failed());
            healthy.for_each(|owner| drain(&**owner));
        });
    }
    owners.retain(|owner| owner.strong_count() > 0);
    owners.push(Arc::downgrade(owner) as _);
}

pub(crate) fn drain(owner: &dyn PortOwner) {
    let deadline = Instant::now() + LONGEST;
    while Instant::now() < deadline {
        // Every one is asked, since asking may be what makes a link settle.
        let mut settled = true;
        owner.visit_ports(&mut |port| settled &= port.link().is_settled());
        if settled {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
