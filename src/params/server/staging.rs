//! Where an action's tensors wait, whole and checked, until they are applied or dropped.
//!
//! All the memory that an action needs is taken here, while a lack of it can still refuse the call.

use super::keys::{Keys, Pins};
use super::largest::Largest;
use super::store::Store;
use super::weight::StoredWeight;
use crate::params::Precision;
use crate::params::aggregator::LEARNING_RATE;
use crate::params::checks::check_rows_size;
use crate::params::protocol::{Action, PieceHead, TransactionId, WeightId};
use crate::params::scalar::{Values, reserved, zeroed};
use crate::params::spec::{Origin, Placement, Spec};
use crate::roles::wire::TensorStream;
use crate::sys::mapping::prefer_huge_pages;
use crate::{Error, ErrorKind, Result};
use std::collections::HashMap;

/// One weight's part of an action, on one server.
pub(super) struct Piece {
    pub ids: Vec<u64>,
    pub values: Values,
    /// The largest magnitude among them.
    pub largest: f64,
    /// For a table, untouched memory to free before adding the rows, and before their step.
    pub set_aside: [Vec<u8>; 2],
    pub pins: Option<Pins>,
}

/// What a server has of an action.
#[derive(Default)]
pub(super) struct Staged {
    pub pieces: Vec<Piece>,
    /// The weight that an `init` makes.
    pub weight: Option<StoredWeight>,
}

/// What a piece must look like.
pub(super) struct Expected {
    precision: Precision,
    size: Size,
    spare: Option<Values>,
    /// The keyed table that it is pushed to.
    pub keyed: Option<(WeightId, Keys)>,
}

enum Size {
    Elements(usize),
    /// Elements that the server makes itself.
    Filled(usize),
    /// With a `width` of 0, only their ids.
    Rows {
        placement: Placement,
        width: usize,
        buffers: usize,
    },
}

struct Slot {
    action: Action,
    /// Until the client starts to send.
    expected: Option<Vec<Expected>>,
    /// Once it is whole.
    staged: Option<Staged>,
}

#[derive(Default)]
pub(super) struct Staging {
    slots: HashMap<TransactionId, Slot>,
    /// Buffers of earlier pushes. A new one would cost a page fault for every page.
    spares: HashMap<WeightId, Vec<Values>>,
}

impl Staging {
    /// The pieces of `action` that come to this server.
    pub fn expect(&mut self, action: &Action, store: &Store) -> Vec<Expected> {
        let expect = |spec: &Spec, size| Expected {
            precision: spec.precision,
            size,
            spare: None,
            keyed: None,
        };
        let whole = |spec: &Spec| Size::Elements(store.len_here(spec));
        let rows = |stored: &StoredWeight, width| Size::Rows {
            placement: stored.placement.clone(),
            width,
            buffers: stored.saved.buffers.len(),
        };
        let mut expected = Vec::new();
        match action {
            Action::Init { spec, origin } => {
                let holds = spec.placement(store.servers).holders.contains(&store.rank);
                let size = match origin {
                    Origin::Values { .. } => whole(spec),
                    Origin::Fill(_) => Size::Filled(store.len_here(spec)),
                };
                expected.extend(holds.then(|| expect(spec, size)));
            }
            Action::Set { weight, buffer } if store.holds(*weight) => {
                let spec = &store.weights[*weight].saved.spec;
                let size = if buffer == LEARNING_RATE {
                    Size::Elements(1)
                } else {
                    whole(spec)
                };
                expected.push(expect(spec, size));
            }
            Action::Set { .. } => {}
            Action::Delete(weight) => {
                let stored = &store.weights[*weight];
                expected.push(expect(&stored.saved.spec, rows(stored, 0)));
            }
            Action::Push(parts) => {
                for part in parts
                    .iter()
                    .filter(|part| !part.is_empty && store.holds(part.weight))
                {
                    let stored = &store.weights[part.weight];
                    let spec = &stored.saved.spec;
                    let size = match spec.is_table {
                        true => rows(stored, spec.width()),
                        false => whole(spec),
                    };
                    expected.push(Expected {
                        spare: self.spares.get_mut(&part.weight).and_then(Vec::pop),
                        keyed: stored.keys().map(|keys| (part.weight, keys.clone())),
                        ..expect(spec, size)
                    });
                }
            }
        }
        expected
    }

    pub fn reserve(&mut self, transaction: TransactionId, action: Action, store: &Store) {
        let expected = self.expect(&action, store);
        let slot = Slot {
            action,
            staged: expected.is_empty().then(Staged::default),
            expected: Some(expected),
        };
        self.slots.insert(transaction, slot);
    }

    /// Takes in an action that is whole already.
    pub fn adopt(&mut self, transaction: TransactionId, action: Action, staged: Staged) {
        let (expected, staged) = (None, Some(staged));
        let slot = Slot {
            action,
            expected,
            staged,
        };
        self.slots.insert(transaction, slot);
    }

    pub fn begin(&mut self, transaction: TransactionId) -> Result<Vec<Expected>> {
        let expected = self
            .slots
            .get_mut(&transaction)
            .and_then(|slot| slot.expected.take());
        expected.ok_or_else(|| broken(format!("transaction {transaction} has no slot")))
    }

    /// The weight that `transaction` makes, if it is an `init`.
    pub fn new_weight(&self, transaction: TransactionId) -> Option<(Spec, Origin)> {
        match &self.slots.get(&transaction)?.action {
            Action::Init { spec, origin } => Some((spec.clone(), *origin)),
            _ => None,
        }
    }

    /// Does nothing if the transaction was released while its pieces came.
    pub fn fill(&mut self, transaction: TransactionId, staged: Staged) {
        if let Some(slot) = self.slots.get_mut(&transaction) {
            slot.staged = Some(staged);
        }
    }

    pub fn release(&mut self, transaction: TransactionId) {
        self.slots.remove(&transaction);
    }

    pub fn take(&mut self, transaction: TransactionId) -> Result<(Action, Staged)> {
        let slot = self.slots.remove(&transaction);
        let whole = slot.and_then(|slot| Some((slot.action, slot.staged?)));
        whole.ok_or_else(|| broken(format!("transaction {transaction} was never staged")))
    }

    /// Keeps up to `most` for each weight.
    pub fn keep(&mut self, spares: Vec<(WeightId, Values)>, most: usize) {
        for (weight, spare) in spares {
            let kept = self.spares.entry(weight).or_default();
            kept.extend((kept.len() < most).then_some(spare));
        }
    }
}

impl Expected {
    /// The lengths of the ids and of the values that the client sends, in bytes.
    pub fn sent_bytes(&self, head: PieceHead) -> Result<[usize; 2]> {
        check_travels_as(self.precision, head.precision)?;
        let element = head.precision.bytes();
        Ok(match self.size {
            Size::Elements(len) => [0, len * element],
            Size::Filled(_) => [0, 0],
            Size::Rows { width, .. } => {
                check_rows_size(head.ids, width * self.precision.master().bytes())
                    .map_err(broken)?;
                [head.ids * size_of::<u64>(), head.ids * width * element]
            }
        })
    }

    /// Room for a piece whose `id_count` has passed [`Self::sent_bytes`].
    pub fn allocate(&mut self, id_count: usize) -> Result<Piece> {
        /// What the accumulator's index and the log of changes take for a row, as they grow.
        const INDEX_BYTES: usize = 128;
        let (ids, len, set_aside) = match self.size {
            Size::Elements(len) | Size::Filled(len) => (Vec::new(), len, Default::default()),
            Size::Rows { width: 0, .. } => (zeroed(id_count)?, 0, Default::default()),
            Size::Rows { width, buffers, .. } => {
                let row_bytes = width * self.precision.master().bytes();
                let copies = |count: usize| reserved(id_count * (count * row_bytes + INDEX_BYTES));
                // A step packs the rows of every buffer, of which one is the learning rate.
                let set_aside = [copies(4)?, copies(buffers - 1)?];
                (zeroed(id_count)?, id_count * width, set_aside)
            }
        };
        let fresh = || {
            let mut values = Values::zeroed(self.precision, len)?;
            if let Size::Elements(_) = self.size {
                prefer_huge_pages(values.bytes_mut());
            }
            Ok::<_, Error>(values)
        };
        let values = self.spare.take().map_or_else(fresh, Ok)?;
        Ok(Piece {
            ids,
            values,
            largest: 0.0,
            set_aside,
            pins: None,
        })
    }

    /// Values that are not finite leave a [`Piece::largest`] that is not.
    pub async fn receive(
        &self,
        stream: TensorStream<'_>,
        (server, sent_as): (usize, Precision),
        piece: &mut Piece,
    ) -> Result<()> {
        match &self.size {
            Size::Elements(_) => {}
            Size::Filled(_) => return Ok(()),
            Size::Rows { placement, .. } => {
                receive_ids(stream, &mut piece.ids, placement, server).await?
            }
        }
        let bytes = piece.values.bytes_mut();
        // Narrow values land in the second half of the room for their master copies.
        let start = sent_as.converter().map_or(0, |_| bytes.len() / 2);
        let mut largest = Largest::new(sent_as);
        let store = |at, into: &mut [u8], piece: &[u8]| largest.store(at, into, piece);
        stream.recv_storing(&mut bytes[start..], store).await?;
        piece.largest = largest.finish(&bytes[start..]);
        widen(sent_as, bytes);
        Ok(())
    }
}

/// Turns the narrow values in the second half of `bytes` into master values that fill it.
fn widen(precision: Precision, bytes: &mut [u8]) {
    const BLOCK: usize = 4096;
    let Some(converter) = precision.converter() else {
        return;
    };
    let half = bytes.len() / 2;
    let mut block = [0; BLOCK];
    for at in (0..half).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(half - at)];
        block.copy_from_slice(&bytes[half + at..][..block.len()]);
        converter.fold(&mut bytes[2 * at..][..2 * block.len()], block, 0);
    }
}

pub(super) fn check_travels_as(weight: Precision, sent: Precision) -> Result<()> {
    match sent.master() == weight.master() {
        true => Ok(()),
        false => Err(broken(format!(
            "a weight of {weight} cannot travel as {sent}"
        ))),
    }
}

/// Receives the numbers that rows have on this `server`. Clients check them, so an error here is a
/// broken client.
pub(super) async fn receive_ids(
    stream: TensorStream<'_>,
    ids: &mut [u64],
    placement: &Placement,
    server: usize,
) -> Result<()> {
    stream.recv(bytemuck::cast_slice_mut(ids)).await?;
    placement.check_held(server, ids).map_err(broken)
}

pub(super) fn broken(message: String) -> Error {
    Error::new(ErrorKind::Protocol, "serve", message)
}
