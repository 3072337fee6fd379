//! The split, on random graphs and on large ones.

use crate::graphs::{
    Numbers, assert_close, backward, forward, givens, graph, random_graph, seeded,
};
use proptest::prelude::*;
use rallier::pipeline::{Balance, Graph, Plan, Seed, Split, SplitOptions, split};

/// Runs the stages apart, with nothing between them but what the plan lists.
fn assert_stages_equal_the_whole(whole: &Graph, Split { plan, stages, .. }: &Split) {
    let given = givens(whole, 0.3);
    let expected = forward(whole, &given);
    let loss = whole.loss.clone().unwrap();
    let expected_gradients = backward(whole, &expected, [(loss, 1.0)].into());

    let mut values: Vec<Numbers> = Vec::new();
    for (number, stage) in stages.iter().enumerate() {
        let mut offered = given.clone();
        for edge in plan.edges.iter().filter(|edge| edge.to == number) {
            assert!(stages[edge.from].outputs.contains(&edge.value));
            offered.insert(edge.value.clone(), values[edge.from][&edge.value]);
        }
        values.push(forward(stage, &offered));
    }
    for name in whole.outputs.iter().chain(&whole.loss) {
        let stage = plan
            .stages
            .iter()
            .rposition(|stage| stage.outputs.contains(name))
            .unwrap();
        assert_eq!(values[stage][name], expected[name]);
    }

    let mut gradients = vec![Numbers::new(); stages.len()];
    for (number, stage) in stages.iter().enumerate().rev() {
        let returned = |name: &String| {
            let edges = plan
                .edges
                .iter()
                .filter(|edge| edge.gradient && edge.value == *name);
            edges.filter_map(|edge| gradients[edge.to].get(name)).sum()
        };
        let seeds = plan.stages[number].seeds.iter().map(|seed| match seed {
            Seed::Loss(name) if number + 1 == stages.len() => (name.clone(), 1.0),
            Seed::Received(name) => (name.clone(), returned(name)),
            other => panic!("stage {number} starts from {other:?}"),
        });
        gradients[number] = backward(stage, &values[number], seeds.collect());
    }
    for name in whole
        .parameters
        .iter()
        .filter(|p| p.trainable)
        .map(|p| &p.value.name)
    {
        let owner = plan
            .stages
            .iter()
            .position(|stage| stage.parameters.contains(name));
        let shared = plan.shared.iter().find(|shared| shared.name == *name);
        assert!(shared.is_none_or(|shared| Some(shared.owner) == owner));
        let users = owner
            .iter()
            .chain(shared.into_iter().flat_map(|shared| &shared.borrowers));
        let sum = users.filter_map(|&stage| gradients[stage].get(name)).sum();
        assert_close(Some(&sum), expected_gradients.get(name));
    }
}

/// Stage `s` begins at node `cuts[s - 1]` of a random graph's chain.
fn cut_at(cuts: &[usize], length: usize) -> SplitOptions {
    (0..length).fold(SplitOptions::stages(cuts.len() + 1), |options, node| {
        options.label(
            format!("n{node}."),
            cuts.partition_point(|&cut| cut <= node),
        )
    })
}

/// Every way to cut a random graph of 8 nodes into `stages`.
pub fn every_plan(whole: &Graph, stages: usize) -> impl Iterator<Item = Plan> {
    let choices = (0..128u8).filter(move |gaps| gaps.count_ones() as usize == stages - 1);
    choices.map(|gaps| {
        let cuts: Vec<_> = (1..8).filter(|node| gaps >> (node - 1) & 1 == 1).collect();
        split(whole, &cut_at(&cuts, 8)).unwrap().plan
    })
}

fn score(plan: &Plan, balance: Balance) -> (u64, u64) {
    let loads = plan.stages.iter().map(|stage| match balance {
        Balance::Compute => stage.compute,
        _ => stage.parameter_bytes,
    });
    (
        loads.max().unwrap(),
        plan.edges.iter().map(|edge| edge.bytes).sum(),
    )
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn automatic_stages_give_the_outputs_and_gradients(whole in random_graph(6..25), stages in 1..7usize) {
        assert_stages_equal_the_whole(&whole, &split(&whole, &SplitOptions::stages(stages)).unwrap());
    }

    #[test]
    fn labelled_stages_give_the_outputs_and_gradients(
        mut whole in random_graph(12..25),
        cuts in prop::collection::btree_set(1..12usize, 1..5),
        early_loss: bool,
    ) {
        if early_loss {
            whole.outputs.extend(whole.loss.replace("n5.".into()));
        }
        let options = SplitOptions::stages(cuts.len() + 1);
        let options = cuts.iter().zip(1..).fold(options, |o, (node, stage)| o.label(format!("n{node}."), stage));
        let result = split(&whole, &options).unwrap();
        assert_stages_equal_the_whole(&whole, &result);

        // Ranks that list the nodes differently still agree on every tag.
        whole.nodes.reverse();
        prop_assert_eq!(split(&whole, &options).unwrap().plan.edges, result.plan.edges);
    }

    #[test]
    fn automatic_cuts_are_as_good_as_any(whole in random_graph(8..9), stages in 2..6usize, by_bytes: bool) {
        let balance = if by_bytes { Balance::ParameterBytes } else { Balance::Compute };
        let every_choice = every_plan(&whole, stages).map(|plan| score(&plan, balance));
        let chosen = split(&whole, &SplitOptions::stages(stages).balance(balance)).unwrap();
        prop_assert_eq!(Some(score(&chosen.plan, balance)), every_choice.min());
    }
}

#[test]
fn a_hundred_thousand_nodes_need_no_deep_stack() {
    // Two chains, one of them constant-only, and a value that skips every stage.
    let mut lines = vec!["k0 = w".to_owned(), "n0 = x".to_owned()];
    for n in 1..50_000 {
        lines.extend([
            format!("k{n} = k{}", n - 1),
            format!("n{n} = n{} k{n}", n - 1),
        ]);
    }
    lines.push("loss = n0 n49999".into());
    let whole = graph(&Vec::from_iter(lines.iter().map(String::as_str)));
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let work = small_stack.spawn(move || split(&whole, &SplitOptions::stages(3)).unwrap().plan);
    let plan = work.unwrap().join().unwrap();
    assert!(plan.stages.iter().all(|stage| stage.compute == 16_667));
    let routes: Vec<_> = plan.edges.iter().map(|edge| (edge.from, edge.to)).collect();
    assert_eq!(routes, [(0, 1), (0, 2), (1, 2)]);
}
