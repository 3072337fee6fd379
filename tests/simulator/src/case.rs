//! One collective call as the whole gang makes it, and what it must produce.

use rallier_core::testing::Shape;
use rallier_core::{Algorithm, DataType, Hosts, Operation, ReduceOp};

/// How the buffers of a call are laid out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The operation's usual form.
    Even,
    /// An all_gather or a reduce_scatter within one buffer.
    InPlace,
    /// The elements of each rank's block; for all_to_all, one such row for each sender.
    Uneven(Vec<usize>),
}

/// A call, for every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Case {
    pub operation: Operation,
    pub size: usize,
    pub root: usize,
    /// The elements of the buffer, or of each block where there are equal blocks.
    pub count: usize,
    pub layout: Layout,
    pub data_type: DataType,
    /// Whether the elements are a type that is no number, in place of `data_type`.
    pub records: bool,
    pub op: ReduceOp,
    pub algorithm: Option<Algorithm>,
    pub reproducible: bool,
    /// Decides the values of the elements.
    pub seed: u64,
}

/// What an element of an output must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Origin {
    /// Element `index` of what `rank` gave.
    One { rank: usize, index: usize },
    /// The reduction of element `index` of what every rank gave.
    All { index: usize },
    /// The reduction of element `index` of what the first `ranks` gave, which is never a mean.
    First { ranks: usize, index: usize },
}

/// The elements of a case with [`records`](Case::records). Their size is no power of two.
pub(crate) type Record = [u16; 3];

impl Case {
    /// The operation's usual form on `f32`, with Sum and root 0 where those apply.
    pub fn new(operation: Operation, size: usize, count: usize) -> Self {
        Self {
            operation,
            size,
            root: 0,
            count: if operation == Operation::Barrier {
                0
            } else {
                count
            },
            layout: Layout::Even,
            data_type: DataType::F32,
            records: false,
            op: ReduceOp::Sum,
            algorithm: None,
            reproducible: false,
            seed: 0,
        }
    }

    /// Whether the buffers hold one block for each rank, or are such a block.
    pub fn has_blocks(&self) -> bool {
        self.operation.has_blocks()
    }

    /// The bytes in one element.
    pub fn element_size(&self) -> usize {
        match self.records {
            true => size_of::<Record>(),
            false => self.data_type.size(),
        }
    }

    /// Whether the output holds the input.
    pub fn in_place(&self) -> bool {
        !self.has_blocks() || self.layout == Layout::InPlace
    }

    /// The elements that `from` has for `to`.
    fn block(&self, from: usize, to: usize) -> usize {
        match (&self.layout, self.operation) {
            (Layout::Uneven(counts), Operation::Gather | Operation::AllGather) => counts[from],
            (Layout::Uneven(counts), Operation::Scatter | Operation::ReduceScatter) => counts[to],
            (Layout::Uneven(counts), _) => counts[from * self.size + to],
            _ => self.count,
        }
    }

    /// Where the block for `to` starts in the input of `from`.
    fn block_start(&self, from: usize, to: usize) -> usize {
        match self.layout {
            Layout::Uneven(_) => (0..to).map(|before| self.block(from, before)).sum(),
            _ => to * self.count,
        }
    }

    /// The counts that `rank` passes for its output and its input.
    pub fn counts(&self, rank: usize) -> [Option<Vec<usize>>; 2] {
        let uneven = matches!(self.layout, Layout::Uneven(_));
        let received = || (0..self.size).map(|from| self.block(from, rank)).collect();
        let sent = || (0..self.size).map(|to| self.block(rank, to)).collect();
        use Operation::*;
        [
            (uneven && !matches!(self.operation, Scatter | ReduceScatter)).then(received),
            (uneven && !matches!(self.operation, Gather | AllGather)).then(sent),
        ]
    }

    /// The elements of the input of `rank`: none if the call is in place.
    pub fn input_len(&self, rank: usize) -> usize {
        match self.operation {
            _ if self.in_place() => 0,
            Operation::Gather | Operation::AllGather => self.block(rank, rank),
            Operation::Scatter if rank != self.root => 0,
            _ => self.block_start(rank, self.size),
        }
    }

    /// The elements of the output of `rank`.
    pub fn output_len(&self, rank: usize) -> usize {
        match self.operation {
            _ if !self.has_blocks() => self.count,
            Operation::Gather if rank != self.root => 0,
            Operation::Scatter | Operation::ReduceScatter if !self.in_place() => {
                self.block(rank, rank)
            }
            _ => (0..self.size).map(|from| self.block(from, rank)).sum(),
        }
    }

    /// The specification: where each element of the output of `rank` comes from.
    pub fn origins(&self, rank: usize) -> Vec<Origin> {
        use Operation::*;
        let one =
            |rank, start, len| (start..start + len).map(move |index| Origin::One { rank, index });
        let all = |start, len| (start..start + len).map(|index| Origin::All { index });
        let first = |ranks| (0..self.count).map(move |index| Origin::First { ranks, index });
        let (ranks, count, root) = (0..self.size, self.count, self.root);
        match self.operation {
            Barrier | Broadcast => one(root, 0, count).collect(),
            Reduce if rank != root => one(rank, 0, count).collect(),
            Reduce | AllReduce => all(0, count).collect(),
            Gather if rank != root => Vec::new(),
            AllGather if self.in_place() => ranks
                .flat_map(|from| one(from, from * count, count))
                .collect(),
            Gather | AllGather => ranks
                .flat_map(|from| one(from, 0, self.block(from, rank)))
                .collect(),
            Scatter => one(root, self.block_start(root, rank), self.block(root, rank)).collect(),
            Scan => first(rank + 1).collect(),
            ExclusiveScan => first(rank).collect(),
            AllReduceWith => first(self.size).collect(),
            ReduceScatter if self.in_place() => {
                let mut buffer: Vec<_> = one(rank, 0, self.size * count).collect();
                buffer.splice(rank * count..(rank + 1) * count, all(rank * count, count));
                buffer
            }
            ReduceScatter => all(self.block_start(rank, rank), self.block(rank, rank)).collect(),
            AllToAll => {
                let block = |from| one(from, self.block_start(from, rank), self.block(from, rank));
                ranks.flat_map(block).collect()
            }
            other => panic!("{other} has no specification"),
        }
    }

    /// Whether `rank` cannot finish without hearing from `other`, at first or second hand.
    pub fn needs(&self, rank: usize, other: usize) -> bool {
        match self.operation {
            Operation::Broadcast | Operation::Scatter => other == self.root,
            Operation::Reduce | Operation::Gather => rank == self.root,
            Operation::Scan | Operation::ExclusiveScan => other <= rank,
            _ => true,
        }
    }

    /// What the schedule of `rank` is made from. `counts` are that rank's [`counts`](Self::counts).
    pub fn shape<'a>(
        &self,
        rank: usize,
        counts: &'a [Option<Vec<usize>>; 2],
        hosts: Option<Hosts<'a>>,
    ) -> Shape<'a> {
        Shape {
            operation: self.operation,
            rank,
            size: self.size,
            root: self.root,
            count: match counts {
                [None, None] => self.count,
                [Some(counts), None] | [None, Some(counts)] => counts.iter().sum(),
                _ => 0,
            },
            output_counts: counts[0].as_deref(),
            input_counts: counts[1].as_deref(),
            in_place: self.in_place(),
            unit: 1,
            hosts,
        }
    }
}
