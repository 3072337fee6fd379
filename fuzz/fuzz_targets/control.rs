//! What a peer can send at the rendezvous and on a control connection.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| rallier::fuzzing::control_frames(data));
