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

/// Gives the command and the processors for a rank, as the process with this index, which may be a
/// newcomer.
type Start<'a> = &'a mut dyn FnMut(usize, usize, bool) -> (Command, Vec<usize>);

/// What is known of one process.
#[derive(Default)]
struct Started {
    rank: usize,
    /// The process that it replaces.
    predecessor: Option<usize>,
    /// Whether it is a replacement that has not been let in.
    is_waiting: bool,
    has_ended: bool,
    /// Whether the job went on when it ended.
    was_tolerated: bool,
    is_left_behind: bool,
    /// Whether it was still waiting when the job ended.
    is_dismissed: bool,
}

/// Processes are counted by their index, which for all but replacements is their rank.
struct Supervisor<'a> {
    launch: &'a Launch,
    start: Start<'a>,
    events: Sender<Event>,
    started: Vec<Started>,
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
    /// Whether the first ranks have met. Until then, a replacement is one of them.
    has_met: bool,
}

/// Starts each command on its processors, and returns when all have ended.
pub(super) fn run(launch: &Launch, start: Start<'_>, inbox: Arc<Inbox>) -> Result<Outcome> {
    let mut signals = Signals::catch("launch")?;
    let (sender, events) = mpsc::channel();
    let listener = Listener::start(inbox, sender.clone()).map_err(cannot("start a thread"))?;
    let mut supervisor = Supervisor::start(launch, start, sender)?;
    while supervisor.exits.len() < supervisor.started.len() {
        let event = events.recv_timeout(TICK);
        while let Some(signal) = signals.take() {
            supervisor.on_signal(signal);
        }
        let mut due = Vec::from_iter(event);
        if matches!(due[..], [Event::Exited(..)]) && !supervisor.has_met && supervisor.replaces() {
            // If the ranks have just met, the news may still be on its way.
            thread::sleep(SETTLE / 2);
            due.extend(events.try_iter());
            let has_met =
                |event: &_| matches!(event, Event::Blamed(it) if it.verdict == Verdict::Met);
            supervisor.has_met = due.iter().any(has_met);
        }
        due.into_iter().for_each(|event| supervisor.on_event(event));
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
    fn start(launch: &'a Launch, start: Start<'a>, events: Sender<Event>) -> Result<Self> {
        let processes = Processes::new(launch.processes());
        let mut supervisor = Self {
            launch,
            start,
            events,
            started: Vec::new(),
            processes,
            output: Output::start().map_err(cannot("pass output on"))?,
            phase: Phase::Running,
            exits: Vec::new(),
            blames: Vec::new(),
            removed: BTreeSet::new(),
            ending_removed: None,
            signal: None,
            servers_told_to_end: false,
            has_met: false,
        };
        (0..launch.processes()).try_for_each(|rank| supervisor.start_process(rank, None))?;
        Ok(supervisor)
    }

    fn start_process(&mut self, rank: usize, predecessor: Option<usize>) -> Result<()> {
        let (launch, index) = (self.launch, self.started.len());
        let is_newcomer = predecessor.is_some() && self.has_met;
        let (mut command, cpus) = (self.start)(rank, index, is_newcomer);
        // A lone rank has nobody to mix lines with, and keeps the terminal.
        if launch.processes() > 1 || launch.label {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        if rank != launch.servers {
            command.stdin(Stdio::null());
        }
        // The thread comes first, so that no process is ever without one that waits for it.
        let ((pids, pid), events) = (mpsc::channel(), self.events.clone());
        let wait = move || {
            if let Ok(pid) = pid.recv() {
                let _ = events.send(Event::Exited(index, process::wait_for(pid)));
            }
        };
        spawn_thread("rallier-wait", wait).map_err(cannot("start a thread"))?;
        let started = self.processes.start(&mut command, &cpus);
        let child = started.map_err(|error| cannot_start(rank, &command, error))?;
        let _ = pids.send(Pid::from_child(child));
        let label = match rank.checked_sub(launch.servers) {
            _ if !launch.label => String::new(),
            Some(rank) => format!("[{rank}] "),
            None => format!("[server {rank}] "),
        };
        if let (Some(output), Some(errors)) = (child.stdout.take(), child.stderr.take()) {
            self.output.add(Stream::new(output, Sink::Stdout, &label));
            self.output.add(Stream::new(errors, Sink::Stderr, &label));
        }
        self.started.push(Started {
            rank,
            predecessor,
            is_waiting: is_newcomer,
            ..Started::default()
        });
        Ok(())
    }

    fn running(&self) -> impl Iterator<Item = (usize, &Started)> {
        let started = self.started.iter().enumerate();
        started.filter(|(_, process)| !process.has_ended)
    }

    fn replacements(&self) -> usize {
        self.started.len() - self.launch.processes()
    }

    /// Whether a lost rank would get a replacement, which needs a member to let it in.
    fn replaces(&self) -> bool {
        let is_member = |(_, each): (_, &Started)| !each.is_waiting && !each.is_left_behind;
        matches!(self.phase, Phase::Running)
            && self.replacements() < self.launch.max_replacements
            && self.running().any(is_member)
    }

    /// How many ranks must succeed. A replacement that came too late counts as one, if the others
    /// had gone on without its rank. Otherwise that rank failed after the job's last call.
    fn needed(&self) -> usize {
        let counts = |process: &&Started| {
            let mut earlier = std::iter::successors(process.predecessor, |&index| {
                self.started[index].predecessor
            });
            let member = earlier.find(|&index| !self.started[index].is_waiting);
            let is_idle = process.is_dismissed || process.is_waiting && !process.has_ended;
            is_idle && member.is_some_and(|index| self.started[index].is_left_behind)
        };
        let counted = self.started.iter().filter(counts).count();
        self.launch.min_ranks.saturating_sub(counted).max(1)
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Exited(index, status) => self.on_exit(index, status),
            Event::Blamed(blame) if blame.reporter.max(blame.culprit) >= self.started.len() => {}
            Event::Blamed(blame) => self.on_report(blame),
        }
    }

    fn on_report(&mut self, blame: Blame) {
        let (servers, culprit) = (self.launch.servers, &mut self.started[blame.culprit]);
        match blame.verdict {
            Verdict::Failed => {
                if self.blames.len() == BLAMES_PER_RANK * self.launch.processes() {
                    self.blames.remove(0);
                }
                self.blames.push(blame);
            }
            Verdict::Recovered => self.blames.retain(|each| each.reporter != blame.reporter),
            Verdict::Joined | Verdict::Met => {
                self.has_met = true;
                culprit.is_waiting = false;
                if let Some(predecessor) = culprit.predecessor {
                    self.started[predecessor].is_left_behind = true;
                }
            }
            Verdict::Removed | Verdict::LeftBehind if blame.culprit < servers => {}
            Verdict::Removed | Verdict::LeftBehind => {
                // One rank's word may be that of the odd one out. A server's is final.
                culprit.is_left_behind |=
                    blame.verdict == Verdict::LeftBehind || blame.reporter < servers;
                let is_left_behind = culprit.is_left_behind;
                if blame.verdict == Verdict::Removed && !culprit.has_ended {
                    self.removed.insert(blame.culprit);
                }
                // Frozen, it would keep its cores, its memory and perhaps the meeting port.
                if is_left_behind && self.removed.contains(&blame.culprit) && self.replaces() {
                    self.processes.signal(blame.culprit, Signal::KILL);
                }
            }
        }
    }

    fn on_exit(&mut self, index: usize, mut status: ExitStatus) {
        let process = &mut self.started[index];
        let rank = process.rank;
        if self.servers_told_to_end
            && rank < self.launch.servers
            && status.signal() == Some(Signal::TERM.as_raw())
        {
            status = ExitStatus::default();
        }
        let told_to_end = matches!(self.phase, Phase::Ending(_) | Phase::Killed);
        let exit = Exit {
            rank,
            index,
            servers: self.launch.servers,
            status,
            at: Instant::now(),
            forced: told_to_end && self.signal.is_none(),
            is_excused: false,
        };
        process.has_ended = true;
        process.is_dismissed |= process.is_waiting && told_to_end;
        self.exits.push(exit);
        self.removed.remove(&index);
        if !matches!(self.phase, Phase::Running) || status.success() || process.is_dismissed {
            return;
        }
        // Its children may hold memory or devices that the others need.
        let release = |this: &Self| this.processes.signal(index, Signal::KILL);
        let mut sequel = String::new();
        if !exit.is_server() && self.replaces() {
            release(self);
            sequel = match self.start_process(rank, Some(index)) {
                Ok(()) => {
                    let (number, most) = (self.replacements(), self.launch.max_replacements);
                    format!(", counting replacement {number} of {most}")
                }
                Err(error) => format!("; {}", error.message()),
            };
        }
        let failed = self.exits.iter().filter(|exit| !exit.status.success());
        let (ranks, left) = (
            self.launch.ranks,
            self.launch.ranks + self.replacements() - failed.count(),
        );
        if left < self.launch.min_ranks || exit.is_server() {
            self.phase = Phase::Settling(exit.at);
        } else {
            release(self);
            self.started[index].was_tolerated = true;
            self.output.notice(format_args!(
                "{exit}; the job goes on with {left} of {ranks} ranks{sequel}"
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
            Phase::Running => {
                self.dismiss_replacements();
                self.end_removed_ranks();
            }
            Phase::Settling(since) if since.elapsed() >= SETTLE => self.ask_to_end(Signal::TERM),
            Phase::Ending(since) if since.elapsed() >= self.launch.grace => {
                let (left, grace) = (self.running().count(), self.launch.grace);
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
        !self.servers_told_to_end && long_gone.count() == self.launch.ranks + self.replacements()
    }

    /// Ends the replacements that no member is left to let in.
    fn dismiss_replacements(&mut self) {
        let is_over = self
            .exits
            .last()
            .is_some_and(|last| last.at.elapsed() >= SETTLE);
        if is_over
            && self
                .running()
                .all(|(_, each)| each.is_waiting || each.is_left_behind)
        {
            for (index, process) in self.started.iter_mut().enumerate() {
                if process.is_waiting && !process.has_ended {
                    process.is_dismissed = true;
                    self.processes.signal(index, Signal::KILL);
                }
            }
        }
    }

    /// A frozen or stuck rank that the others went on without would keep the job open for good.
    /// Once they have ended it is resumed, to learn that it was removed, and then ended.
    fn end_removed_ranks(&mut self) {
        let ranks = self.exits.iter().filter(|exit| !exit.is_server());
        let has_succeeded = ranks.filter(|exit| exit.status.success()).count() >= self.needed();
        let is_needless = |(index, process): (usize, &Started)| {
            process.rank < self.launch.servers
                || process.is_waiting
                || self.removed.contains(&index) && (has_succeeded || process.is_left_behind)
        };
        if self.removed.is_empty() || !self.running().all(is_needless) {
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
            .for_each(|&index| self.processes.signal(index, signal));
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
        let (grace, needed) = (self.launch.grace, self.needed());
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
        for exit in &mut self.exits {
            let process = &self.started[exit.index];
            exit.is_excused = process.is_dismissed
                || process.was_tolerated && (process.is_left_behind || process.is_waiting);
        }
        Outcome::judge(&self.exits, &self.blames, needed, signal).with_lost_output(lost_output)
    }
}
