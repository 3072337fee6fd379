//! Running the command under a time limit.

use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_secs(90);

pub const RALLIER: &str = env!("CARGO_BIN_EXE_rallier");

/// `rallier` with these words, and none of the variables that the test itself was given.
pub fn rallier(words: &str) -> Command {
    let mut command = Command::new(RALLIER);
    command.args(words.split_whitespace());
    command.env_clear().env("PATH", env!("PATH"));
    command.stdin(Stdio::null());
    command
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LIMIT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub struct Running {
    pub child: Child,
    lines: Receiver<String>,
    errors: Option<JoinHandle<String>>,
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    /// The lines of standard output that [`Running::line`] did not take.
    pub lines: Vec<String>,
    pub errors: String,
}

pub fn start(command: &mut Command) -> Running {
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    let (sender, lines) = channel();
    thread::spawn(move || {
        BufReader::new(stdout)
            .lines()
            .try_for_each(|l| sender.send(l.unwrap()))
    });
    let errors = Some(thread::spawn(move || {
        let mut text = String::new();
        stderr.read_to_string(&mut text).unwrap();
        text
    }));
    Running {
        child,
        lines,
        errors,
    }
}

pub fn finish(command: &mut Command) -> Finished {
    start(command).finish()
}

impl Running {
    pub fn line(&self) -> String {
        self.lines.recv_timeout(LIMIT).expect("a line of output")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(mut self) -> Finished {
        wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        Finished {
            code: self.child.wait().unwrap().code(),
            lines: self.lines.iter().collect(),
            errors: self.errors.take().unwrap().join().unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// Checks the exit status, and that standard error has `words`.
    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> Self {
        assert!(
            self.code == Some(code) && self.errors.contains(words),
            "{self:#?}"
        );
        self
    }

    pub fn sorted_lines(mut self) -> Vec<String> {
        self.lines.sort();
        self.lines
    }
}
