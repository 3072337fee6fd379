//! Several hosts with several ranks on each. The network tier makes the hosts.

use crate::shared::{check_every_operation, memory_of_buffers};
use crate::support::Job;
use rallier::{Compression, Gang, GangOptions, ReduceOp, SharedBuffer};

const BESIDE: f32 = -7.25;
/// Enough for several passes of a compressed call.
const BLOCK: usize = 60_001;

/// A whole number, so that a sum which is not compressed is exact in any order.
fn given(rank: usize, index: usize) -> f32 {
    ((rank * 1009 + index * 7) % 4099) as f32
}

/// Checks the float sums, with a relative error between `errors`, wherever each rank's buffer lies.
async fn check_sums(gang: &Gang, errors: (f32, f32), random: &mut fastrand::Rng) {
    let (rank, size, op) = (gang.rank(), gang.size(), ReduceOp::Sum);
    let (len, root) = (BLOCK * size, size - 1);
    let own = Vec::from_iter((0..len).map(|index| given(rank, index)));
    let sum = |index| (0..size).map(|rank| given(rank, index)).sum();
    let sums: Vec<f32> = (0..len).map(sum).collect();
    for operation in 0..3 {
        let (skew, is_lent) = ([0, 1, 1000][random.usize(..3)], random.bool());
        let mut ordinary = own.clone();
        let mut shared = SharedBuffer::zeroed(skew + len + 9).unwrap();
        let place = skew..skew + len;
        shared.fill(BESIDE);
        shared[place.clone()].copy_from_slice(&own);
        macro_rules! call {
            ($name:ident($($argument:expr),*)) => {{
                gang.$name(&mut ordinary, $($argument),*).await.unwrap();
                match is_lent {
                    true => gang.shared().$name(shared.part(place.clone()), $($argument),*).await,
                    false => gang.$name(&mut shared[place.clone()], $($argument),*).await,
                }
                .unwrap()
            }};
        }
        let summed = match operation {
            0 => {
                call!(all_reduce(op));
                let mut first = ordinary.clone();
                gang.broadcast(&mut first, 0).await.unwrap();
                assert!(first == ordinary, "the ranks got different bits");
                0..len
            }
            1 => {
                call!(reduce(op, root));
                0..if rank == root { len } else { 0 }
            }
            _ => {
                call!(reduce_scatter_in_place(op));
                rank * BLOCK..(rank + 1) * BLOCK
            }
        };
        assert!(shared[place.clone()] == ordinary, "operation {operation}");
        let mut beside = shared[..skew].iter().chain(&shared[place.end..]);
        assert!(beside.all(|&value| value == BESIDE));
        let (mut error, mut norm) = (0.0, 0.0);
        for index in summed.clone() {
            error += (ordinary[index] - sums[index]).powi(2);
            norm += sums[index].powi(2);
        }
        let allowed = errors.0.powi(2) * norm..=errors.1.powi(2) * norm;
        assert!(allowed.contains(&error), "{error} of {norm}");
        ordinary[summed.clone()].copy_from_slice(&own[summed]);
        assert!(ordinary == own, "operation {operation} changed more");
    }
}

#[test]
#[ignore = "needs the emulated hosts a, b and c"]
fn shared_buffers_work_with_and_without_compression_and_encryption() {
    for (hosts, encrypt) in [("a b b a b", 1), ("a a b b c c", 0)] {
        let job = Job::on_hosts(hosts).env("RALLIER_ENCRYPT", encrypt);
        job.run(async |gang| {
            let everybody = Vec::from_iter(0..gang.size());
            let mut random = fastrand::Rng::with_seed(gang.rank() as u64);
            for (compression, errors, block) in [
                (Compression::None, (0.0, 0.0), 30_001),
                (Compression::Bf16, (0.0005, 0.005), 1),
                (Compression::Int8, (0.0005, 0.03), 5000),
            ] {
                let options = GangOptions::new().compression(compression);
                let child = gang.create_gang_with(&everybody, options).await;
                let child = child.unwrap().unwrap();
                check_sums(&child, errors, &mut random).await;
                check_every_operation(&child, block, &mut random).await;
                if compression == Compression::None {
                    assert!(memory_of_buffers().len() > 1, "no neighbour's are mapped");
                }
                child.close().await.unwrap();
            }
        });
    }
}
