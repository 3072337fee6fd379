//! Reads the peer's frames from the link, and checks that it had the right to send each.

use super::{
    CREDIT, Channel, DEFERRALS, Destination, Inflow, MAX_ANNOUNCED, NEXT_HEADER, Reading, spend,
};
use crate::link::Port;
use crate::message::engine::Ready;
use crate::message::frame::{Frame, HEADER_BYTES};
use crate::message::matching::{Body, Envelope, Matching};
use crate::message::{MAX_EAGER_BYTES, in_place};
use rallier_core::host::Offer;
use rallier_core::link::Link;
use rallier_core::{LinkError, outgrows_cache, stream_copy};

impl Channel {
    pub(super) fn read_some(
        &mut self,
        port: &mut Port,
        matching: &mut Matching,
        destination: Option<&mut Destination<'_>>,
    ) -> Result<usize, LinkError> {
        let (in_memory, link) = (port.capabilities.lends_in_place, port.link());
        let count = match &mut self.reading {
            Reading::Header(header, filled) => {
                let arrived = link.peek(HEADER_BYTES - *filled)?;
                let count = arrived.len().min(HEADER_BYTES - *filled);
                header[*filled..][..count].copy_from_slice(&arrived[..count]);
                link.consume(count);
                *filled += count;
                if *filled == HEADER_BYTES {
                    let frame = Frame::decode(*header);
                    let next = frame.and_then(|frame| self.accept(frame, matching));
                    self.reading = next.ok_or(LinkError::Corrupt)?;
                }
                count
            }
            Reading::Eager(info, bytes) => append(link, bytes, info.bytes as usize - bytes.len())?,
            Reading::Data { id, left } => {
                let inflow = self.inflows.get_mut(id).ok_or(LinkError::Corrupt)?;
                let count = match destination
                    .filter(|destination| destination.id == *id && !inflow.is_short)
                {
                    Some(Destination { buffer, store, .. }) => {
                        inflow.collect_stored(buffer);
                        let streamed = in_memory && outgrows_cache(buffer.len());
                        let into = &mut buffer[inflow.received..][..*left];
                        let count = match streamed {
                            true => stream(link, into, |into, piece| match store {
                                Some(store) => store(inflow.received, into, piece),
                                None => stream_copy(into, piece),
                            })?,
                            false => link.try_recv(into)?,
                        };
                        inflow.received += count;
                        count
                    }
                    None if !inflow.is_short && self.deferrals < DEFERRALS => {
                        self.deferrals += 1;
                        matching.ready.push(Ready::Call(inflow.receive));
                        0
                    }
                    None => {
                        let count = append(link, &mut inflow.stored, *left)?;
                        matching
                            .ready
                            .extend((count > 0).then_some(Ready::Call(inflow.receive)));
                        count
                    }
                };
                self.data_read += count as u64;
                *left -= count;
                count
            }
        };
        match std::mem::replace(&mut self.reading, NEXT_HEADER) {
            Reading::Eager(info, bytes) if bytes.len() as u64 == info.bytes => {
                matching.arrive(Envelope {
                    source: self.peer,
                    info,
                    body: Body::Eager(bytes),
                });
            }
            Reading::Data { left: 0, .. } => {}
            unfinished => self.reading = unfinished,
        }
        Ok(count)
    }

    /// Acts on a header. `None` if the peer had no right to send it.
    fn accept(&mut self, frame: Frame, matching: &mut Matching) -> Option<Reading> {
        match frame {
            Frame::Eager(info) => {
                self.peers_credit = spend(self.peers_credit, info.bytes)?;
                return Some(Reading::Eager(
                    info,
                    Vec::with_capacity(info.bytes as usize),
                ));
            }
            Frame::Announce { id, info } => {
                let in_place = (self.offered.take())
                    .filter(|(offered, _)| *offered == id && info.bytes > MAX_EAGER_BYTES as u64)
                    .map(|(_, reading)| reading);
                let inflow = Inflow {
                    in_place,
                    ..Inflow::default()
                };
                let fresh = self.inflows.insert(id, inflow).is_none();
                // A message leaves the sender's count a little before it leaves this one.
                (fresh && self.inflows.len() <= 2 * MAX_ANNOUNCED).then_some(())?;
                matching.arrive(Envelope {
                    source: self.peer,
                    info,
                    body: Body::Announced(id),
                });
            }
            // A send that was dropped is no longer there.
            Frame::Grant { id, bytes } => {
                self.outflows
                    .entry(id)
                    .and_modify(|outflow| outflow.granted = Some(bytes));
                matching.ready.push(Ready::Call(id));
            }
            Frame::Offer {
                id,
                start,
                position,
                bytes,
            } => {
                let range = start as usize..(start as usize).checked_add(bytes as usize)?;
                (!range.is_empty()).then_some(())?;
                self.offered = Some((id, in_place::Reading::new(Offer { position, range })));
            }
            Frame::Made { id, bytes } => match (&mut self.offered, self.inflows.get_mut(&id)) {
                (Some((offered, reading)), _) if *offered == id => reading.made = bytes as usize,
                (
                    _,
                    Some(Inflow {
                        in_place: Some(reading),
                        receive,
                        ..
                    }),
                ) => {
                    reading.made = bytes as usize;
                    matching.ready.push(Ready::Call(*receive));
                }
                // The receive has granted it instead.
                _ => {}
            },
            Frame::Read { id } => {
                if let Some(outflow) = self.outflows.get_mut(&id) {
                    outflow.was_read = (!outflow.offered.is_empty()).then_some(true)?;
                }
                matching.ready.push(Ready::Call(id));
            }
            Frame::Confirm { id } => {
                let inflow = self.inflows.get_mut(&id)?;
                let has_ends = inflow.stored.len() as u64 == inflow.granted;
                let reading = inflow
                    .in_place
                    .as_mut()
                    .filter(|it| it.is_copied() && has_ends)?;
                reading.is_confirmed = true;
                matching.ready.push(Ready::Call(inflow.receive));
            }
            Frame::Data { id, bytes } => {
                let inflow = self.inflows.get(&id)?;
                let room = inflow.granted - (inflow.received + inflow.stored.len()) as u64;
                return (bytes <= room).then_some(Reading::Data {
                    id,
                    left: bytes as usize,
                });
            }
            Frame::Credit(repaid) => {
                for (index, credit) in self.credit.iter_mut().enumerate() {
                    *credit = credit
                        .checked_add(repaid[index])
                        .filter(|&sum| sum <= CREDIT[index])?;
                }
            }
        }
        Some(NEXT_HEADER)
    }
}

/// Moves arrived bytes into `into`, past the cache.
fn stream(
    link: &mut dyn Link,
    into: &mut [u8],
    copy: impl FnOnce(&mut [u8], &[u8]),
) -> Result<usize, LinkError> {
    let arrived = link.peek(into.len())?;
    let count = arrived.len().min(into.len());
    copy(&mut into[..count], &arrived[..count]);
    link.consume(count);
    Ok(count)
}

/// Moves up to `most` arrived bytes to the end of `bytes`.
fn append(link: &mut dyn Link, bytes: &mut Vec<u8>, most: usize) -> Result<usize, LinkError> {
    let arrived = link.peek(most)?;
    let count = arrived.len().min(most);
    bytes.extend_from_slice(&arrived[..count]);
    link.consume(count);
    Ok(count)
}
