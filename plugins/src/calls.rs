//! Calls, devices and communicators' options, between their Rust and their C forms.

use crate::abi::*;
use rallier_core::communicator::CommunicatorOptions;
use rallier_core::{Call, DataType, Device, DeviceCall, Operation, ReduceOp, Stream};
use std::io;
use std::ops::Range;

pub(crate) fn device_number(device: Device) -> u64 {
    match device {
        Device::Cuda(number) => RALLIER_DEVICE_CUDA + number as u64,
        _ => RALLIER_DEVICE_CPU,
    }
}

pub(crate) fn device(number: u64) -> io::Result<Device> {
    match (number / RALLIER_DEVICE_CUDA, number % RALLIER_DEVICE_CUDA) {
        (0, 0) => Ok(Device::Cpu),
        (1, number) => Ok(Device::Cuda(number as usize)),
        _ => Err(io::Error::other(format!(
            "the device {number:#x} is of no known kind"
        ))),
    }
}

pub(crate) fn kind(
    operation: u32,
    data_type: u32,
    op: u32,
) -> Option<(Operation, DataType, ReduceOp)> {
    let operation = *Operation::ALL.get(operation as usize)?;
    Some((
        operation,
        *DataType::ALL.get(data_type as usize)?,
        *ReduceOp::ALL.get(op as usize)?,
    ))
}

impl RallierCommunicatorOptions {
    pub(crate) fn new(options: CommunicatorOptions) -> Self {
        Self {
            size: size_of_table::<Self>(),
            version: RALLIER_ABI_VERSION,
            rank: options.rank,
            ranks: options.size,
            device: device_number(options.device),
            flags: u64::from(options.high_priority) * RALLIER_COMMUNICATOR_HIGH_PRIORITY,
        }
    }

    pub(crate) fn read(&self) -> io::Result<CommunicatorOptions> {
        let mut options = CommunicatorOptions::new(self.rank, self.ranks, device(self.device)?);
        options.high_priority = self.flags & RALLIER_COMMUNICATOR_HIGH_PRIORITY != 0;
        Ok(options)
    }
}

/// Reads the accessors that `Call` and `DeviceCall` have in common.
macro_rules! describe {
    ($call:expr, $output:expr, $input:expr, $stream:expr) => {{
        let (output, input, counts): (Range<u64>, Option<Range<u64>>, _) =
            ($output, $input, $call.counts());
        let flags = u32::from(input.is_none()) * RALLIER_CALL_IN_PLACE;
        let input = input.unwrap_or_default();
        RallierCall {
            size: size_of_table::<RallierCall>(),
            version: RALLIER_ABI_VERSION,
            operation: $call.operation() as u32,
            data_type: $call.data_type() as u32,
            reduction: $call.reduction().map_or(0, |op| op as u32),
            flags,
            root: $call.root().unwrap_or(0),
            output: output.start,
            output_bytes: (output.end - output.start) as usize,
            input: input.start,
            input_bytes: (input.end - input.start) as usize,
            output_counts: counts.0.map_or(std::ptr::null(), <[usize]>::as_ptr),
            input_counts: counts.1.map_or(std::ptr::null(), <[usize]>::as_ptr),
            stream: $stream,
        }
    }};
}

impl RallierCall {
    pub(crate) fn on_host(call: &mut Call<'_>) -> Self {
        let (output, input) = call.buffers();
        let (output, input) = (output.as_mut_ptr_range(), input.map(<[u8]>::as_ptr_range));
        let input = input.map(|input| input.start as u64..input.end as u64);
        describe!(call, output.start as u64..output.end as u64, input, 0)
    }

    pub(crate) fn on_device(call: &DeviceCall<'_>) -> Self {
        describe!(
            call,
            call.buffers().0,
            call.buffers().1,
            call.stream().handle()
        )
    }

    /// # Safety
    /// The counts must be null, or have an entry for each of `ranks`.
    unsafe fn with_buffers<'a>(
        &'a self,
        ranks: usize,
        output: &'a mut [u8],
        input: &'a [u8],
    ) -> io::Result<Call<'a>> {
        let counts = |counts: *const usize| {
            // SAFETY: the caller's promise.
            (!counts.is_null()).then(|| unsafe { std::slice::from_raw_parts(counts, ranks) })
        };
        let counts = (counts(self.output_counts), counts(self.input_counts));
        let input = (self.flags & RALLIER_CALL_IN_PLACE == 0).then_some(input);
        let kind = kind(self.operation, self.data_type, self.reduction);
        let call = kind.and_then(|kind| Call::from_parts(kind, self.root, (output, input), counts));
        call.ok_or_else(|| io::Error::other("this plugin does not know the call"))
    }

    /// # Safety
    /// It must be a call that the host has lent to `poll`, on a communicator of `ranks`.
    pub(crate) unsafe fn host_call(&self, ranks: usize) -> io::Result<Call<'_>> {
        // An empty buffer may be null in C, but not in Rust.
        let at = |address: u64| address.max(1) as *mut u8;
        // SAFETY: the caller's promise.
        unsafe {
            let output = std::slice::from_raw_parts_mut(at(self.output), self.output_bytes);
            self.with_buffers(
                ranks,
                output,
                std::slice::from_raw_parts(at(self.input), self.input_bytes),
            )
        }
    }

    /// # Safety
    /// It must be a call that the host has lent to `enqueue`, on a communicator of `ranks`.
    pub(crate) unsafe fn device_call(&self, ranks: usize) -> io::Result<DeviceCall<'_>> {
        let output = self.output..self.output + self.output_bytes as u64;
        let input = self.input..self.input + self.input_bytes as u64;
        // SAFETY: the host passes on its own caller's promises.
        unsafe {
            Ok(DeviceCall::new(
                self.with_buffers(ranks, &mut [], &[])?,
                output,
                input,
                Stream::new(self.stream),
            ))
        }
    }
}

#[test]
fn the_numbers_are_those_that_the_header_gives() {
    let names = |names: Vec<&str>| names.join(", ").to_lowercase().replace("bit", "");
    let header = include_str!("../include/rallier_plugin.h").replace("\n  //", "");
    let basic = &Operation::ALL[..=Operation::AllToAll as usize];
    for list in [
        names(basic.iter().map(|each| each.name()).collect()),
        names(DataType::ALL.iter().map(|each| each.name()).collect()),
        names(ReduceOp::ALL.iter().map(|each| each.name()).collect()),
    ] {
        assert!(header.contains(&format!("From 0: {list}.")), "{list}");
    }
}
