//! Collectives on any serde type, through postcard.

use super::object_shape::shape_of;
use super::{Gang, check_rank, invalid};
use crate::engine::Turn;
use crate::{ErrorKind, Result, Sequence};
use rallier_core::Call;
use rallier_core::fingerprint::{Purpose, mix};
use serde::{Serialize, de::DeserializeOwned};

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
        let digest = type_digest::<T>();
        let shape = Some(mix(digest, root as u64));
        self.engine()
            .sequence("broadcast_objects", shape, move |mut turn| async move {
                let outcome = self.broadcast_bytes(&mut turn, encoded, root, digest).await;
                let decoded = outcome.and_then(|bytes| match root == self.rank() {
                    true => Ok(()),
                    false => decode(&turn, root, &bytes).map(|value| *object = value),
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
        let total = check_lengths(turn.operation, &encoded, [(root, length[0])].into_iter())?;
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
        let encoded = encode(object);
        let shape = Some(type_digest::<T>());
        self.engine()
            .sequence("all_gather_objects", shape, move |mut turn| async move {
                let outcome = self
                    .gather_bytes(&mut turn, encoded, type_digest::<T>())
                    .await;
                let decoded = outcome.and_then(|(bytes, counts)| {
                    let mut rest = &bytes[..];
                    let decode_next = |(rank, &count): (usize, &usize)| {
                        let own;
                        (own, rest) = rest.split_at(count);
                        decode(&turn, rank, own)
                    };
                    counts.iter().enumerate().map(decode_next).collect()
                });
                turn.finish(decoded)
            })
    }

    async fn gather_bytes(
        &self,
        turn: &mut Turn<'_>,
        encoded: postcard::Result<Vec<u8>>,
        digest: u32,
    ) -> Result<(Vec<u8>, Vec<usize>)> {
        let (own, mut lengths) = ([length_of(&encoded)], vec![0; self.size()]);
        turn.run(Call::all_gather(&mut lengths, &own).serving(Purpose::AllGatherObjects, digest))
            .await?;
        let total = check_lengths(
            turn.operation,
            &encoded,
            lengths.iter().copied().enumerate(),
        )?;
        let counts: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
        let (own, mut bytes) = (encoded.unwrap_or_default(), vec![0; total]);
        let call = Call::all_gather_uneven(&mut bytes, &own, &counts);
        turn.run(call.serving(Purpose::AllGatherObjects, digest))
            .await?;
        Ok((bytes, counts))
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
    own: &postcard::Result<Vec<u8>>,
    lengths: impl Iterator<Item = (usize, u64)>,
) -> Result<usize> {
    let mut total = 0u64;
    for (rank, length) in lengths {
        if length == UNENCODABLE {
            let why = own
                .as_ref()
                .err()
                .map_or(String::new(), |error| format!(": {error}"));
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

/// An object that is not this rank's `T` fails the gang, since its sender cannot know.
fn decode<T: Serialize + DeserializeOwned>(
    turn: &Turn<'_>,
    rank: usize,
    bytes: &[u8],
) -> Result<T> {
    let name = std::any::type_name::<T>();
    let problem = match postcard::take_from_bytes::<(u64, T)>(bytes) {
        Ok(((shape, object), [])) if shape_of(&object) == Ok(shape) => return Ok(object),
        Ok(_) => "its fields have other names or types, or another order".into(),
        // Every rank refuses such a type alike, so the gang goes on.
        Err(error @ postcard::Error::WontImplement) => {
            let message = format!("the object of rank {rank} cannot be read as a {name}: {error}");
            return Err(invalid(turn.operation, message).blaming([rank]));
        }
        Err(error) => error.to_string(),
    };
    let (health, own) = (&turn.gang.health, turn.gang.rank());
    let what = format!("sent an object that is not the {name} of rank {own}: {problem}");
    health.fail(
        health
            .members
            .blame(ErrorKind::Mismatch, rank, &what)
            .blaming([rank, own]),
    );
    Err(health.error(turn.operation))
}

/// A digest of the type's name without its paths, which differ from program to program.
fn type_digest<T>() -> u32 {
    let words =
        std::any::type_name::<T>().split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    let kept = words
        .filter(|word| !word.ends_with(':'))
        .flat_map(str::bytes);
    kept.fold(0, |digest, byte| mix(digest, byte.into()))
}
