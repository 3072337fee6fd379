//! Tells the other ranks when a stage's method is stuck.

use super::Pipeline;
use super::failure::{doing, stage_failure};
use crate::pipeline::Action;
use crate::runtime::{clock, control};
use crate::sys::lock;
use smol::{Task, Timer};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// One serves a whole step, so that starting a method wakes no thread.
pub(super) struct Watchdog {
    /// The action whose method runs, and since when.
    running: Arc<Mutex<Option<(Action, Duration)>>>,
    _task: Task<()>,
}

impl Watchdog {
    pub fn new(pipeline: &Pipeline) -> Self {
        let running = Arc::new(Mutex::new(None::<(Action, Duration)>));
        let (health, rank) = (pipeline.everyone.health().clone(), pipeline.everyone.rank());
        let (watched, limit) = (running.clone(), pipeline.patience);
        let _task = control::spawn(async move {
            let stuck = loop {
                Timer::after(clock::TICK).await;
                match *lock(&watched) {
                    Some((action, since)) if clock::since(since) >= limit => break action,
                    _ => {}
                }
            };
            let cause = format!("it took more than {limit:?}");
            health.fail(stage_failure(rank, stuck.stage, doing(stuck), cause));
        });
        Self { running, _task }
    }

    pub async fn watch<T>(&self, action: Action, method: impl Future<Output = T>) -> T {
        *lock(&self.running) = Some((action, clock::now()));
        let outcome = method.await;
        *lock(&self.running) = None;
        outcome
    }
}
