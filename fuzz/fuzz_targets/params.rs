//! The parameter server: its checkpoint and request decoders, and its ledger under any schedule.
#![no_main]

use rallier::fuzzing;

/// Random bytes would never get past a checkpoint's header.
const CHECKPOINT: &[u8] = include_bytes!("../../tests/params/checkpoint-1.safetensors");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzzing::params_request(bytes);
    fuzzing::params_schedule(bytes);
    fuzzing::params_checkpoint(bytes);

    let mut damaged = CHECKPOINT.to_vec();
    for &[low, high, byte] in bytes.as_chunks().0.iter().take(4) {
        damaged[usize::from(u16::from_le_bytes([low, high])) % CHECKPOINT.len()] = byte;
    }
    let accepted = fuzzing::params_checkpoint(&damaged);
    assert_eq!(accepted, damaged == CHECKPOINT);
});
