//! The largest magnitude in a tensor that is arriving.
//!
//! A long tensor is stored past the cache, so a pass over it afterwards would cost almost as much as
//! receiving it did.

use crate::params::Precision;
use std::ops::Range;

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

    /// Takes in the whole elements of a `piece` that lies at the offset `at`, after all earlier ones.
    pub fn see(&mut self, at: usize, piece: &[u8]) {
        let element = self.precision.bytes();
        let start = at.next_multiple_of(element);
        let piece = piece.get(start - at..).unwrap_or_default();
        let piece = &piece[..piece.len() - piece.len() % element];
        if piece.len() < LEAST_PIECE || !piece.as_ptr().addr().is_multiple_of(element) {
            return;
        }
        self.gaps
            .extend((self.end < start).then_some(self.end..start));
        self.end = start + piece.len();
        self.largest = self.largest.max(self.within(piece));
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

#[test]
fn no_value_is_missed_however_the_pieces_fall() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let (mut values, odd) = (vec![1f32; 2000], random.usize(..2000));
        let (value, expected) = [(-3.0, 3.0), (f32::NAN, f64::INFINITY)][random.usize(..2)];
        values[odd] = value;
        let (bytes, mut link) = (bytemuck::cast_slice::<_, u8>(&values), [0u32; 2001]);
        let (mut largest, mut at) = (Largest::new(Precision::F32), 0);
        while at < bytes.len() {
            // Some pieces end inside the odd value.
            let end = [at + random.usize(..3000), 4 * odd + random.usize(..5)][random.usize(..2)];
            let end = end.clamp(at, bytes.len());
            let shift = [at % 4, random.usize(..4)][random.usize(..2)];
            let piece = &mut bytemuck::cast_slice_mut(&mut link)[shift..][..end - at];
            piece.copy_from_slice(&bytes[at..end]);
            if random.u8(..4) > 0 {
                largest.see(at, piece);
            }
            at = end;
        }
        assert_eq!(largest.finish(bytes), expected);
    }
}
