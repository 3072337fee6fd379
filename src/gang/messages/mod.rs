//! Tagged messages between two members.

mod channel;
mod errand;
mod frame;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod loopback;
mod mailroom;
mod matching;
mod outbox;
mod receiving;
mod sending;

pub(super) use mailroom::Mailroom;
pub use receiving::{Received, Receiving};
pub use sending::Sending;

use super::{Gang, check_rank};
use crate::{Element, Result};
use futures_lite::future;

/// A message of up to this many bytes is sent without waiting for its receive, for as long as the
/// link has room, and the receiver has less than 128 KiB of them waiting from this rank.
pub const MAX_EAGER_BYTES: usize = 32 << 10;

/// Messages have their own links, so they may overlap with collectives. Those from one rank with
/// one tag arrive in the order in which they were called, and a message that nobody receives
/// holds up no other. A rank may send to itself.
impl Gang {
    /// Sends `buffer` to rank `to`. `Ok` means that it has been handed over; a message above
    /// [`MAX_EAGER_BYTES`] waits for its receive.
    pub fn send<'a, T: Element>(&'a self, buffer: &'a [T], to: usize, tag: u64) -> Sending<'a> {
        Sending::new(&self.0, bytemuck::cast_slice(buffer), T::DATA_TYPE, to, tag)
    }

    /// Receives the next message with `tag` from rank `from`, into the start of `buffer`.
    ///
    /// A message of another element type, or longer than `buffer`, is refused and stays queued.
    pub fn recv<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        from: usize,
        tag: u64,
    ) -> Receiving<'a> {
        Receiving::new(
            &self.0,
            bytemuck::cast_slice_mut(buffer),
            T::DATA_TYPE,
            Some(from),
            tag,
        )
    }

    /// [`recv`](Self::recv) from whichever rank sends first.
    pub fn recv_any<'a, T: Element>(&'a self, buffer: &'a mut [T], tag: u64) -> Receiving<'a> {
        Receiving::new(
            &self.0,
            bytemuck::cast_slice_mut(buffer),
            T::DATA_TYPE,
            None,
            tag,
        )
    }

    /// Sends `input` to rank `to` while it receives `output` from rank `from`, both with `tag`.
    /// It never deadlocks, whatever the sizes.
    ///
    /// If the incoming message is refused while `input` still waits for its receive, the gang
    /// fails: the peer may be waiting in just the same way.
    pub fn send_recv<'a, T: Element, U: Element>(
        &'a self,
        input: &'a [T],
        to: usize,
        output: &'a mut [U],
        from: usize,
        tag: u64,
    ) -> impl Future<Output = Result<Received>> + Send + 'a {
        let checked = [to, from]
            .into_iter()
            .try_for_each(|rank| check_rank("send_recv", rank, self.size()));
        let both = checked.map(|()| (self.send(input, to, tag), self.recv(output, from, tag)));
        async move {
            let (mut sending, receiving) = both?;
            let outcome = future::try_zip(&mut sending, receiving).await;
            if sending.needs_no_receive() {
                sending.await?;
            }
            outcome.map(|((), received)| received)
        }
    }
}
