use fastrand::Rng;
use rallier_core::testing::{Action, Plan, Schedule, Sizes, Source, Step};
use rallier_core::{Algorithm, Operation};

use super::machine::check_steps;
use super::sweep::{AMPLE, LATENT, plans};
use super::{Verdict, check_costs, check_hosts, check_layouts};
use crate::{Case, Cluster};

#[track_caller]
fn assert_passes(verdict: Verdict<usize>) {
    assert!(verdict.unwrap_or_else(|problem| panic!("{problem}")) > 0);
}

#[test]
fn every_schedule_is_right_and_costs_what_it_states_to_64_ranks_with_every_root() {
    for size in 1..=64 {
        assert_passes(check_costs(size, &Vec::from_iter(0..size)));
    }
}

#[test]
fn every_schedule_is_right_in_many_passes_and_on_uneven_blocks() {
    for size in 1..=64 {
        for seed in 0..(100 / size).max(1) {
            assert_passes(check_layouts(size, (size * 1000 + seed) as u64));
        }
    }
}

#[test]
fn two_levels_are_right_for_every_placement_of_five_ranks_or_fewer() {
    for size in 1..=5usize {
        for code in 0..size.pow(size as u32) {
            let labels: Vec<_> = (0..size)
                .map(|rank| code / size.pow(rank as u32) % size)
                .collect();
            let has_gap =
                (0..size).any(|label| labels.contains(&(label + 1)) && !labels.contains(&label));
            if !has_gap {
                assert_passes(check_hosts(&labels, &Vec::from_iter(0..size), code as u64));
            }
        }
    }
}

#[test]
fn two_levels_are_right_on_unequal_and_interleaved_hosts_with_every_root() {
    let mut random = Rng::with_seed(1);
    for size in 6..=64 {
        let hosts = random.usize(2..size);
        let interleaved: Vec<_> = (0..size).map(|_| random.usize(..hosts)).collect();
        let mut together = interleaved.clone();
        together.sort_unstable();
        for labels in [interleaved, together] {
            assert_passes(check_hosts(&labels, &Vec::from_iter(0..size), size as u64));
        }
    }
}

fn schedule(case: &Case, algorithm: Algorithm, rank: usize) -> Vec<Step> {
    let all = plans(case, &Cluster::uniform(case.size, LATENT), AMPLE).unwrap();
    let plan: Plan = all
        .into_iter()
        .find(|plan| plan.algorithm == algorithm)
        .unwrap();
    let schedule = Schedule::new(case.shape(rank, &[None, None], None), plan);
    (0..schedule.steps())
        .map(|index| schedule.step(index))
        .collect()
}

#[test]
fn the_tree_reaches_the_farthest_child_first() {
    let case = Case {
        root: 2,
        ..Case::new(Operation::Broadcast, 6, 1)
    };
    let round = |round: usize| {
        let sent = |rank| {
            Some((
                rank,
                schedule(&case, Algorithm::BinomialTree, rank)[round]
                    .send?
                    .to,
            ))
        };
        (0..6).filter_map(sent).collect::<Vec<_>>()
    };
    assert_eq!(
        [round(0), round(1), round(2)],
        [&[(2, 0)][..], &[(2, 4)], &[(0, 1), (2, 3), (4, 5)]]
    );
}

/// What the check says of a schedule on five ranks once `spoil` has changed their steps.
fn complaint(
    operation: Operation,
    algorithm: Algorithm,
    sizes: Sizes,
    spoil: impl Fn(&mut Vec<Vec<Step>>),
) -> String {
    let case = Case::new(operation, 5, 10);
    let mut steps: Vec<_> = (0..5)
        .map(|rank| schedule(&case, algorithm, rank))
        .collect();
    spoil(&mut steps);
    let step = |rank: usize, index: usize| steps[rank].get(index).copied();
    check_steps(&case, &Cluster::uniform(5, LATENT), sizes, step).unwrap_err()
}

#[test]
fn the_check_catches_each_kind_of_planted_mistake() {
    use {Algorithm::*, Operation::*};
    let ring = |expected: &str, spoil: fn(&mut Step)| {
        let said = complaint(AllReduce, Ring, AMPLE, |steps| spoil(&mut steps[1][1]));
        assert!(said.contains(expected), "{said}");
    };
    ring("are combined", |step| {
        step.send.as_mut().unwrap().from.start = 0
    });
    ring("elements arrives", |step| {
        step.send.as_mut().unwrap().from.len -= 1
    });
    ring("ends past", |step| {
        step.send.as_mut().unwrap().from.len += 10
    });
    ring("yet to send", |step| {
        step.send.as_mut().unwrap().from.start -= 1
    });
    ring("runs ahead", |step| step.send.as_mut().unwrap().lead = 1);
    ring("are combined", |step| step.send = None);
    ring("waits for ever", |step| {
        step.work.as_mut().unwrap().source = Source::Peer(3)
    });
    ring("misreads", |step| {
        step.work.as_mut().unwrap().action = Action::Copy
    });
    ring("could overflow", |step| {
        if let Action::Reduce { scale, .. } = &mut step.work.as_mut().unwrap().action {
            scale.result -= 1;
        }
    });

    let said = complaint(AllGather, Ring, AMPLE, |steps| {
        // Every rank sends before it receives, which works only while the links have room.
        let apart = |step: &Step| {
            [
                Step {
                    work: None,
                    ..*step
                },
                Step {
                    send: None,
                    ..*step
                },
            ]
        };
        steps
            .iter_mut()
            .for_each(|own| *own = own.iter().flat_map(apart).collect());
    });
    assert!(said.contains("waits for ever"), "{said}");
    let said = complaint(Barrier, Dissemination, AMPLE, |steps| {
        steps.iter_mut().for_each(|own| own.truncate(2))
    });
    assert!(said.contains("before all have entered"), "{said}");
    let said = complaint(AllReduceWith, RecursiveDoubling, AMPLE, |steps| {
        steps[0][1].work.as_mut().unwrap().action = Action::Prepend
    });
    assert!(said.contains("does not follow"), "{said}");
    let said = complaint(ExclusiveScan, RecursiveDoubling, AMPLE, |steps| {
        steps[0].truncate(4)
    });
    assert!(said.contains("of rank 0 ends as"), "{said}");
    let said = complaint(AllToAll, Pairwise, AMPLE, |steps| steps[3].truncate(4));
    assert!(said.contains("of rank 3 ends as"), "{said}");
    let said = complaint(
        ReduceScatter,
        Circulant,
        Sizes {
            scratch: 49,
            ..AMPLE
        },
        |_| {},
    );
    assert!(said.contains("ends past 49"), "{said}");
}
