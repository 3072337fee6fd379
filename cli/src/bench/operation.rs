//! The collectives that can be timed, and their sizes as nccl-tests counts them.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    /// Each rank sends to the next and receives from the one before.
    SendRecv,
    Barrier,
}

use Operation::*;

impl Operation {
    pub const ALL: &[Self] = &[
        AllReduce,
        AllGather,
        ReduceScatter,
        AllToAll,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        SendRecv,
        Barrier,
    ];

    pub fn help() -> String {
        let names = super::parse::listed(Self::ALL);
        format!("The collectives, with commas between them, or \"all\": {names}")
    }

    /// The library's name for it, unless it is made of messages.
    fn collective(self) -> Option<rallier::Operation> {
        use rallier::Operation as Collective;
        Some(match self {
            AllReduce => Collective::AllReduce,
            AllGather => Collective::AllGather,
            ReduceScatter => Collective::ReduceScatter,
            AllToAll => Collective::AllToAll,
            Broadcast => Collective::Broadcast,
            Reduce => Collective::Reduce,
            Gather => Collective::Gather,
            Scatter => Collective::Scatter,
            Barrier => Collective::Barrier,
            SendRecv => return None,
        })
    }

    pub fn reduces(self) -> bool {
        self.collective().is_some_and(|it| it.reduces())
    }

    pub fn has_root(self) -> bool {
        self.collective().is_some_and(|it| it.has_root())
    }

    pub fn algorithms(self) -> &'static [rallier::Algorithm] {
        self.collective().map_or(&[], |it| it.algorithms())
    }

    /// Into how many blocks the size is divided. The count is that of one block.
    pub fn blocks(self, ranks: usize) -> usize {
        match self {
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => ranks,
            AllReduce | Broadcast | Reduce | SendRecv | Barrier => 1,
        }
    }

    /// How many blocks the input and the output of one rank hold.
    pub fn buffers(self, ranks: usize, is_root: bool) -> (usize, usize) {
        let at_root = if is_root { ranks } else { 0 };
        match self {
            AllReduce | Broadcast | Reduce | Barrier => (0, 1),
            AllGather => (1, ranks),
            ReduceScatter => (ranks, 1),
            AllToAll => (ranks, ranks),
            Gather => (1, at_root),
            Scatter => (at_root, 1),
            SendRecv => (1, 1),
        }
    }

    /// Turns algbw into busbw: the rate on one link, which can be held against the hardware's.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => others,
            Broadcast | Reduce | SendRecv | Barrier => 1.0,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.collective().map_or("send_recv", |it| it.name()))
    }
}
