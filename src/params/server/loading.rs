//! Shares out a checkpoint, which server 0 reads, among any number of servers.

use super::group::{CHUNK_BYTES, ServerGroup, chunk_lens};
use super::store::Store;
use super::weight::StoredWeight;
use crate::Result;
use crate::params::checkpoint::{Reader, tensors};
use crate::params::protocol::{LEDGER_SERVER, Saved};
use crate::params::scalar::zeroed;
use crate::params::spec::IDS;
use std::collections::HashMap;
use std::io::Read;

/// On server 0, gives every server its shards of `file`, if there is one.
pub(super) async fn load(
    group: &ServerGroup,
    store: &mut Store,
    file: Option<Reader<impl Read>>,
) -> Result<()> {
    let weights = file.as_ref().map(|file| file.weights.clone());
    let weights = weights.unwrap_or_default();
    group.broadcast(&weights).await?;
    let Some(mut file) = file else { return Ok(()) };
    make_room(store, &weights)?;
    // For each keyed table, the server of each row.
    let mut homes: HashMap<usize, Vec<u32>> = HashMap::new();
    for (id, buffer) in tensors(&weights) {
        let (saved, stored) = (&weights[id], &mut store.weights[id]);
        let rows = saved.rows as usize;
        if !saved.is_keyed(buffer) {
            load_ranges(group, stored, buffer, &mut file).await?;
        } else if buffer == IDS {
            let (mut ids, mut counts) = (zeroed::<u64>(rows)?, vec![0; store.servers]);
            file.read(bytemuck::cast_slice_mut(&mut ids))?;
            let homes = homes.entry(id).or_insert(zeroed(rows)?);
            for (home, &id) in homes.iter_mut().zip(&ids) {
                *home = stored.placement.locate(id).0 as u32;
                counts[*home as usize] += 1;
            }
            group.broadcast(&counts).await?;
            stored.make_rows(counts[LEDGER_SERVER])?;
            let mut ids = ids.iter();
            let next = |row: &mut [u8]| {
                row.copy_from_slice(&ids.next().unwrap_or(&0).to_ne_bytes());
                Ok(())
            };
            deal_rows(group, stored.bytes_mut(IDS)?, homes, size_of::<u64>(), next).await?;
        } else {
            let (own, width) = (stored.bytes_mut(buffer)?, saved.spec.row_bytes());
            deal_rows(group, own, &homes[&id], width, |row| file.read(row)).await?;
        }
    }
    file.finish()?;
    store.weights.iter_mut().try_for_each(StoredWeight::index)
}

async fn load_ranges(
    group: &ServerGroup,
    stored: &mut StoredWeight,
    buffer: &str,
    file: &mut Reader<impl Read>,
) -> Result<()> {
    let (placement, precision) = (stored.placement.clone(), stored.saved.precision(buffer));
    let (sources, mut chunk) = (placement.sources(buffer), Vec::new());
    for source in sources.clone() {
        // A buffer with one source goes to every holder.
        let takers = match sources.len() {
            1 => placement.holders.clone(),
            _ => source..source + 1,
        };
        for (nth, len) in chunk_lens(placement.bytes(buffer, source, precision).len()).enumerate() {
            chunk.resize(len, 0);
            file.read(&mut chunk)?;
            for taker in takers.clone() {
                match taker {
                    LEDGER_SERVER => stored.bytes_mut(buffer)?[nth * CHUNK_BYTES..][..len]
                        .copy_from_slice(&chunk),
                    _ => group.send_tensor(taker, &chunk).await?,
                }
            }
        }
    }
    Ok(())
}

/// Has `read` give each row, of `width` bytes, and passes it to its home. This server's fill `own`.
async fn deal_rows(
    group: &ServerGroup,
    own: &mut [u8],
    homes: &[u32],
    width: usize,
    mut read: impl FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut own = own.chunks_exact_mut(width);
    let mut unsent = vec![Vec::new(); group.0.size()];
    for home in homes.iter().map(|&home| home as usize) {
        if home == LEDGER_SERVER {
            read(own.next().unwrap_or_default())?;
            continue;
        }
        let bytes = &mut unsent[home];
        let start = bytes.len();
        bytes.resize(start + width, 0);
        read(&mut bytes[start..])?;
        let whole = bytes.len() / CHUNK_BYTES * CHUNK_BYTES;
        if whole > 0 {
            group.send_tensor(home, &bytes[..whole]).await?;
            bytes.drain(..whole);
        }
    }
    for (home, bytes) in unsent.iter().enumerate() {
        group.send_tensor(home, bytes).await?;
    }
    Ok(())
}

/// The other servers' side of [`load`].
pub(super) async fn receive_shards(group: &ServerGroup, store: &mut Store) -> Result<()> {
    let weights: Vec<Saved> = group.recv().await?;
    make_room(store, &weights)?;
    for (id, buffer) in tensors(&weights) {
        if buffer == IDS && weights[id].is_keyed(buffer) {
            let counts: Vec<usize> = group.recv().await?;
            store.weights[id].make_rows(counts[store.rank])?;
        }
        if store.holds(id) {
            let bytes = store.weights[id].bytes_mut(buffer)?;
            group.recv_tensor(LEDGER_SERVER, bytes).await?;
        }
    }
    store.weights.iter_mut().try_for_each(StoredWeight::index)
}

fn make_room(store: &mut Store, weights: &[Saved]) -> Result<()> {
    for saved in weights {
        let weight = store.allocate(saved.clone(), None, None, store.claim(&saved.spec)?)?;
        store.weights.push(weight);
    }
    Ok(())
}
