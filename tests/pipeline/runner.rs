//! The runner, in real processes.

use crate::graphs::{Numbers, assert_close, backward, forward, givens, graph};
use crate::interpreter::{Interpreter, sample};
use crate::refused;
use crate::support::{Job, ranks};
use rallier::pipeline::ScheduleKind::{self, *};
use rallier::pipeline::{
    Graph, MicroBatch, Pipeline, Placement, Schedule, SplitOptions, Stage, StageResult, Tensor,
    Values,
};
use rallier::{Gang, Mesh, async_trait, block_on, fake_gangs, setup_parallel_gangs};
use std::time::Duration;

/// `a` goes to three stages, `w` is in three, and an integer and a frozen weight cross too.
pub fn model() -> Graph {
    graph(&[
        "a = x w c",
        "i = a",
        "b = a w1",
        "d = b i a",
        "e = d w w2",
        "f = e b",
        "g = f c w3",
        "loss = g a w x",
    ])
}

pub async fn start(mesh: &Mesh, stages: usize) -> (Pipeline, Interpreter) {
    let stage = Interpreter::new(&model(), &SplitOptions::stages(stages));
    (Pipeline::new(&stage.split.plan, mesh).await.unwrap(), stage)
}

/// Three steps of gradient descent, against the whole graph on all the replicas' samples.
async fn train(
    mesh: &Mesh,
    kind: ScheduleKind,
    stages: usize,
    micro_batches: usize,
) -> Interpreter {
    let whole = model();
    let (mut pipeline, mut stage) = start(mesh, stages).await;
    let schedule = Schedule::new(kind, stages, mesh.pp.size(), micro_batches).unwrap();
    // No two replicas have as many samples, and the micro-batches do not divide them.
    let before = |replica: usize| {
        (0..replica)
            .map(|r| micro_batches + 1 + 2 * r)
            .sum::<usize>()
    };
    let (replica, total) = (mesh.dp.rank(), before(mesh.dp.size()));
    stage.first_sample = before(replica);

    let mut weights = givens(&whole, 0.0);
    for _ in 0..3 {
        let (mut loss, mut expected) = (0.0, Numbers::new());
        for number in 0..total {
            weights.insert("x".into(), sample(number));
            let values = forward(&whole, &weights);
            loss += values["loss"] / total as f64;
            let gradients = backward(
                &whole,
                &values,
                [("loss".into(), 1.0 / total as f64)].into(),
            );
            gradients
                .into_iter()
                .for_each(|(name, part)| *expected.entry(name).or_default() += part);
        }
        expected.retain(|name, _| name.starts_with('w') && schedule.trains());
        expected
            .iter()
            .for_each(|(name, slope)| *weights.get_mut(name).unwrap() -= 0.01 * slope);

        let samples = before(replica + 1) - before(replica);
        let report = pipeline.step(&schedule, &mut stage, samples).await.unwrap();
        assert_close(report.loss.as_ref(), Some(&loss));
        for (name, slope) in &expected {
            let owner = stage
                .split
                .plan
                .stages
                .iter()
                .position(|s| s.parameters.contains(name))
                .unwrap();
            if owner % mesh.pp.size() == mesh.pp.rank() {
                let found = stage.gradients.remove(&(owner, name.clone())).unwrap();
                assert_close(Some(&found), Some(slope));
                *stage.weights[owner].get_mut(name).unwrap() -= 0.01 * found;
            }
        }
        assert!(
            stage.gradients.is_empty(),
            "a borrower kept {:?}",
            stage.gradients
        );
    }
    stage
}

async fn every_schedule(mesh: &Mesh) {
    let (size, rank) = (mesh.pp.size(), mesh.pp.rank());
    assert_eq!(train(mesh, GPipe, size, 5).await.most_held, 5);
    assert_eq!(
        train(mesh, OneForwardOneBackward, size, 5).await.most_held,
        size - rank
    );
    assert_eq!(train(mesh, ZeroBubble, size, 5).await.most_held, size);
    train(mesh, OneForwardOneBackward, size, 1).await;
    train(mesh, Interleaved, 2 * size, 2 * size).await;
    train(mesh, ForwardOnly, 2 * size, 13).await;
}

#[test]
fn four_stages_match_the_whole_graph() {
    ranks(4, async |gang| {
        every_schedule(&setup_parallel_gangs(gang, 1, 4).await.unwrap()).await
    });
}

#[test]
fn two_stages_of_two_replicas_match_the_whole_graph() {
    ranks(4, async |gang| {
        every_schedule(&setup_parallel_gangs(gang, 1, 2).await.unwrap()).await
    });
}

#[test]
fn one_process_runs_every_stage() {
    block_on(every_schedule(&fake_gangs()));
    block_on(train(&fake_gangs(), Interleaved, 8, 3));
}

#[test]
fn tensor_shards_have_pipelines_of_their_own() {
    Job::new(8).backend("shm").run(async |gang| {
        let mesh = setup_parallel_gangs(gang, 2, 2).await.unwrap();
        let place = Placement::new(8, 2, gang.rank()).unwrap();
        assert_eq!(place.stage(), mesh.pp.rank());
        assert_eq!(
            mesh.pp.job_ranks(),
            [0, 1].map(|stage| place.peer(stage).unwrap())
        );
        train(&mesh, ZeroBubble, 2, 3).await;
    });
}

#[test]
fn micro_batches_may_outnumber_the_eager_messages() {
    Job::new(2).backend("shm").run(async |gang| {
        let mesh = setup_parallel_gangs(gang, 1, 2).await.unwrap();
        let (mut pipeline, mut stage) = start(&mesh, 2).await;
        let schedule = Schedule::new(GPipe, 2, 2, 1000).unwrap();
        stage.hook = Box::new(|_, batch, _| {
            if (batch.stage, batch.index) == (1, 0) {
                std::thread::sleep(Duration::from_millis(200));
            }
            Ok(())
        });
        assert!(
            pipeline
                .step(&schedule, &mut stage, 1000)
                .await
                .unwrap()
                .loss
                .is_some()
        );
    });
}

#[test]
fn a_gradient_left_out_is_zero() {
    block_on(async {
        let (mut pipeline, mut stage) = start(&fake_gangs(), 2).await;
        stage.hook = Box::new(|pass, _, values| {
            values.retain(|_, _| pass == "forward");
            Ok(())
        });
        let schedule = Schedule::new(Interleaved, 2, 1, 2).unwrap();
        pipeline.step(&schedule, &mut stage, 3).await.unwrap();
        assert_eq!(stage.gradients[&(0, "w1".into())], 0.0);
    });
}

/// Stage 0 sends tensors too large to leave at once, and then blocks its thread, as compute would,
/// until stage 1 says over another gang that the first has arrived.
struct Relay<'a>(&'a Gang);

#[async_trait]
impl Stage for Relay<'_> {
    type Activations = ();

    async fn forward(&mut self, batch: &MicroBatch, inputs: Values) -> StageResult<(Values, ())> {
        let large = Tensor::new([1 << 20], vec![batch.index as f64; 1 << 20])?;
        assert!(batch.stage == 0 || inputs["a"] == large);
        match (batch.stage, batch.index) {
            (1, 0) => self.0.send(&[0u8], 0, 0).await?,
            (0, 1) => _ = block_on(self.0.recv(&mut [0u8], 1, 0))?,
            _ => {}
        }
        Ok(([("a".into(), large)].into(), ()))
    }
}

#[test]
fn transfers_go_on_while_a_stage_computes() {
    ranks(2, async |gang| {
        let mesh = setup_parallel_gangs(gang, 1, 2).await.unwrap();
        let plan = Interpreter::new(&graph(&["a = x", "b = a"]), &SplitOptions::stages(2))
            .split
            .plan;
        let mut pipeline = Pipeline::new(&plan, &mesh).await.unwrap();
        let schedule = Schedule::new(ForwardOnly, 2, 2, 3).unwrap();
        assert_eq!(
            pipeline
                .step(&schedule, &mut Relay(gang), 3)
                .await
                .unwrap()
                .loss,
            None
        );
    });
}

#[test]
fn disagreements_are_refused_on_every_rank_and_break_nothing() {
    Job::new(2).backend("shm").run(async |gang| {
        let (mesh, rank) = (setup_parallel_gangs(gang, 1, 2).await.unwrap(), gang.rank());
        let plan = |stages| {
            Interpreter::new(&model(), &SplitOptions::stages(stages))
                .split
                .plan
        };
        refused(
            Pipeline::new(&plan(2 + 2 * rank), &mesh).await,
            &["rank 1 has another plan"],
        );
        refused(
            Pipeline::new(&plan(3), &mesh).await,
            &["3 stages", "2 pp ranks"],
        );

        let (mut pipeline, mut stage) = start(&mesh, 2).await;
        let mut step = async |kind, stages, samples| {
            pipeline
                .step(
                    &Schedule::new(kind, stages, 2, 4).unwrap(),
                    &mut stage,
                    samples,
                )
                .await
        };
        refused(
            step([GPipe, ZeroBubble][rank], 2, 8).await,
            &["rank 1 has another schedule"],
        );
        refused(
            step(Interleaved, 4, 8).await,
            &["4 stages on 2 ranks", "2 on 2"],
        );
        refused(
            step(GPipe, 2, 8 + rank).await,
            &["rank 1 has 9 samples", "has 8"],
        );
        refused(step(GPipe, 2, 3).await, &["3 samples", "4 micro-batches"]);
        step(GPipe, 2, 8).await.unwrap();
    });
}

#[test]
fn a_tensor_must_fit_its_shape_and_type() {
    refused(
        Tensor::new([2, 3], vec![0f32; 5]),
        &["f32[2, 3]", "24 bytes", "20"],
    );
    refused(Tensor::new([usize::MAX, 2], vec![0u8]), &["more than"]);
    refused(Tensor::new([1; 65], vec![0u8]), &["64 axes"]);
    let bytes = [&[9], &1.5f64.to_ne_bytes()[..]].concat();
    let tensor = Tensor::from_bytes(rallier::pipeline::ElementType::F64, [], &bytes[1..]).unwrap();
    assert_eq!(tensor.as_slice::<f64>().unwrap(), [1.5]);
    refused(tensor.as_slice::<i64>(), &["f64[] was read as i64"]);
}
