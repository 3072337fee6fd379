//! The largest magnitude in a tensor that is arriving.
//!
//! A long tensor is stored past the cache, so a pass over it afterwards would cost almost as much as
//! receiving it did.

use crate::params::Precision;
use crate::params::vector::vectorised;
use bytemuck::Pod;
use rallier_core::stream_copy_seeing;
use std::ops::{BitAnd, Range};

/// Shorter pieces are left for later, which bounds the list of gaps.
const LEAST_PIECE: usize = 1024;

pub(super) struct Largest {
    precision: Precision,
    largest: f64,
    /// All bytes before this one have been seen, except those in `gaps`.
    end: usize,
    gaps: Vec<Range<usize>>,
}

impl Largest {
    pub fn new(precision: Precision) -> Self {
        Self {
            precision,
            largest: 0.0,
            end: 0,
            gaps: Vec::new(),
        }
    }

    /// Copies a `piece` into its place, which lies at the offset `at`, after all earlier ones.
    pub fn store(&mut self, at: usize, into: &mut [u8], piece: &[u8]) {
        if piece.len() < LEAST_PIECE {
            return into.copy_from_slice(piece);
        }
        let (seen, largest) = match self.precision.bytes() {
            2 => copy::<_, 32>(into, piece, i16::MAX),
            4 => copy::<_, 16>(into, piece, i32::MAX),
            _ => copy::<_, 8>(into, piece, i64::MAX),
        };
        let start = at + seen.start;
        self.gaps
            .extend((self.end < start).then_some(self.end..start));
        self.end = at + seen.end;
        self.largest = self
            .largest
            .max(self.within(bytemuck::cast_slice(&largest)));
    }

    /// That of the whole `tensor`. It is infinite if any value is not finite.
    pub fn finish(mut self, tensor: &[u8]) -> f64 {
        self.gaps.push(self.end..tensor.len());
        let gaps = self
            .gaps
            .iter()
            .map(|gap| self.within(&tensor[gap.clone()]));
        gaps.fold(self.largest, f64::max)
    }

    fn within(&self, bytes: &[u8]) -> f64 {
        (self.precision.largest_finite(bytes)).unwrap_or(f64::INFINITY)
    }
}

/// Gives the bytes that it has seen, and the largest magnitude at each place of their cache lines.
/// Magnitudes sort as their bits do, once `unsigned` has masked the sign.
fn copy<T, const LANES: usize>(
    into: &mut [u8],
    piece: &[u8],
    unsigned: T,
) -> (Range<usize>, [u64; 8])
where
    T: Pod + Ord + BitAnd<Output = T>,
    [T; LANES]: Pod,
{
    vectorised(
        #[inline(always)]
        || {
            let mut largest = [T::zeroed(); LANES];
            let seen = stream_copy_seeing(
                into,
                piece,
                #[inline(always)]
                |line| {
                    let line: [T; LANES] = bytemuck::cast(line);
                    for (largest, bits) in largest.iter_mut().zip(line) {
                        *largest = (bits & unsigned).max(*largest);
                    }
                },
            );
            (seen, bytemuck::cast(largest))
        },
    )
}

#[test]
fn no_value_is_missed_however_the_pieces_fall() {
    fn check<T: Pod>(precision: Precision, of: fn(f64) -> T, random: &mut fastrand::Rng) {
        let (mut values, odd) = (vec![of(1.0); 2000], random.usize(..2000));
        let (value, expected) = [(-3.0, 3.0), (f64::NAN, f64::INFINITY)][random.usize(..2)];
        values[odd] = of(value);
        let (bytes, mut room) = (bytemuck::cast_slice::<_, u8>(&values), vec![of(0.0); 2032]);
        let tensor = bytemuck::cast_slice_mut(&mut room[random.usize(..32)..][..2000]);
        let (mut largest, mut at) = (Largest::new(precision), 0);
        while at < bytes.len() {
            // Some pieces end inside the odd value.
            let inside = size_of::<T>() * odd + random.usize(..=size_of::<T>());
            let end = [at + random.usize(..3000), inside][random.usize(..2)].clamp(at, bytes.len());
            match random.u8(..4) {
                0 => tensor[at..end].copy_from_slice(&bytes[at..end]),
                _ => largest.store(at, &mut tensor[at..end], &bytes[at..end]),
            }
            at = end;
        }
        assert!(tensor == bytes);
        assert_eq!(largest.finish(tensor), expected);
    }
    let random = &mut fastrand::Rng::with_seed(1);
    for _ in 0..700 {
        check(Precision::F16, crate::f16::from_f64, random);
        check(Precision::Bf16, crate::bf16::from_f64, random);
        check(Precision::F32, |value| value as f32, random);
        check(Precision::F64, |value| value, random);
    }
}
