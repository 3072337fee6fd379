//! Prints, as Markdown, how much slower the model's choice is than the fastest algorithm.

use rallier_core::{LinkCost, Operation};
use rallier_simulator::Cluster;
use rallier_simulator::symbolic::Verdict;
use rallier_simulator::timing::{LINK, case, chosen, regret};

const TOLERANCE: f64 = 1.15;
/// 10 Gbit/s, where a message takes longer to arrive than to send.
pub const DELAYED: LinkCost = LinkCost::new(5_000.0, 0.8, 20_000.0);
/// Shared memory, beside [`LINK`].
const NEAR: LinkCost = LinkCost::new(200.0, 0.1, 0.0);

/// The lengths that are tried. All ranks' buffers must fit in this process together.
fn lengths(size: usize) -> impl Iterator<Item = usize> {
    let all = [8, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20];
    all.into_iter()
        .filter(move |bytes| bytes * size <= 256 << 20)
}

/// One row for each operation and one column for each cluster, with the worst of all lengths.
fn table(columns: &[(String, Cluster)]) -> Verdict {
    let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
    println!(
        "| | {} |\n|---|{}",
        names.join(" | "),
        "--:|".repeat(names.len())
    );
    let mut misses = String::new();
    for &operation in Operation::ALL {
        let mut row = format!("| {operation} |");
        for (name, cluster) in columns {
            let mut cases: Vec<_> = lengths(cluster.size)
                .map(|bytes| case(operation, cluster.size, bytes))
                .collect();
            cases.dedup();
            let mut worst = 1f64;
            for case in cases {
                let (ratio, best) = regret(cluster, &case);
                worst = worst.max(ratio);
                if ratio > TOLERANCE {
                    let (chosen, count) = (chosen(cluster, &case), case.count);
                    misses += &format!(
                        "{operation} of {count} on {name}: {chosen} takes {ratio:.2} times as long as {best}\n"
                    );
                }
            }
            row += &format!(" {worst:.2} |");
        }
        println!("{row}");
    }
    if misses.is_empty() {
        Ok(())
    } else {
        Err(misses)
    }
}

pub fn on_one_network(sizes: &[usize], link: LinkCost) -> Verdict {
    let column = |&size: &usize| (size.to_string(), Cluster::uniform(size, link));
    table(&sizes.iter().map(column).collect::<Vec<_>>())
}

pub fn on_hosts() -> Verdict {
    let column = |name: &str, size: usize, host: fn(usize) -> usize| {
        (
            name.to_string(),
            Cluster::on_hosts(&Vec::from_iter((0..size).map(host)), NEAR, LINK),
        )
    };
    table(&[
        column("2×2", 4, |rank| rank / 2),
        column("2×8", 16, |rank| rank / 8),
        column("8×4", 32, |rank| rank / 4),
        column("5×3, interleaved", 15, |rank| rank % 5),
        column("1+3+5+7", 16, usize::isqrt),
    ])
}
