//! Checkpoints hold whole training steps, under seeded random programs that crash at random.

use crate::job::{
    FILE, Servers, assert_fails, pull, refused, run, saving_in, start_with, stored_weights,
};
use futures::future::{join, join_all};
use rallier::params::{Asynchronous, Client, Push, Rule, Sgd, Synchronous};
use rallier::{ErrorKind, Result};
use smol::Timer;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const CLIENTS: usize = 2;
const STEPS: usize = 12;
const MID_STEP: &str = "mid-step.safetensors";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    /// One call with any subset of the weights, of which the last may be asynchronous.
    OneCall,
    /// The same weights in every step, in calls of any size. Some may be frozen.
    SameWeights,
    /// Any calls in any modes, and then `end_step`.
    Declared,
}

/// What every client does. A step is a list of calls, and a call is a list of weights.
#[derive(Debug)]
struct Program {
    style: Style,
    asynchronous: [bool; NAMES.len()],
    steps: Vec<Vec<Vec<usize>>>,
    pulls: bool,
}

impl Program {
    fn new(style: Style, rng: &mut fastrand::Rng) -> Self {
        let subset = |rng: &mut fastrand::Rng| {
            let mut weights = Vec::from_iter(0..NAMES.len());
            rng.shuffle(&mut weights);
            weights.truncate(rng.usize(1..=NAMES.len()));
            weights
        };
        let calls = |weights: &[usize], rng: &mut fastrand::Rng| {
            Vec::from_iter(weights.chunks(rng.usize(1..=2)).map(<[_]>::to_vec))
        };
        let same = subset(rng);
        let step = |_| match style {
            Style::OneCall => vec![subset(rng)],
            Style::SameWeights => calls(&same, rng),
            Style::Declared => calls(&subset(rng), rng),
        };
        let steps = (0..STEPS).map(step).collect();
        let asynchronous = std::array::from_fn(|weight| match style {
            Style::OneCall => weight == NAMES.len() - 1 && rng.bool(),
            Style::SameWeights => false,
            Style::Declared => rng.u8(..3) > 0,
        });
        Self {
            style,
            asynchronous,
            steps,
            pulls: rng.bool(),
        }
    }

    /// Element R of a weight counts the pushes of client R that it has stepped on.
    async fn init(&self, client: &mut Client) {
        for (name, asynchronous) in NAMES.into_iter().zip(self.asynchronous) {
            let rule = match asynchronous {
                true => Rule::from(Sgd::new(1.0)).mode(Asynchronous::new()),
                false => Sgd::new(CLIENTS as f64).into(),
            };
            client.init(name, &[0f32; CLIENTS], rule).await.unwrap();
        }
        if self.style == Style::Declared {
            client.end_step().await.unwrap();
        }
    }

    /// Makes up to `calls` calls, with `check` after each, and `between` after each number of steps.
    /// Gives whether it came to the end.
    async fn train(
        &self,
        client: &mut Client,
        mut calls: usize,
        check: impl Fn(),
        between: impl AsyncFn(usize),
    ) -> Result<bool> {
        let mut gradient = [0f32; CLIENTS];
        gradient[client.member().context().rank()] = -1.0;
        for (number, step) in (1..).zip(&self.steps) {
            for call in step {
                let Some(left) = calls.checked_sub(1) else {
                    return Ok(false);
                };
                calls = left;
                let pushes = Vec::from_iter(call.iter().map(|&w| Push::dense(NAMES[w], &gradient)));
                client.push_pull(&pushes, &mut []).await?;
                check();
            }
            for &weight in step.concat().iter().filter(|_| self.pulls) {
                client.pull(NAMES[weight], &mut [0f32; CLIENTS]).await?;
            }
            if self.style == Style::Declared {
                client.end_step().await?;
            }
            between(number).await;
        }
        Ok(true)
    }

    /// How many steps of each client the checkpoint holds. Panics if one is partial.
    fn saved_steps(&self, folder: &Path) -> Option<[usize; CLIENTS]> {
        let weights = stored_weights(&folder.join(FILE))?;
        Some(std::array::from_fn(|rank| {
            let counts = NAMES.map(|name| weights.get(name).map_or(0.0, |w| w[rank]));
            let after = |steps: usize| {
                let pushed = self.steps[..steps].concat().concat();
                std::array::from_fn(|w| pushed.iter().filter(|&&other| other == w).count() as f32)
            };
            let whole = (0..=STEPS).find(|&steps| counts == after(steps));
            whole.unwrap_or_else(|| panic!("client {rank} has {counts:?} in {self:?}"))
        }))
    }
}

fn check_style(style: Style) {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let program = Program::new(style, &mut rng);
        let (crashes, periodic) = (seed % 3 > 0, seed % 2 == 0);
        let calls = program.steps.concat().len();
        let calls = if crashes { rng.usize(..calls) } else { calls };
        let folder = tempfile::tempdir().unwrap();
        let (folder, saving) = (folder.path(), saving_in(folder.path()));
        let seen = std::sync::Mutex::new(BTreeSet::new());
        run(async {
            let (servers, mut clients) = start_with::<CLIENTS>(1, move |server| match periodic {
                true => saving(server).checkpoint_every(Duration::ZERO),
                false => saving(server),
            })
            .await;
            for client in &mut clients {
                program.init(client).await;
            }
            // What is on disk at any moment is what a killed server would leave.
            let check = || seen.lock().unwrap().extend(program.saved_steps(folder));
            // Training slows down until the disk has taken a checkpoint of it.
            let between = async |steps: usize| {
                if periodic && !crashes && seen.lock().unwrap().len() < 2 {
                    Timer::after(Duration::from_millis(1 << steps)).await;
                    check();
                }
            };
            let train = async |mut client: Client| {
                match program
                    .train(&mut client, calls, check, &between)
                    .await
                    .unwrap()
                {
                    true => client.close().await.unwrap(),
                    false => client.abandon().await.unwrap(),
                };
            };
            join_all(clients.map(train)).await;
            servers.finish([]).await;
        });
        let saved = program.saved_steps(folder);
        if crashes {
            assert!(saved.is_some() || folder.join(MID_STEP).exists());
        } else {
            assert_eq!(saved, Some([STEPS; CLIENTS]), "{program:?}");
            let seen = seen.into_inner().unwrap();
            assert!(!periodic || seen.len() > 1, "only {seen:?} in {program:?}");
        }
    }
}

#[test]
fn a_call_is_never_split() {
    check_style(Style::OneCall);
}

#[test]
fn weights_that_are_pushed_one_by_one_stay_in_step() {
    check_style(Style::SameWeights);
}

#[test]
fn declared_steps_are_whole_in_every_mode() {
    check_style(Style::Declared);
}

#[test]
fn a_crash_inside_a_step_never_writes_the_main_file_and_loses_nothing() {
    for rule in [
        Rule::from(Sgd::new(1.0)),
        Rule::from(Sgd::new(1.0)).mode(Asynchronous::new()),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let crash_after = async |pushes: &[&str]| {
            let (servers, [mut client]) = start_with(2, saving_in(folder.path())).await;
            let mut rounds = Vec::new();
            for name in ["a", "b"] {
                rounds.push(client.init(name, &[0f32], rule.clone()).await.unwrap());
            }
            for name in pushes {
                client.push(name, &[1f32]).await.unwrap();
            }
            drop(client);
            servers.finish([]).await;
            rounds
        };
        run(async {
            crash_after(&["a"]).await;
            assert_eq!(crash_after(&["a", "b"]).await, [0, 0]);
            assert_eq!(crash_after(&["a", "b", "a"]).await, [1, 1]);
            assert_eq!(crash_after(&[]).await, [1, 1]);
            std::fs::rename(folder.path().join(MID_STEP), folder.path().join(FILE)).unwrap();
            assert_eq!(crash_after(&[]).await, [3, 2]);
        });
    }
}

/// Starts a job with the weights `a` and `b`, whose clients declare their steps and have made one.
async fn after_one_step<const N: usize>(folder: &Path, rule: Rule) -> (Servers, [Client; N]) {
    let (servers, mut clients) = start_with::<N>(1, saving_in(folder)).await;
    let start = async |client: &mut Client| {
        for name in ["a", "b"] {
            client.init(name, &[0f32], rule.clone()).await.unwrap();
        }
        client.end_step().await.unwrap();
        push_each(client, &["a", "b"]).await;
        client.end_step().await.unwrap();
    };
    join_all(clients.iter_mut().map(start)).await;
    (servers, clients)
}

async fn push_each(client: &mut Client, names: &[&str]) {
    for name in names {
        client.push(name, &[-1f32]).await.unwrap();
        pull(client, name).await;
    }
}

fn stored(folder: &Path, file: &str) -> Option<[f32; 2]> {
    let weights = stored_weights(&folder.join(file))?;
    Some(["a", "b"].map(|name| weights[name][0]))
}

fn asynchronous() -> Rule {
    Rule::from(Sgd::new(1.0)).mode(Asynchronous::new())
}

#[test]
fn closing_does_not_end_a_declared_step() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut client]) = after_one_step(folder.path(), Sgd::new(1.0).into()).await;
        client.set("a", "learning_rate", &[2f32]).await.unwrap();
        client.checkpoint().await.unwrap();
        push_each(&mut client, &["a"]).await;
        refused(client.checkpoint().await, "call end_step first");
        servers.finish([client]).await;
        assert_eq!(stored(folder.path(), FILE), Some([1.0, 1.0]));
        assert_eq!(stored(folder.path(), MID_STEP), Some([3.0, 1.0]));
    });
}

#[test]
fn a_job_that_outlives_a_client_keeps_half_its_step_out_of_the_main_file() {
    let shrinking = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().shrink(true));
    for (rule, pushed, file, wanted) in [
        (asynchronous(), &["a"][..], MID_STEP, [5.0, 4.0]),
        (asynchronous(), &["a", "b"], FILE, [5.0, 5.0]),
        (asynchronous(), &[], FILE, [4.0, 4.0]),
        (shrinking.clone(), &["a"], MID_STEP, [3.0, 3.0]),
        (shrinking, &["a", "b"], FILE, [3.0, 3.0]),
    ] {
        run(async {
            let folder = tempfile::tempdir().unwrap();
            let (servers, [mut lost, mut client]) = after_one_step(folder.path(), rule).await;
            for name in pushed {
                lost.push(name, &[-1f32]).await.unwrap();
            }
            lost.abandon().await.unwrap();
            for _ in 0..2 {
                push_each(&mut client, &["a", "b"]).await;
                client.end_step().await.unwrap();
            }
            match client.checkpoint().await {
                outcome if file == FILE => outcome.unwrap(),
                outcome => drop(assert_fails(outcome, ErrorKind::Left, "step of client 0")),
            }
            servers.finish([client]).await;
            assert_eq!(stored(folder.path(), file), Some(wanted));
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        });
    }
}

#[test]
fn a_requested_checkpoint_waits_for_the_steps_of_other_clients() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut first, mut other]) = after_one_step(folder.path(), asynchronous()).await;
        push_each(&mut other, &["a"]).await;
        first.set_timeout(Duration::from_millis(100));
        assert_fails(first.checkpoint().await, ErrorKind::Timeout, "client 1");
        assert_eq!(stored(folder.path(), FILE), None);
        first.set_timeout(Duration::from_secs(60));
        let finish_step = async {
            Timer::after(Duration::from_millis(50)).await;
            push_each(&mut other, &["b"]).await;
            other.end_step().await
        };
        let (saved, ended) = join(first.checkpoint(), finish_step).await;
        saved.and(ended).unwrap();
        assert_eq!(stored(folder.path(), FILE), Some([3.0, 3.0]));
        servers.finish([first, other]).await;
    });
}

#[test]
fn checkpoints_go_on_when_only_asynchronous_weights_do() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let saving = saving_in(folder.path());
        let often = move |server| saving(server).checkpoint_every(Duration::from_millis(10));
        let (servers, [mut client]) = start_with(1, often).await;
        let sgd = Rule::from(Sgd::new(1.0));
        let eager = sgd.clone().mode(Asynchronous::new());
        for (name, rule) in [("frozen", sgd.clone()), ("once", sgd), ("eager", eager)] {
            client.init(name, &[0f32], rule).await.unwrap();
        }
        client.push("once", &[1f32]).await.unwrap();
        let saved = || Some(stored_weights(&folder.path().join(FILE))?.get("eager")?[0]);
        while saved().is_none_or(|value| value == 0.0) {
            client.push("eager", &[1f32]).await.unwrap();
            Timer::after(Duration::from_millis(20)).await;
        }
        servers.finish([client]).await;
    });
}
