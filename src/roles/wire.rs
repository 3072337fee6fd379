//! How requests and replies cross a gang.
//!
//! A receive needs its buffer before it knows the length, so everything travels as a frame: a short
//! head with the call's id and the length, which holds the bytes too if they fit.

use super::{Role, lost};
use crate::message::Source;
use crate::{Error, ErrorKind, Gang, Result};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

const MAX_FRAME_BYTES: usize = 256 << 20;
const HEAD_BYTES: usize = 2048;
const LABEL_BYTES: usize = 16;

/// A tensor travels in messages of this size, so that one can be discarded with little memory.
pub(crate) const TENSOR_CHUNK_BYTES: usize = 16 << 20;

/// The most calls that a client has in flight on one server. Further ones wait, which costs less:
/// every message wakes all the receives of its gang.
pub(crate) const MAX_IN_FLIGHT: usize = 256;

pub(super) const REQUEST_TAG: u64 = 0;
/// The id of a client's last frame, which is empty unless its program has failed. Calls are numbered
/// from 1.
pub(super) const CLOSE_ID: u64 = 0;

pub(super) fn reply_tag(id: u64) -> u64 {
    id << 2 | 1
}

fn overflow_tag(id: u64) -> u64 {
    id << 2 | 2
}

fn tensor_tag(id: u64) -> u64 {
    id << 2 | 3
}

/// The name of a handler, and the types that it takes and gives.
///
/// Servers and clients share one constant. A request or a reply may take 256 MiB in postcard's
/// encoding, which does not record types.
pub struct Method<Request, Reply> {
    pub(super) name: &'static str,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Method<Request, Reply> {
    /// The method called `name`.
    pub const fn new(name: &'static str) -> Self {
        let types = PhantomData;
        Self { name, types }
    }
}

impl<Request, Reply> Clone for Method<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Reply> Copy for Method<Request, Reply> {}

impl<Request, Reply> fmt::Debug for Method<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Method").field(&self.name).finish()
    }
}

/// Comes before the request itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<'a> {
    pub method: &'a str,
    pub deadline: Option<Duration>,
}

impl<'a> Envelope<'a> {
    /// Also returns the request's bytes.
    pub fn open(bytes: &'a [u8]) -> Result<(Self, &'a [u8])> {
        postcard::take_from_bytes(bytes).map_err(malformed::<Self>)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let refuse = |message| Error::new(ErrorKind::InvalidArgument, "call", message);
    match postcard::to_stdvec(value) {
        Ok(bytes) if bytes.len() <= MAX_FRAME_BYTES => Ok(bytes),
        Ok(bytes) => Err(refuse(too_long(bytes.len() as u64))),
        Err(error) => Err(refuse(format!("the value cannot be encoded: {error}"))),
    }
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(bytes).map_err(malformed::<T>)? {
        (value, []) => Ok(value),
        (_, rest) => Err(malformed::<T>(format!("{} bytes are left", rest.len()))),
    }
}

fn malformed<T>(why: impl fmt::Display) -> Error {
    let message = format!("the bytes are not a {}: {why}", std::any::type_name::<T>());
    Error::new(ErrorKind::Protocol, "call", message)
}

fn too_long(len: u64) -> String {
    let limit = ByteSize(MAX_FRAME_BYTES as u64);
    format!("a message of {len} bytes is past the limit of {limit}")
}

/// The id and the length in a frame's head, and the bytes that came with it.
pub(crate) fn open_head(head: &[u8]) -> Result<(u64, usize, &[u8])> {
    let broken = |message| Error::new(ErrorKind::Protocol, "call", message);
    let Some((label, inline)) = head.split_first_chunk::<LABEL_BYTES>() else {
        return Err(broken(format!(
            "a head of {} bytes is cut short",
            head.len()
        )));
    };
    let label = u128::from_le_bytes(*label);
    let (id, len) = (label as u64, (label >> 64) as u64);
    if len > MAX_FRAME_BYTES as u64 {
        return Err(broken(too_long(len)));
    } else if !inline.is_empty() && inline.len() as u64 != len {
        return Err(broken(format!("{} bytes came, not {len}", inline.len())));
    }
    Ok((id, len as usize, inline))
}

/// One peer in a gang. Its errors name that peer by its place in the job.
#[derive(Clone, Copy)]
pub(crate) struct RolePeer<'a> {
    pub gang: &'a Gang,
    pub rank_in_gang: usize,
    pub role: Role,
    pub rank: usize,
    pub servers: usize,
}

impl RolePeer<'_> {
    fn translate(self, error: Error) -> Error {
        // In the gang of all servers, the one at fault can be a third.
        let culprit = error.culprit().filter(|_| self.gang.size() > 2);
        lost(
            &error,
            self.role,
            culprit.unwrap_or(self.rank),
            self.servers,
        )
    }

    pub async fn send(self, bytes: &[u8], tag: u64) -> Result<()> {
        let sent = self.gang.send(bytes, self.rank_in_gang, tag).await;
        sent.map_err(|error| self.translate(error))
    }

    async fn recv_up_to(self, bytes: &mut [u8], tag: u64) -> Result<usize> {
        let received = self.gang.recv(bytes, self.rank_in_gang, tag).await;
        Ok(received.map_err(|error| self.translate(error))?.len)
    }

    /// Fills all of `bytes`.
    pub async fn recv(self, bytes: &mut [u8], tag: u64) -> Result<()> {
        self.check_len(self.recv_up_to(bytes, tag).await?, bytes.len())
    }

    fn check_len(self, len: usize, wanted: usize) -> Result<()> {
        if len == wanted {
            return Ok(());
        }
        let message = format!("{len} bytes came, not {wanted}");
        Err(self.translate(Error::new(ErrorKind::Protocol, "call", message)))
    }

    pub async fn send_frame(self, id: u64, bytes: &[u8], tag: u64) -> Result<()> {
        let label = (u128::from(id) | (bytes.len() as u128) << 64).to_le_bytes();
        if LABEL_BYTES + bytes.len() <= HEAD_BYTES {
            return self.send(&[&label, bytes].concat(), tag).await;
        }
        self.send(&label, tag).await?;
        self.send(bytes, overflow_tag(id)).await
    }

    /// Waits for the next head. Others can be received while [`Self::recv_rest`] is awaited.
    pub async fn recv_head(self, tag: u64) -> Result<Head> {
        let mut head = vec![0; HEAD_BYTES];
        let received = self.recv_up_to(&mut head, tag).await?;
        let (id, len, inline) = open_head(&head[..received]).map_err(|e| self.translate(e))?;
        let inline = inline.to_vec();
        Ok(Head { id, len, inline })
    }

    pub async fn recv_rest(self, head: Head) -> Result<Vec<u8>> {
        if head.inline.len() == head.len {
            return Ok(head.inline);
        }
        let mut bytes = vec![0; head.len];
        self.recv(&mut bytes, overflow_tag(head.id)).await?;
        Ok(bytes)
    }

    pub async fn recv_frame(self, tag: u64) -> Result<Vec<u8>> {
        self.recv_rest(self.recv_head(tag).await?).await
    }
}

pub(crate) struct Head {
    pub id: u64,
    len: usize,
    inline: Vec<u8>,
}

impl Head {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Carries tensors beside one call, in order and with no copy.
#[derive(Clone, Copy)]
pub(crate) struct TensorStream<'a> {
    pub peer: RolePeer<'a>,
    pub call: u64,
}

impl TensorStream<'_> {
    pub async fn send(self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(TENSOR_CHUNK_BYTES) {
            self.peer.send(chunk, tensor_tag(self.call)).await?;
        }
        Ok(())
    }

    /// [`Self::send`], of bytes that are made while the earlier ones leave.
    pub async fn send_from(self, source: &impl Source) -> Result<()> {
        let (peer, len) = (self.peer, source.lend(0, |all, _| all.len()));
        for start in (0..len).step_by(TENSOR_CHUNK_BYTES) {
            let range = start..len.min(start + TENSOR_CHUNK_BYTES);
            let sent =
                (peer.gang).send_from(source, range, peer.rank_in_gang, tensor_tag(self.call));
            sent.await.map_err(|error| peer.translate(error))?;
        }
        Ok(())
    }

    pub async fn recv(self, bytes: &mut [u8]) -> Result<()> {
        for chunk in bytes.chunks_mut(TENSOR_CHUNK_BYTES) {
            self.peer.recv(chunk, tensor_tag(self.call)).await?;
        }
        Ok(())
    }

    /// [`Self::recv`], in which `store` copies [some pieces](crate::Receiving::stored_by) as they come.
    pub async fn recv_storing(
        self,
        bytes: &mut [u8],
        mut store: impl FnMut(usize, &mut [u8], &[u8]),
    ) -> Result<()> {
        let (peer, tag) = (self.peer, tensor_tag(self.call));
        for (nth, chunk) in bytes.chunks_mut(TENSOR_CHUNK_BYTES).enumerate() {
            let receiving = peer.gang.recv(chunk, peer.rank_in_gang, tag);
            let received = receiving
                .stored_by(|at, into, piece| store(nth * TENSOR_CHUNK_BYTES + at, into, piece));
            let received = received.await.map_err(|error| peer.translate(error))?;
            peer.check_len(received.len, chunk.len())?;
        }
        Ok(())
    }

    /// Receives a tensor of `len` bytes into `scratch`, which holds one chunk.
    pub async fn discard(self, len: usize, scratch: &mut [u8]) -> Result<()> {
        for at in (0..len).step_by(TENSOR_CHUNK_BYTES) {
            self.recv(&mut scratch[..TENSOR_CHUNK_BYTES.min(len - at)])
                .await?;
        }
        Ok(())
    }

    /// Sends a value whose length the other end does not know.
    pub async fn send_value(self, value: &impl Serialize) -> Result<()> {
        let bytes = encode(value)?;
        self.send(&(bytes.len() as u32).to_le_bytes()).await?;
        self.send(&bytes).await
    }

    pub async fn recv_value<T: DeserializeOwned>(self) -> Result<T> {
        let mut len = [0; 4];
        self.recv(&mut len).await?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_FRAME_BYTES {
            return Err(malformed::<T>(too_long(len as u64)));
        }
        let mut bytes = vec![0; len];
        self.recv(&mut bytes).await?;
        decode(&bytes)
    }
}
