//! Prints each reduction kernel's speed, in GB/s of one operand, in cache and out of it.
//!
//! `cargo bench -p rallier-core --bench kernels`

use std::hint::black_box;
use std::time::Instant;

use rallier_core::testing::{Kernel, Scale};
use rallier_core::{DataType, ReduceOp};

/// The best of many short runs, in seconds a call.
fn time(kernel: Kernel, bytes: usize, ranks: u32) -> f64 {
    // 0x3c3c… is an ordinary number in every float type, and subnormals would slow the loop.
    let (mut into, own, incoming) = (vec![0; bytes], vec![0x3c; bytes], vec![0x3c; bytes]);
    let scale = Scale {
        own: ranks.next_power_of_two().ilog2() as u8 - 1,
        incoming: 0,
        result: ranks.next_power_of_two().ilog2() as u8,
        mean_of: ranks,
    };
    let calls = (1usize << 16).div_ceil(bytes.max(64));
    let run = |_| {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(kernel).combine(black_box(&mut into), Some(&own), &incoming, scale);
        }
        start.elapsed().as_secs_f64() / calls as f64
    };
    let runs = ((256 << 20) / bytes).min(2000);
    (0..runs).map(run).fold(f64::MAX, f64::min)
}

fn main() {
    println!("type  op     ranks  2 elements (ns)  64 KiB (GB/s)  32 MiB (GB/s)");
    for data_type in [DataType::F32, DataType::F16, DataType::Bf16, DataType::F64] {
        for (op, ranks) in [
            (ReduceOp::Sum, 2),
            (ReduceOp::Max, 2),
            (ReduceOp::Mean, 2),
            (ReduceOp::Mean, 3),
        ] {
            let kernel = Kernel::of(data_type, op).expect("floats have these reductions");
            let latency = time(kernel, 2 * data_type.size(), ranks) * 1e9;
            let [cached, uncached] =
                [64 << 10, 32 << 20].map(|bytes| bytes as f64 / time(kernel, bytes, ranks) / 1e9);
            println!("{data_type:5} {op:6} {ranks:5} {latency:16.1} {cached:14.1} {uncached:14.1}");
        }
    }
}
