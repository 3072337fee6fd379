//! The `rallier` command, run as a user runs it.

mod bench;
mod doctor;
mod run;
mod split;
mod support;
