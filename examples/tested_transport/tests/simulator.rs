use rallier_simulator::Scenario;
use std::time::Duration;

#[test]
fn every_call_is_right_or_fails_for_a_reason() {
    for seed in 0..200 {
        let scenario = Scenario::from_seed_on(seed, 4);
        let transports = tested_transport::connect(scenario.cluster.size);
        if let Err(problem) = scenario.run_over(transports, Duration::ZERO) {
            panic!("seed {seed}: {problem}");
        }
    }
}
