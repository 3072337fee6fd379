//! Who is alive, what failed first, and who goes on.
//!
//! Each gang has a *hub*: its lowest rank that is not gone. The hub and each member watch each
//! other over a control connection, so everybody learns of a death in two hops, and a rank holds
//! few connections. When calls stall or clash, the hub asks every member what it has called,
//! and announces one verdict.
//!
//! Calls see all this through a [`GangHealth`]. On the control thread, one task for each job runs
//! a `GangMonitor` for each gang. The monitors do no I/O and read no clock, so they are simulated.

mod activity;
mod agreement;
pub(crate) mod changes;
mod connections;
mod diagnosis;
mod dialling;
mod failure;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod gang;
mod inquiry;
mod io;
mod job;
mod members;
mod messages;
mod monitor;
mod monitors;
mod peer;
mod recorder;
#[cfg(test)]
mod simulation;
mod stall;
mod task;

pub(crate) use activity::{GangReport, RankReport};
pub(crate) use gang::GangHealth;
pub(crate) use members::Members;
pub(crate) use messages::{Decision, Suspicion};
pub(crate) use stall::{FaultReport, Stall, warn_after};
