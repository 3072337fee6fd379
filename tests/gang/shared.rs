//! Shared buffers: any slice, beside any other kind of buffer, and what becomes of their memory.

#![allow(unsafe_code)]

use crate::messages::bytes;
use crate::support::{Job, ranks};
use rallier::{ErrorKind, Gang, ReduceOp, SharedBuffer, bf16};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;

const BESIDE: u32 = 0xdead_beef;

fn given(rank: usize, index: usize) -> u32 {
    (rank as u32 + 1) * 1_000_003 + index as u32 * 7
}

/// `len` elements that start `skew` into a shared buffer, between others that must not change.
fn placed(skew: usize, len: usize, rank: usize) -> SharedBuffer<u32> {
    let mut buffer = SharedBuffer::zeroed(skew + len + 9).unwrap();
    buffer.fill(BESIDE);
    (0..len).for_each(|index| buffer[skew + index] = given(rank, index));
    buffer
}

pub async fn check_every_operation(gang: &Gang, block: usize, random: &mut fastrand::Rng) {
    let (rank, size, root) = (gang.rank(), gang.size(), block % gang.size());
    let sum = |index| (0..size).map(|rank| given(rank, index)).sum::<u32>();
    for operation in 0..10 {
        let (skew, way) = ([0, 0, 1, 1000][random.usize(..4)], random.usize(..4));
        let len = if [5, 7].contains(&operation) {
            block
        } else {
            block * size
        };
        let (mut buffer, input) = (placed(skew, len, rank), placed(skew, block * size, rank));
        let (mut ordinary, copy) = (buffer.to_vec(), input.to_vec());
        let input = &(if random.bool() { &input[..] } else { &copy })[skew..][..block * size];
        macro_rules! call {
            ($name:ident($($argument:expr),*)) => {
                match way {
                    0 => gang.$name(&mut ordinary[skew..][..len], $($argument),*).await,
                    1 => gang.$name(&mut buffer[skew..][..len], $($argument),*).await,
                    _ => gang.shared().$name(buffer.part(skew..skew + len), $($argument),*).await,
                }
                .unwrap()
            };
        }
        match operation {
            0 => call!(all_reduce(ReduceOp::Sum)),
            1 => call!(broadcast(root)),
            2 => call!(reduce(ReduceOp::Sum, root)),
            3 => call!(all_gather(&input[..block])),
            4 => call!(gather(&input[..block], root)),
            5 => call!(scatter(input, root)),
            6 => call!(all_to_all(input)),
            7 => call!(reduce_scatter(input, ReduceOp::Sum)),
            8 => call!(all_gather_in_place()),
            _ => call!(reduce_scatter_in_place(ReduceOp::Sum)),
        }
        let expected = |index: usize| match operation {
            2 | 4 if rank != root => given(rank, index),
            0 | 2 => sum(index),
            1 => given(root, index),
            3 | 4 => given(index / block, index % block),
            5 => given(root, rank * block + index),
            6 => given(index / block, rank * block + index % block),
            7 => sum(rank * block + index),
            8 => given(index / block, index),
            _ if index / block == rank => sum(index),
            _ => given(rank, index),
        };
        let found = if way == 0 { &ordinary } else { &buffer[..] };
        let expected = [
            vec![BESIDE; skew],
            (0..len).map(expected).collect(),
            vec![BESIDE; 9],
        ];
        assert!(
            found == expected.concat(),
            "operation {operation} on blocks of {block}, way {way}"
        );
    }
}

#[test]
fn every_operation_takes_any_slice_beside_any_other_buffer() {
    for size in [2, 3] {
        ranks(size, async |gang| {
            let mut random = fastrand::Rng::with_seed(gang.rank() as u64);
            for block in [1, 1024, 2048, 3001, 5000, 8192] {
                check_every_operation(gang, block, &mut random).await;
            }
        });
    }
}

#[test]
fn calls_of_several_passes_take_them_too() {
    for size in [2, 3] {
        ranks(size, async |gang| {
            let mut random = fastrand::Rng::with_seed(gang.rank() as u64);
            check_every_operation(gang, 70_001, &mut random).await;
        });
    }
}

#[test]
fn outputs_too_long_for_the_cache_are_whole() {
    const BLOCK: usize = (12 << 20) + 77;
    Job::new(2).backend("shm").run(async |gang| {
        let (rank, inputs) = (gang.rank(), [0, 1].map(|rank| bytes(rank, 2 * BLOCK)));
        let blocks = |at: usize| {
            [0, 1]
                .map(|from| &inputs[from][at * BLOCK..][..BLOCK])
                .concat()
        };
        let mut output = SharedBuffer::zeroed(2 * BLOCK).unwrap();
        for lenders in [2, 1, 0] {
            macro_rules! check {
                ($name:ident($argument:expr), $expected:expr) => {
                    output.copy_from_slice(&inputs[rank]);
                    match rank < lenders {
                        true => gang.shared().$name(&mut output, $argument).await,
                        false => gang.$name(&mut output[..], $argument).await,
                    }
                    .unwrap();
                    assert!(*output == $expected[..], "{} {lenders}", stringify!($name));
                };
            }
            check!(all_gather(&inputs[rank][BLOCK..]), blocks(1));
            check!(all_to_all(&inputs[rank]), blocks(rank));
            check!(broadcast(1), inputs[1]);
        }
    });
}

#[test]
fn sums_run_in_rank_order_and_in_f32_wherever_the_buffers_lie() {
    Job::new(3).backend("shm").run(async |gang| {
        let value =
            |rank: usize, index: usize| bf16::from_f32((rank * 37 + index % 101) as f32 / 7.0);
        let mut ordinary: Vec<_> = (0..40_001).map(|index| value(gang.rank(), index)).collect();
        let mut shared = SharedBuffer::zeroed(ordinary.len()).unwrap();
        shared.copy_from_slice(&ordinary);
        gang.all_reduce(&mut ordinary, ReduceOp::Sum).await.unwrap();
        gang.shared()
            .all_reduce(&mut shared, ReduceOp::Sum)
            .await
            .unwrap();
        let sum = |index| bf16::from_f32((0..3).map(|rank| value(rank, index).to_f32()).sum());
        assert!(ordinary.iter().copied().eq((0..ordinary.len()).map(sum)));
        assert!(ordinary == *shared);
    });
}

#[test]
fn parts_of_one_buffer_are_lent_to_several_gangs_at_once() {
    ranks(2, async |gang| {
        let other = gang.split(Some(0), 0).await.unwrap().unwrap();
        let mut buffer = placed(0, 50_001, gang.rank());
        let (low, high) = buffer.part(..50_001).split_at(20_003);
        let low = gang.shared().all_reduce(low, ReduceOp::Max);
        let high = other.shared().all_reduce(high, ReduceOp::Min);
        smol::future::try_zip(low, high).await.unwrap();
        let expected = (0..50_001).map(|index| given(usize::from(index < 20_003), index));
        assert!(buffer[..50_001].iter().copied().eq(expected));
    });
}

#[test]
fn long_messages_and_started_calls_take_them_too() {
    ranks(2, async |gang| {
        let (rank, peer) = (gang.rank(), 1 - gang.rank());
        for (skew, len) in [
            (0, 1 << 14),
            (0, 1 << 14),
            (0, 20_001),
            (3, 20_001),
            (5, 2_500_000),
        ] {
            let (sent, mut received) = (placed(skew, len, rank), vec![BESIDE; len + 1]);
            let sending = gang.send(&sent[skew..][..len], peer, 0);
            smol::future::try_zip(sending, gang.recv(&mut received, peer, 0))
                .await
                .unwrap();
            assert!(
                received
                    .into_iter()
                    .eq((0..len).map(|index| given(peer, index)).chain([BESIDE]))
            );
        }
        if gang.backend(peer).unwrap().contains("shm") {
            assert_eq!(memory_of_buffers().len(), 2, "the peer's are mapped");
        }
        let greatest = gang
            .start_all_reduce(placed(0, 50_000, rank), ReduceOp::Max)
            .await;
        assert!(greatest.unwrap()[..] == placed(0, 50_000, 1)[..]);
    });
}

/// The bytes of memory behind this process's shared buffers and those of its peers.
pub fn memory_of_buffers() -> Vec<u64> {
    let files = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let name = |file: &_| {
        std::fs::read_link(file)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let buffers = files.filter(|file| name(file).contains("rallier-buffers"));
    buffers
        .map(|file| file.metadata().unwrap().blocks() * 512)
        .collect()
}

#[test]
fn many_buffers_take_one_descriptor_and_their_memory_goes_back() {
    Job::new(2).backend("shm").run(async |gang| {
        let (current, maximum) = (Some(1024), Some(1024));
        setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
        let make = |_| SharedBuffer::<u64>::zeroed(1024).unwrap();
        let mut buffers: Vec<_> = (0..10_000).map(make).collect();
        for buffer in buffers.iter_mut().step_by(10) {
            buffer[1000] = 1;
            gang.shared()
                .all_reduce(&mut *buffer, ReduceOp::Sum)
                .await
                .unwrap();
            assert_eq!(buffer[1000], 2);
        }
        let memory = memory_of_buffers();
        assert!(
            memory.len() == 2 && memory.iter().all(|&bytes| bytes >= 81_920_000),
            "{memory:?}"
        );
        gang.barrier().await.unwrap();
        drop(buffers);
        gang.barrier().await.unwrap();
        assert_eq!(memory_of_buffers(), [0, 0]);
    });
}

/// A size from `/proc/self/status`, in MiB.
fn status(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}

#[test]
fn a_buffer_for_each_step_takes_no_more_file_or_addresses_than_one() {
    Job::new(2).backend("shm").run(async |gang| {
        let (current, maximum) = (Some(32 << 20), Some(32 << 20));
        setrlimit(Resource::Fsize, Rlimit { current, maximum }).unwrap();
        for step in 0..40 {
            let mut buffer = SharedBuffer::<u8>::zeroed((4 << 20) - 5000 * step).unwrap();
            assert!(buffer.iter().step_by(4096).all(|&byte| byte == 0));
            buffer.fill(1);
            let call = gang.shared().all_reduce(&mut buffer, ReduceOp::Sum);
            call.await.unwrap();
            assert!(buffer.iter().step_by(4096).all(|&byte| byte == 2));
        }
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.matches("rallier-buffers").count(), 1);
    });
}

#[test]
fn a_late_reader_does_not_bring_a_freed_buffer_back() {
    const LEN: usize = 8 << 20;
    Job::new(2).backend("shm").run_owned(async |job| {
        let gang = job.split(Some(0), 0).await.unwrap().unwrap();
        let mut buffer = SharedBuffer::<u8>::zeroed(LEN).unwrap();
        gang.broadcast(&mut buffer, 0).await.unwrap();
        job.barrier().await.unwrap();
        let mut call = gang.broadcast(&mut buffer, 0);
        if job.rank() == 0 {
            job.barrier().await.unwrap();
            assert!(smol::future::poll_once(&mut call).await.is_none());
            drop(call);
            drop(buffer);
            job.barrier().await.unwrap();
            job.barrier().await.unwrap();
            assert!(memory_of_buffers()[0] <= 64 << 10);
        } else {
            assert!(smol::future::poll_once(&mut call).await.is_none());
            job.barrier().await.unwrap();
            job.barrier().await.unwrap();
            call.await.unwrap_err();
            job.barrier().await.unwrap();
        }
    });
}

#[test]
fn a_parent_drops_the_copy_that_it_made_for_a_child() {
    Job::new(1).backend("shm").run_main(|| {
        let mut buffer = SharedBuffer::<u8>::zeroed(32 << 20).unwrap();
        buffer.fill(1);
        let before = status("RssAnon");
        // SAFETY: the child only ends.
        unsafe {
            if libc::fork() == 0 {
                libc::_exit(0);
            }
        }
        // The job's time limit ends this.
        while status("RssAnon") > before + 8 {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
}

#[test]
fn too_large_a_buffer_is_an_error() {
    for len in [1 << 42, usize::MAX] {
        let error = SharedBuffer::<f32>::zeroed(len).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.message().contains("memory"), "{error}");
    }
}

#[test]
fn a_forked_child_has_a_copy_of_its_own() {
    Job::new(1).backend("shm").run_main(|| {
        let mut buffer = SharedBuffer::<u8>::zeroed(100_000).unwrap();
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let children = [1, 2].map(|value| {
            buffer[50_000..].fill(value);
            // SAFETY: the child uses no lock but the allocator's, and ends with `_exit`.
            let child = unsafe { libc::fork() };
            if child == 0 {
                reader.read_exact(&mut [0]).unwrap();
                let is_kept = buffer[..] == [[0; 50_000], [value; 50_000]].concat();
                buffer.fill(7);
                SharedBuffer::<u8>::zeroed(100_000).unwrap().fill(8);
                // SAFETY: it only ends the process.
                unsafe { libc::_exit((!is_kept).into()) };
            }
            child
        });
        buffer.fill(3);
        let later = SharedBuffer::<u8>::zeroed(100_000).unwrap();
        writer.write_all(&[0; 2]).unwrap();
        for child in children {
            let mut status = 1;
            // SAFETY: the pointer is that of a local.
            let ended = unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!((ended, status), (child, 0));
        }
        assert!(buffer[..] == [3; 100_000] && later[..] == [0; 100_000]);
    });
}
