//! The weights at one point in the stream of commands, and their way into a checkpoint.

use super::budget::Claim;
use super::group::{CHUNK_BYTES, ServerGroup, chunk_lens};
use super::shards::MARGIN_BYTES;
use super::store::Store;
use crate::Result;
use crate::params::checkpoint::{Folder, tensors};
use crate::params::protocol::{Counts, LEDGER_SERVER, Saved};
use crate::params::scalar::{reserved, zeroed};
use crate::sys::memory;

/// What a checkpoint will hold.
pub(super) struct Contents {
    weights: Vec<Saved>,
    /// Each server's counts of each weight.
    counts: Vec<Vec<Counts>>,
}

/// A copy of a server's [`parts`].
pub(super) struct Snapshot {
    /// Words, so that elements of any type are aligned. Each part starts at a new one.
    words: Vec<u64>,
    lens: Vec<usize>,
    _claim: Claim,
}

/// This server's part of each tensor of a checkpoint, in order. Some are empty.
pub(super) fn parts(store: &Store) -> Result<Vec<&[u8]>> {
    let weights = describe(store);
    let part = |(id, buffer): (usize, &str)| {
        let stored = &store.weights[id];
        match stored.placement.sources(buffer).contains(&store.rank) {
            true => stored.bytes(buffer),
            false => Ok(&[][..]),
        }
    };
    tensors(&weights).into_iter().map(part).collect()
}

fn describe(store: &Store) -> Vec<Saved> {
    let weights = store.weights.iter();
    weights.map(|stored| stored.saved.clone()).collect()
}

impl Snapshot {
    /// `None` if the memory limit or the machine leaves no room.
    pub fn take(store: &Store, parts: &[&[u8]]) -> Option<Self> {
        let lens = Vec::from_iter(parts.iter().map(|part| part.len()));
        let count: usize = lens.iter().map(|len| len.div_ceil(8)).sum();
        let _claim = store.budget.claim(8 * count as u64).ok()?;
        // The other servers of this machine are copying too.
        ((8 * count * store.servers_here) as u64 <= memory::available()).then_some(())?;
        let mut words = zeroed::<u64>(count).ok()?;
        reserved(MARGIN_BYTES).ok()?;
        let mut rest = &mut words[..];
        for part in parts {
            let room = rest.split_off_mut(..part.len().div_ceil(8))?;
            bytemuck::cast_slice_mut(room)[..part.len()].copy_from_slice(part);
        }
        Some(Self {
            words,
            lens,
            _claim,
        })
    }

    pub fn parts(&self) -> Vec<&[u8]> {
        let mut rest = &self.words[..];
        let part = |&len: &usize| {
            let words = rest.split_off(..len.div_ceil(8)).unwrap_or_default();
            &bytemuck::cast_slice(words)[..len]
        };
        self.lens.iter().map(part).collect()
    }
}

impl Contents {
    /// Every server calls it. Also says whether all of them have a snapshot.
    pub async fn agree(
        group: &ServerGroup,
        store: &Store,
        has_snapshot: bool,
    ) -> Result<(Self, bool)> {
        let own = Vec::from_iter(store.weights.iter().map(|stored| stored.version().counts));
        let (have_snapshots, counts): (Vec<bool>, Vec<Vec<Counts>>) =
            group.share(&(has_snapshot, own)).await?.into_iter().unzip();
        let mut weights = describe(store);
        for (id, saved) in weights.iter_mut().enumerate() {
            let first = counts[store.weights[id].placement.holders.start][id];
            (saved.round, saved.steps) = (first.round, first.steps);
            saved.rows = counts.iter().map(|counts| counts[id].rows).sum();
        }
        Ok((Self { weights, counts }, !have_snapshots.contains(&false)))
    }

    /// On server 0, writes every server's `parts`. The inner error is the file's, and harms no server.
    pub async fn write(
        &self,
        group: &ServerGroup,
        parts: &[&[u8]],
        folder: &Folder,
        mid_step: bool,
    ) -> Result<Result<()>> {
        let mut file = folder.write(&self.weights, mid_step);
        // Words, so that elements of any type are aligned.
        let mut chunk = vec![0u64; CHUNK_BYTES / 8];
        let chunk: &mut [u8] = bytemuck::cast_slice_mut(&mut chunk);
        for ((id, buffer), own) in tensors(&self.weights).into_iter().zip(parts) {
            let saved = &self.weights[id];
            // The others send whatever happens to the file.
            let mut write = |bytes: &[u8]| {
                if let Ok(Err(error)) = file.as_mut().map(|f| f.write_tensor(saved, buffer, bytes))
                {
                    file = Err(error);
                }
            };
            own.chunks(CHUNK_BYTES).for_each(&mut write);
            let placement = saved.spec.placement(self.counts.len());
            for server in placement.sources(buffer).filter(|&s| s != LEDGER_SERVER) {
                let len = match saved.is_keyed(buffer) {
                    true => {
                        saved.bytes(buffer) / saved.rows.max(1) as usize
                            * self.counts[server][id].rows as usize
                    }
                    false => placement
                        .bytes(buffer, server, saved.precision(buffer))
                        .len(),
                };
                for len in chunk_lens(len) {
                    group.recv_tensor(server, &mut chunk[..len]).await?;
                    write(&chunk[..len]);
                }
            }
        }
        Ok(file.and_then(|file| file.finish()))
    }
}

/// The other servers' side of [`Contents::write`].
pub(super) async fn send(group: &ServerGroup, parts: &[&[u8]]) -> Result<()> {
    for part in parts {
        group.send_tensor(LEDGER_SERVER, part).await?;
    }
    Ok(())
}
