//! Pipeline parallelism. The `pipeline` tier runs real models, from the folder `onnx`.

mod balance;
mod failures;
mod graphs;
mod interpreter;
mod onnx_files;
mod passes;
mod placement;
mod plans;
mod properties;
mod runner;
mod schedules;
#[path = "../support/mod.rs"]
mod support;

use std::fmt::Debug;

/// Checks that `result` is an error whose text has all of `words`.
#[track_caller]
fn refused<T: Debug>(result: rallier::Result<T>, words: &[&str]) {
    let text = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}
