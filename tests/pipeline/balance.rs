//! Automatic cuts with stages of unequal speed, memory limits and a bandwidth.

use crate::graphs::{graph, random_graph, seeded};
use crate::properties::every_plan;
use crate::refused;
use proptest::prelude::*;
use rallier::pipeline::{Balance, Graph, Plan, SplitOptions, split};

/// The time of the slowest stage, where a byte takes `per_byte` at both ends.
fn time(plan: &Plan, speeds: &[f64], per_byte: f64) -> f64 {
    let times = plan
        .stages
        .iter()
        .zip(speeds)
        .enumerate()
        .map(|(number, (stage, speed))| {
            let edges = plan
                .edges
                .iter()
                .filter(|e| [e.from, e.to].contains(&number));
            stage.compute as f64 / speed + edges.map(|e| e.bytes as f64 * per_byte).sum::<f64>()
        });
    times.fold(0.0, f64::max)
}

fn in_microseconds(mut whole: Graph) -> Graph {
    whole.nodes.iter_mut().for_each(|node| node.compute *= 1000);
    whole
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn unequal_stages_finish_as_early_as_any_cuts_allow(
        whole in random_graph(8..9).prop_map(in_microseconds),
        speeds in prop::collection::vec(prop::sample::select(&[0.125, 1.0, 2.0, 8.0][..]), 2..5),
    ) {
        let options = SplitOptions::stages(speeds.len()).speeds(speeds.clone());
        let best = every_plan(&whole, speeds.len()).map(|plan| time(&plan, &speeds, 0.0)).fold(f64::MAX, f64::min);
        prop_assert_eq!(time(&split(&whole, &options).unwrap().plan, &speeds, 0.0), best);
    }

    #[test]
    fn two_stages_trade_balance_for_traffic_as_well_as_any_cut(
        whole in random_graph(8..9).prop_map(in_microseconds),
        per_byte in prop::sample::select(&[100u64, 1000, 10_000][..]),
    ) {
        let time = |plan: Plan| time(&plan, &[1.0; 2], per_byte as f64);
        let options = SplitOptions::stages(2).bandwidth(1_000_000_000 / per_byte);
        let best = every_plan(&whole, 2).map(time).fold(f64::MAX, f64::min);
        prop_assert_eq!(time(split(&whole, &options).unwrap().plan), best);
    }
}

#[test]
fn a_memory_limit_counts_weights_results_and_live_values() {
    let mut whole = graph(&["a = x w0", "b = a w1", "d = b w2", "e = d w3"]);
    whole
        .parameters
        .iter_mut()
        .for_each(|weight| weight.value.bytes = 100);
    let nodes = |limits: &[u64]| {
        let plan = split(
            &whole,
            &SplitOptions::stages(2).memory_limits(limits.to_vec()),
        )?
        .plan;
        Ok(plan.stages[0].nodes.concat())
    };
    // Each value takes 8 bytes. Two are alive at once, beside the result.
    assert_eq!(nodes(&[224]).unwrap(), "ab");
    assert_eq!(nodes(&[215, 324]).unwrap(), "a");
    assert_eq!(nodes(&[316, 116]).unwrap(), "abd");
    refused(
        nodes(&[223]),
        &[
            "no cuts keep 2 stages",
            "the weights take 400 B",
            "alone needs 116 B",
        ],
    );
    refused(
        split(&whole, &SplitOptions::stages(1).memory_limits([400])),
        &["no cuts keep 1 stages"],
    );
}

#[test]
fn options_that_cannot_be_honoured_are_refused() {
    let two = || SplitOptions::stages(2);
    for (options, words) in [
        (two().speeds([1.0]), "1 speeds were given for 2 stages"),
        (two().speeds([1.0, f64::NAN]), "a speed of NaN"),
        (two().speeds([0.0, 1.0]), "a speed of 0"),
        (two().memory_limits([1, 2, 3]), "3 memory limits"),
        (two().bandwidth(0), "at least 1 byte"),
        (two().memory_limits([1]).label("b", 1), "give no labels"),
        (
            two().bandwidth(1).balance(Balance::ParameterBytes),
            "balance its compute",
        ),
    ] {
        refused(split(&graph(&["a = x", "b = a"]), &options), &[words]);
    }
}
