//! Passing the ranks' output on in whole lines.
//!
//! It has a thread of its own, so that a reader who stalls cannot delay signals or failures.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use std::fmt::Display;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;

/// How long the ranks' own children, such as a `tee`, may still write after the job.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sink {
    Stdout,
    Stderr,
}

impl Sink {
    fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => write_all(io::stdout().lock(), bytes),
            Self::Stderr => write_all(io::stderr().lock(), bytes),
        }
    }
}

/// Waits for room even where another process has made the descriptor non-blocking.
fn write_all(mut file: impl Write + AsFd, mut bytes: &[u8]) -> io::Result<()> {
    file.flush()?;
    while !bytes.is_empty() {
        match rustix::io::write(&file, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&file, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// One pipe, and the start of a line that has not ended yet.
pub(super) struct Stream {
    pipe: PipeReader,
    sink: Sink,
    label: String,
    pending: Vec<u8>,
}

impl Stream {
    pub fn new(pipe: impl Into<OwnedFd>, sink: Sink, label: &str) -> Self {
        Self {
            pipe: pipe.into().into(),
            sink,
            label: label.to_owned(),
            pending: Vec::new(),
        }
    }

    /// Passes on the lines that have arrived, and says whether any bytes had.
    fn pump(&mut self) -> io::Result<bool> {
        let (old, arrived) = (self.pending.len(), ioctl_fionread(&self.pipe)? as usize);
        self.pending.resize(old + arrived, 0);
        self.pipe.read_exact(&mut self.pending[old..])?;
        // A carriage return ends a line too, or progress bars would never show. One that comes
        // last is held, as it may be the first half of CR LF.
        let ends_line = |&index: &usize| match self.pending[index] {
            b'\r' => index + 1 < self.pending.len(),
            byte => byte == b'\n',
        };
        match (old.saturating_sub(1)..self.pending.len()).rfind(ends_line) {
            Some(last) => self.pass_on(last + 1)?,
            None if self.pending.len() > LONGEST_LINE => self.pass_on(self.pending.len())?,
            None => {}
        }
        Ok(arrived > 0)
    }

    fn pass_on(&mut self, length: usize) -> io::Result<()> {
        let mut text = Vec::with_capacity(length);
        for line in self.pending[..length].split_inclusive(|&byte| byte == b'\n') {
            text.extend(self.label.as_bytes());
            text.extend(line);
        }
        self.pending.drain(..length);
        self.sink.write(&text)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.pump()?;
        if !self.pending.is_empty() {
            self.pending.push(b'\n');
        }
        self.pass_on(self.pending.len())
    }
}

pub(super) struct Output {
    /// The launcher's own lines take the ranks' way out. Closing this pipe ends the thread.
    notices: PipeWriter,
    thread: JoinHandle<()>,
}

impl Output {
    pub fn start(streams: Vec<Stream>) -> io::Result<Self> {
        let (pipe, notices) = io::pipe()?;
        rustix::io::ioctl_fionbio(&notices, true)?;
        let own = Stream::new(pipe, Sink::Stderr, "");
        let thread = super::supervisor::helper("rallier-output", move || forward(streams, own))?;
        Ok(Self { notices, thread })
    }

    pub fn notice(&mut self, text: impl Display) {
        let _ = self.notices.write_all(notice_line(text).as_bytes());
    }

    /// Returns once everything that the ranks wrote has been passed on.
    pub fn finish(self) {
        drop(self.notices);
        let _ = self.thread.join();
    }
}

fn notice_line(text: impl Display) -> String {
    format!("rallier: {text}\n")
}

/// For when no [`Output`] is running.
pub(super) fn print_notice(text: impl Display) {
    let _ = Sink::Stderr.write(notice_line(text).as_bytes());
}

fn forward(mut streams: Vec<Stream>, mut notices: Stream) {
    let mut job_ended = None::<Instant>;
    while job_ended.is_none_or(|at| !streams.is_empty() && at.elapsed() < LINGER) {
        let watched = streams
            .iter()
            .chain(job_ended.is_none().then_some(&notices));
        let mut fds: Vec<_> = watched
            .map(|s| PollFd::new(&s.pipe, PollFlags::IN))
            .collect();
        let limit = job_ended.and_then(|_| Timespec::try_from(LINGER).ok());
        let _ = poll(&mut fds, limit.as_ref());
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
        let mut ready = events.into_iter().map(|events| !events.is_empty());
        streams.retain_mut(|stream| {
            if ready.next() != Some(true) {
                return true;
            }
            match stream.pump() {
                Ok(true) => return true,
                Ok(false) => drop(stream.finish()),
                // Closing the pipe hands the failure to the rank, as in any pipeline.
                Err(_) => {}
            }
            false
        });
        if ready.next() == Some(true) && matches!(notices.pump(), Ok(false)) {
            job_ended = Some(Instant::now());
        }
    }
    for stream in &mut streams {
        let _ = stream.finish();
    }
}
