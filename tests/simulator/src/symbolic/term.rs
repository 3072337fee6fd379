//! An element as a formula: whose contributions it holds, and how they were combined.

use rallier_core::testing::Scale;

use super::{Verdict, ensure};
use crate::case::Origin;
use crate::values::hash;

/// The exponent of a mean that has been divided by the number of ranks.
const DIVIDED: u8 = u8::MAX;

/// The default is memory that nobody has written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Term {
    /// The sum of the contributors' tags, and how many there are.
    tags: u64,
    ranks: u16,
    /// The lowest of them.
    first: u16,
    /// Which element of their inputs they gave.
    index: u32,
    /// A digest of the order of combination, in which operands commute but do not associate.
    pub order: u32,
    /// A mean holds the sum divided by 2^exponent.
    exponent: u8,
    /// How many of its rank's steps had begun when it was written.
    pub written: u32,
}

/// The terms of a gang of one size.
#[derive(Clone, Copy)]
pub struct Algebra {
    size: usize,
    all_tags: u64,
    /// Whether a reduction may be a mean, whose partial results must be scaled.
    has_means: bool,
}

impl Algebra {
    pub fn new(size: usize, has_means: bool) -> Self {
        let mut algebra = Self {
            size,
            all_tags: 0,
            has_means,
        };
        algebra.all_tags = algebra.first_tags(size);
        algebra
    }

    fn first_tags(self, ranks: usize) -> u64 {
        let tags = (0..ranks).map(|rank| self.tag(rank));
        tags.fold(0, u64::wrapping_add)
    }

    /// Only p distinct powers of two have a sum with p bits set, so up to 64 ranks the check is
    /// exact. Above that, tags are random, and a wrong set passes with a chance of 2⁻⁶⁴.
    fn tag(self, rank: usize) -> u64 {
        if self.size <= 64 {
            1 << rank
        } else {
            hash(1, rank as u64)
        }
    }

    /// Element `index` of what `rank` gives.
    pub fn given(self, rank: usize, index: usize) -> Term {
        Term {
            tags: self.tag(rank),
            ranks: 1,
            first: rank as u16,
            index: index as u32,
            order: rank as u32,
            ..Term::default()
        }
    }

    pub fn satisfies(self, term: Term, origin: Origin) -> bool {
        let found = (
            term.tags,
            term.ranks as usize,
            term.index as usize,
            term.exponent,
        );
        found
            == match origin {
                Origin::One { rank, index } => (self.tag(rank), 1, index, 0),
                Origin::All { index } if self.size == 1 => (self.all_tags, 1, index, 0),
                Origin::All { index } => (self.all_tags, self.size, index, DIVIDED),
                Origin::First { ranks, index } if ranks == self.size => {
                    (self.all_tags, ranks, index, 0)
                }
                Origin::First { ranks, index } => (self.first_tags(ranks), ranks, index, 0),
            }
    }

    pub fn reduce(self, own: Term, incoming: Term, scale: Scale) -> Verdict<Term> {
        let sum = self.add(own, incoming)?;
        if !self.has_means {
            return Ok(sum);
        }
        let is_last = sum.ranks as usize == self.size;
        ensure!(
            (scale.own, scale.incoming) == (own.exponent, incoming.exponent),
            "{scale:?} misreads {own:?} or {incoming:?}"
        );
        ensure!(
            (scale.own.max(scale.incoming)..32).contains(&scale.result)
                && u32::from(sum.ranks) <= 1 << scale.result,
            "{scale:?} could overflow with {} ranks",
            sum.ranks
        );
        ensure!(
            scale.mean_of as usize == if is_last { self.size } else { 0 },
            "{scale:?} is applied to {} ranks",
            sum.ranks
        );
        Ok(Term {
            exponent: if is_last { DIVIDED } else { scale.result },
            ..sum
        })
    }

    /// A combination by the caller's function, which does not commute.
    pub fn join(self, left: Term, right: Term) -> Verdict<Term> {
        ensure!(
            left.first + left.ranks == right.first,
            "{right:?} does not follow {left:?}"
        );
        self.add(left, right)
    }

    pub fn halve(self, term: Term) -> Verdict<Term> {
        ensure!(term.exponent != DIVIDED, "a finished mean is halved");
        Ok(Term {
            exponent: term.exponent + 1,
            ..term
        })
    }

    pub fn fold(self, wide: Term, incoming: Term, folded: u32) -> Verdict<Term> {
        let next = Origin::One {
            rank: folded as usize,
            index: incoming.index as usize,
        };
        ensure!(
            self.satisfies(incoming, next),
            "{incoming:?} is folded in place of rank {folded}"
        );
        if folded == 0 {
            return Ok(incoming);
        }
        ensure!(
            u32::from(wide.ranks) == folded,
            "{wide:?} does not hold {folded} ranks"
        );
        self.add(wide, incoming)
    }

    pub fn narrow(self, wide: Term) -> Verdict<Term> {
        if !self.has_means {
            return Ok(wide);
        }
        ensure!(
            wide.ranks as usize == self.size,
            "{wide:?} is narrowed early"
        );
        Ok(Term {
            exponent: DIVIDED,
            ..wide
        })
    }

    fn add(self, a: Term, b: Term) -> Verdict<Term> {
        let ranks = a.ranks + b.ranks;
        ensure!(
            a.index == b.index,
            "elements {} and {} are combined",
            a.index,
            b.index
        );
        ensure!(
            ranks as usize <= self.size,
            "{a:?} and {b:?} count a rank twice"
        );
        let order = hash(a.order.min(b.order).into(), a.order.max(b.order).into()) as u32;
        Ok(Term {
            tags: a.tags.wrapping_add(b.tags),
            ranks,
            first: a.first.min(b.first),
            order,
            ..a
        })
    }
}

impl Term {
    /// The reduction of no ranks, in the place of `like`.
    pub fn identity(like: Self) -> Self {
        Self {
            index: like.index,
            ..Self::default()
        }
    }

    pub fn is_defined(&self) -> bool {
        self.ranks > 0
    }
}
