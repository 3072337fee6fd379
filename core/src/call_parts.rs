//! Passes a call on to a backend with its own collectives, which may lie behind the C ABI.

use crate::fingerprint::Signature;
use crate::{Call, Collective, DataType, Error, Operation, ReduceOp, bf16, f16};
use core::task::{Context, Poll};

/// For code that passes calls on to another [`Collective`].
impl<'a> Call<'a> {
    /// Runs a call that is made anew for each poll. `started` is `None` at the first.
    pub fn poll_anew(
        mut self,
        collective: &mut (impl Collective + ?Sized),
        started: &mut Option<u32>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if started.is_none() {
            collective.start(&mut self)?;
            *started = self.started.or(Some(0));
        }
        self.started = *started;
        collective.poll_call(cx, &mut self)
    }

    /// The [basic](Self::is_basic) call whose accessors give these values, if there is one.
    pub fn from_parts(
        (operation, data_type, op): (Operation, DataType, ReduceOp),
        root: usize,
        (output, input): (&'a mut [u8], Option<&'a [u8]>),
        (output_counts, input_counts): (Option<&'a [usize]>, Option<&'a [usize]>),
    ) -> Option<Self> {
        use Operation::*;
        let form = (
            input.is_some(),
            output_counts.is_some(),
            input_counts.is_some(),
        );
        let exists = match operation {
            Barrier | Broadcast | Reduce | AllReduce => form == (false, false, false),
            Gather | Scatter => form == (true, false, false),
            AllGather => matches!(form, (_, false, false) | (true, true, false)),
            ReduceScatter => matches!(form, (_, false, false) | (true, false, true)),
            AllToAll => matches!(form, (true, false, false) | (true, true, true)),
            Scan | ExclusiveScan | AllReduceWith => false,
        };
        let mut call = match data_type {
            DataType::I8 => Self::all_reduce::<i8>(&mut [], op),
            DataType::I16 => Self::all_reduce::<i16>(&mut [], op),
            DataType::I32 => Self::all_reduce::<i32>(&mut [], op),
            DataType::I64 => Self::all_reduce::<i64>(&mut [], op),
            DataType::U8 => Self::all_reduce::<u8>(&mut [], op),
            DataType::U16 => Self::all_reduce::<u16>(&mut [], op),
            DataType::U32 => Self::all_reduce::<u32>(&mut [], op),
            DataType::U64 => Self::all_reduce::<u64>(&mut [], op),
            DataType::F16 => Self::all_reduce::<f16>(&mut [], op),
            DataType::Bf16 => Self::all_reduce::<bf16>(&mut [], op),
            DataType::F32 => Self::all_reduce::<f32>(&mut [], op),
            DataType::F64 => Self::all_reduce::<f64>(&mut [], op),
        };
        (call.operation, call.root, call.in_place) = (operation, root, input.is_none());
        (call.output, call.input) = (output, input.unwrap_or_default());
        (call.output_counts, call.input_counts) = (output_counts, input_counts);
        exists.then_some(call)
    }
}

impl Signature {
    /// Whether the call asks for its reduction in rank order.
    pub fn is_in_rank_order(self) -> bool {
        self.kind & Self::IN_RANK_ORDER != 0
    }
}
