//! Moves tensors between ranks on a thread of its own, so that transfers overlap with compute.

use super::OPERATION;
use super::tensor::{Buffer, MAX_AXES, Tensor, size};
use crate::pipeline::ElementType;
use crate::{Error, ErrorKind, Gang, Result};
use async_executor::{Executor, Task};
use async_io::Timer;
use futures_lite::future::try_zip;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// What goes before a tensor, since shapes can differ from one micro-batch to the next.
type Header = Option<(ElementType, Vec<usize>)>;
/// A number takes up to 10 bytes.
const MAX_HEADER_BYTES: usize = 10 * (MAX_AXES + 2);

pub(super) struct Courier {
    gang: Gang,
    executor: Arc<Executor<'static>>,
    /// The thread runs until this closes.
    running: async_channel::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Courier {
    pub fn start(gang: Gang) -> Result<Self> {
        let executor = Arc::new(Executor::new());
        let (running, stopped) = async_channel::bounded(1);
        let tasks = executor.clone();
        let work = move || _ = crate::block_on(tasks.run(stopped.recv()));
        let thread = thread::Builder::new()
            .name("rallier-pipeline".into())
            .spawn(work);
        let thread = thread.map_err(|error| {
            Error::new(
                ErrorKind::Io,
                OPERATION,
                format!("cannot start a thread: {error}"),
            )
        })?;
        Ok(Self {
            gang,
            executor,
            running,
            thread: Some(thread),
        })
    }

    /// Aborts the gang for `reason`, unless the task is dropped within `limit`.
    pub fn watch(&self, limit: Duration, reason: String) -> Task<()> {
        let gang = self.gang.clone();
        self.executor.spawn(async move {
            Timer::after(limit).await;
            gang.abort(&reason);
        })
    }

    /// Starts sending a tensor, or word that there is none.
    pub fn send(&self, tensor: Option<Tensor>, to: usize, tag: u64) -> Task<Result<()>> {
        let gang = self.gang.clone();
        self.executor.spawn(async move {
            let header: Header = tensor.as_ref().map(Tensor::form);
            let header = postcard::to_stdvec(&header).expect("a header is plain data");
            let bytes = tensor.as_ref().map_or(&[][..], Tensor::as_bytes);
            try_zip(gang.send(&header, to, tag), gang.send(bytes, to, tag)).await?;
            Ok(())
        })
    }

    /// Starts receiving what [`send`](Self::send) sends.
    pub fn receive(&self, from: usize, tag: u64) -> Task<Result<Option<Tensor>>> {
        let gang = self.gang.clone();
        self.executor.spawn(async move {
            let garbled = || {
                let problem = format!("rank {from} sent a tensor that does not fit its header");
                Error::new(ErrorKind::Protocol, OPERATION, problem).blaming([from])
            };
            let mut header = [0u8; MAX_HEADER_BYTES];
            let length = gang.recv(&mut header, from, tag).await?.len;
            let header: Header = postcard::from_bytes(&header[..length]).map_err(|_| garbled())?;
            let length = header
                .as_ref()
                .map_or(Ok(0), |(element, shape)| size(*element, shape))?;
            let mut buffer = Buffer::zeroed(length)?;
            if gang.recv(buffer.bytes(), from, tag).await?.len != length {
                return Err(garbled());
            }
            header
                .map(|(element, shape)| buffer.into_tensor(element, shape))
                .transpose()
        })
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        self.running.close();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
