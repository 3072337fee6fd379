//! Any operation, algorithm, type, length and rank count against the plain reference, on
//! simulated links or a simulated segment, with and without faults and mismatches.

#![no_main]

use rallier_simulator::{Scenario, Trouble};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&kind, data)) = data.split_first() else {
        return;
    };
    let trouble = Trouble::from(kind);
    if kind & 4 != 0 {
        let scenario = rallier_simulator::segment::Scenario::from_bytes(data, trouble);
        return assert_eq!(scenario.simulate(), Ok(()), "{scenario:?}");
    }
    let scenario = Scenario::from_bytes(data, trouble, 20);
    if let Err(problem) = scenario.simulate() {
        panic!("{problem}\n{scenario:?}");
    }
});
