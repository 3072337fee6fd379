#![no_main]

use rallier_simulator::Scenario;
use std::time::Duration;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let scenario = Scenario::from_fuzzer(data, 4);
    let transports = tested_transport::connect(scenario.cluster.size);
    if let Err(problem) = scenario.run_over(transports, Duration::ZERO) {
        panic!("{problem}\n{scenario:?}");
    }
});
