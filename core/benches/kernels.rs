//! Prints each reduction kernel's speed, in GB/s of one operand, in cache and out of it.
//!
//! `cargo bench -p rallier-core --features std --bench kernels`

use std::hint::black_box;
use std::time::Instant;

use rallier_core::host::Merge;
use rallier_core::testing::{Kernel, Scale};
use rallier_core::{DataType, ReduceOp};

const TYPES: [DataType; 4] = [DataType::F32, DataType::F16, DataType::Bf16, DataType::F64];

/// The best of many short runs, in seconds a call.
fn time(bytes: usize, mut call: impl FnMut()) -> f64 {
    let calls = (1usize << 16).div_ceil(bytes.max(64));
    let run = |_| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed().as_secs_f64() / calls as f64
    };
    let runs = ((256 << 20) / bytes).min(2000);
    (0..runs).map(run).fold(f64::MAX, f64::min)
}

/// A step of a reduction over links.
fn time_combine(kernel: Kernel, bytes: usize, ranks: u32) -> f64 {
    // 0x3c3c… is an ordinary number in every float type, and subnormals would slow the loop.
    let (mut into, own, incoming) = (vec![0; bytes], vec![0x3c; bytes], vec![0x3c; bytes]);
    let scale = Scale {
        own: ranks.next_power_of_two().ilog2() as u8 - 1,
        incoming: 0,
        result: ranks.next_power_of_two().ilog2() as u8,
        mean_of: ranks,
    };
    time(bytes, || {
        black_box(kernel).combine(black_box(&mut into), Some(&own), &incoming, scale);
    })
}

/// An all_reduce of shared buffers, which reads and writes that of every rank.
#[allow(unsafe_code)]
fn time_merge(merge: Merge, bytes: usize, ranks: u32) -> f64 {
    // Zeros stay what they are, and buffers start on a line as shared ones do.
    let mut buffers = vec![vec![0u8; bytes + 64]; ranks as usize];
    let aligned = |start: *mut u8| start.wrapping_add(start.align_offset(64));
    let into: Vec<_> = buffers
        .iter_mut()
        .map(|it| aligned(it.as_mut_ptr()))
        .collect();
    let from: Vec<_> = into.iter().map(|it| it.cast_const()).collect();
    // SAFETY: the buffers are that long, and apart.
    time(bytes, || unsafe {
        black_box(merge).run(&into, &from, bytes)
    })
}

fn main() {
    println!("type  op     ranks  2 elements (ns)  64 KiB (GB/s)  32 MiB (GB/s)");
    for data_type in TYPES {
        for (op, ranks) in [
            (ReduceOp::Sum, 2),
            (ReduceOp::Max, 2),
            (ReduceOp::Mean, 2),
            (ReduceOp::Mean, 3),
        ] {
            let kernel = Kernel::of(data_type, op).expect("floats have these reductions");
            let latency = time_combine(kernel, 2 * data_type.size(), ranks) * 1e9;
            let [cached, uncached] = [64 << 10, 32 << 20]
                .map(|bytes| bytes as f64 / time_combine(kernel, bytes, ranks) / 1e9);
            println!("{data_type:5} {op:6} {ranks:5} {latency:16.1} {cached:14.1} {uncached:14.1}");
        }
    }
    println!("\ntype  op     ranks  merging 16 KiB  512 KiB  64 MiB (GB/s)");
    for data_type in TYPES {
        for (op, ranks) in [2, 4]
            .map(|ranks| [ReduceOp::Sum, ReduceOp::Mean].map(|op| (op, ranks)))
            .concat()
        {
            let kernel = Kernel::of(data_type, op).expect("floats have these reductions");
            let merge = Merge::new(kernel, data_type.size(), ranks);
            let [first, second, none] = [16 << 10, 512 << 10, 64 << 20]
                .map(|bytes| bytes as f64 / time_merge(merge, bytes, ranks) / 1e9);
            println!("{data_type:5} {op:6} {ranks:5} {first:15.1} {second:8.1} {none:14.1}");
        }
    }
}
