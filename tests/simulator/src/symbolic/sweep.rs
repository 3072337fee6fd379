//! Puts every plan that the model can make for a gang through the symbolic check.

use fastrand::Rng;
use rallier_core::testing::{Plan, Schedule, Sizes};
use rallier_core::{Algorithm, LinkCost, Operation};

use super::clock::Cost;
use super::machine::{Report, check_steps};
use super::{Formula, Letters, Verdict, ensure};
use crate::{Case, Cluster, Layout};

/// Memory so ample that nothing needs a second pass.
pub(super) const AMPLE: Sizes = Sizes {
    element: 1,
    wide: 2,
    scratch: 1 << 40,
};
/// Messages so dear that nothing is cut into chunks.
pub(super) const LATENT: LinkCost = LinkCost::new(1e9, 1.0, 0.0);
/// Messages so cheap that the cache and the scratch alone decide the segments.
const PROMPT: LinkCost = LinkCost::new(1000.0, 1.0, 0.0);

pub(super) fn plans(case: &Case, cluster: &Cluster, sizes: Sizes) -> Verdict<Vec<Plan>> {
    let of = |rank| {
        let counts = case.counts(rank);
        let (shape, topology) = (
            case.shape(rank, &counts, cluster.hosts()),
            cluster.topology(),
        );
        Plan::candidates(&shape, sizes, &topology).collect::<Vec<_>>()
    };
    let plans = of(0);
    ensure!(
        !plans.is_empty(),
        "there is no plan for {case:?} in {sizes:?}"
    );
    ensure!(
        plans == of(case.size - 1),
        "ranks plan {case:?} differently"
    );
    Ok(plans)
}

fn check(case: &Case, cluster: &Cluster, sizes: Sizes, plan: Plan) -> Verdict<Report> {
    let counts: Vec<_> = (0..case.size).map(|rank| case.counts(rank)).collect();
    let schedule = |rank| Schedule::new(case.shape(rank, &counts[rank], cluster.hosts()), plan);
    let schedules: Vec<_> = (0..case.size).map(schedule).collect();
    let step =
        |rank: usize, index| (index < schedules[rank].steps()).then(|| schedules[rank].step(index));
    check_steps(case, cluster, sizes, step)
        .map_err(|problem| format!("{problem}\n{plan:?}\n{case:?}\n{sizes:?}\n{cluster:?}"))
}

/// Each operation on `size` ranks, with each of `roots` if it takes one.
fn cases(size: usize, count: usize, roots: &[usize]) -> impl Iterator<Item = Case> {
    Operation::ALL.iter().flat_map(move |&operation| {
        let roots = if operation.has_root() { roots } else { &[0] };
        roots.iter().map(move |&root| Case {
            root,
            ..Case::new(operation, size, count)
        })
    })
}

/// Checks every algorithm on `size` ranks, and its cost. Returns how many schedules that was.
pub fn check_costs(size: usize, roots: &[usize]) -> Verdict<usize> {
    let cluster = Cluster::uniform(size, LATENT);
    let mut checked = 0;
    for mut case in cases(size, 1, roots) {
        for mut plan in plans(&case, &cluster, AMPLE)? {
            let formula = Formula::stated(plan.algorithm, case.operation).ok_or_else(|| {
                format!("{} states no cost for {}", plan.algorithm, case.operation)
            })?;
            // Parts and chunks must come out equal.
            let k = if formula.0.contains('k') { 3 } else { 1 };
            if !case.has_blocks() && case.operation != Operation::Barrier {
                case.count = if formula.0.contains("/p") { size } else { k };
                plan.segment = case.count / k;
                plan.passes += k - 1;
            }
            let m = if case.has_blocks() { size } else { case.count };
            let stated = |a, b| match size {
                1 => 0,
                p => formula.evaluate(Letters { p, k, m, a, b }).round() as u32,
            };
            let stated = Cost {
                rounds: stated(1.0, 0.0),
                elements: stated(0.0, 1.0),
            };
            if size == 1 {
                plan = Plan {
                    segment: case.count,
                    passes: 1,
                    ..plan
                };
            }
            let cost = check(&case, &cluster, AMPLE, plan)?.cost;
            ensure!(
                cost == stated,
                "{plan:?} takes {cost:?}, but {formula:?} is {stated:?}: {case:?}"
            );
            checked += 1;
        }
    }
    Ok(checked)
}

/// Elements so large that a few fill the cache, and a scratch that holds a few or very many.
fn cramped(size: usize, random: &mut Rng) -> Sizes {
    let element = 32 << 10;
    let wide = element << random.usize(..3);
    let most = [4, 3 * size, 30 * size][random.usize(..3)];
    Sizes {
        element,
        wide,
        scratch: wide + random.usize(..most * element),
    }
}

/// Every form of `case`'s operation. Uneven blocks are often empty.
fn layouts(case: &Case, random: &mut Rng) -> Vec<Layout> {
    let mut uneven = |blocks| {
        let counts = (0..blocks).map(|_| random.usize(..10).saturating_sub(2));
        Layout::Uneven(counts.collect())
    };
    match case.operation {
        Operation::AllGather | Operation::ReduceScatter => {
            vec![Layout::Even, Layout::InPlace, uneven(case.size)]
        }
        Operation::Gather | Operation::Scatter => vec![Layout::Even, uneven(case.size)],
        Operation::AllToAll => vec![Layout::Even, uneven(case.size * case.size)],
        _ => vec![Layout::Even],
    }
}

/// Checks every algorithm and form in several passes, on awkward lengths and little scratch.
fn check_awkward(
    cluster: &Cluster,
    random: &mut Rng,
    wanted: impl Fn(&Plan) -> bool,
) -> Verdict<usize> {
    let (size, mut checked) = (cluster.size, 0);
    for mut case in cases(size, 0, &[random.usize(..size)]) {
        for layout in layouts(&case, random) {
            let most = if case.has_blocks() || random.bool() {
                6
            } else {
                5 * size
            };
            case.count = Case::new(case.operation, size, random.usize(..=most)).count;
            case.layout = layout;
            let sizes = cramped(size, random);
            for plan in plans(&case, cluster, sizes)?.into_iter().filter(&wanted) {
                check(&case, cluster, sizes, plan)?;
                checked += 1;
            }
        }
    }
    Ok(checked)
}

/// Checks `size` ranks on lengths, counts and scratch sizes that `seed` picks.
pub fn check_layouts(size: usize, seed: u64) -> Verdict<usize> {
    check_awkward(
        &Cluster::uniform(size, PROMPT),
        &mut Rng::with_seed(seed),
        |_| true,
    )
}

/// Checks the two-level schedules where `labels` name each rank's host, and that no byte crosses
/// the network more often than it must.
pub fn check_hosts(labels: &[usize], roots: &[usize], seed: u64) -> Verdict<usize> {
    let two_level = |plan: &Plan| plan.algorithm == Algorithm::TwoLevel;
    let cluster = Cluster::on_hosts(labels, PROMPT, PROMPT);
    let mut checked = check_awkward(&cluster, &mut Rng::with_seed(seed), two_level)?;
    let (size, hosts) = (
        labels.len(),
        cluster.hosts().map_or(1, |hosts| hosts.count()),
    );
    // For each host, the ranks on the others.
    let mut strangers = vec![size; hosts];
    (0..size).for_each(|rank| strangers[cluster.host_of(rank)] -= 1);
    for mut case in cases(size, hosts, roots) {
        if case.has_blocks() {
            case.count = 1;
        }
        for plan in plans(&case, &cluster, AMPLE)?.into_iter().filter(two_level) {
            let Report {
                exported, imported, ..
            } = check(&case, &cluster, AMPLE, plan)?;
            let least = match case.operation {
                Operation::AllGather => imported == strangers,
                Operation::ReduceScatter => exported == strangers,
                Operation::AllReduce => !plan.long || exported == vec![2 * (hosts - 1); hosts],
                _ => exported.iter().sum::<usize>() == (hosts - 1) * case.count,
            };
            ensure!(
                least,
                "{plan:?} exports {exported:?} and imports {imported:?}: {case:?} on {labels:?}"
            );
            checked += 1;
        }
    }
    Ok(checked)
}
