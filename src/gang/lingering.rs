//! Keeps links open until their last bytes have arrived.

use super::Inner;
use crate::control::{lock, process};
use crate::job::Port;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_secs(2);

static GANGS: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

/// Has `gang` linger also if the process exits without dropping it.
pub(super) fn at_exit(gang: &Arc<Inner>) {
    if gang.membership.job.is_none() {
        return;
    }
    let mut gangs = lock(&GANGS);
    if gangs.is_empty() {
        process::on_exit(|| {
            let gangs: Vec<_> = lock(&GANGS).iter().filter_map(Weak::upgrade).collect();
            gangs
                .iter()
                .filter(|gang| !gang.membership.has_failed())
                .for_each(|gang| gang.linger());
        });
    }
    gangs.retain(|gang| gang.strong_count() > 0);
    gangs.push(Arc::downgrade(gang));
}

/// Asks every one, since asking may be what makes a link settle.
fn are_settled<'a>(ports: impl Iterator<Item = &'a mut Port>) -> bool {
    ports.fold(true, |settled, port| port.link().is_settled() & settled)
}

impl Inner {
    pub(super) fn linger(&self) {
        let deadline = Instant::now() + LONGEST;
        while Instant::now() < deadline {
            // A call that another thread is still polling has handed nothing over.
            let collectives = self.engine.try_lock().map_or(true, |mut engine| {
                engine
                    .links()
                    .is_none_or(|links| are_settled(links.ports()))
            });
            let messages = self
                .mailroom
                .try_lock()
                .map_or(true, |mut room| are_settled(room.ports()));
            if collectives && messages {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
