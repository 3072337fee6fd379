//! The `rallier` command, run as a user runs it.

mod bench;
mod doctor;
#[path = "../../../tests/support/mod.rs"]
mod jobs;
mod run;
mod serve;
mod split;
mod status;
mod support;
