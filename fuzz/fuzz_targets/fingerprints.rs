//! A driver whose peer sends any bytes. It goes on only behind the very header that it expects,
//! and the text of any other can be shown.

#![no_main]

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use rallier_core::fingerprint::{Fingerprint, HEADER_BYTES};
use rallier_core::memory::{MemoryNetwork, raw::NoopRawMutex};
use rallier_core::{Call, Collective, Driver, Error, ReduceOp, Transport, bf16};

/// How rank 0 of two ends an all_reduce of three elements, when rank 1 has sent `bytes`.
fn reduce_with(bytes: &[u8], op: ReduceOp) -> Poll<Result<(), Error>> {
    let mut storage = [0; 1024];
    let network = MemoryNetwork::<NoopRawMutex>::new(2, &mut storage).unwrap();
    let mut peer = network.transport(1).unwrap();
    peer.try_send(0, bytes, &[]).unwrap();
    let (mut driver, mut values) = (
        Driver::new(network.transport(0).unwrap(), [0; 64]),
        [bf16::ONE; 3],
    );
    let call =
        Call::all_reduce(&mut values, op).algorithm(rallier_core::Algorithm::RecursiveDoubling);
    pin!(driver.run(call)).poll(&mut Context::from_waker(Waker::noop()))
}

libfuzzer_sys::fuzz_target!(|input: (u8, [u8; HEADER_BYTES], &[u8])| {
    let (op, changes, payload) = input;
    let op = ReduceOp::ALL[usize::from(op % 5)];
    let Poll::Ready(Err(Error::Mismatch(probe))) = reduce_with(&[0; HEADER_BYTES], op) else {
        panic!("a header of zeros passes");
    };
    let expected = probe.fingerprints().0.encode(6);
    let header: [u8; HEADER_BYTES] = std::array::from_fn(|index| expected[index] ^ changes[index]);
    match reduce_with(&[&header, payload].concat(), op) {
        Poll::Ready(Err(Error::Mismatch(mismatch))) => {
            assert_ne!(header, expected);
            assert_eq!(mismatch.fingerprints().1, Fingerprint::decode(header));
            assert!(mismatch.to_string().contains("rank 1"));
        }
        Poll::Ready(outcome) => {
            assert!(outcome.is_ok() && header == expected && payload.len() >= 6)
        }
        Poll::Pending => assert!(header == expected && payload.len() < 6),
    }
});
