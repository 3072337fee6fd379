//! Collectives on lists of buffers.

use super::{Gang, invalid};
use crate::engine::Turn;
use crate::{Element, Pod, ReduceOp, Result, Sequence};
use rallier_core::Call;
use rallier_core::fingerprint::{Purpose, digest_type, mix};

/// Copying a buffer of up to this many bytes costs less than a turn of its own on the links.
const PACKED_BYTES: usize = 64 << 10;
/// A pack of this many bytes is still in the cache when it is reduced and unpacked.
const PACK_BYTES: usize = 512 << 10;

/// The digest of a list's lengths.
pub(super) fn digest_lengths(lengths: impl Iterator<Item = usize>) -> u32 {
    lengths.fold(1, |digest, length| mix(digest, length as u64))
}

impl Gang {
    /// An all_reduce of each of `buffers`, as one call. Their lengths must be the same on every
    /// member. Short buffers travel together, and long ones are reduced where they lie.
    pub fn all_reduce_many<'a, 'b, T: Element>(
        &'a self,
        buffers: &'a mut [&'b mut [T]],
        op: ReduceOp,
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + use<'a, 'b, T>> {
        let lengths = digest_lengths(buffers.iter().map(|buffer| buffer.len()));
        let is_empty = buffers.iter().all(|buffer| buffer.is_empty());
        let shape = mix(lengths, (T::DATA_TYPE as u64) << 8 | op as u64);
        let shape = (!is_empty).then_some(shape);
        self.engine()
            .sequence("all_reduce_many", shape, move |mut turn| async move {
                let outcome = self.reduce_each(&mut turn, buffers, op, lengths).await;
                turn.finish(outcome)
            })
    }

    async fn reduce_each<T: Element>(
        &self,
        turn: &mut Turn<'_>,
        buffers: &mut [&mut [T]],
        op: ReduceOp,
        lengths: u32,
    ) -> Result<()> {
        let reproducible = self.engine().options.reproducible;
        let mut reduce = async |buffer: &mut [T], is_pack: bool| {
            let call = Call::all_reduce(buffer, op).reproducible(reproducible);
            // In a compressed pack, unrelated buffers would share a scale.
            let call = call.uncompressed(is_pack);
            turn.run(call.serving(Purpose::AllReduceMany, lengths))
                .await
        };
        // Another backend stages every buffer anyway, and each call to it costs a barrier.
        let (longest, room) = match self.engine().delegate.get() {
            None => (PACKED_BYTES, PACK_BYTES),
            Some(_) => (usize::MAX, usize::MAX),
        };
        let is_alone = buffers.len() == 1;
        let (mut short, long): (Vec<_>, Vec<_>) = (buffers.iter_mut().map(|buffer| &mut **buffer))
            .partition(|buffer| size_of_val(*buffer) <= longest && !is_alone);
        let (mut rest, mut pack) = (&mut short[..], Vec::new());
        // An empty list is a call too, which the other members must match.
        if rest.is_empty() && long.is_empty() {
            reduce(&mut [], false).await?;
        }
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |buffer: &&&mut [T]| {
                bytes += size_of_val(**buffer);
                bytes <= room
            };
            let packed;
            let count = rest.iter().take_while(fits).count();
            (packed, rest) = rest.split_at_mut(count);
            pack.clear();
            pack.reserve_exact(packed.iter().map(|buffer| buffer.len()).sum());
            packed
                .iter()
                .for_each(|buffer| pack.extend_from_slice(buffer));
            reduce(&mut pack, true).await?;
            let results = blocks(
                &pack,
                Vec::from_iter(packed.iter().map(|buffer| buffer.len())),
            );
            (packed.iter_mut().zip(results))
                .for_each(|(buffer, result)| buffer.copy_from_slice(result));
        }
        for buffer in long {
            reduce(buffer, false).await?;
        }
        Ok(())
    }

    /// Sends `outgoing[r]` to rank `r`, and returns what each rank has sent to this one. The lengths
    /// may differ, and the members need not know each other's.
    pub fn all_to_all_vecs<T: Pod + Send + Sync>(
        &self,
        outgoing: Vec<Vec<T>>,
    ) -> Sequence<'_, impl Future<Output = Result<Vec<Vec<T>>>> + Send + '_> {
        let shape = Some(digest_type::<T>());
        self.engine()
            .sequence("all_to_all_vecs", shape, move |mut turn| async move {
                let outcome = self.exchange_vecs(&mut turn, outgoing).await;
                turn.finish(outcome)
            })
    }

    async fn exchange_vecs<T: Pod>(
        &self,
        turn: &mut Turn<'_>,
        outgoing: Vec<Vec<T>>,
    ) -> Result<Vec<Vec<T>>> {
        turn.first().await?;
        let (given, size) = (outgoing.len(), self.size());
        if given != size {
            let message =
                format!("{given} vectors were given, but {size} are needed: one for each rank");
            return Err(invalid(turn.operation, message));
        }
        let sent = Vec::from_iter(outgoing.iter().map(Vec::len));
        let mut received = vec![0; size];
        turn.run(Call::all_to_all(&mut received, &sent).serving(Purpose::AllToAllVecs, 0))
            .await?;
        let input = outgoing.concat();
        drop(outgoing);
        let total = (received.iter()).fold(0usize, |total, &count| total.saturating_add(count));
        let mut output = Vec::new();
        if output.try_reserve_exact(total).is_err() {
            // The others have gone on to send.
            let health = self.health();
            health.cancel(&format!(
                "has no memory for the {total} elements that it is sent"
            ));
            return Err(health.error(turn.operation));
        }
        output.resize(total, T::zeroed());
        let call = Call::all_to_all_uneven(&mut output, &received, &input, &sent);
        turn.run(call.serving(Purpose::AllToAllVecs, 0)).await?;
        drop(input);
        Ok(blocks(&output, received).map(<[T]>::to_vec).collect())
    }
}

/// The consecutive parts of `whole` that have these lengths.
pub(super) fn blocks<T>(
    mut whole: &[T],
    lengths: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = &[T]> {
    lengths.into_iter().map(move |length| {
        let block;
        (block, whole) = whole.split_at(length);
        block
    })
}
