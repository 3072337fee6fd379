use super::*;
use crate::{Element, LinkError, bf16, f16};
use core::cell::{Cell, RefCell};
use core::task::Waker;
use std::collections::VecDeque;
use std::{format, vec};

const CODES: [Compression; 2] = [Compression::Bf16, Compression::Int8];
const LAYOUTS: [&[u32]; 5] = [
    &[0, 1],
    &[0, 1, 2, 3],
    &[0, 1, 1, 0],
    &[0, 1, 0, 2, 0, 1],
    &[0, 0, 0, 1, 2, 2, 3],
];

fn cases() -> impl Iterator<Item = (&'static [u32], Compression)> {
    (LAYOUTS.into_iter()).flat_map(|hosts| CODES.map(|code| (hosts, code)))
}

/// Streams that hold only `room` bytes each.
struct Network {
    hosts: &'static [u32],
    room: usize,
    streams: RefCell<Vec<VecDeque<u8>>>,
    /// The bytes that were sent or received, and those that were sent between hosts.
    moved: Cell<usize>,
    crossed: Cell<usize>,
}

struct End<'a>(&'a Network, usize);

impl Transport for End<'_> {
    fn rank(&self) -> usize {
        self.1
    }

    fn size(&self) -> usize {
        self.0.hosts.len()
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let stream = &mut self.0.streams.borrow_mut()[self.1 * self.size() + peer];
        let part = if head.is_empty() { body } else { head };
        let count = part.len().min(self.0.room - stream.len());
        stream.extend(&part[..count]);
        self.0.moved.update(|moved| moved + count);
        if self.0.hosts[self.1] != self.0.hosts[peer] {
            self.0.crossed.update(|crossed| crossed + count);
        }
        Ok(count)
    }

    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        let stream = &mut self.0.streams.borrow_mut()[peer * self.size() + self.1];
        let count = std::io::Read::read(stream, into).unwrap();
        self.0.moved.update(|moved| moved + count);
        Ok(count)
    }

    fn peek(&mut self, _: usize, _: usize) -> Result<&[u8], LinkError> {
        unreachable!("a compressed call receives into its own buffers")
    }

    fn consume(&mut self, _: usize, _: usize) {}

    fn poll_wait(&mut self, _: &mut Context<'_>, _: Interest) -> Poll<Result<(), LinkError>> {
        Poll::Pending
    }
}

/// Runs one call for each rank, in many passes. Returns the bytes that crossed between hosts.
fn run(code: Compression, hosts: &'static [u32], room: usize, mut calls: Vec<Call<'_>>) -> usize {
    let network = Network {
        hosts,
        room,
        streams: vec![VecDeque::new(); hosts.len().pow(2)].into(),
        moved: Cell::new(0),
        crossed: Cell::new(0),
    };
    let mut ranks = Vec::from_iter(calls.iter_mut().enumerate().map(|(rank, call)| {
        let mut compressor = Compressor::new(code, hosts, LinkCost::new(1.0, 1.0, 1.0)).unwrap();
        let mut driver = Driver::new(End(&network, rank), [0; 16]);
        compressor.slice = LEAST_SLICE;
        assert!(compressor.takes(call));
        compressor.start(&mut driver, call).unwrap();
        (compressor, driver, call)
    }));
    let (cx, mut still) = (&mut Context::from_waker(Waker::noop()), 0);
    while !ranks.is_empty() {
        let before = network.moved.get();
        ranks.retain_mut(|(compressor, driver, call)| {
            let outcome = compressor.poll(driver, cx, call).map(Result::unwrap);
            assert_eq!(compressor.is_running(), outcome.is_pending());
            outcome.is_pending()
        });
        still = if network.moved.get() == before {
            still + 1
        } else {
            0
        };
        assert!(still < 3, "{hosts:?} is deadlocked");
    }
    assert!(network.streams.borrow().iter().all(VecDeque::is_empty));
    network.crossed.get()
}

/// Student's t with two degrees of freedom, whose variance is infinite.
fn heavy_tailed(rank: usize, count: usize) -> Vec<f32> {
    let value = |at: usize| {
        let u = (f64::from(crate::fingerprint::mix(rank as u32, at as u64)) + 0.5) / 2f64.powi(32);
        ((2.0 * u - 1.0) / (2.0 * u * (1.0 - u)).sqrt()) as f32
    };
    (0..count).map(value).collect()
}

fn inputs(hosts: &[u32], count: usize) -> (Vec<Vec<f32>>, Vec<f32>) {
    let inputs = Vec::from_iter((0..hosts.len()).map(|rank| heavy_tailed(rank, count)));
    let sum = (0..count)
        .map(|at| inputs.iter().map(|each| each[at]).sum())
        .collect();
    (inputs, sum)
}

#[track_caller]
fn assert_near(code: Compression, got: &[f32], exact: &[f32], divisor: usize) {
    assert_eq!(got.len(), exact.len());
    let (mut error, mut norm) = (0.0, 0.0);
    for (&got, &exact) in got.iter().zip(exact) {
        let exact = f64::from(exact) / divisor as f64;
        (error, norm) = (
            error + (f64::from(got) - exact).powi(2),
            norm + exact * exact,
        );
    }
    let most: f64 = if code == Compression::Bf16 {
        0.005
    } else {
        0.03
    };
    assert!(
        error <= norm * most * most,
        "{code}: {}",
        (error / norm).sqrt()
    );
}

fn all_reduce<T: Element>(
    code: Compression,
    hosts: &'static [u32],
    buffers: &mut [Vec<T>],
    op: ReduceOp,
) -> usize {
    let calls = buffers.iter_mut().map(|each| Call::all_reduce(each, op));
    let crossed = run(code, hosts, 29, calls.collect());
    let bits = |buffer: &Vec<T>| bytemuck::cast_slice::<T, u8>(buffer).to_vec();
    assert!(buffers.iter().all(|each| bits(each) == bits(&buffers[0])));
    crossed
}

#[test]
fn every_rank_gets_the_same_bits_near_the_sum_and_few_bytes_cross() {
    for (hosts, code) in cases() {
        for (op, divisor) in [(ReduceOp::Sum, 1), (ReduceOp::Mean, hosts.len())] {
            let count = 30_011;
            let (mut buffers, sum) = inputs(hosts, count);
            let crossed = all_reduce(code, hosts, &mut buffers, op);
            assert_near(code, &buffers[0], &sum, divisor);
            let least = 2 * *hosts.iter().max().unwrap() as usize * code.coded_bytes(count);
            assert!((least..least * 105 / 100).contains(&crossed), "{hosts:?}");
        }
    }
}

#[test]
fn a_reduce_or_a_reduce_scatter_changes_only_its_output() {
    for (hosts, code) in cases() {
        let (size, block, op) = (hosts.len(), 9001, ReduceOp::Sum);
        let (given, sum) = inputs(hosts, size * block);

        let (mut buffers, root) = (given.clone(), size - 1);
        let calls = buffers.iter_mut().map(|each| Call::reduce(each, op, root));
        run(code, hosts, 100, calls.collect());
        assert_near(code, &buffers[root], &sum, 1);
        assert!(buffers[..root] == given[..root]);

        let mut buffers = given.clone();
        let calls = buffers
            .iter_mut()
            .map(|each| Call::reduce_scatter_in_place(each, op));
        run(code, hosts, 100, calls.collect());
        for (rank, buffer) in buffers.iter_mut().enumerate() {
            let own = rank * block..(rank + 1) * block;
            assert_near(code, &buffer[own.clone()], &sum[own.clone()], 1);
            buffer[own.clone()].copy_from_slice(&given[rank][own]);
        }
        assert!(buffers == given);

        let mut counts = vec![block; size];
        (counts[0], counts[1]) = (0, 2 * block);
        let mut outputs = Vec::from_iter(counts.iter().map(|&count| vec![0.0; count]));
        let pairs = outputs.iter_mut().zip(&given);
        let calls =
            pairs.map(|(output, input)| Call::reduce_scatter_uneven(output, input, &counts, op));
        run(code, hosts, 1 << 20, calls.collect());
        assert_near(code, &outputs.concat(), &sum, 1);
    }
}

#[test]
fn a_nan_or_an_infinity_shows_in_its_own_place_alone() {
    for (hosts, code) in cases() {
        let (mut buffers, mut sum) = inputs(hosts, 20_000);
        let signalling = f32::from_bits(0x7f80_0001);
        (buffers[0][5], buffers[1][19_999]) = (f32::NAN, signalling);
        (buffers[1][6], buffers[0][15_000]) = (f32::INFINITY, f32::NEG_INFINITY);
        (buffers[0][7], buffers[1][7]) = (f32::INFINITY, f32::NEG_INFINITY);
        (buffers[0][1024], buffers[1][1024]) = (3e38, 3e38);
        all_reduce(code, hosts, &mut buffers, ReduceOp::Sum);
        let shown = [5, 19_999, 6, 15_000, 7, 1024].map(|at| {
            sum[at] = 0.0;
            core::mem::take(&mut buffers[0][at])
        });
        assert_eq!(format!("{shown:?}"), "[NaN, NaN, inf, -inf, NaN, inf]");
        // Beside so large a value, the others of its block are lost.
        assert!(buffers[0].iter().all(|value| value.is_finite()));
        assert_near(code, &buffers[0][..64], &sum[..64], 1);
        assert_near(code, &buffers[0][1100..], &sum[1100..], 1);
    }
}

#[test]
fn a_mean_of_the_largest_or_the_smallest_values_is_that_value() {
    for (hosts, code) in cases() {
        for value in [f32::MAX, f32::MIN, 1e-33, 0.0] {
            let mut buffers = vec![vec![value; 16_384]; hosts.len()];
            all_reduce(code, hosts, &mut buffers, ReduceOp::Mean);
            let is_near = |got: &f32| (got - value).abs() <= value.abs() / 100.0;
            assert!(buffers[0].iter().all(is_near), "{code} {hosts:?} {value}");
        }
    }
}

#[test]
fn halves_are_summed_in_f32() {
    let (hosts, code) = (LAYOUTS[3], Compression::Int8);
    let (given, sum) = inputs(hosts, 40_000);
    let narrow = |each: &Vec<f32>| each.iter().copied().map(bf16::from_f32).collect();
    let mut buffers: Vec<Vec<_>> = given.iter().map(narrow).collect();
    all_reduce(code, hosts, &mut buffers, ReduceOp::Sum);
    assert_near(
        code,
        &Vec::from_iter(buffers[0].iter().map(|each| each.to_f32())),
        &sum,
        1,
    );
    let mut buffers = vec![vec![f16::MAX; 40_000]; hosts.len()];
    all_reduce(code, hosts, &mut buffers, ReduceOp::Mean);
    assert!(buffers[0].iter().all(|&mean| mean == f16::MAX));
}

#[test]
fn other_calls_are_left_alone() {
    let (far, sum) = (LinkCost::new(1.0, 1.0, 1.0), ReduceOp::Sum);
    assert!(Compressor::new(Compression::Int8, &[0, 0], far).is_none());
    assert!(Compressor::new(Compression::None, &[0, 1], far).is_none());
    let compressor = Compressor::new(Compression::Bf16, &[0, 1], far).unwrap();
    let floats = &mut vec![0f32; LEAST_BYTES / 4];
    assert!(compressor.takes(&Call::all_reduce(floats, sum)));
    assert!(!compressor.takes(&Call::all_reduce(&mut floats[1..], sum)));
    assert!(!compressor.takes(&Call::all_reduce(floats, ReduceOp::Max)));
    assert!(!compressor.takes(&Call::all_reduce(floats, sum).algorithm(crate::Algorithm::Ring)));
    assert!(!compressor.takes(&Call::all_reduce(floats, sum).reproducible(true)));
    assert!(!compressor.takes(&Call::all_reduce(floats, sum).uncompressed(true)));
    assert!(!compressor.takes(&Call::all_reduce(floats, sum).element_type("complex64")));
    assert!(!compressor.takes(&Call::broadcast(floats, 0)));
    assert!(!compressor.takes(&Call::all_reduce(&mut vec![0i32; LEAST_BYTES], sum)));
    assert!(!compressor.takes(&Call::all_reduce(&mut vec![0f64; LEAST_BYTES], sum)));
    assert!(!compressor.takes(&Call::all_reduce(&mut vec![f16::ZERO; LEAST_BYTES], sum)));
}
