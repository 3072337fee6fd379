use std::collections::HashSet;
use std::task::{Context, Poll};
use std::time::Duration;

use rallier_core::memory::{MemoryNetwork, raw::NoopRawMutex};
use rallier_core::{Algorithm, DataType, Error, LinkCost, LinkError, Operation, ReduceOp};
use rallier_core::{Interest, Transport};

use super::{Ending, Outcome, Program, Scenario};
use crate::network::{Conditions, Fault};
use crate::{Case, Cluster};

const SEEDS: u64 = 1500;

/// Runs the seeds of one kind of trouble.
fn sweep(remainder: u64) -> impl Iterator<Item = (Scenario, Outcome)> {
    (0..SEEDS).map(move |number| {
        let seed = 3 * number + remainder;
        let scenario = Scenario::from_seed(seed);
        match std::panic::catch_unwind(|| scenario.simulate()) {
            Ok(Ok(outcome)) => (scenario, outcome),
            Ok(Err(problem)) => {
                panic!("{problem}\nreplay: cargo run -p rallier-simulator seeds {seed}")
            }
            Err(_) => panic!("replay: cargo run -p rallier-simulator seeds {seed}"),
        }
    })
}

fn errors(outcome: &Outcome) -> impl Iterator<Item = Error> {
    outcome
        .endings
        .iter()
        .flatten()
        .filter_map(|ending| ending.as_ref().err().copied())
}

fn plain(size: usize, scratch: usize, conditions: Conditions, calls: Vec<Case>) -> Scenario {
    let cluster = Cluster::uniform(size, LinkCost::new(100.0, 1.0, 0.0));
    Scenario {
        cluster,
        conditions,
        program: Program { scratch, calls },
        odd: None,
    }
}

#[test]
fn calls_are_right_under_random_interleaving_splits_and_tiny_buffers() {
    let mut ran = HashSet::new();
    for (scenario, outcome) in sweep(0) {
        let calls = scenario.program.calls.iter().zip(&outcome.endings[0]);
        ran.extend(
            calls
                .filter(|(_, ending)| ending.is_ok())
                .map(|(case, _)| (case.operation, case.algorithm)),
        );
    }
    let expected = Operation::ALL
        .iter()
        .map(|operation| operation.algorithms().len() + 1);
    assert_eq!(
        ran.len(),
        expected.sum(),
        "each algorithm runs, and the default too"
    );
}

#[test]
fn a_cut_link_or_a_dropped_or_frozen_rank_gives_errors_and_never_a_wrong_result() {
    let mut struck = [0; 3];
    for (scenario, outcome) in sweep(1) {
        let (kind, expected) = match scenario.conditions.fault.unwrap().0 {
            Fault::Cut(..) => (0, LinkError::Failed(104)),
            Fault::Dropped(_) => (1, LinkError::Closed),
            Fault::Frozen(_) => (2, LinkError::Aborted),
        };
        let is_expected = |error| matches!(error, Error::Link { cause, .. } if cause == expected);
        struck[kind] += u64::from(errors(&outcome).any(is_expected));
    }
    assert!(
        struck.iter().all(|&count| count > SEEDS / 20),
        "few faults struck: {struck:?}"
    );
}

#[test]
fn mismatched_calls_never_give_a_wrong_ok() {
    let noticed = sweep(2)
        .filter(|(_, outcome)| errors(outcome).any(|error| matches!(error, Error::Mismatch(_))));
    assert!(noticed.count() as u64 > SEEDS / 3);
}

#[test]
fn a_seed_replays_its_run() {
    for seed in 0..30 {
        assert_eq!(
            Scenario::from_seed(seed).simulate(),
            Scenario::from_seed(seed).simulate()
        );
    }
}

#[test]
fn the_judge_refuses_a_wrong_result_and_an_unnoticed_mismatch() {
    let sum = Case::new(Operation::AllReduce, 2, 4);
    let mut scenario = plain(2, 64, Conditions::IDEAL, vec![sum.clone()]);
    let (right, wrong): (Ending, Ending) = (Ok(Ok(())), Ok(crate::Buffers::new(&sum, 0).verify()));
    assert!(
        scenario
            .judge(&[vec![right.clone()], vec![right.clone()]])
            .is_ok()
    );
    assert!(scenario.judge(&[vec![wrong], vec![right.clone()]]).is_err());
    scenario.odd = Some((
        1,
        Program {
            scratch: 64,
            calls: vec![Case {
                op: ReduceOp::Max,
                ..sum
            }],
        },
    ));
    assert!(scenario.judge(&[vec![right.clone()], vec![right]]).is_err());
}

/// Segments, receives straight into the destination and turns for other tasks need long messages.
#[test]
fn long_messages_are_right_with_every_algorithm() {
    let conditions = Conditions {
        capacity: 50_001,
        split: 30_000,
        jitter: 1000,
        timed: false,
        ..Conditions::IDEAL
    };
    for &operation in Operation::ALL {
        let mut case = Case {
            data_type: DataType::F64,
            op: ReduceOp::Mean,
            ..Case::new(operation, 3, 52_000)
        };
        if case.has_blocks() {
            case.count /= 3;
        } else if operation.is_scan() {
            case.op = ReduceOp::Sum;
        }
        case.records = operation == Operation::AllReduceWith;
        let named = |&algorithm| Case {
            algorithm: Some(algorithm),
            ..case.clone()
        };
        let outcome = plain(
            3,
            1 << 18,
            conditions,
            operation.algorithms().iter().map(named).collect(),
        )
        .simulate();
        assert_eq!(errors(&outcome.unwrap()).count(), 0);
    }
}

#[test]
fn outputs_that_bypass_the_cache_are_right() {
    let conditions = Conditions {
        capacity: 1 << 19,
        split: 300_001,
        timed: false,
        ..Conditions::IDEAL
    };
    let case = Case {
        data_type: DataType::U64,
        algorithm: Some(Algorithm::Direct),
        ..Case::new(Operation::AllGather, 2, (1 << 19) + 3)
    };
    let mut scenario = plain(2, 64, conditions, vec![case]);
    scenario.cluster.shared_memory = true;
    assert_eq!(errors(&scenario.simulate().unwrap()).count(), 0);
}

/// The in-memory transport, with a fault of its own once it has sent 100 bytes.
struct Faulty<T>(T, &'static str, usize);

impl<T: Transport> Transport for Faulty<T> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let mut body = body.to_vec();
        if self.1 == "flips" && self.2 > 100 && !body.is_empty() {
            body[0] ^= 0x40;
        }
        (self.0.try_send(peer, head, &body)).inspect(|count| self.2 += count)
    }

    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError> {
        self.0.peek(peer, wanted)
    }

    fn consume(&mut self, peer: usize, count: usize) {
        self.0.consume(peer, count);
    }

    fn poll_wait(&mut self, cx: &mut Context, interest: Interest) -> Poll<Result<(), LinkError>> {
        let later = cx.waker().clone();
        match self.1 {
            "never wakes" if self.2 > 100 => return Poll::Pending,
            "wakes from a thread" => drop(std::thread::spawn(|| later.wake())),
            _ => return self.0.poll_wait(cx, interest),
        }
        Poll::Pending
    }
}

#[test]
fn the_faults_of_an_own_transport_are_found() {
    let calls = vec![Case::new(Operation::AllReduce, 3, 200)];
    let scenario = plain(3, 256, Conditions::IDEAL, calls);
    for (fault, size, patience, problem) in [
        ("none", 3, 0, None),
        ("wakes from a thread", 3, 60, None),
        ("none", 2, 0, Some("needs ranks 0 to 2")),
        ("flips", 3, 0, Some("ends Case")),
        ("never wakes", 3, 0, Some("a wake-up was lost")),
    ] {
        let mut storage = [0; 600];
        let network = MemoryNetwork::<NoopRawMutex>::new(size, &mut storage).unwrap();
        let transports = (0..size).map(|rank| Faulty(network.transport(rank).unwrap(), fault, 0));
        match (
            scenario.run_over(transports, Duration::from_secs(patience)),
            problem,
        ) {
            (Ok(_), None) => {}
            (Err(found), Some(problem)) if found.contains(problem) => {}
            (verdict, _) => panic!("{fault}: {verdict:?}"),
        }
    }
}
