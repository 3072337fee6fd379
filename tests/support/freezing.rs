//! Stops processes. `kill` alone returns at once, and threads run on until one takes the signal.

use rustix::process::{Pid, Signal, kill_process};

/// Stops this process, and returns when it is continued.
pub fn freeze() {
    signal_hook::low_level::raise(libc::SIGSTOP).unwrap();
}

/// Returns when another process has stopped.
pub fn freeze_other(process: Pid) {
    kill_process(process, Signal::STOP).unwrap();
    let status = format!("/proc/{}/status", process.as_raw_nonzero());
    while !std::fs::read_to_string(&status)
        .unwrap()
        .contains("State:\tT")
    {
        std::thread::yield_now();
    }
}
