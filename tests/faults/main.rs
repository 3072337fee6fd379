//! Ranks that die, freeze, differ or stay away, in real processes, over every backend.

mod absences;
mod acts;
mod deaths;
mod freezes;
mod mismatches;
mod processes;
mod records;
mod rendezvous;
mod shrinking;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
