//! A client's side of the protocol for reading weights.

use super::Pull;
use super::rows::{Share, by_holder};
use super::session::Session;
use super::weight::WeightInfo;
use crate::params::Mode;
use crate::params::aggregator::scatter;
use crate::params::checks::check_ids;
use crate::params::protocol::{Counts, READ, Read, Selection, Sequence, Version, Wanted};
use crate::roles::wire::TensorStream;
use crate::{Error, ErrorKind, Result};
use futures::future::join_all;
use std::time::Instant;

/// What one server sends for one pull.
struct Delivery<'a> {
    pull: usize,
    selection: Selection,
    ids: &'a [u64],
    out: &'a mut [u8],
    row_bytes: usize,
}

/// The rows of a sharded table, as each holder sends them.
type Scattered = Vec<(Share, Vec<u8>)>;

impl Session {
    /// Fills each of `pulls` from a single round of its weight, no older than `after`.
    pub async fn read(
        &self,
        pulls: &mut [Pull<'_>],
        weights: &[&WeightInfo],
        mut after: Sequence,
    ) -> Result<()> {
        let mut scattered: Vec<_> = pulls
            .iter()
            .zip(weights)
            .map(|(p, w)| make_room(p, w))
            .collect();
        let started = Instant::now();
        loop {
            let versions = self
                .read_once(pulls, weights, &mut scattered, after)
                .await?;
            pulls.iter_mut().for_each(|pull| pull.round = u64::MAX);
            for &(pull, version) in &versions {
                pulls[pull].round = pulls[pull].round.min(version.counts.round);
                after = after.max(version.changed_at);
            }
            // A round can end between two shards' replies, if it does not need this client.
            let state = |version: Version| (version.changed_at, version.counts.round);
            let torn = versions.windows(2).find(|pair| {
                let is_async = matches!(weights[pair[0].0].spec.rule.mode, Mode::Asynchronous(_));
                pair[0].0 == pair[1].0 && state(pair[0].1) != state(pair[1].1) && !is_async
            });
            let Some(&[(torn, _), _]) = torn else { break };
            if started.elapsed() > self.timeout {
                let (name, timeout) = (pulls[torn].name, self.timeout);
                let message =
                    format!("for {timeout:?}, {name:?} changed faster than it could be read");
                return Err(Error::new(ErrorKind::Timeout, "pull", message));
            }
        }
        for ((pull, weight), shares) in pulls.iter_mut().zip(weights).zip(scattered) {
            let width = row_bytes(pull, weight);
            for (share, rows) in shares {
                scatter(pull.bytes, &share.places, width, &rows);
            }
        }
        Ok(())
    }

    /// Where each shard of `weight` stands, no earlier than `after`.
    pub async fn counts(&self, weight: &WeightInfo, after: Sequence) -> Result<Vec<Counts>> {
        let selection = Selection {
            weight: weight.id,
            buffer: String::new(),
            rows: Wanted::Nothing,
            precision: weight.spec.precision,
        };
        let selections = vec![selection];
        let versions =
            self.ask_holders(weight.placement.holders.clone(), Read { after, selections });
        Ok(versions
            .await?
            .iter()
            .map(|version| version.counts)
            .collect())
    }

    /// Makes a `request` that moves no values to each of `servers`.
    pub async fn ask_holders(
        &self,
        servers: impl IntoIterator<Item = usize>,
        request: Read,
    ) -> Result<Vec<Version>> {
        let ask = |server| (self.requests).call_with(server, READ, &request, |_| async { Ok(()) });
        let answers = join_all(Vec::from_iter(servers.into_iter().map(ask))).await;
        Ok(answers.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Gives the version of every shard that was read, sorted by pull.
    async fn read_once(
        &self,
        pulls: &mut [Pull<'_>],
        weights: &[&WeightInfo],
        scattered: &mut [Scattered],
        after: Sequence,
    ) -> Result<Vec<(usize, Version)>> {
        let mut by_server: Vec<Vec<Delivery>> = (0..self.servers()).map(|_| Vec::new()).collect();
        for (nth, (pull, shares)) in pulls.iter_mut().zip(scattered).enumerate() {
            let (weight, buffer, placement) =
                (weights[nth].id, pull.buffer, &weights[nth].placement);
            let whole = pull.changed_since.map_or(Wanted::All, Wanted::ChangedSince);
            let (precision, row_bytes) = (pull.precision, row_bytes(pull, weights[nth]));
            let (mut rest, mut shares) = (&mut *pull.bytes, shares.iter_mut());
            for server in placement.sources(buffer) {
                let (ids, out) = match (shares.next(), pull.ids) {
                    (Some((share, rows)), _) => (Some(&share.ids[..]), &mut rows[..]),
                    (None, Some(ids)) => (Some(ids), std::mem::take(&mut rest)),
                    (None, None) => {
                        let len = placement.bytes(buffer, server, precision).len();
                        (None, rest.split_off_mut(..len).unwrap_or_default())
                    }
                };
                let selection = Selection {
                    weight,
                    buffer: buffer.into(),
                    rows: ids.map_or(whole, |ids| Wanted::Listed(ids.len())),
                    precision,
                };
                by_server[server].push(Delivery {
                    pull: nth,
                    selection,
                    ids: ids.unwrap_or_default(),
                    out,
                    row_bytes,
                });
            }
        }
        let mut reads = Vec::new();
        for (server, deliveries) in by_server.into_iter().enumerate() {
            reads.extend(
                (!deliveries.is_empty()).then(|| self.read_from(server, deliveries, after)),
            );
        }
        let mut versions = join_all(reads)
            .await
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .concat();
        versions.sort_by_key(|&(pull, _)| pull);
        Ok(versions)
    }

    async fn read_from(
        &self,
        server: usize,
        deliveries: Vec<Delivery<'_>>,
        after: Sequence,
    ) -> Result<Vec<(usize, Version)>> {
        let pulls: Vec<_> = deliveries.iter().map(|delivery| delivery.pull).collect();
        let selections = deliveries.iter().map(|d| d.selection.clone()).collect();
        let request = Read { after, selections };
        let versions = self
            .requests
            .call_with(server, READ, &request, |stream| receive(stream, deliveries));
        Ok(pulls.into_iter().zip(versions.await?).collect())
    }
}

fn row_bytes(pull: &Pull, weight: &WeightInfo) -> usize {
    weight.spec.width() * pull.precision.bytes()
}

fn make_room(pull: &Pull, weight: &WeightInfo) -> Scattered {
    let Some(ids) = pull.ids.filter(|_| weight.placement.holders.len() > 1) else {
        return Vec::new();
    };
    let with_room = |share: Share| {
        let rows = vec![0; share.ids.len() * row_bytes(pull, weight)];
        (share, rows)
    };
    by_holder(&weight.placement, ids)
        .into_iter()
        .map(with_room)
        .collect()
}

async fn receive(stream: TensorStream<'_>, deliveries: Vec<Delivery<'_>>) -> Result<()> {
    for delivery in deliveries {
        stream.send(bytemuck::cast_slice(delivery.ids)).await?;
        let changed: Option<Vec<u64>> = match delivery.selection.rows {
            Wanted::ChangedSince(_) => stream.recv_value().await?,
            _ => None,
        };
        let Some(ids) = changed else {
            stream.recv(delivery.out).await?;
            continue;
        };
        let checked = check_ids(&ids, delivery.out.len() / delivery.row_bytes);
        checked.map_err(|message| Error::new(ErrorKind::Protocol, "pull", message))?;
        let mut rows = vec![0; ids.len() * delivery.row_bytes];
        stream.recv(&mut rows).await?;
        scatter(delivery.out, &ids, delivery.row_bytes, &rows);
    }
    Ok(())
}
