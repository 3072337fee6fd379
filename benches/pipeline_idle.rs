//! The idle time of each schedule, against its formula plus bare transfers:
//! `cargo bench --bench pipeline_idle --features pipeline`.
//!
//! The ranks are real processes and the tensors really move, but the stages are stand-ins that
//! sleep. A bare transfer goes from a process that has just slept to one that still sleeps, by a plain
//! `send` and `recv` or through a Unix socket, whichever is faster. It fails if an idle time is more
//! than 15% off. The timelines go to `target/tmp`.

use rallier::pipeline::{
    Costs, ElementType, Graph, MicroBatch, Node, Parameter, Pipeline, Schedule, ScheduleKind,
    SplitOptions, Stage, StageResult, Tensor, Value, Values, split,
};
use rallier::{Gang, Launch, Mesh, async_trait, setup_parallel_gangs};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant, SystemTime};

const RANKS: usize = 4;
const MICRO_BATCHES: usize = 8;
const STEPS: usize = 5;
const TRANSFERS: usize = 41;
/// The elements that cross each edge.
const ELEMENTS: [usize; 2] = [1 << 12, 1 << 18];
/// F, B and W for all the stages of one rank together.
const COSTS: [Duration; 3] = [
    Duration::from_millis(40),
    Duration::from_millis(80),
    Duration::from_millis(40),
];

struct Sleeper {
    costs: [Duration; 3],
    tensor: Tensor,
    busy: Duration,
    held: usize,
    most_held: usize,
}

impl Sleeper {
    fn work(&mut self, time: Duration) {
        let start = Instant::now();
        std::thread::sleep(time);
        self.busy += start.elapsed();
    }
}

#[async_trait]
impl Stage for Sleeper {
    type Activations = Values;

    async fn forward(
        &mut self,
        batch: &MicroBatch,
        inputs: Values,
    ) -> StageResult<(Values, Values)> {
        self.held += 1;
        self.most_held = self.most_held.max(self.held);
        self.work(self.costs[0]);
        Ok((
            [(format!("v{}", batch.stage + 1), self.tensor.clone())].into(),
            inputs,
        ))
    }

    async fn backward(
        &mut self,
        _: &MicroBatch,
        inputs: &mut Values,
        _: Values,
    ) -> StageResult<Values> {
        self.work(self.costs[1] - self.costs[2]);
        Ok(inputs.clone())
    }

    async fn backward_weights(&mut self, _: &MicroBatch, _: Values) -> StageResult<()> {
        self.work(self.costs[2]);
        self.held -= 1;
        Ok(())
    }
}

fn chain(stages: usize, elements: usize) -> Graph {
    let value = |n| Value::new(format!("v{n}"), ElementType::F32, [elements as u64]);
    let mut graph = Graph::default();
    graph.inputs.push(value(0));
    graph
        .parameters
        .push(Parameter::trainable(Value::new("w", ElementType::F32, [1])));
    graph
        .nodes
        .extend((0..stages).map(|n| Node::new(format!("n{n}"), [value(n).name], [value(n + 1)])));
    graph.nodes[0].inputs.push("w".into());
    graph.loss = Some(value(stages).name);
    graph
}

/// The median time of `transfer`, from its start on rank 0 to its end on rank 1.
async fn time_transfer(
    gang: &Gang,
    mut transfer: impl AsyncFnMut() -> StageResult<()>,
) -> StageResult<Duration> {
    let mut moments = Vec::new();
    for _ in 0..TRANSFERS {
        if gang.rank() == 0 {
            std::thread::sleep(COSTS[0] / 4);
            moments.push(SystemTime::now());
            transfer().await?;
        } else if gang.rank() == 1 {
            transfer().await?;
            moments.push(SystemTime::now());
        }
    }
    let moments = gang.all_gather_objects(&moments).await?;
    let times = moments[0].iter().zip(&moments[1]);
    let times = times.map(|(start, end)| end.duration_since(*start));
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    times.sort();
    Ok(times[TRANSFERS / 2])
}

/// The time of a bare transfer from rank 0 to rank 1.
async fn bare_transfer(gang: &Gang, elements: usize) -> StageResult<Duration> {
    let (rank, mut bytes) = (gang.rank(), vec![1u8; 4 * elements]);
    let by_message = time_transfer(gang, async || match rank {
        0 => Ok(gang.send(&bytes, 1, 0).await?),
        _ => Ok(gang.recv(&mut bytes, 0, 0).await.map(drop)?),
    });
    let by_message = by_message.await?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path)?;
    let paths = gang.all_gather_objects(&path).await?;
    let mut socket = match rank {
        0 => listener.accept()?.0,
        1 => UnixStream::connect(&paths[0])?,
        _ => UnixStream::pair()?.0,
    };
    let by_socket = time_transfer(gang, async || match rank {
        0 => Ok(socket.write_all(&bytes)?),
        _ => Ok(socket.read_exact(&mut bytes)?),
    });
    let by_socket = by_socket.await?;
    if rank == 0 {
        println!("{elements} f32: {by_message:.0?} by send and recv, {by_socket:.0?} by a socket");
    }
    Ok(by_message.min(by_socket))
}

/// The median idle time of the idlest rank, in milliseconds, and each rank's most activations.
async fn measure(
    mesh: &Mesh,
    schedule: &Schedule,
    costs: [Duration; 3],
    elements: usize,
) -> StageResult<(f64, Vec<usize>)> {
    let plan = split(
        &chain(schedule.stages(), elements),
        &SplitOptions::stages(schedule.stages()),
    )?
    .plan;
    let mut pipeline = Pipeline::new(&plan, mesh).await?;
    let tensor = Tensor::new([elements], vec![1.0f32; elements])?;
    let mut stage = Sleeper {
        costs,
        tensor,
        busy: Duration::ZERO,
        held: 0,
        most_held: 0,
    };
    let mut idle = Vec::new();
    for _ in 0..STEPS {
        let start = Instant::now();
        pipeline.step(schedule, &mut stage, MICRO_BATCHES).await?;
        idle.push(start.elapsed() - std::mem::take(&mut stage.busy));
    }
    idle.sort();
    let ranks = mesh
        .root
        .all_gather_objects(&(idle[STEPS / 2], stage.most_held))
        .await?;
    let idlest = ranks.iter().map(|rank| rank.0).max().unwrap_or_default();
    Ok((
        1e3 * idlest.as_secs_f64(),
        ranks.iter().map(|rank| rank.1).collect(),
    ))
}

fn main() -> StageResult<()> {
    Launch::new(RANKS).relaunch()?;
    let [f, b, w] = COSTS.map(|cost| 1e3 * cost.as_secs_f64());
    let gaps = (RANKS - 1) as f64;
    let cases = [
        (ScheduleKind::GPipe, 1, gaps * (f + b)),
        (ScheduleKind::OneForwardOneBackward, 1, gaps * (f + b)),
        (ScheduleKind::Interleaved, 2, gaps * (f + b) / 2.0),
        (ScheduleKind::Interleaved, 4, gaps * (f + b) / 4.0),
        (ScheduleKind::ZeroBubble, 1, gaps * (f + b - 2.0 * w)),
    ];
    rallier::block_on(async {
        let gang = Gang::from_env().await?;
        let mesh = setup_parallel_gangs(&gang, 1, RANKS).await?;
        let mut missed = false;
        for elements in ELEMENTS {
            let transfer = bare_transfer(&gang, elements).await?;
            for (kind, chunks, formula) in cases {
                let schedule = Schedule::new(kind, chunks * RANKS, RANKS, MICRO_BATCHES)?;
                let costs = COSTS.map(|cost| cost / chunks as u32);
                let (idle, held) = measure(&mesh, &schedule, costs, elements).await?;
                let costs = Costs::new(costs[0], costs[1], costs[2]);
                let timeline = schedule.timeline(costs.transfer(transfer));
                let transfers = timeline.duration() - schedule.timeline(costs).duration();
                let transfers = 1e3 * transfers.as_secs_f64();
                let excess = 100.0 * (idle / (formula + transfers) - 1.0);
                missed |= excess.abs() > 15.0;
                if gang.rank() == 0 {
                    println!(
                        "{kind:?}, v = {chunks}: idle {idle:.1} ms, formula {formula} ms and transfers {transfers:.1} ms ({excess:+.1}%), activations {held:?}"
                    );
                    std::fs::write(
                        format!("{}/{kind:?}-{chunks}.svg", env!("CARGO_TARGET_TMPDIR")),
                        timeline.to_svg(),
                    )?;
                }
            }
        }
        gang.close().await?;
        if missed {
            Err("an idle time is more than 15% off".into())
        } else {
            Ok(())
        }
    })
}
