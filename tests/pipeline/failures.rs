//! A failed stage is named on every rank.

use crate::graphs::graph;
use crate::interpreter::Interpreter;
use crate::runner::start;
use crate::support::Job;
use rallier::pipeline::{
    Pipeline, Schedule, ScheduleKind, SplitOptions, StageResult, Tensor, Values,
};
use rallier::{ErrorKind, Gang, GangOptions, block_on, fake_gangs, setup_parallel_gangs};
use rustix::process::{Signal, getpid, kill_process};
use smol::future::FutureExt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

/// On 3 stages × 2 replicas, rank 3 runs `fault` in its second backward pass.
async fn fail_rank_3(gang: &Gang, fault: fn() -> StageResult<()>, kind: ErrorKind, words: &str) {
    let mesh = setup_parallel_gangs(gang, 1, 3).await.unwrap();
    let (mut pipeline, mut stage) = start(&mesh, 3).await;
    if gang.rank() == 3 {
        stage.hook = Box::new(move |pass, batch, _| match (pass, batch.index) {
            ("backward", 1) => fault(),
            _ => Ok(()),
        });
    }
    let schedule = Schedule::new(ScheduleKind::OneForwardOneBackward, 3, 3, 4).unwrap();
    // A later step says the same.
    for step in 0..2 {
        let Ok(result) = AssertUnwindSafe(pipeline.step(&schedule, &mut stage, 4))
            .catch_unwind()
            .await
        else {
            assert_eq!((gang.rank(), words, step), (3, "panicked", 0));
            continue;
        };
        let error = result.unwrap_err();
        let text = error.to_string();
        assert!(
            text.contains("stage 1 failed on rank 3") && text.contains(words),
            "{text}"
        );
        assert_eq!((error.kind(), error.culprit()), (kind, Some(3)), "{text}");
    }
}

#[test]
fn an_error_reaches_every_replica_and_spares_the_mesh() {
    Job::new(6).run(async |gang| {
        let words = "in the backward of micro-batch 1: out of memory";
        fail_rank_3(
            gang,
            || Err("out of memory".into()),
            ErrorKind::Stage,
            words,
        )
        .await;
    });
}

#[test]
fn a_panic_is_named() {
    Job::new(6).backend("shm").run(async |gang| {
        fail_rank_3(gang, || panic!("on purpose"), ErrorKind::Stage, "panicked").await;
    });
}

#[test]
fn a_death_is_named() {
    Job::new(6).victim(3).run_owned(async |gang| {
        let die = || Ok(kill_process(getpid(), Signal::KILL)?);
        fail_rank_3(&gang, die, ErrorKind::Died, "").await;
    });
}

#[test]
fn a_stuck_stage_is_named_and_not_those_that_wait_for_it() {
    Job::new(3).backend("shm").run(async |gang| {
        let short = GangOptions::new().timeout(Duration::from_secs(4));
        let root = gang.create_gang_with(&[0, 1, 2], short).await.unwrap();
        let mesh = setup_parallel_gangs(&root.unwrap(), 1, 3).await.unwrap();
        let whole = graph(&["a = x", "b = a", "d = b"]);
        let mut stage = Interpreter::new(&whole, &SplitOptions::stages(3));
        let mut pipeline = Pipeline::new(&stage.split.plan, &mesh).await.unwrap();
        if gang.rank() == 0 {
            // Stuck until the others have their errors.
            let gang = gang.clone();
            stage.hook = Box::new(move |_, _, _| Ok(block_on(gang.barrier())?));
        }
        let schedule = Schedule::new(ScheduleKind::ForwardOnly, 3, 3, 1).unwrap();
        crate::refused(
            pipeline.step(&schedule, &mut stage, 1).await,
            &["stage 0 failed on rank 0, in the forward of micro-batch 0: it took more than 4s"],
        );
        if gang.rank() != 0 {
            gang.barrier().await.unwrap();
        }
    });
}

#[test]
fn a_dropped_step_is_named() {
    Job::new(2).backend("shm").run(async |gang| {
        let mesh = setup_parallel_gangs(gang, 1, 2).await.unwrap();
        let (mut pipeline, mut stage) = start(&mesh, 2).await;
        let (started, has_started) = smol::channel::unbounded();
        let other = gang.clone();
        // Rank 0 gives up between the barriers, which hold rank 1 in its forward pass.
        stage.hook = Box::new(move |pass, batch, _| match (pass, batch.stage) {
            ("forward", 0) => Ok(started.try_send(())?),
            ("forward", _) => (0..2).try_for_each(|_| Ok(block_on(other.barrier())?)),
            _ => Ok(()),
        });
        let schedule = Schedule::new(ScheduleKind::GPipe, 2, 2, 1).unwrap();
        let step = pipeline.step(&schedule, &mut stage, 1);
        if gang.rank() == 0 {
            let give_up = async {
                has_started.recv().await.unwrap();
                gang.barrier().await.unwrap();
            };
            give_up.or(async { panic!("{:?}", step.await) }).await;
            gang.barrier().await.unwrap();
        } else {
            crate::refused(step.await, &["stage 0 failed on rank 0", "dropped"]);
        }
    });
}

#[test]
fn a_shard_that_waits_for_the_failed_one_is_released() {
    Job::new(2).backend("shm").run(async |gang| {
        let mesh = setup_parallel_gangs(gang, 2, 1).await.unwrap();
        let (mut pipeline, mut stage) = start(&mesh, 1).await;
        stage.hook = Box::new(move |_, _, _| match mesh.tp.rank() {
            0 => Ok(block_on(mesh.tp.barrier())?),
            _ => Err("bad data".into()),
        });
        let schedule = Schedule::new(ScheduleKind::GPipe, 1, 1, 1).unwrap();
        let result = pipeline.step(&schedule, &mut stage, 1).await;
        assert_eq!(result.as_ref().unwrap_err().culprit(), Some(1));
        crate::refused(result, &["stage 0 failed on rank 1", "bad data"]);
    });
}

#[test]
fn a_stage_that_breaks_the_plan_is_named() {
    fn replace(values: &mut Values, name: &str, shape: &[usize]) {
        values.insert(
            name.into(),
            Tensor::new(shape, vec![0f64; shape.iter().product()]).unwrap(),
        );
    }
    type Breach = fn(&mut Values);
    let breaches: [(&str, Breach, &str); 5] = [
        ("forward", Values::clear, "which stage 1 needs"),
        (
            "forward",
            |values| replace(values, "a", &[1, 1]),
            "f64[1, 1], but the plan says f64[batch]",
        ),
        (
            "backward",
            |values| replace(values, "typo", &[1]),
            "\"typo\", which it did not receive",
        ),
        (
            "backward",
            |values| replace(values, "a", &[2]),
            "\"a\" is f64[2], not f64[1]",
        ),
        (
            "forward",
            |values| _ = values.insert("a".into(), Tensor::new([1], vec![0f32]).unwrap()),
            "f32[1]",
        ),
    ];
    for (when, breach, words) in breaches {
        let (mut pipeline, mut stage) = block_on(start(&fake_gangs(), 2));
        stage.hook = Box::new(move |pass, _, values| {
            if pass == when {
                breach(values);
            }
            Ok(())
        });
        let schedule = Schedule::new(ScheduleKind::Interleaved, 2, 1, 1).unwrap();
        let culprit = if when == "forward" {
            "stage 0 failed"
        } else {
            "stage 1 failed"
        };
        crate::refused(
            block_on(pipeline.step(&schedule, &mut stage, 1)),
            &[culprit, words],
        );
    }
}
