use crate::refused;
use rallier::pipeline::ScheduleKind::*;
use rallier::pipeline::{Action, Costs, Schedule, Work};
use std::time::Duration;

#[test]
fn idle_times_and_activations_are_those_of_the_papers() {
    let [f, b, w] = [6, 12, 4].map(Duration::from_secs);
    for ranks in 1..=6 {
        for batches in [ranks, 2 * ranks, 5 * ranks] {
            let gaps = ranks as u32 - 1;
            let kinds = [
                (GPipe, 1, (f + b) * gaps),
                (OneForwardOneBackward, 1, (f + b) * gaps),
                (Interleaved, 2, (f + b) * gaps),
                (Interleaved, 3, (f + b) * gaps),
                (ZeroBubble, 1, (f + b - 2 * w) * gaps),
                (ForwardOnly, 1, f * gaps),
            ];
            for (kind, chunks, idle) in kinds {
                // With v stages on a rank, each has a vth of the rank's work.
                let share = |cost: Duration| cost * 3 / chunks;
                let schedule =
                    Schedule::new(kind, ranks * chunks as usize, ranks, batches).unwrap();
                let timeline = schedule.timeline(Costs::new(share(f), share(b), share(w)));
                assert_eq!(
                    timeline.idle(),
                    vec![share(idle); ranks],
                    "{kind:?} {ranks} {batches}"
                );
                let peaks: Vec<_> = match kind {
                    GPipe => vec![batches; ranks],
                    OneForwardOneBackward => (1..=ranks).rev().collect(),
                    ZeroBubble => vec![ranks; ranks],
                    _ => continue,
                };
                assert_eq!(schedule.peak_activations(), peaks, "{kind:?}");
            }
        }
    }
}

#[test]
fn a_timeline_counts_the_transfers_that_nothing_hides() {
    let second = Duration::from_secs(1);
    let costs = Costs::new(10 * second, 20 * second, Duration::ZERO);
    let added = |kind, stages, ranks| {
        let schedule = Schedule::new(kind, stages, ranks, 8).unwrap();
        let step = |costs| schedule.timeline(costs).duration();
        (step(costs.transfer(second)) - step(costs)).as_secs()
    };
    assert_eq!(added(ForwardOnly, 4, 4), 3);
    assert_eq!(added(GPipe, 4, 4), 6);
    assert_eq!(added(Interleaved, 4, 1), 0);
}

#[test]
fn any_number_of_micro_batches_works() {
    for (ranks, batches) in (1..=5).flat_map(|ranks| (1..=11).map(move |n| (ranks, n))) {
        let kinds = [
            (GPipe, 1, 2),
            (OneForwardOneBackward, 1, 2),
            (ZeroBubble, 1, 3),
            (ForwardOnly, 3, 3),
        ];
        for (kind, chunks, each) in kinds {
            let schedule = Schedule::new(kind, chunks * ranks, ranks, batches).unwrap();
            assert!(
                schedule
                    .actions()
                    .iter()
                    .all(|list| list.len() == each * batches)
            );
        }
    }
}

#[test]
fn impossible_sizes_give_the_numbers() {
    refused(
        Schedule::new(Interleaved, 8, 4, 6),
        &["multiple of 4", "not 6"],
    );
    refused(
        Schedule::new(Interleaved, 7, 4, 8),
        &["7 stages", "4 ranks"],
    );
    refused(
        Schedule::new(GPipe, 8, 4, 8),
        &["8 stages on 4 ranks", "Interleaved"],
    );
    refused(Schedule::new(GPipe, 2, 0, 8), &["0 ranks"]);
    refused(Schedule::new(GPipe, 0, 0, 8), &["0 stages"]);
    refused(Schedule::new(GPipe, 2, 2, 0), &["0 micro-batches"]);
    refused(Schedule::new(GPipe, 2, 2, usize::MAX), &["1 to 2097152"]);
}

#[test]
fn a_faulty_schedule_is_caught_before_it_runs() {
    let edited = |edit: fn(&mut Vec<Vec<Action>>)| {
        let mut actions = Schedule::new(GPipe, 2, 2, 2).unwrap().actions().to_vec();
        edit(&mut actions);
        Schedule::from_actions(2, 2, actions)
    };
    assert!(edited(|actions| actions[0].swap(1, 2)).is_err_and(|error| {
        let text = error.to_string();
        text.contains("deadlock: rank 0 waits at the backward of micro-batch 0 in stage 0")
            && text.contains("rank 1 waits at the forward of micro-batch 1 in stage 1")
    }));
    refused(
        edited(|actions| actions[1].swap(0, 2)),
        &[
            "deadlock",
            "rank 1 waits at the backward of micro-batch 0 in stage 1",
        ],
    );
    refused(edited(|actions| actions.swap(0, 1)), &["belongs on rank 1"]);
    refused(
        edited(|actions| actions[1][3].micro_batch = 0),
        &["a second time"],
    );
    refused(
        edited(|actions| actions[1][3].micro_batch = 2),
        &["2 micro-batches"],
    );
    refused(
        edited(|actions| actions[1][3].work = Work::BackwardInputs),
        &["no rank lists the weight"],
    );
    assert!(edited(|actions| actions[1].swap(1, 2)).is_ok());
}

#[test]
fn the_timeline_draws_every_action() {
    let second = Duration::from_secs(1);
    let schedule = Schedule::new(ZeroBubble, 3, 3, 4).unwrap();
    let picture = schedule
        .timeline(Costs::new(second, 2 * second, second))
        .to_svg();
    for action in schedule.actions().iter().flatten() {
        assert_eq!(
            picture.matches(&format!("<title>{action}</title>")).count(),
            1
        );
    }
    assert!(picture.contains("step 14.0s, idle 2.0s"));
}
