//! Ranks that die, freeze, differ or stay away, in real processes, over every backend.

mod absences;
mod deaths;
mod freezes;
#[path = "../support/freezing.rs"]
mod freezing;
mod growing;
mod helpers;
mod jobs;
mod launcher;
mod limits;
mod loans;
mod mismatches;
mod processes;
mod records;
mod rendezvous;
mod shrinking;
mod status;
#[path = "../support/mod.rs"]
mod support;
mod unauthenticated;
