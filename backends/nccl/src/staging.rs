//! Runs a call on host slices through a fixed area of device memory, one piece at a time.
//!
//! A piece is the same bytes of every block, so each is a smaller call of the same kind, and the
//! ranks cut theirs alike without talking. The device never sees the caller's pointers.

use crate::cuda::{Stage, Stream};
use crate::nccl::Comm;
use crate::shape::{Shape, blocks};
use rallier_core::{Call, Operation};
use std::io;
use std::ops::Range;

/// The most that one piece reads, or writes. It must be the same on every rank.
pub const STAGE_BYTES: usize = 4 << 20;
/// No element is longer.
const ALIGNMENT: usize = 8;

pub struct Staged {
    shape: Shape,
    /// The bytes of each block that the current piece covers.
    piece: Range<usize>,
    phase: Phase,
}

enum Phase {
    Packing,
    Issuing,
    Running,
}

impl Staged {
    pub fn new(shape: Shape, size: usize) -> Self {
        let blocks = match shape.operation {
            Operation::Broadcast | Operation::Reduce | Operation::AllReduce => 1,
            _ => size,
        };
        Self {
            shape,
            piece: 0..STAGE_BYTES / blocks / ALIGNMENT * ALIGNMENT,
            phase: Phase::Packing,
        }
    }

    /// Goes as far as it can without waiting, and says whether the call is done.
    pub fn advance(
        &mut self,
        call: &mut Call<'_>,
        comm: &Comm,
        stage: &mut Stage,
        stream: &Stream,
    ) -> io::Result<bool> {
        let (shape, (output, input)) = (&self.shape, call.buffers());
        let is_barrier = shape.operation == Operation::Barrier;
        match self.phase {
            Phase::Packing => {
                let mut lengths = shape.input.iter().chain(&shape.output);
                if lengths.all(|&length| length <= self.piece.start) && !is_barrier {
                    return Ok(true);
                }
                let Some(host) = stage.host()? else {
                    return Ok(false);
                };
                let (input, mut bytes) = (input.unwrap_or(output), 0);
                for (part, packed) in self.parts(&shape.input, shape.input_offset) {
                    bytes = packed.end;
                    host[packed].copy_from_slice(input.get(part).ok_or_else(not_started)?);
                }
                stage.upload(stage.areas(bytes).1, stream)?;
                let piece = shape.piece(&self.piece).or_barrier();
                comm.launch(&[(piece, stage.addresses())], stream.lend())?;
                self.phase = Phase::Issuing;
            }
            // Until NCCL has issued its work, nothing else may go on the stream.
            Phase::Issuing if comm.is_ready()? => {
                let last = self.parts(&shape.output, 0).last();
                let bytes = last.map_or(0, |(_, packed)| packed.end);
                stage.download(stage.areas(bytes).0, stream)?;
                self.phase = Phase::Running;
            }
            Phase::Issuing => {}
            Phase::Running => {
                // In this order, so that work that ended in an error is never taken for a result.
                let host = stage.host()?;
                comm.is_ready()?;
                let Some(host) = host else { return Ok(false) };
                for (part, packed) in self.parts(&shape.output, shape.output_offset) {
                    (output.get_mut(part).ok_or_else(not_started)?).copy_from_slice(&host[packed]);
                }
                self.piece = self.piece.end..self.piece.end + self.piece.len();
                self.phase = Phase::Packing;
                return Ok(is_barrier || self.advance(call, comm, stage, stream)?);
            }
        }
        Ok(false)
    }

    /// Where the current piece of each block lies in its buffer, and in the stage.
    fn parts(
        &self,
        lengths: &[usize],
        offset: usize,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        blocks(lengths).scan(0, move |packed, block| {
            let at = |bytes: usize| offset + block.start + bytes.min(block.len());
            let part = at(self.piece.start)..at(self.piece.end);
            *packed += part.len();
            Some((part.clone(), *packed - part.len()..*packed))
        })
    }
}

pub fn not_started() -> io::Error {
    io::Error::other("this call is not the one that was started")
}
