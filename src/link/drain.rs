//! Keeps a rank in its gang until the last bytes that it sent have arrived.

use super::Port;
use crate::health::GangHealth;
use crate::logging::warn;
use crate::runtime::clock;
use crate::sys::{lock, process};
use crate::{ErrorKind, text};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(1);
/// Ranks whose last calls differ may each wait for the other to read, and only the hub can see that.
const BETWEEN_CHECKS: Duration = Duration::from_millis(500);
const WARN_AFTER: Duration = Duration::from_secs(10);

static OWNERS: Mutex<Vec<Weak<dyn PortOwner>>> = Mutex::new(Vec::new());

/// A gang, as far as draining goes.
pub(crate) trait PortOwner: Send + Sync {
    fn health(&self) -> &GangHealth;

    /// Visits each open link, with its peer. A thread that exits within a call skips that call's.
    fn visit_ports(&self, visit: &mut dyn FnMut(usize, &mut Port));
}

/// Drains the links of `owner` also if the process exits without dropping it.
pub(crate) fn at_exit(owner: &Arc<impl PortOwner + 'static>) {
    let mut owners = lock(&OWNERS);
    if owners.is_empty() {
        process::on_exit(|| {
            let owners: Vec<_> = lock(&OWNERS).iter().filter_map(Weak::upgrade).collect();
            let (behind, settled): (Vec<_>, Vec<_>) = owners
                .iter()
                .partition(|owner| backlog(&***owner).is_some());
            // A peer may have to get past another gang before it takes the last bytes of this one.
            if !behind.is_empty() {
                settled.iter().for_each(|owner| owner.health().leave(false));
            }
            behind.iter().for_each(|owner| drain(&***owner));
        });
    }
    owners.retain(|owner| owner.strong_count() > 0);
    owners.push(Arc::downgrade(owner) as _);
}

/// Waits for as long as bytes move, and for the gang's timeout after that. It ends sooner only if
/// the gang fails, which tells every receiver.
pub(crate) fn drain(owner: &dyn PortOwner) {
    let health = owner.health();
    let (mut in_flight, mut moved, mut checked, mut warned) =
        (0, clock::now(), clock::now(), false);
    while let Some((peer, now_in_flight)) = backlog(owner) {
        if std::mem::replace(&mut in_flight, now_in_flight) != in_flight {
            moved = clock::now();
        }
        let waited = clock::since(moved);
        let (rank, time) = (health.members.rank, text::seconds(waited));
        if waited >= health.timeout {
            let what = format!(
                "has taken nothing for {time} of what rank {rank} sent before it left, so that may be lost"
            );
            health.blame(ErrorKind::Timeout, peer, &what);
            return warn!("{}", health.error("exit").message());
        } else if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
            let peer = health.members.name(peer);
            warn!("rank {rank} has waited {time} to leave, for {peer} to take its last bytes");
        }
        if waited.min(clock::since(checked)) >= BETWEEN_CHECKS {
            checked = clock::now();
            health.check_for_mismatch(waited);
        }
        std::thread::sleep(PAUSE);
    }
}

/// A peer that has yet to get all that it was sent, and how much is on its way to all such peers.
fn backlog(owner: &dyn PortOwner) -> Option<(usize, u64)> {
    let (failure, mut behind, mut in_flight) = (&owner.health().failure, None, 0u64);
    if !failure.has_failed() {
        // Every one is asked, since asking may be what makes a link settle.
        owner.visit_ports(&mut |peer, port| {
            if !port.link().is_settled() && !failure.has_left(peer) {
                behind = Some(peer);
                in_flight = in_flight.wrapping_add(port.link().in_flight());
            }
        });
    }
    Some((behind?, in_flight))
}

/// Locks `mutex`, unless this very thread may hold it: a signal handler can exit within a call.
pub(crate) fn lock_briefly<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..200).find_map(|_| {
        mutex
            .try_lock()
            .inspect_err(|_| std::thread::sleep(PAUSE))
            .ok()
    })
}
