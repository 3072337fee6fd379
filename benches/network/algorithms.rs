//! `algorithms LARGEST SECONDS`: a rank of `choice`. It times every algorithm of five operations at
//! each length, for about that many seconds, and rank 0 prints the medians.
//!
//! The ranks read each other's times, so they must share a clock, as emulated hosts do.

use rallier::Operation::{self, *};
use rallier::ReduceOp::{Max, Sum};
use rallier::{Algorithm, Gang, Result, block_on};
use std::time::{Duration, SystemTime};

const LEAST_TURNS: usize = 5;
/// After three turns, an algorithm that takes this many times the best is timed no more.
const HOPELESS: f64 = 2.0;
/// Short calls are made in a row for this many seconds, as a program's calls of one step are.
const IN_A_ROW: f64 = 0.004;
/// Lets the other ranks finish on the shared cores before this one reports.
const PAUSE: Duration = Duration::from_micros(300);

fn now() -> f64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.unwrap_or_default().as_secs_f64()
}

fn median(times: &[f64]) -> f64 {
    let mut times = times.to_vec();
    times.sort_by(f64::total_cmp);
    times.get(times.len() / 2).copied().unwrap_or(0.0)
}

struct Timer {
    gang: Gang,
    input: Vec<f32>,
    output: Vec<f32>,
    /// When the last rank reported, and how long all need to hear of that.
    reported: f64,
    notice: f64,
}

impl Timer {
    async fn call(&mut self, operation: Operation, bytes: usize, named: Algorithm) -> Result<()> {
        let (gang, count) = (&self.gang, bytes / 4);
        let (block, blocks) = (count / gang.size(), count / gang.size() * gang.size());
        let (output, input) = (&mut self.output, &self.input);
        let call = match operation {
            Broadcast => gang.broadcast(&mut output[..count], 0),
            AllGather => gang.all_gather(&mut output[..blocks], &input[..block]),
            ReduceScatter => gang.reduce_scatter(&mut output[..block], &input[..blocks], Sum),
            AllToAll => gang.all_to_all(&mut output[..blocks], &input[..blocks]),
            _ => gang.all_reduce(&mut output[..count], Sum),
        };
        call.algorithm(named).await
    }

    /// The seconds of a call, from a common start until the last rank is done.
    async fn time(&mut self, case: (Operation, usize, Algorithm), calls: u32) -> Result<f64> {
        // A broadcast begins when its root does, and finds the others waiting.
        let mut began = 0.0;
        if case.0 != Broadcast || self.gang.rank() == 0 {
            let wait = (self.reported + self.notice - now()).max(0.0);
            std::thread::sleep(Duration::from_secs_f64(wait));
            began = now();
        }
        for _ in 0..calls {
            self.call(case.0, case.1, case.2).await?;
        }
        let ended = now();
        std::thread::sleep(PAUSE);
        let mut latest = [began, ended, now()];
        self.gang.all_reduce(&mut latest, Max).await?;
        self.reported = latest[2];
        Ok((latest[1] - latest[0]) / f64::from(calls))
    }

    /// The algorithms take turns, so that all meet the same noise.
    async fn compare(&mut self, operation: Operation, bytes: usize, seconds: f64) -> Result<()> {
        // On hosts of one rank, two levels are just one.
        let named = operation.algorithms().iter().copied();
        let named = named.filter(|&each| each != Algorithm::TwoLevel);
        let mut times = Vec::from_iter(named.map(|each| (each, Vec::new())));
        let (began, mut turn, mut best) = (self.reported, 0, f64::MAX);
        while turn < LEAST_TURNS || self.reported < began + seconds {
            for (algorithm, times) in &mut times {
                if turn < 3 || median(times) < HOPELESS * best {
                    // Broadcasts in a row would overlap.
                    let more = (operation != Broadcast).then_some((IN_A_ROW / best) as u32);
                    let case = (operation, bytes, *algorithm);
                    times.push(self.time(case, 1 + more.unwrap_or(0)).await?);
                }
            }
            best = (times.iter().map(|(_, times)| median(times))).fold(f64::MAX, f64::min);
            turn += 1;
            times.rotate_left(1);
        }
        for (algorithm, times) in times.iter().filter(|_| self.gang.rank() == 0) {
            println!("{operation} {bytes} {algorithm} {}", median(times) * 1e6);
        }
        Ok(())
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let argument = |index| std::env::args().nth(index).ok_or("give LARGEST SECONDS");
    let (largest, seconds): (usize, f64) = (argument(1)?.parse()?, argument(2)?.parse()?);
    block_on(async {
        let gang = Gang::from_env().await?;
        let (mut latest, mut waits) = ([0.0], Vec::new());
        for _ in 0..9 {
            latest[0] = now();
            gang.all_reduce(&mut latest, Max).await?;
            waits.push(now() - latest[0]);
        }
        let mut notice = [1.5 * median(&waits)];
        gang.all_reduce(&mut notice, Max).await?;
        let mut timer = Timer {
            gang,
            input: vec![0.0; largest / 4],
            output: vec![0.0; largest / 4],
            reported: latest[0],
            notice: notice[0],
        };
        for operation in [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast] {
            let lengths = (0..).map(|step| 32 << (3 * step));
            for bytes in lengths.take_while(|&bytes| bytes <= largest) {
                timer.compare(operation, bytes, seconds).await?;
            }
        }
        Ok(timer.gang.close().await?)
    })
}
