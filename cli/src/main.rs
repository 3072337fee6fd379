//! The `rallier` command.

fn main() {}
