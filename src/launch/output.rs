//! Passing the ranks' output on in whole lines. That of a lone writer stays as it is.
//!
//! It has a thread of its own, so that a reader who stalls cannot delay signals or failures.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use std::fmt::Display;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;

/// How long any of the ranks' own children may still write after the job.
pub(super) const LINGER: Duration = Duration::from_millis(500);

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

/// A [`Sink`], and what has been written to it.
struct Writer {
    sink: Sink,
    /// The pipe that wrote last.
    last: Option<RawFd>,
    in_mid_line: bool,
    /// Whether it holds labels, or the lines of several pipes.
    is_mixed: bool,
    outcome: io::Result<()>,
}

impl Writer {
    fn new(sink: Sink) -> Self {
        Self {
            sink,
            last: None,
            in_mid_line: false,
            is_mixed: false,
            outcome: Ok(()),
        }
    }

    /// Writes the first `length` bytes that `stream` holds. After a failure it writes nothing more.
    fn pass_on(&mut self, stream: &mut Stream, length: usize) {
        if length == 0 || self.outcome.is_err() {
            return;
        }
        let (mut text, pipe) = (Vec::with_capacity(length), stream.pipe.as_raw_fd());
        let interrupts = self.last.replace(pipe).is_some_and(|last| last != pipe);
        self.is_mixed |= interrupts || !stream.label.is_empty();
        if interrupts && std::mem::take(&mut self.in_mid_line) {
            text.push(b'\n');
        }
        for line in stream.pending[..length].split_inclusive(|&byte| byte == b'\n') {
            if !self.in_mid_line {
                text.extend(stream.label.as_bytes());
            }
            text.extend(line);
            self.in_mid_line = !matches!(line.last(), Some(b'\n' | b'\r'));
        }
        stream.pending.drain(..length);
        self.outcome = self.sink.write(&text);
    }

    fn finish(self) -> io::Result<()> {
        self.outcome?;
        let is_terminal = match self.sink {
            Sink::Stdout => io::stdout().is_terminal(),
            Sink::Stderr => io::stderr().is_terminal(),
        };
        match self.in_mid_line && (self.is_mixed || is_terminal) {
            true => self.sink.write(b"\n"),
            false => Ok(()),
        }
    }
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
    fn pump(&mut self, writer: &mut Writer) -> bool {
        let old = self.pending.len();
        let waiting = ioctl_fionread(&self.pipe).unwrap_or(0);
        let arrived = (&self.pipe).take(waiting).read_to_end(&mut self.pending);
        // A carriage return ends a line too, or progress bars would never show. One that comes
        // last is held, as it may be the first half of CR LF.
        let ends_line = |&index: &usize| match self.pending[index] {
            b'\r' => index + 1 < self.pending.len(),
            byte => byte == b'\n',
        };
        match (old.saturating_sub(1)..self.pending.len()).rfind(ends_line) {
            Some(last) => writer.pass_on(self, last + 1),
            None if self.pending.len() > LONGEST_LINE => writer.pass_on(self, self.pending.len()),
            None => {}
        }
        arrived.is_ok_and(|bytes| bytes > 0)
    }

    fn finish(&mut self, writer: &mut Writer) {
        self.pump(writer);
        writer.pass_on(self, self.pending.len());
    }
}

pub(super) struct Output {
    /// The launcher's own lines take the ranks' way out. Closing this pipe ends the thread.
    notices: PipeWriter,
    added: Sender<Stream>,
    /// A byte here tells the thread of those.
    ringer: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

impl Output {
    pub fn start() -> io::Result<Self> {
        let ((pipe, notices), (bell, ringer)) = (io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&notices, true)?;
        rustix::io::ioctl_fionbio(&ringer, true)?;
        let (own, (added, streams)) = (Stream::new(pipe, Sink::Stderr, ""), mpsc::channel());
        let forward = move || forward(&streams, &bell, own);
        Ok(Self {
            notices,
            added,
            ringer,
            thread: super::supervisor::spawn_thread("rallier-output", forward)?,
        })
    }

    pub fn add(&mut self, stream: Stream) {
        let _ = self.added.send(stream);
        let _ = self.ringer.write(&[0]);
    }

    pub fn notice(&mut self, text: impl Display) {
        let _ = self.notices.write_all(notice_line(text).as_bytes());
    }

    /// Returns once everything that the ranks wrote has been passed on, or with the reason why not.
    pub fn finish(self) -> io::Result<()> {
        drop(self.notices);
        let panicked = |_| Err(io::Error::other("the thread that writes it panicked"));
        self.thread.join().unwrap_or_else(panicked)
    }
}

fn notice_line(text: impl Display) -> String {
    format!("rallier: {text}\n")
}

/// For when no [`Output`] is running.
pub(super) fn print_notice(text: impl Display) {
    let _ = Sink::Stderr.write(notice_line(text).as_bytes());
}

fn forward(added: &Receiver<Stream>, bell: &PipeReader, mut notices: Stream) -> io::Result<()> {
    let mut streams = Vec::<Stream>::new();
    let mut writers = [Sink::Stdout, Sink::Stderr].map(Writer::new);
    let mut job_ended = None::<Instant>;
    while job_ended.is_none_or(|at| !streams.is_empty() && at.elapsed() < LINGER) {
        let watched = streams
            .iter()
            .chain(job_ended.is_none().then_some(&notices));
        let mut fds: Vec<_> = watched
            .map(|stream| &stream.pipe)
            .chain(job_ended.is_none().then_some(bell))
            .map(|pipe| PollFd::new(pipe, PollFlags::IN))
            .collect();
        let limit = job_ended.and_then(|_| Timespec::try_from(LINGER).ok());
        let _ = poll(&mut fds, limit.as_ref());
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
        let mut ready = events.into_iter().map(|events| !events.is_empty());
        streams.retain_mut(|stream| {
            if ready.next() != Some(true) {
                return true;
            }
            let writer = &mut writers[stream.sink as usize];
            let is_open = stream.pump(writer);
            if !is_open {
                stream.finish(writer);
            }
            // Closing the pipe hands a failure to the rank, as in any pipeline.
            is_open && writer.outcome.is_ok()
        });
        if ready.next() == Some(true) && !notices.pump(&mut writers[Sink::Stderr as usize]) {
            job_ended = Some(Instant::now());
        }
        let rung = ioctl_fionread(bell).unwrap_or(0);
        let _ = io::copy(&mut bell.take(rung), &mut io::sink());
        streams.extend(added.try_iter());
    }
    for stream in &mut streams {
        stream.finish(&mut writers[stream.sink as usize]);
    }
    let [output, errors] = writers.map(Writer::finish);
    output.and(errors)
}
