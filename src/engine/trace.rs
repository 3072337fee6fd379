//! Chrome trace files, which Perfetto opens. Each gang is a track of its rank's file.

use crate::runtime::{clock, control};
use crate::sys::{lock, process};
use crate::{Error, ErrorKind, Result};
use rallier_core::fingerprint::Signature;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

/// A file takes no more events once it is this long.
const MAX_FILE_BYTES: u64 = 1 << 30;
const FLUSH_BYTES: usize = 256 << 10;
const FLUSH_EVERY: Duration = Duration::from_millis(500);

static SINKS: Mutex<Vec<Weak<Mutex<Sink>>>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(crate) struct Trace {
    sink: Arc<Mutex<Sink>>,
    track: u32,
}

struct Sink {
    file: File,
    /// The file's length without its closing bracket.
    length: u64,
    unwritten: String,
    rank: usize,
    tracks: u32,
    messages: u64,
    /// One moment on both clocks, so that the files of all ranks share a time line.
    opened: (Instant, Duration),
}

impl Trace {
    pub fn create(folder: &Path, rank: usize) -> Result<Self> {
        static FILES: AtomicU32 = AtomicU32::new(0);
        let (process, number) = (std::process::id(), FILES.fetch_add(1, Relaxed));
        let path = folder.join(format!("rallier-rank{rank}-{process}-{number}.json"));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create(&path))
            .map_err(|error| {
                let message = format!("RALLIER_TRACE: cannot write {}: {error}", path.display());
                Error::new(ErrorKind::Io, "rendezvous", message)
            })?;
        control::start("rendezvous")?;
        let opened = (
            Instant::now(),
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        );
        let name = json!({"name": format!("rank {rank}")});
        let first = json!({"ph": "M", "pid": rank, "name": "process_name", "args": name});
        let unwritten = format!("[{first}");
        let sink = Sink {
            file,
            length: 0,
            unwritten,
            rank,
            tracks: 0,
            messages: 0,
            opened,
        };
        let sink = Arc::new(Mutex::new(sink));
        let weak = Arc::downgrade(&sink);
        let mut sinks = lock(&SINKS);
        if sinks.is_empty() {
            process::on_exit(flush_all);
        }
        sinks.retain(|sink| sink.strong_count() > 0);
        sinks.push(weak.clone());
        // So that a rank that is killed or hangs leaves nearly all of its trace.
        control::spawn(async move {
            while weak.upgrade().map(|sink| lock(&sink).flush()).is_some() {
                clock::sleep(FLUSH_EVERY).await;
            }
        })
        .detach();
        Ok(Self::on_new_track(sink, "all ranks"))
    }

    /// The track of a gang of the job's ranks `members`.
    pub fn for_gang(&self, members: &[usize]) -> Self {
        let name = format!(
            "gang of {}",
            crate::text::list(members.iter().map(usize::to_string))
        );
        Self::on_new_track(self.sink.clone(), &name)
    }

    fn on_new_track(sink: Arc<Mutex<Sink>>, name: &str) -> Self {
        let mut locked = lock(&sink);
        locked.tracks += 1;
        let track = locked.tracks;
        locked.add(
            track,
            json!({"ph": "M", "name": "thread_name", "args": {"name": name}}),
        );
        drop(locked);
        Self { sink, track }
    }

    #[cold]
    pub fn collective(&self, number: u64, call: Signature, began: Instant, ok: bool) {
        let mut sink = lock(&self.sink);
        let (start, length) = (sink.time(began), microseconds(began.elapsed()));
        let algorithm = match call.algorithm() {
            Some(algorithm) => algorithm.name(),
            None if call.is_on_segment() => "segment",
            None if call.is_compressed() => "compressed",
            None => "",
        };
        let args = json!({"number": number + 1, "call": call.to_string(), "algorithm": algorithm, "ok": ok});
        sink.add(
            self.track,
            json!({"ph": "X", "name": call.name(), "ts": start, "dur": length, "args": args}),
        );
    }

    /// Messages overlap, so each is a pair of asynchronous events.
    #[cold]
    pub fn message(&self, name: &str, peer: usize, tag: u64, bytes: usize, began: Instant) {
        let mut sink = lock(&self.sink);
        sink.messages += 1;
        let id = format!("{}.{}", sink.rank, sink.messages);
        // A tag may have more digits than JavaScript's numbers.
        let args = json!({"peer": peer, "tag": tag.to_string(), "bytes": bytes});
        for (phase, time) in [("b", sink.time(began)), ("e", sink.time(Instant::now()))] {
            let event = json!({"ph": phase, "cat": "message", "id": id, "name": name, "ts": time, "args": args});
            sink.add(self.track, event);
        }
    }
}

fn flush_all() {
    lock(&SINKS)
        .iter()
        .filter_map(Weak::upgrade)
        .for_each(|sink| lock(&sink).flush());
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}

impl Sink {
    fn time(&self, moment: Instant) -> f64 {
        microseconds(self.opened.1 + (moment - self.opened.0))
    }

    fn add(&mut self, track: u32, mut event: Value) {
        if self.length < MAX_FILE_BYTES {
            (event["pid"], event["tid"]) = (self.rank.into(), track.into());
            self.unwritten += &format!(",\n{event}");
        }
        if self.unwritten.len() >= FLUSH_BYTES {
            self.flush();
        }
    }

    /// Writes over the closing bracket, and ends with a new one, so the file is always whole.
    fn flush(&mut self) {
        if self.unwritten.is_empty() {
            return;
        }
        let added = self.unwritten.len() as u64;
        self.unwritten.push_str("]\n");
        match self
            .file
            .write_all_at(self.unwritten.as_bytes(), self.length)
        {
            Ok(()) => self.length += added,
            Err(error) => {
                crate::logging::warn!("the trace of rank {} stops here: {error}", self.rank);
                self.length = MAX_FILE_BYTES;
            }
        }
        self.unwritten.clear();
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.flush();
    }
}
