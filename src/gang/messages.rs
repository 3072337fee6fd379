//! Tagged messages between two members.

use super::{Gang, check_rank};
use crate::message::ElementType;
use crate::{Exchanging, Pod, Receiving, ReceivingVec, Sending};
use bytemuck::cast_slice;

/// Messages have their own links, so they may overlap with collectives. Those from one rank with
/// one tag arrive in the order in which they were called, and a message that nobody receives
/// holds up no other. A rank may send to itself.
impl Gang {
    /// Sends `buffer` to rank `to`. `Ok` means that it has been handed over; a message above
    /// [`MAX_EAGER_BYTES`](crate::MAX_EAGER_BYTES) waits for its receive.
    pub fn send<'a, T: Pod>(&'a self, buffer: &'a [T], to: usize, tag: u64) -> Sending<'a> {
        self.send_as(buffer, None, to, tag)
    }

    /// [`send`](Self::send), for numbers that may stand for elements of another type, such as
    /// `"bool"`. The receive must name the same `element_type`.
    pub fn send_as<'a, T: Pod>(
        &'a self,
        buffer: &'a [T],
        element_type: Option<&str>,
        to: usize,
        tag: u64,
    ) -> Sending<'a> {
        let element = ElementType::of::<T>(element_type);
        Sending::new(&self.0.messages, cast_slice(buffer), element, to, tag)
    }

    /// [`send`](Self::send), of a `range` of bytes that are made while the earlier ones leave.
    #[cfg(feature = "params")]
    pub(crate) async fn send_from(
        &self,
        source: &impl crate::message::Source,
        range: std::ops::Range<usize>,
        to: usize,
        tag: u64,
    ) -> crate::Result<()> {
        Sending::from_source(&self.0.messages, source, range, to, tag).await
    }

    /// Receives the next message with `tag` from rank `from`, into the start of `buffer`.
    ///
    /// A message of another element type, or longer than `buffer`, is refused and stays queued.
    pub fn recv<'a, T: Pod>(&'a self, buffer: &'a mut [T], from: usize, tag: u64) -> Receiving<'a> {
        self.recv_as(buffer, None, Some(from), tag)
    }

    /// [`recv`](Self::recv) from whichever rank sends first.
    pub fn recv_any<'a, T: Pod>(&'a self, buffer: &'a mut [T], tag: u64) -> Receiving<'a> {
        self.recv_as(buffer, None, None, tag)
    }

    /// Receives what [`send_as`](Self::send_as) sends, from rank `from` or else from any rank.
    pub fn recv_as<'a, T: Pod>(
        &'a self,
        buffer: &'a mut [T],
        element_type: Option<&str>,
        from: Option<usize>,
        tag: u64,
    ) -> Receiving<'a> {
        let element = ElementType::of::<T>(element_type);
        Receiving::new(&self.0.messages, buffer, element, from, tag)
            .of_type(element_type.is_none().then(std::any::type_name::<T>))
    }

    /// Receives a message of any length up to 4 GiB, into a new vector: from rank `from`, or from
    /// any rank if that is `None`.
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> ReceivingVec<'_, T> {
        self.recv_vec_as(None, from.into(), tag)
    }

    /// [`recv_vec`](Self::recv_vec), for what [`send_as`](Self::send_as) sends.
    pub fn recv_vec_as<T: Pod>(
        &self,
        element_type: Option<&str>,
        from: Option<usize>,
        tag: u64,
    ) -> ReceivingVec<'_, T> {
        ReceivingVec::new(
            &self.0.messages,
            ElementType::of::<T>(element_type),
            from,
            tag,
        )
        .of_type(element_type.is_none().then(std::any::type_name::<T>))
    }

    /// Sends `input` to rank `to` while it receives `output` from rank `from`, both with `tag`.
    /// It never deadlocks, whatever the sizes.
    ///
    /// If the incoming message is refused while `input` still waits for its receive, the gang
    /// fails: the peer may be waiting in just the same way.
    pub fn send_recv<'a, T: Pod, U: Pod>(
        &'a self,
        input: &'a [T],
        to: usize,
        output: &'a mut [U],
        from: usize,
        tag: u64,
    ) -> Exchanging<'a> {
        self.send_recv_as((input, None), to, (output, None), from, tag)
    }

    /// [`send_recv`](Self::send_recv), with each buffer's element type as for
    /// [`send_as`](Self::send_as).
    pub fn send_recv_as<'a, T: Pod, U: Pod>(
        &'a self,
        (input, input_type): (&'a [T], Option<&str>),
        to: usize,
        (output, output_type): (&'a mut [U], Option<&str>),
        from: usize,
        tag: u64,
    ) -> Exchanging<'a> {
        let checked = [to, from]
            .into_iter()
            .try_for_each(|rank| check_rank("send_recv", rank, self.size()));
        let both = checked.map(|()| {
            (
                self.send_as(input, input_type, to, tag),
                self.recv_as(output, output_type, Some(from), tag),
            )
        });
        Exchanging::new(both)
    }
}
