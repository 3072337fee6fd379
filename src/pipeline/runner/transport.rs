//! Moves tensors between ranks on the progress thread, so that transfers overlap with compute.

use super::OPERATION;
use super::buffer::Spares;
use super::overlapped::Overlapped;
use super::tensor::{MAX_AXES, Tensor, size};
use crate::pipeline::ElementType;
use crate::{Error, ErrorKind, Gang, Result};
use smol::future::try_zip;

/// What goes before a tensor, since shapes can differ from one micro-batch to the next.
type Header = Option<(ElementType, Vec<usize>)>;
/// A number takes up to 10 bytes.
const MAX_HEADER_BYTES: usize = 10 * (MAX_AXES + 2);

/// Starts sending a tensor, or word that there is none.
pub(super) fn send(
    gang: &Gang,
    tensor: Option<Tensor>,
    to: usize,
    tag: u64,
) -> Result<Overlapped<()>> {
    let own = gang.clone();
    Overlapped::start(gang, async move {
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
) -> Result<Overlapped<Option<Tensor>>> {
    let own = gang.clone();
    Overlapped::start(gang, async move {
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
