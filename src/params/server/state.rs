//! The values of a shard and of its open round, whatever their type.

use super::staging::Piece;
use crate::Result;
use crate::params::protocol::Part;
use crate::params::scalar::{Values, reserve};
use crate::params::{Aggregator, Fill, Scalar, Update};

pub(super) trait ShardState: Send + Sync {
    /// Returns a buffer that can stage another push.
    fn add(&mut self, client: usize, piece: Piece, part: &Part) -> Values;
    fn end_round(&mut self, step: bool) -> Result<()>;
    fn bytes(&self, buffer: &str) -> Result<&[u8]>;
    fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]>;

    /// Completes the gradient, if the step can be made in pieces. [`Self::end_round`] finishes it.
    fn begin_step(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Steps the first `bytes` of the weight, as far as it has not yet, and gives the whole weight.
    fn step_to(&mut self, _bytes: usize) -> &[u8] {
        &[]
    }

    /// Unless it holds integers, which have no rows and no gradient.
    fn trained(&mut self) -> Option<&mut dyn Trained> {
        None
    }
}

/// Lengths and places count elements of the weight, and of each buffer of its optimizer.
pub(super) trait Trained {
    fn add_zeros(&mut self, client: usize, part: &Part);
    fn pushed_rows(&self) -> &[u64];
    fn renumber_pushed_rows(&mut self, place: &mut dyn FnMut(u64) -> u64);
    fn reserve(&mut self, len: usize) -> Result<()>;
    /// New elements are zero. Memory beyond `room` elements goes back to the system.
    fn resize(&mut self, len: usize, room: usize);
    fn copy_row(&mut self, from: usize, to: usize, width: usize);
}

impl<T: Scalar> ShardState for Aggregator<T> {
    fn add(&mut self, client: usize, piece: Piece, part: &Part) -> Values {
        let mut update = Update {
            values: T::from_values(piece.values),
            ids: Some(piece.ids),
            samples: part.samples,
            learning_rate: part.learning_rate,
        };
        self.add(client, &mut update, piece.largest);
        T::into_values(update.values)
    }

    fn end_round(&mut self, step: bool) -> Result<()> {
        if step {
            self.set_push_quota(self.pushes())?;
            self.optimize()?;
        }
        // A round of empty pushes makes no step, but may bring a rate.
        self.adopt_learning_rate();
        self.reset();
        // Only the ledger knows when the next round is complete.
        self.set_push_quota(usize::MAX)
    }

    fn begin_step(&mut self) -> Result<bool> {
        self.set_push_quota(self.pushes())?;
        Ok(self.can_optimize_in_pieces())
    }

    fn step_to(&mut self, bytes: usize) -> &[u8] {
        self.optimize_to(bytes.div_ceil(size_of::<T>()));
        bytemuck::cast_slice(self.get())
    }

    fn bytes(&self, buffer: &str) -> Result<&[u8]> {
        self.buffer(buffer).map(bytemuck::cast_slice)
    }

    fn bytes_mut(&mut self, buffer: &str) -> Result<&mut [u8]> {
        self.buffer_mut(buffer).map(bytemuck::cast_slice_mut)
    }

    fn trained(&mut self) -> Option<&mut dyn Trained> {
        Some(self)
    }
}

impl<T: Scalar> Trained for Aggregator<T> {
    fn add_zeros(&mut self, client: usize, part: &Part) {
        self.add_zeros(client, part.samples, part.learning_rate);
    }

    fn pushed_rows(&self) -> &[u64] {
        self.pushed_rows()
    }

    fn renumber_pushed_rows(&mut self, place: &mut dyn FnMut(u64) -> u64) {
        self.renumber_pushed_rows(place);
    }

    fn reserve(&mut self, len: usize) -> Result<()> {
        self.tables_mut().try_for_each(|table| reserve(table, len))
    }

    fn resize(&mut self, len: usize, room: usize) {
        for table in self.tables_mut() {
            table.resize(len, T::from_f64(0.0));
            table.shrink_to(room);
        }
    }

    fn copy_row(&mut self, from: usize, to: usize, width: usize) {
        self.tables_mut()
            .for_each(|table| table.copy_within(from..from + width, to));
    }
}

/// [`Fill::write_row`] into `bytes` that were cast from the master type of `element_bytes`.
pub(super) fn write_row(fill: Fill, id: u64, bytes: &mut [u8], element_bytes: usize) {
    match element_bytes {
        4 => fill.write_row::<f32>(id, bytemuck::cast_slice_mut(bytes)),
        _ => fill.write_row::<f64>(id, bytemuck::cast_slice_mut(bytes)),
    }
}
