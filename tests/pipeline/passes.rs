//! Each rule of the split, on a graph small enough to read.

use crate::graphs::{graph, value};
use crate::refused;
use rallier::pipeline::{ElementType, Graph, Node, Plan, Seed, SplitOptions, Value, split};

fn labelled(stages: usize, labels: &[(&str, usize)]) -> SplitOptions {
    labels
        .iter()
        .fold(SplitOptions::stages(stages), |o, &(prefix, stage)| {
            o.label(prefix, stage)
        })
}

fn nodes(plan: &Plan) -> Vec<String> {
    plan.stages
        .iter()
        .map(|stage| stage.nodes.join(" "))
        .collect()
}

/// A tied weight, a frozen one, a constant-only node, an integer and an edge that skips a stage.
pub fn tied() -> (Graph, SplitOptions) {
    let lines = [
        "k = c",
        "mask = x k",
        "a = x w",
        "i = a",
        "b = a a mask w1",
        "d = b i",
        "loss = d a k w",
    ];
    (graph(&lines), labelled(3, &[("b", 1), ("loss", 2)]))
}

#[test]
fn every_pass_leaves_its_mark() {
    let (mut whole, options) = tied();
    whole.nodes.push(Node::new("dead", ["a"], [value("dead")]));
    let result = split(&whole, &options).unwrap();
    let plan = &result.plan;
    assert_eq!(nodes(plan), ["k mask a i", "b d", "k loss"]);

    let edges = plan
        .edges
        .iter()
        .map(|e| (e.tag, e.value.as_str(), e.from, e.to, e.gradient));
    let expected = [
        (0, "a", 0, 1, true),
        (1, "i", 0, 1, false),
        (2, "mask", 0, 1, false),
        (3, "a", 0, 2, true),
        (4, "d", 1, 2, true),
    ];
    assert_eq!(Vec::from_iter(edges), expected);
    let shared = plan
        .shared
        .iter()
        .map(|p| (p.name.as_str(), p.owner, &p.borrowers[..], p.gradient));
    assert_eq!(
        Vec::from_iter(shared),
        [("c", 0, &[2][..], false), ("w", 0, &[2], true)]
    );
    let seeds = [
        [Seed::Received("a".into())],
        [Seed::Received("d".into())],
        [Seed::Loss("loss".into())],
    ];
    assert!(plan.stages.iter().map(|stage| &stage.seeds).eq(&seeds));

    let middle = &result.stages[1];
    assert_eq!(middle.inputs, ["mask", "a", "i"].map(value));
    assert_eq!(
        Vec::from_iter(middle.parameters.iter().map(|p| &p.value)),
        [&value("w1")]
    );
    assert_eq!(
        (&middle.outputs[..], &middle.loss),
        (&["d".to_owned()][..], &None)
    );
}

#[test]
fn one_stage_is_the_graph_unchanged() {
    let whole = graph(&["unused = x w9", "b = a", "a = x w"]);
    for options in [SplitOptions::default(), labelled(1, &[("b", 3)])] {
        let result = split(&whole, &options).unwrap();
        assert_eq!(result.stages, std::slice::from_ref(&whole));
        assert!(result.plan.edges.is_empty());
    }
}

#[test]
fn gradients_pass_through_complex_numbers_and_narrow_floats() {
    for (code, passes) in [(14, true), (17, true), (8, false), (22, false)] {
        let mut whole = graph(&["a = x w", "b = a", "loss = b"]);
        whole.nodes[0].outputs[0].element = Some(ElementType::Onnx(code));
        let plan = split(&whole, &labelled(2, &[("loss", 1)])).unwrap().plan;
        assert_eq!(plan.edges[0].gradient, passes, "{code}");
    }
}

#[test]
fn the_longest_label_wins() {
    let whole = graph(&["layer1 = x", "layer10 = layer1", "é = layer10"]);
    let plan = split(&whole, &labelled(2, &[("layer10", 1), ("l", 0)]))
        .unwrap()
        .plan;
    assert_eq!(nodes(&plan), ["layer1", "layer10 é"]);
}

#[test]
fn random_nodes_and_labelled_work_on_weights_are_not_copied() {
    let mut whole = graph(&[
        "noise =",
        "t = w",
        "k = c",
        "a = x noise t k",
        "b = a noise t k",
    ]);
    whole.nodes[0].random = true;
    let plan = split(&whole, &labelled(2, &[("t", 0), ("k", 1), ("b", 1)]))
        .unwrap()
        .plan;
    assert_eq!(nodes(&plan), ["noise t k a", "k b"]);
}

#[test]
fn bad_labels_are_named() {
    let whole = graph(&["/first = x", "/second = /first", "/third = /second"]);
    let with = |stages, labels| split(&whole, &labelled(stages, labels));
    refused(
        with(2, &[("/first", 1), ("/third", 0)]),
        &["\"/third\"", "stage 0", "\"/second\"", "stage 1"],
    );
    refused(with(3, &[("/third", 2)]), &["stage 1 is empty"]);
    refused(
        with(2, &[("second", 1)]),
        &["label \"second\"", "nearest is \"/second\""],
    );
    refused(
        with(2, &[("/third", 2)]),
        &["\"/third\"", "stage 2", "0 to 1"],
    );
    refused(
        with(2, &[("/third", 0), ("/third", 1)]),
        &["\"/third\"", "both"],
    );
    refused(with(4, &[]), &["4 stages", "number 3"]);
    refused(with(0, &[]), &["0 stages"]);
    refused(with(usize::MAX, &[]), &["1 to 1024"]);
}

#[test]
fn bad_graphs_are_named() {
    let two = |lines| split(&graph(lines), &SplitOptions::stages(2));
    refused(
        two(&["after = a", "a = x a"]),
        &["cycle through node \"a\""],
    );
    refused(two(&["a = ghost"]), &["\"a\"", "\"ghost\""]);
    refused(two(&["a = x", "a = x"]), &["\"a\" is defined twice"]);
    refused(two(&[]), &["neither an output nor a loss"]);
}

#[test]
fn automatic_cuts_avoid_values_of_unknown_type() {
    let mut whole = graph(&["a = x", "b = a", "d = b", "e = d"]);
    whole.nodes[1].outputs[0] = Value::untyped("b");
    assert_eq!(
        nodes(&split(&whole, &SplitOptions::stages(3)).unwrap().plan),
        ["a", "b d", "e"]
    );
    refused(
        split(&whole, &SplitOptions::stages(4)),
        &["at most 3", "\"b\""],
    );
    refused(
        split(&whole, &labelled(2, &[("d", 1)])),
        &["\"b\" would cross"],
    );
}
