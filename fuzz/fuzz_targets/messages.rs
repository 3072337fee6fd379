//! What a peer can send on a message link.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| rallier::fuzzing::message_frames(data));
