//! The `rallier` command, run as a user runs it.

mod bench;
mod run;
mod split;
mod support;
