//! The `rallier` command, run as a user runs it.

mod run;
mod split;
mod support;
