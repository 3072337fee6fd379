//! Checks a call's arguments, and sums up what the ranks must agree on.

use super::Call;
use crate::error::Problem;
use crate::fingerprint::{Signature, mix};
use crate::{Error, MAX_RANKS, Operation, ReduceOp};

impl Call<'_> {
    /// Checks the arguments for rank `rank` of `size`.
    pub fn check(&self, rank: usize, size: usize) -> Result<(), Error> {
        self.checked_count(rank, size)?;
        Ok(())
    }

    /// Checks the arguments, and returns what the ranks must agree on.
    #[inline(always)]
    pub fn signature(&self, rank: usize, size: usize) -> Result<Signature, Error> {
        Ok(self.request(self.checked_count(rank, size)?))
    }

    /// The same, with no word of what is wrong.
    #[doc(hidden)]
    #[inline(always)]
    pub fn valid_signature(&self, rank: usize, size: usize) -> Option<Signature> {
        Some(self.request(self.checked_count(rank, size).ok()?))
    }

    /// Checks the arguments, and returns the signature's count.
    #[inline(always)]
    pub(crate) fn checked_count(&self, rank: usize, size: usize) -> Result<usize, Problem> {
        self.checked_count_of(rank, size, self.output.len(), self.input.len())
    }

    /// The same, for buffers of these many bytes.
    #[inline(always)]
    pub(crate) fn checked_count_of(
        &self,
        rank: usize,
        size: usize,
        output_bytes: usize,
        input_bytes: usize,
    ) -> Result<usize, Problem> {
        if rank >= size || size > MAX_RANKS {
            return Err(Problem::Place { rank, size });
        }
        if self.root >= size {
            return Err(Problem::Root {
                root: self.root,
                size,
            });
        }
        if self.kernel.is_none() && self.operation.reduces() {
            return Err(Problem::Bitwise(self.op, self.data_type));
        }
        if self.op == ReduceOp::Mean && self.operation.is_scan() {
            return Err(Problem::ScanOfMeans);
        }
        if let Some(algorithm) = self.algorithm
            && !self.operation.algorithms().contains(&algorithm)
        {
            return Err(Problem::Algorithm(algorithm, self.operation));
        }
        let elements = |bytes: usize| match self.unit {
            1 => bytes >> self.data_type.size().trailing_zeros(),
            _ => bytes / self.element_size(),
        };
        let (output, input) = (
            ("output", elements(output_bytes)),
            ("input", elements(input_bytes)),
        );
        let blocks = |whole, (_, block): Length| {
            require(whole, block.saturating_mul(size), "one block for each rank").map(|()| block)
        };
        match self.operation {
            Operation::Barrier
            | Operation::Broadcast
            | Operation::Reduce
            | Operation::AllReduce
            | Operation::Scan
            | Operation::ExclusiveScan
            | Operation::AllReduceWith => Ok(output.1),
            _ if self.is_uneven() => self.check_uneven(rank, size, output, input),
            Operation::Gather if rank != self.root => Ok(input.1),
            Operation::Scatter if rank != self.root => Ok(output.1),
            Operation::AllToAll => {
                require(output, input.1, "as many as the input")?;
                equal_blocks(input.1, size)
            }
            _ if self.in_place => equal_blocks(output.1, size),
            Operation::Gather | Operation::AllGather => blocks(output, input),
            Operation::Scatter | Operation::ReduceScatter => blocks(input, output),
        }
    }

    fn check_uneven(
        &self,
        rank: usize,
        size: usize,
        output: Length,
        input: Length,
    ) -> Result<usize, Problem> {
        let own_count = |buffer, counts: &[usize]| {
            if counts.len() != size {
                return Err(Problem::Counts {
                    given: counts.len(),
                    size,
                });
            }
            let total = counts
                .iter()
                .fold(0usize, |total, &count| total.saturating_add(count));
            // Only the root of a gather or a scatter has the whole.
            if self.root().is_none_or(|root| root == rank) {
                require(buffer, total, "the sum of its counts")?;
            }
            Ok((counts[rank], total))
        };
        let received = self
            .output_counts
            .map(|counts| own_count(output, counts))
            .transpose()?;
        let sent = self
            .input_counts
            .map(|counts| own_count(input, counts))
            .transpose()?;
        match (sent, received) {
            (Some((sent, _)), Some((received, _))) if sent != received => {
                Err(Problem::OwnCount { sent, received })
            }
            (None, Some((own, total))) => require(input, own, "this rank's count").map(|()| total),
            (Some((own, total)), None) => require(output, own, "this rank's count").map(|()| total),
            _ => Ok(0),
        }
    }

    /// The signature as the caller asked for it: the algorithm's bits are all ones if it is left
    /// to the model.
    #[inline(always)]
    pub(crate) fn request(&self, count: usize) -> Signature {
        let mut kind = self.operation as u32
            | (self.data_type as u32) << 4
            | (self.op as u32) << 8
            | (self.purpose as u32) << 12
            | self.algorithm.map_or(0xff, |named| named as u32) << Signature::ALGORITHM_SHIFT;
        // Other reductions give the same bits in any order.
        let in_rank_order = match (self.op, self.data_type.is_float()) {
            (ReduceOp::Mean, false) => true,
            (ReduceOp::Sum | ReduceOp::Mean | ReduceOp::Product, true) => self.reproducible,
            _ => false,
        };
        if in_rank_order && self.operation.reduces()
            || self.reproducible && self.own_reduction.is_some()
        {
            kind |= Signature::IN_RANK_ORDER;
        }
        if self.is_uneven() {
            kind |= Signature::UNEVEN;
        }
        let mut detail = self.detail;
        for (digest, flag) in [
            (self.label, Signature::LABELLED),
            (self.element_type, Signature::TYPED),
            (self.unit - 1, Signature::RECORDS),
        ] {
            if digest != 0 {
                (kind, detail) = (kind | flag, mix(detail, digest.into()));
            }
        }
        // An all_to_all's counts differ from rank to rank; its messages' lengths are checked.
        let detail = match self.counts() {
            (Some(counts), None) | (None, Some(counts)) => counts
                .iter()
                .fold(detail, |digest, &count| mix(digest, count as u64)),
            _ => detail,
        };
        Signature {
            kind,
            detail,
            count: count as u64,
            root: self.root as u16,
        }
    }
}

/// A buffer's name and its number of elements.
type Length = (&'static str, usize);

#[inline]
fn require((buffer, given): Length, needed: usize, rule: &'static str) -> Result<(), Problem> {
    if given == needed {
        Ok(())
    } else {
        Err(Problem::Length {
            buffer,
            given,
            needed,
            rule,
        })
    }
}

#[inline]
fn equal_blocks(given: usize, size: usize) -> Result<usize, Problem> {
    match given % size {
        0 => Ok(given / size),
        _ => Err(Problem::Indivisible { given, size }),
    }
}
