//! How long the split takes on large graphs: `cargo bench --bench pipeline_split --features pipeline`.

use rallier::pipeline::{Balance, ElementType, Graph, Node, Parameter, SplitOptions, Value, split};
use std::time::Instant;

/// A chain in which each node also reads a weight, and an earlier value.
fn graph(nodes: u64, cost: impl Fn(u64) -> u64) -> Graph {
    let value = |name: String, n: u64| Value::new(name, ElementType::F32, [1 + n * 7919 % 1000]);
    let mut graph = Graph::default();
    graph.inputs.push(value("v0".into(), 0));
    for n in 1..=nodes {
        graph
            .parameters
            .push(Parameter::trainable(value(format!("w{n}"), n)));
        let inputs = [
            format!("v{}", n - 1),
            format!("v{}", (n - 1) / 50 * 50),
            format!("w{n}"),
        ];
        graph
            .nodes
            .push(Node::new(format!("n{n}"), inputs, [value(format!("v{n}"), n)]).costing(cost(n)));
    }
    graph.loss = Some(format!("v{nodes}"));
    graph
}

fn main() -> rallier::Result<()> {
    println!("{:>9} {:>7} {:>9}  balance", "nodes", "stages", "seconds");
    for nodes in [100_000, 1_000_000] {
        let even = graph(nodes, |n| 1 + n % 5);
        // One node outweighs the rest, so any cut is as balanced as any other: the worst case.
        let lopsided = graph(nodes, |n| if n == nodes { nodes } else { 1 });
        let cases = [
            ("compute", &even, Balance::Compute),
            ("parameter bytes", &even, Balance::ParameterBytes),
            (
                "compute, one node outweighs the rest",
                &lopsided,
                Balance::Compute,
            ),
        ];
        for (name, graph, balance) in cases {
            let start = Instant::now();
            let stages = split(graph, &SplitOptions::stages(16).balance(balance))?.stages;
            println!(
                "{nodes:>9} {:>7} {:>9.2}  {name}",
                stages.len(),
                start.elapsed().as_secs_f64()
            );
        }
    }
    Ok(())
}
