//! Collectives and messages of any serde type, through postcard.

use super::lists::blocks;
use super::object_shape::shape_of;
use super::{Gang, check_rank, invalid};
use crate::engine::Turn;
use crate::message::ElementType;
use crate::{ErrorKind, Operation, Received, ReceivingVec, Result, Sending, Sequence};
use rallier_core::Call;
use rallier_core::fingerprint::{Purpose, digest_type, mix};
use serde::{Serialize, de::DeserializeOwned};
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// The most bytes that one call's objects may take in all, once encoded: 4 GiB.
pub const MAX_OBJECT_BYTES: u64 = 4 << 30;
/// Stands for the length of an object that could not be encoded, so that the peers fail too.
const UNENCODABLE: u64 = u64::MAX;

/// Postcard would read one type's bytes as another's without complaint. So the ranks must name
/// the type alike, module paths aside, and an object must arrive with the fields that it left with.
impl Gang {
    /// Replaces `object` with the root's. It may take up to [`MAX_OBJECT_BYTES`].
    pub fn broadcast_objects<'a, T: Serialize + DeserializeOwned + Send>(
        &'a self,
        object: &'a mut T,
        root: usize,
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let encoded = (root == self.rank()).then(|| encode(object));
        let digest = digest_type::<T>();
        let shape = Some(mix(digest, root as u64));
        self.engine()
            .sequence("broadcast_objects", shape, move |mut turn| async move {
                let outcome = self.broadcast_bytes(&mut turn, encoded, root, digest).await;
                let decoded = outcome.and_then(|bytes| match root == self.rank() {
                    true => Ok(()),
                    false => self
                        .decode(turn.operation, root, &bytes)
                        .map(|value| *object = value),
                });
                turn.finish(decoded)
            })
    }

    pub(super) async fn broadcast_bytes(
        &self,
        turn: &mut Turn<'_>,
        encoded: Option<postcard::Result<Vec<u8>>>,
        root: usize,
        digest: u32,
    ) -> Result<Vec<u8>> {
        turn.first().await?;
        check_rank(turn.operation, root, self.size())?;
        let encoded = encoded.unwrap_or(Ok(Vec::new()));
        let mut length = [length_of(&encoded)];
        turn.run(Call::broadcast(&mut length, root).serving(Purpose::BroadcastObjects, digest))
            .await?;
        let total = check_lengths(
            turn.operation,
            encoded.as_ref().err(),
            [(root, length[0])].into_iter(),
        )?;
        let mut bytes = encoded.unwrap_or_default();
        bytes.resize(total, 0);
        turn.run(Call::broadcast(&mut bytes, root).serving(Purpose::BroadcastObjects, digest))
            .await?;
        Ok(bytes)
    }

    /// Every member's `object`, in rank order. Together they may take up to [`MAX_OBJECT_BYTES`].
    pub fn all_gather_objects<'a, T: Serialize + DeserializeOwned>(
        &'a self,
        object: &T,
    ) -> Sequence<'a, impl Future<Output = Result<Vec<T>>> + Send + use<'a, T>> {
        self.collect_objects(object, None)
    }

    /// At the root, every member's `object`, in rank order. The others get none. Together they may
    /// take up to [`MAX_OBJECT_BYTES`].
    pub fn gather_objects<'a, T: Serialize + DeserializeOwned>(
        &'a self,
        object: &T,
        root: usize,
    ) -> Sequence<'a, impl Future<Output = Result<Vec<T>>> + Send + use<'a, T>> {
        self.collect_objects(object, Some(root))
    }

    /// With no `root`, every member gets them.
    fn collect_objects<'a, T: Serialize + DeserializeOwned>(
        &'a self,
        object: &T,
        root: Option<usize>,
    ) -> Sequence<'a, impl Future<Output = Result<Vec<T>>> + Send + use<'a, T>> {
        let encoded = encode(object);
        let purpose = root.map_or(Purpose::AllGatherObjects, |_| Purpose::GatherObjects);
        let digest = mix(digest_type::<T>(), root.unwrap_or(0) as u64);
        let name = purpose.name(Operation::AllGather);
        self.engine()
            .sequence(name, Some(digest), move |mut turn| async move {
                let outcome = self
                    .gather_bytes(&mut turn, encoded, root, (purpose, digest))
                    .await;
                let decoded = outcome.and_then(|(bytes, counts)| {
                    let objects = blocks(&bytes, counts).enumerate();
                    objects
                        .map(|(rank, own)| self.decode(name, rank, own))
                        .collect()
                });
                turn.finish(decoded)
            })
    }

    async fn gather_bytes(
        &self,
        turn: &mut Turn<'_>,
        encoded: postcard::Result<Vec<u8>>,
        root: Option<usize>,
        (purpose, digest): (Purpose, u32),
    ) -> Result<(Vec<u8>, Vec<usize>)> {
        turn.first().await?;
        check_rank(turn.operation, root.unwrap_or(0), self.size())?;
        let (own, mut lengths) = ([length_of(&encoded)], vec![0; self.size()]);
        turn.run(Call::all_gather(&mut lengths, &own).serving(purpose, digest))
            .await?;
        let total = check_lengths(
            turn.operation,
            encoded.as_ref().err(),
            lengths.iter().copied().enumerate(),
        )?;
        let counts: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
        let receives = root.is_none_or(|root| root == self.rank());
        let own = encoded.unwrap_or_default();
        let mut bytes = vec![0; if receives { total } else { 0 }];
        let call = match root {
            Some(root) => Call::gather_uneven(&mut bytes, &own, &counts, root),
            None => Call::all_gather_uneven(&mut bytes, &own, &counts),
        };
        turn.run(call.serving(purpose, digest)).await?;
        Ok((bytes, if receives { counts } else { Vec::new() }))
    }

    /// This rank's among the root's `objects`, which has one for each member. Other members'
    /// `objects` are not used. Together they may take up to [`MAX_OBJECT_BYTES`].
    pub fn scatter_objects<'a, T: Serialize + DeserializeOwned>(
        &'a self,
        objects: &[T],
        root: usize,
    ) -> Sequence<'a, impl Future<Output = Result<T>> + Send + use<'a, T>> {
        let objects = if root == self.rank() { objects } else { &[] };
        let encoded = objects.iter().map(encode).collect();
        let digest = mix(digest_type::<T>(), root as u64);
        self.engine().sequence(
            "scatter_objects",
            Some(digest),
            move |mut turn| async move {
                let outcome = self.scatter_bytes(&mut turn, encoded, root, digest).await;
                let decoded = outcome.and_then(|bytes| self.decode(turn.operation, root, &bytes));
                turn.finish(decoded)
            },
        )
    }

    async fn scatter_bytes(
        &self,
        turn: &mut Turn<'_>,
        encoded: Vec<postcard::Result<Vec<u8>>>,
        root: usize,
        digest: u32,
    ) -> Result<Vec<u8>> {
        turn.first().await?;
        let (given, size) = (encoded.len(), self.size());
        check_rank(turn.operation, root, size)?;
        if root == self.rank() && given != size {
            let message =
                format!("{given} objects were given, but {size} are needed: one for each rank");
            return Err(invalid(turn.operation, message));
        }
        let mut lengths = Vec::from_iter(encoded.iter().map(length_of));
        lengths.resize(size, 0);
        turn.run(Call::broadcast(&mut lengths, root).serving(Purpose::ScatterObjects, digest))
            .await?;
        let problem = encoded.iter().find_map(|each| each.as_ref().err());
        check_lengths(
            turn.operation,
            problem,
            lengths.iter().map(|&length| (root, length)),
        )?;
        let counts: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
        let all = Vec::from_iter(encoded.into_iter().flatten()).concat();
        let mut own = vec![0; counts[self.rank()]];
        let call = Call::scatter_uneven(&mut own, &all, &counts, root);
        turn.run(call.serving(Purpose::ScatterObjects, digest))
            .await?;
        Ok(own)
    }

    /// Sends `object` to rank `to`, as a [message](Self::send) for [`recv_object`](Self::recv_object).
    /// It may take up to [`MAX_OBJECT_BYTES`]. A `str` arrives as a `String`, a slice as a `Vec`, and a
    /// reference as what it refers to.
    pub fn send_object<'a, T: Serialize + ?Sized>(
        &'a self,
        object: &T,
        to: usize,
        tag: u64,
    ) -> Sending<'a> {
        let encoded = encode(&object);
        let lengths = [(self.rank(), length_of(&encoded))].into_iter();
        let checked = check_lengths("send", encoded.as_ref().err(), lengths);
        let payload = checked.map(|_| encoded.unwrap_or_default().into());
        Sending::of(
            &self.0.messages,
            payload,
            ElementType::of_object::<T>(),
            to,
            tag,
        )
    }

    /// Receives the next object with `tag`, from rank `from`, or from any rank if that is `None`.
    /// A message of another type is refused and stays queued.
    pub fn recv_object<T: Serialize + DeserializeOwned>(
        &self,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> ReceivingObject<'_, T> {
        let element = ElementType::of_object::<T>();
        ReceivingObject {
            bytes: ReceivingVec::new(&self.0.messages, element, from.into(), tag)
                .of_type(Some(std::any::type_name::<T>())),
            gang: self,
            object: PhantomData,
        }
    }

    /// An object that is not this rank's `T` fails the gang, since its sender cannot know.
    pub(super) fn decode<T: Serialize + DeserializeOwned>(
        &self,
        operation: &'static str,
        rank: usize,
        bytes: &[u8],
    ) -> Result<T> {
        let name = std::any::type_name::<T>();
        let problem = match postcard::take_from_bytes::<(u64, T)>(bytes) {
            Ok(((shape, object), [])) if shape_of(&object) == Ok(shape) => return Ok(object),
            Ok(_) => "its fields have other names or types, or another order".into(),
            // Every rank refuses such a type alike, so the gang goes on.
            Err(error @ postcard::Error::WontImplement) => {
                let message =
                    format!("the object of rank {rank} cannot be read as a {name}: {error}");
                return Err(invalid(operation, message).blaming([rank]));
            }
            Err(error) => error.to_string(),
        };
        let (health, own) = (self.health(), self.rank());
        let what = format!("sent an object that is not the {name} of rank {own}: {problem}");
        health.fail(
            health
                .members
                .blame(ErrorKind::Mismatch, rank, &what)
                .blaming([rank, own]),
        );
        Err(health.error(operation))
    }
}

/// An object on its way in. It can be dropped as a [`Receiving`](crate::Receiving) can.
#[must_use = "a receive does nothing unless it is polled"]
pub struct ReceivingObject<'a, T> {
    pub(super) bytes: ReceivingVec<'a, u8>,
    gang: &'a Gang,
    object: PhantomData<fn() -> T>,
}

impl<T> ReceivingObject<'_, T> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(self, timeout: Duration) -> Self {
        let bytes = self.bytes.timeout(timeout);
        Self { bytes, ..self }
    }
}

impl<T: Serialize + DeserializeOwned> Future for ReceivingObject<'_, T> {
    /// The length counts the bytes of its encoding.
    type Output = Result<(T, Received)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (bytes, received) = ready!(Pin::new(&mut self.bytes).poll(cx))?;
        let object = self.gang.decode("recv", received.source, &bytes)?;
        Poll::Ready(Ok((object, received)))
    }
}

fn length_of(encoded: &postcard::Result<Vec<u8>>) -> u64 {
    encoded
        .as_ref()
        .map_or(UNENCODABLE, |bytes| bytes.len() as u64)
}

/// The sum of the ranks' lengths. Every rank refuses alike, so the gang goes on.
fn check_lengths(
    operation: &'static str,
    own: Option<&postcard::Error>,
    lengths: impl Iterator<Item = (usize, u64)>,
) -> Result<usize> {
    let mut total = 0u64;
    for (rank, length) in lengths {
        if length == UNENCODABLE {
            let why = own.map_or(String::new(), |error| format!(": {error}"));
            let message = format!("the object of rank {rank} cannot be encoded{why}");
            return Err(invalid(operation, message).blaming([rank]));
        }
        total = total.saturating_add(length);
    }
    usize::try_from(total).ok().filter(|_| total <= MAX_OBJECT_BYTES).ok_or_else(|| {
        let message = format!(
            "the objects take {total} bytes, and the limit is {MAX_OBJECT_BYTES}: move bulk data \
             as slices"
        );
        invalid(operation, message)
    })
}

/// The digest of the object's fields, and then the object.
fn encode<T: Serialize>(object: &T) -> postcard::Result<Vec<u8>> {
    postcard::to_stdvec(&(shape_of(object)?, object))
}
