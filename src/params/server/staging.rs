//! Where an action's tensors wait, whole and checked, until the ledger applies or drops them.
//!
//! All the memory that an action needs is taken here, while a lack of it can still refuse the call.

use super::store::{Store, StoredWeight};
use crate::params::Precision;
use crate::params::aggregator::LEARNING_RATE;
use crate::params::checks::{check_ids, check_rows_size};
use crate::params::protocol::{Action, Saved, TransactionId, WeightId};
use crate::params::scalar::{Values, reserved, zeroed};
use crate::params::spec::{Origin, Spec};
use crate::roles::wire::TensorStream;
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
}

enum Size {
    Elements(usize),
    /// Elements that the server makes itself.
    Filled(usize),
    Rows {
        held: usize,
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
    pub fn reserve(&mut self, transaction: TransactionId, action: Action, store: &Store) {
        let expect = |spec: &Spec, size, spare| Expected {
            precision: spec.precision,
            size,
            spare,
        };
        let whole = |spec: &Spec| Size::Elements(store.len_here(spec));
        let mut expected = Vec::new();
        match &action {
            Action::Init { spec, origin } => {
                let holds = spec.placement(store.servers).holders.contains(&store.rank);
                let size = match origin {
                    Origin::Values { .. } => whole(spec),
                    Origin::Fill(_) => Size::Filled(store.len_here(spec)),
                };
                expected.extend(holds.then(|| expect(spec, size, None)));
            }
            Action::Set { weight, buffer } if store.holds(*weight) => {
                let spec = &store.weights[*weight].saved.spec;
                let size = if buffer == LEARNING_RATE {
                    Size::Elements(1)
                } else {
                    whole(spec)
                };
                expected.push(expect(spec, size, None));
            }
            Action::Set { .. } => {}
            Action::Push(parts) => {
                for part in parts
                    .iter()
                    .filter(|part| !part.is_empty && store.holds(part.weight))
                {
                    let Saved { spec, buffers, .. } = &store.weights[part.weight].saved;
                    let width = spec.width();
                    let rows = Size::Rows {
                        held: store.len_here(spec) / width,
                        width,
                        buffers: buffers.len(),
                    };
                    let spare = self.spares.get_mut(&part.weight).and_then(Vec::pop);
                    expected.push(expect(
                        spec,
                        if spec.is_table { rows } else { whole(spec) },
                        spare,
                    ));
                }
            }
        }
        let slot = Slot {
            action,
            staged: expected.is_empty().then(Staged::default),
            expected: Some(expected),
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
            Action::Push(_) | Action::Set { .. } => None,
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

    pub fn keep(&mut self, spares: Vec<(WeightId, Values)>) {
        for (weight, spare) in spares {
            self.spares.entry(weight).or_default().push(spare);
        }
    }
}

impl Expected {
    /// The lengths of the ids and of the values that the client sends, in bytes.
    pub fn sent_bytes(&self, id_count: usize) -> Result<[usize; 2]> {
        let element = self.precision.bytes();
        Ok(match self.size {
            Size::Elements(len) => [0, len * element],
            Size::Filled(_) => [0, 0],
            Size::Rows { width, .. } => {
                check_rows_size(id_count, width * element).map_err(broken)?;
                [id_count * size_of::<u64>(), id_count * width * element]
            }
        })
    }

    /// Room for a piece whose `id_count` has passed [`Self::sent_bytes`].
    pub fn allocate(&mut self, id_count: usize) -> Result<Piece> {
        /// What the accumulator's index and the log of changes take for a row, as they grow.
        const INDEX_BYTES: usize = 128;
        let (ids, len, set_aside) = match self.size {
            Size::Elements(len) | Size::Filled(len) => (Vec::new(), len, Default::default()),
            Size::Rows { width, buffers, .. } => {
                let row_bytes = width * self.precision.bytes();
                let copies = |count: usize| reserved(id_count * (count * row_bytes + INDEX_BYTES));
                // A step packs the rows of every buffer, of which one is the learning rate.
                let set_aside = [copies(4)?, copies(buffers - 1)?];
                (zeroed(id_count)?, id_count * width, set_aside)
            }
        };
        let spare = self.spare.take();
        let values = spare.map_or_else(|| Values::zeroed(self.precision, len), Ok)?;
        Ok(Piece {
            ids,
            values,
            largest: 0.0,
            set_aside,
        })
    }

    /// Clients check all this before they send, so an error here is a broken client.
    pub async fn receive(&self, stream: TensorStream<'_>, piece: &mut Piece) -> Result<()> {
        match self.size {
            Size::Elements(_) => {}
            Size::Filled(_) => return Ok(()),
            Size::Rows { held, .. } => receive_ids(stream, &mut piece.ids, held).await?,
        }
        let bytes = piece.values.bytes_mut();
        stream.recv(bytes).await?;
        piece.largest = self.precision.largest_finite(bytes).map_err(broken)?;
        Ok(())
    }
}

/// Receives numbers of rows, of which this server has `held`.
pub(super) async fn receive_ids(
    stream: TensorStream<'_>,
    ids: &mut [u64],
    held: usize,
) -> Result<()> {
    stream.recv(bytemuck::cast_slice_mut(ids)).await?;
    check_ids(ids, held).map_err(broken)
}

pub(super) fn broken(message: String) -> Error {
    Error::new(ErrorKind::Protocol, "serve", message)
}
