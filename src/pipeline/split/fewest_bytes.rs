//! Automatic cuts: among those that are equally well balanced, finds the ones that send least.
//!
//! A dynamic program over where each stage ends. It visits only the positions that the balance
//! leaves open to a cut, at a logarithmic cost for each value read.

use super::crossings::Read;
use std::ops::Range;

/// More than the bytes of any graph.
const IMPOSSIBLE: i128 = 1 << 110;

/// The position at which each stage begins, and then the sequence's end, if there are any.
///
/// Stage `s` may begin from `earliest[s]`, and from `start(s, p)` if it ends at `p`.
pub(super) fn fewest_bytes(
    reads: &[Vec<Read>],
    positions: &[usize],
    start: impl Fn(usize, usize) -> usize,
    earliest: &[usize],
) -> Option<Vec<usize>> {
    // The bytes received so far, for each position from `first` at which this stage can begin.
    let mut received = vec![0];
    let mut best_begins = Vec::new();
    for (stage, pair) in earliest.windows(2).enumerate() {
        let (first, first_end) = (pair[0], pair[1]);
        let past_last = first + received.len();
        let last_end = positions[positions.partition_point(|&p| start(stage, p) < past_last) - 1];
        let among = |begins: Range<usize>| {
            begins.start.clamp(first, past_last) - first..begins.end.clamp(first, past_last) - first
        };

        let mut totals = Totals::new(&received);
        received = vec![IMPOSSIBLE; last_end + 1 - first_end];
        let mut begins = vec![0; received.len()];
        for end in first + 1..=last_end {
            for read in &reads[end - 1] {
                totals.add(among(read.previous + 1..end), read.value.bytes.into());
            }
            if end >= first_end && positions.binary_search(&end).is_ok() {
                let (bytes, begin) = totals.least(among(start(stage, end)..end));
                received[end - first_end] = bytes.min(IMPOSSIBLE);
                begins[end - first_end] = first + begin;
            }
        }
        best_begins.push(begins);
    }

    if received[0] >= IMPOSSIBLE {
        return None;
    }
    let mut cuts = earliest.to_vec();
    for (stage, begins) in best_begins.iter().enumerate().rev() {
        cuts[stage] = begins[cuts[stage + 1] - earliest[stage + 1]];
    }
    Some(cuts)
}

/// Numbers that can be raised and searched by range: a segment tree over their differences.
struct Totals(Vec<Span>);

#[derive(Clone, Copy)]
struct Span {
    sum: i128,
    /// The least sum of the span's leading differences, and where they end.
    least: (i128, usize),
}

impl Span {
    const EMPTY: Self = Self {
        sum: 0,
        least: (4 * IMPOSSIBLE, 0),
    };

    fn then(self, next: Self) -> Self {
        let later = (self.sum + next.least.0, next.least.1);
        Self {
            sum: self.sum + next.sum,
            least: self.least.min(later),
        }
    }
}

impl Totals {
    fn new(numbers: &[i128]) -> Self {
        let leaves = (numbers.len() + 1).next_power_of_two();
        let mut spans = vec![Span::EMPTY; 2 * leaves];
        let mut previous = 0;
        for (at, &number) in numbers.iter().enumerate() {
            let sum = number - std::mem::replace(&mut previous, number);
            spans[leaves + at] = Span {
                sum,
                least: (sum, at),
            };
        }
        for parent in (1..leaves).rev() {
            spans[parent] = spans[2 * parent].then(spans[2 * parent + 1]);
        }
        Self(spans)
    }

    fn add(&mut self, range: Range<usize>, amount: i128) {
        if range.is_empty() {
            return;
        }
        for (at, change) in [(range.start, amount), (range.end, -amount)] {
            let mut span = self.0.len() / 2 + at;
            self.0[span].sum += change;
            self.0[span].least.0 += change;
            while span > 1 {
                span /= 2;
                self.0[span] = self.0[2 * span].then(self.0[2 * span + 1]);
            }
        }
    }

    /// The least number in `range`, and where it is.
    fn least(&self, range: Range<usize>) -> (i128, usize) {
        let before = self.span(0..range.start).sum;
        let (least, at) = self.span(range).least;
        (before + least, at)
    }

    fn span(&self, range: Range<usize>) -> Span {
        let leaves = self.0.len() / 2;
        let (mut low, mut high) = (leaves + range.start, leaves + range.end);
        let (mut left, mut right) = (Span::EMPTY, Span::EMPTY);
        while low < high {
            if low % 2 == 1 {
                left = left.then(self.0[low]);
            }
            if high % 2 == 1 {
                right = self.0[high - 1].then(right);
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
        left.then(right)
    }
}
