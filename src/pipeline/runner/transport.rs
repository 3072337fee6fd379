//! Moves tensors between ranks on the progress thread, so that transfers overlap with compute.

use super::OPERATION;
use super::buffer::Spares;
use super::tensor::{MAX_AXES, Tensor, size};
use crate::pipeline::ElementType;
use crate::sys::lock;
use crate::{Background, Error, ErrorKind, Gang, Result};
use futures::future::{BoxFuture, FutureExt};
use smol::future::try_zip;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

/// What goes before a tensor, since shapes can differ from one micro-batch to the next.
type Header = Option<(ElementType, Vec<usize>)>;
/// A number takes up to 10 bytes.
const MAX_HEADER_BYTES: usize = 10 * (MAX_AXES + 2);

/// Moves on the progress thread until somebody waits for it.
pub(super) struct Transfer<T> {
    /// Empty once it has finished, or its waiter has taken it.
    work: Arc<Mutex<Option<BoxFuture<'static, Result<T>>>>>,
    /// None if it finished at once.
    background: Option<Background<Option<Result<T>>>>,
}

impl<T: Send + 'static> Transfer<T> {
    fn start(gang: &Gang, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        let mut work = work.boxed();
        // A small send needs no other thread, and waking one takes longer than sending.
        if let Some(outcome) = (&mut work).now_or_never() {
            let work = Arc::new(Mutex::new(Some(std::future::ready(outcome).boxed())));
            let background = None;
            return Ok(Self { work, background });
        }
        let work = Arc::new(Mutex::new(Some(work)));
        let shared = work.clone();
        let background = gang.spawn(std::future::poll_fn(move |cx| {
            let mut slot = lock(&shared);
            let Some(work) = &mut *slot else {
                return Poll::Ready(None);
            };
            let outcome = ready!(work.poll_unpin(cx));
            *slot = None;
            Poll::Ready(Some(outcome))
        }))?;
        let background = Some(background);
        Ok(Self { work, background })
    }

    pub fn is_finished(&self) -> bool {
        self.background.as_ref().is_none_or(Background::is_finished)
    }

    /// Moves the rest on this thread, which spares each reply the waking of another.
    pub async fn finish(self) -> Result<T> {
        let work = lock(&self.work).take();
        let outcome = match (work, self.background) {
            (Some(work), _) => Some(work.await),
            (None, Some(background)) => background.await,
            (None, None) => None,
        };
        outcome.expect("only the progress thread and this call take the work")
    }
}

/// Starts sending a tensor, or word that there is none.
pub(super) fn send(
    gang: &Gang,
    tensor: Option<Tensor>,
    to: usize,
    tag: u64,
) -> Result<Transfer<()>> {
    let own = gang.clone();
    Transfer::start(gang, async move {
        let header: Header = tensor.as_ref().map(Tensor::form);
        let header = postcard::to_stdvec(&header).expect("a header is plain data");
        let bytes = tensor.as_ref().map_or(&[][..], Tensor::as_bytes);
        try_zip(own.send(&header, to, tag), own.send(bytes, to, tag)).await?;
        Ok(())
    })
}

/// Starts receiving what [`send`] sends.
pub(super) fn receive(
    gang: &Gang,
    spares: Spares,
    from: usize,
    tag: u64,
) -> Result<Transfer<Option<Tensor>>> {
    let own = gang.clone();
    Transfer::start(gang, async move {
        let garbled = || {
            let problem = format!("rank {from} sent a tensor that does not fit its header");
            Error::new(ErrorKind::Protocol, OPERATION, problem).blaming([from])
        };
        let mut header = [0u8; MAX_HEADER_BYTES];
        let length = own.recv(&mut header, from, tag).await?.len;
        let header: Header = postcard::from_bytes(&header[..length]).map_err(|_| garbled())?;
        let length = header
            .as_ref()
            .map_or(Ok(0), |(element, shape)| size(*element, shape))?;
        let mut buffer = spares.take(length)?;
        if own.recv(buffer.bytes(), from, tag).await?.len != length {
            return Err(garbled());
        }
        header
            .map(|(element, shape)| buffer.into_tensor(element, shape))
            .transpose()
    })
}
