//! Watching a job from its start to its end.

use super::outcome::{Exit, Outcome};
use super::output::{Output, Sink, Stream};
use super::process::{self, Processes};
use super::{Launch, cannot};
use crate::sys::blame::{Blame, Inbox, Verdict};
use crate::sys::family;
use crate::sys::signals::{self, Signals};
use crate::{Error, ErrorKind, Result};
use rustix::process::{Pid, Signal};
use std::collections::BTreeSet;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often signals and deadlines are looked at.
const TICK: Duration = Duration::from_millis(50);

/// After a failure, how long the other ranks have to print their own errors and exit.
const SETTLE: Duration = Duration::from_secs(1);

/// A rank that makes more reports than this, on average, is handling its errors.
const BLAMES_PER_RANK: usize = 16;

enum Event {
    Exited(usize, ExitStatus),
    Blamed(Blame),
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    Settling(Instant),
    Ending(Instant),
    Killed,
}

struct Supervisor<'a> {
    launch: &'a Launch,
    processes: Processes,
    output: Output,
    phase: Phase,
    exits: Vec<Exit>,
    blames: Vec<Blame>,
    /// The running ranks that others have gone on without.
    removed: BTreeSet<usize>,
    /// Since when no other rank has been running, and the last signal that those were sent.
    ending_removed: Option<(Instant, Signal)>,
    /// The signal that the job is ending for, if that is why it is ending.
    signal: Option<Signal>,
    servers_told_to_end: bool,
}

/// Starts each command on its processors, and returns when all have ended.
pub(super) fn run(
    launch: &Launch,
    commands: impl Iterator<Item = (Command, Vec<usize>)>,
    inbox: Arc<Inbox>,
) -> Result<Outcome> {
    let mut signals = Signals::catch("launch")?;
    let (sender, events) = mpsc::channel();
    let listener = Listener::start(inbox, sender.clone()).map_err(cannot("start a thread"))?;
    let mut supervisor = Supervisor::start(launch, commands, sender)?;
    while supervisor.exits.len() < launch.processes() {
        let event = events.recv_timeout(TICK);
        while let Some(signal) = signals.take() {
            supervisor.on_signal(signal);
        }
        event
            .into_iter()
            .for_each(|event| supervisor.on_event(event));
        supervisor.on_time();
    }
    drop((signals, listener));
    events
        .try_iter()
        .for_each(|event| supervisor.on_event(event));
    Ok(supervisor.finish())
}

pub(super) fn spawn_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let builder = thread::Builder::new().name(name.into());
    builder.stack_size(256 << 10).spawn(work)
}

/// Turns the ranks' reports into events. Dropping it delivers those that are still queued.
struct Listener(Arc<Inbox>, Option<JoinHandle<()>>);

impl Listener {
    fn start(inbox: Arc<Inbox>, events: Sender<Event>) -> io::Result<Self> {
        let reader = Arc::clone(&inbox);
        let thread = spawn_thread("rallier-blame", move || {
            while let Some(blame) = reader.receive() {
                let _ = events.send(Event::Blamed(blame));
            }
        })?;
        Ok(Self(inbox, Some(thread)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.close();
        self.1.take().map(JoinHandle::join);
    }
}

fn cannot_start(rank: usize, command: &Command, error: io::Error) -> Error {
    let message = format!(
        "cannot start {:?} as rank {rank}: {error}",
        command.get_program()
    );
    Error::new(ErrorKind::Io, "launch", message)
}

impl<'a> Supervisor<'a> {
    fn start(
        launch: &'a Launch,
        commands: impl Iterator<Item = (Command, Vec<usize>)>,
        events: Sender<Event>,
    ) -> Result<Self> {
        let mut processes = Processes::new(launch.processes());
        let mut streams = Vec::new();
        for (rank, (mut command, cpus)) in commands.enumerate() {
            // A lone rank has nobody to mix lines with, and keeps the terminal.
            if launch.processes() > 1 || launch.label {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            if rank != launch.servers {
                command.stdin(Stdio::null());
            }
            let started = processes.start(&mut command, &cpus);
            let child = started.map_err(|error| cannot_start(rank, &command, error))?;
            let label = match rank.checked_sub(launch.servers) {
                _ if !launch.label => String::new(),
                Some(rank) => format!("[{rank}] "),
                None => format!("[server {rank}] "),
            };
            streams.extend(
                child
                    .stdout
                    .take()
                    .map(|p| Stream::new(p, Sink::Stdout, &label)),
            );
            streams.extend(
                child
                    .stderr
                    .take()
                    .map(|p| Stream::new(p, Sink::Stderr, &label)),
            );
            let (pid, events) = (Pid::from_child(child), events.clone());
            let wait = move || drop(events.send(Event::Exited(rank, process::wait_for(pid))));
            spawn_thread("rallier-wait", wait).map_err(cannot("start a thread"))?;
        }
        Ok(Self {
            launch,
            processes,
            output: Output::start(streams).map_err(cannot("pass output on"))?,
            phase: Phase::Running,
            exits: Vec::new(),
            blames: Vec::new(),
            removed: BTreeSet::new(),
            ending_removed: None,
            signal: None,
            servers_told_to_end: false,
        })
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Exited(rank, status) => self.on_exit(rank, status),
            Event::Blamed(blame)
                if blame.reporter.max(blame.culprit) >= self.launch.processes() => {}
            Event::Blamed(Blame {
                culprit,
                verdict: Verdict::Removed,
                ..
            }) => {
                if culprit >= self.launch.servers
                    && self.exits.iter().all(|exit| exit.rank != culprit)
                {
                    self.removed.insert(culprit);
                }
            }
            Event::Blamed(blame) => {
                if self.blames.len() == BLAMES_PER_RANK * self.launch.processes() {
                    self.blames.remove(0);
                }
                self.blames.push(blame);
            }
        }
    }

    fn on_exit(&mut self, rank: usize, mut status: ExitStatus) {
        if self.servers_told_to_end
            && rank < self.launch.servers
            && status.signal() == Some(Signal::TERM.as_raw())
        {
            status = ExitStatus::default();
        }
        let told_to_end = matches!(self.phase, Phase::Ending(_) | Phase::Killed);
        let exit = Exit {
            rank,
            servers: self.launch.servers,
            status,
            at: Instant::now(),
            forced: told_to_end && self.signal.is_none(),
        };
        self.exits.push(exit);
        self.removed.remove(&rank);
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        let failed = self.exits.iter().filter(|exit| !exit.status.success());
        let left = self.launch.ranks - failed.count();
        if left < self.launch.min_ranks || (exit.is_server() && !status.success()) {
            self.phase = Phase::Settling(exit.at);
        } else if !status.success() {
            // Its children may hold memory or devices that the others need.
            self.processes.signal(rank, Signal::KILL);
            let ranks = self.launch.ranks;
            self.output.notice(format_args!(
                "{exit}; the job goes on with {left} of {ranks} ranks"
            ));
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match (signal, self.phase) {
            (Signal::USR1 | Signal::USR2, _) => self.processes.signal_all(signal),
            (Signal::TSTP, _) => {
                self.processes.signal_all(Signal::STOP);
                signals::suspend_this_process();
                self.processes.signal_all(Signal::CONT);
            }
            (_, Phase::Running) => {
                self.signal = Some(signal);
                self.ask_to_end(signal);
            }
            (_, Phase::Settling(_)) => self.ask_to_end(signal),
            // A second Ctrl-C means now.
            (Signal::INT, _) => self.kill(),
            _ => self.processes.signal_all(signal),
        }
    }

    fn on_time(&mut self) {
        match self.phase {
            Phase::Running if self.servers_linger() => {
                self.servers_told_to_end = true;
                (0..self.launch.servers).for_each(|rank| self.processes.signal(rank, Signal::TERM));
            }
            Phase::Running => self.end_removed_ranks(),
            Phase::Settling(since) if since.elapsed() >= SETTLE => self.ask_to_end(Signal::TERM),
            Phase::Ending(since) if since.elapsed() >= self.launch.grace => {
                let (left, grace) = (
                    self.launch.processes() - self.exits.len(),
                    self.launch.grace,
                );
                if left > 0 {
                    self.output.notice(format_args!(
                        "killing {left} of the ranks, still running {grace:?} after being told to end"
                    ));
                }
                self.kill();
            }
            _ => {}
        }
    }

    /// Servers wait for good for clients that ended without joining them.
    fn servers_linger(&self) -> bool {
        let clients = self.exits.iter().filter(|exit| !exit.is_server());
        let long_gone = clients.filter(|exit| exit.at.elapsed() >= SETTLE);
        !self.servers_told_to_end && long_gone.count() == self.launch.ranks
    }

    /// A frozen or stuck rank that the others went on without would keep the job open for good.
    /// Once they have succeeded it is resumed, to learn that it was removed, and then ended.
    fn end_removed_ranks(&mut self) {
        let ranks = || self.exits.iter().filter(|exit| !exit.is_server());
        let succeeded = ranks().filter(|exit| exit.status.success()).count();
        if succeeded < self.launch.min_ranks
            || ranks().count() + self.removed.len() < self.launch.ranks
        {
            return;
        }
        let signal = match self.ending_removed {
            None => Signal::CONT,
            Some((at, Signal::CONT)) if at.elapsed() >= SETTLE => Signal::TERM,
            Some((at, Signal::TERM)) if at.elapsed() >= self.launch.grace => Signal::KILL,
            Some(_) => return,
        };
        self.ending_removed = Some((Instant::now(), signal));
        self.removed
            .iter()
            .for_each(|&rank| self.processes.signal(rank, signal));
    }

    fn ask_to_end(&mut self, signal: Signal) {
        self.processes.signal_all(signal);
        // A stopped process acts on no other signal.
        self.processes.signal_all(Signal::CONT);
        self.phase = Phase::Ending(Instant::now());
    }

    fn kill(&mut self) {
        self.processes.signal_all(Signal::KILL);
        self.phase = Phase::Killed;
    }

    fn finish(mut self) -> Outcome {
        let grace = self.launch.grace;
        let filters = self.processes.wait_for_filters(grace);
        if !filters.is_empty() {
            self.output.notice(format_args!(
                "killing {} of the ranks' children, still reading a pipe {grace:?} after the job",
                filters.len()
            ));
        }
        let unread = filters.into_iter().any(family::has_unread_input);
        let unread = unread.then(|| io::Error::other("a rank's child has not read all of it"));
        let lost_output = self.output.finish().err().or(unread);
        let signal = self.signal.map(Signal::as_raw);
        Outcome::judge(&self.exits, &self.blames, self.launch.min_ranks, signal)
            .with_lost_output(lost_output)
    }
}
