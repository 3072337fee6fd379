//! The checks that take too long for `cargo test`, and the figures of `docs/algorithms.md`.

mod model;
mod plot;

use std::process::ExitCode;

use rallier_simulator::Scenario;
use rallier_simulator::symbolic::{Verdict, check_costs, check_hosts, check_layouts};
use rallier_simulator::timing::LINK;

const USAGE: &str = "\
usage: rallier-simulator COMMAND
  seeds FIRST [COUNT]   simulate the scenarios of these seeds; a single one is shown in full
  schedules RANKS...    check every schedule symbolically on these numbers of ranks
  model RANKS...        compare the default with the fastest algorithm on these numbers of ranks
  delayed RANKS...      the same on links whose delay outweighs the cost of a message
  hosts                 the same on several hosts
  plot                  print an SVG of the broadcasts' times beside their formulas";

fn seeds(first: usize, count: usize) -> Verdict {
    for seed in (first as u64..).take(count) {
        let scenario = Scenario::from_seed(seed);
        if count == 1 {
            println!("{scenario:#?}");
        }
        let verdict = std::panic::catch_unwind(|| scenario.simulate());
        let outcome = verdict
            .unwrap_or(Err("it panicked".into()))
            .map_err(|problem| format!("seed {seed}: {problem}"))?;
        if count == 1 {
            println!("{outcome:?}");
        }
    }
    println!("{count} scenarios passed");
    Ok(())
}

fn schedules(size: usize) -> Verdict {
    let mut random = fastrand::Rng::with_seed(size as u64);
    let roots = [random.usize(1..size)];
    let labels: Vec<_> = (0..size).map(|_| random.usize(..=size / 8)).collect();
    let mut checked = check_costs(size, &roots)?;
    // These take memory and time in proportion to the square of the size, many times over.
    if size <= 300 {
        checked += check_layouts(size, random.u64(..))?;
    }
    if size <= 1100 {
        checked += check_hosts(&labels, &roots, random.u64(..))?;
    }
    println!("{size} ranks: {checked} schedules passed");
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let command = arguments.first().map_or("", String::as_str);
    let numbers: Option<Vec<usize>> = arguments
        .iter()
        .skip(1)
        .map(|word| word.parse().ok())
        .collect();
    let are_sizes = |sizes: &[usize]| sizes.iter().all(|size| (2..=4096).contains(size));
    let verdict = match (command, numbers.as_deref()) {
        ("seeds", Some(&[first])) => seeds(first, 1),
        ("seeds", Some(&[first, count])) => seeds(first, count),
        ("schedules" | "model" | "delayed", Some(sizes)) if !are_sizes(sizes) => {
            Err("RANKS must be from 2 to 4096".into())
        }
        ("schedules", Some(sizes @ [_, ..])) => sizes.iter().copied().try_for_each(schedules),
        ("model", Some(sizes @ [_, ..])) => model::on_one_network(sizes, LINK),
        ("delayed", Some(sizes @ [_, ..])) => model::on_one_network(sizes, model::DELAYED),
        ("hosts", Some([])) => model::on_hosts(),
        ("plot", Some([])) => plot::broadcasts()
            .map(|svg| println!("{svg}"))
            .map_err(|error| error.to_string()),
        _ => Err(USAGE.into()),
    };
    verdict.map_or_else(
        |problem| {
            eprintln!("{problem}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
