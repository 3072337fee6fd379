//! The operations and the algorithms, by name.

use core::fmt;

/// A name that is none of a type's. Its text lists those that there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownName {
    pub(crate) known: &'static [&'static str],
}

impl fmt::Display for UnknownName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("expected one of")?;
        let separators = core::iter::once(" ").chain(core::iter::repeat(", "));
        separators
            .zip(self.known)
            .try_for_each(|(before, name)| write!(f, "{before}{name}"))
    }
}

impl core::error::Error for UnknownName {}

/// Finds `text` among `known`, in any letter case, with `-` for `_`.
pub(crate) fn find(known: &'static [&'static str], text: &str) -> Result<usize, UnknownName> {
    let plain = |byte: u8| {
        if byte == b'-' {
            b'_'
        } else {
            byte.to_ascii_lowercase()
        }
    };
    let same = |name: &&str| name.bytes().map(plain).eq(text.trim().bytes().map(plain));
    known.iter().position(same).ok_or(UnknownName { known })
}

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$each:meta])* $variant:ident = $name:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $type {
            $($(#[$each])* $variant,)*
        }

        impl $type {
            /// Every value, in the order of the discriminants, which start at 0.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];
            const NAMES: &'static [&'static str] = &[$($name),*];

            /// The name that `Display` prints and `FromStr` reads.
            pub const fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }

        impl core::str::FromStr for $type {
            type Err = crate::UnknownName;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                crate::names::find(Self::NAMES, text).map(|index| Self::ALL[index])
            }
        }
    };
}
pub(crate) use named;

named! {
    /// The collective operations.
    Operation {
        /// No rank leaves before all have entered.
        Barrier = "barrier",
        /// Every rank gets the root's buffer.
        Broadcast = "broadcast",
        /// The root gets the reduction of all buffers.
        Reduce = "reduce",
        /// Every rank gets the reduction of all buffers.
        AllReduce = "all_reduce",
        /// The root gets every rank's block.
        Gather = "gather",
        /// Every rank gets its block from the root.
        Scatter = "scatter",
        /// Every rank gets every rank's block.
        AllGather = "all_gather",
        /// Every rank gets its block of the reduction.
        ReduceScatter = "reduce_scatter",
        /// Every rank gets its block from every rank.
        AllToAll = "all_to_all",
        /// Every rank gets the reduction of the buffers up to its own.
        Scan = "scan",
        /// Every rank gets the reduction of the buffers before its own.
        ExclusiveScan = "exclusive_scan",
        /// Every rank gets the reduction of all buffers, by the caller's function.
        AllReduceWith = "all_reduce_with",
    }
}

impl Operation {
    /// Whether it takes a root.
    pub const fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// Whether one of its buffers holds a block for each rank.
    pub const fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::Gather | Self::Scatter | Self::AllGather | Self::ReduceScatter | Self::AllToAll
        )
    }

    /// Whether it takes a [`ReduceOp`](crate::ReduceOp).
    pub const fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter) || self.is_scan()
    }

    /// Whether a rank's result takes in no later rank.
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// The algorithms that can run it.
    pub const fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::*;
        match self {
            Self::Barrier => &[Dissemination, OneShot, BinomialTree, TwoLevel],
            Self::Broadcast => &[Naive, BinomialTree, LinearPipeline, ScatterGather, TwoLevel],
            Self::Reduce => &[BinomialTree, LinearPipeline, TwoLevel, RankOrder],
            Self::AllReduce => &[
                RecursiveDoubling,
                Direct,
                Ring,
                Circulant,
                BinomialTree,
                TwoLevel,
                OneShot,
                RankOrder,
            ],
            Self::Gather | Self::Scatter => &[Naive, BinomialTree],
            Self::AllGather => &[Direct, Ring, Circulant, TwoLevel],
            Self::ReduceScatter => &[Direct, Ring, Circulant, TwoLevel, RankOrder],
            Self::AllToAll => &[Pairwise, Bruck],
            Self::Scan | Self::ExclusiveScan | Self::AllReduceWith => {
                &[RecursiveDoubling, RankOrder]
            }
        }
    }
}

named! {
    /// The ways to run an [`Operation`]. Unless a call names one, a cost model chooses.
    Algorithm {
        /// The root talks to each rank in turn.
        Naive = "naive",
        /// The ranks that hold the data double in each round.
        BinomialTree = "binomial_tree",
        /// Chunks flow along a chain of ranks.
        LinearPipeline = "linear_pipeline",
        /// A scatter down a tree, then an all_gather round a ring.
        ScatterGather = "scatter_gather",
        /// Pairs swap whole buffers, at doubling distances.
        RecursiveDoubling = "recursive_doubling",
        /// Blocks travel round a ring, in segments.
        Ring = "ring",
        /// Each block goes straight to the rank that needs it.
        Direct = "direct",
        /// Träff's halving skips: few rounds and few bytes at any rank count.
        Circulant = "circulant",
        /// Signals at doubling distances.
        Dissemination = "dissemination",
        /// One partner after another.
        Pairwise = "pairwise",
        /// Blocks are bundled and forwarded, for few messages.
        Bruck = "bruck",
        /// One rank of each host crosses the network for the others.
        TwoLevel = "two_level",
        /// Every rank sends all to all, and reduces in rank order.
        OneShot = "one_shot",
        /// Each block's owner reduces it in rank order, in wide accumulators.
        RankOrder = "rank_order",
    }
}
