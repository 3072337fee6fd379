//! The simulator's calls over the serial transport, on wires that flip, lose and repeat bytes.

#![no_main]

use rallier_simulator::Scenario;
use rallier_simulator::serial::{MOST_RANKS, Wires};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let scenario = Scenario::from_fuzzer(data, MOST_RANKS);
    if let Err(problem) = Wires::new(500, scenario.conditions.seed).run(&scenario) {
        panic!("{problem}\n{scenario:?}");
    }
});
