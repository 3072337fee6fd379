//! Where an action's tensors wait, whole and checked, until the ledger applies or drops them.

use super::store::Store;
use crate::params::Precision;
use crate::params::aggregator::LEARNING_RATE;
use crate::params::checks::{check_ids, check_rows_size};
use crate::params::protocol::{Action, TransactionId, WeightId};
use crate::params::scalar::{Values, zeroed};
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
}

/// What a piece must look like.
pub(super) struct Expected {
    precision: Precision,
    size: Size,
    spare: Option<Values>,
}

enum Size {
    Elements(usize),
    Rows { held: usize, width: usize },
}

struct Slot {
    action: Action,
    /// Until the client starts to send.
    expected: Option<Vec<Expected>>,
    pieces: Vec<Piece>,
    is_whole: bool,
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
            Action::Init {
                spec,
                origin: Origin::Values { .. },
            } => {
                let holds = spec.placement(store.servers).holders.contains(&store.rank);
                expected.extend(holds.then(|| expect(spec, whole(spec), None)));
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
            Action::Init { .. } | Action::Set { .. } => {}
            Action::Push(parts) => {
                for part in parts.iter().filter(|part| store.holds(part.weight)) {
                    let spec = &store.weights[part.weight].saved.spec;
                    let width = spec.width();
                    let rows = Size::Rows {
                        held: store.len_here(spec) / width,
                        width,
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
        let is_whole = expected.is_empty();
        let slot = Slot {
            action,
            expected: Some(expected),
            pieces: Vec::new(),
            is_whole,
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

    /// Does nothing if the transaction was released while its pieces came.
    pub fn fill(&mut self, transaction: TransactionId, pieces: Vec<Piece>) {
        if let Some(slot) = self.slots.get_mut(&transaction) {
            (slot.pieces, slot.is_whole) = (pieces, true);
        }
    }

    pub fn release(&mut self, transaction: TransactionId) {
        self.slots.remove(&transaction);
    }

    pub fn take(&mut self, transaction: TransactionId) -> Result<(Action, Vec<Piece>)> {
        let slot = self.slots.remove(&transaction).filter(|slot| slot.is_whole);
        let slot =
            slot.ok_or_else(|| broken(format!("transaction {transaction} was never staged")))?;
        Ok((slot.action, slot.pieces))
    }

    pub fn keep(&mut self, spares: Vec<(WeightId, Values)>) {
        for (weight, spare) in spares {
            self.spares.entry(weight).or_default().push(spare);
        }
    }
}

impl Expected {
    /// Clients check all this before they send, so an error here is a broken client.
    pub async fn receive(self, stream: TensorStream<'_>, id_count: usize) -> Result<Piece> {
        let (ids, len) = match self.size {
            Size::Elements(len) => (Vec::new(), len),
            Size::Rows { held, width } => {
                let row_bytes = width * self.precision.bytes();
                (
                    receive_ids(stream, id_count, held, row_bytes).await?,
                    id_count * width,
                )
            }
        };
        let mut values = self
            .spare
            .map_or_else(|| Values::zeroed(self.precision, len), Ok)?;
        stream.recv(values.bytes_mut()).await?;
        let largest = self
            .precision
            .largest_finite(values.bytes_mut())
            .map_err(broken)?;
        Ok(Piece {
            ids,
            values,
            largest,
        })
    }
}

/// Receives `count` numbers of rows, of which this server has `held`.
pub(super) async fn receive_ids(
    stream: TensorStream<'_>,
    count: usize,
    held: usize,
    row_bytes: usize,
) -> Result<Vec<u64>> {
    check_rows_size(count, row_bytes).map_err(broken)?;
    let mut ids = zeroed(count)?;
    stream.recv(bytemuck::cast_slice_mut(&mut ids)).await?;
    check_ids(&ids, held).map_err(broken)?;
    Ok(ids)
}

pub(super) fn broken(message: String) -> Error {
    Error::new(ErrorKind::Protocol, "serve", message)
}
