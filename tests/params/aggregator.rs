use crate::job::{assert_near, refused};
use rallier::params::{
    AggregationKernel, Aggregator, Kernels, Mean, OptimizerKernel, Replace, Sgd, State, Step,
    Update, WeightedMean,
};

fn momentum_for_two() -> Aggregator<f32> {
    let kernels = Kernels::new(Mean, Sgd::new(0.1).momentum(0.9));
    let mut weight = Aggregator::new(vec![1.0, 2.0], kernels).unwrap();
    weight.set_push_quota(2).unwrap();
    weight.set_pull_quota(2);
    weight
}

fn dense(values: &[f32]) -> Update<f32> {
    Update::dense(values.into())
}

#[test]
fn a_round_goes_through_its_states() {
    let mut w = momentum_for_two();
    for expected in [[0.8, 1.7], [0.42, 1.13]] {
        assert_eq!(w.state(), State::Initial);
        assert!(w.push(0, dense(&[1.0, 1.0])).unwrap());
        assert!(
            !w.push(0, dense(&[9.0, 9.0])).unwrap(),
            "a retry counts once"
        );
        assert_eq!((w.state(), w.pushes()), (State::Aggregating, 1));
        refused(w.optimize(), "the state is Aggregating");
        refused(w.pull(0), "the state is Aggregating");
        w.push(1, dense(&[3.0, 5.0])).unwrap();
        assert_eq!(
            (w.state(), w.buffer("gradient").unwrap()),
            (State::Aggregated, &[2.0, 3.0][..])
        );
        refused(w.push(2, dense(&[1.0, 1.0])), "the state is Aggregated");
        w.optimize().unwrap();
        assert_near(w.get(), &expected);
        assert_eq!(
            (w.state(), w.pulls()),
            (State::Optimized, 0),
            "get counts for nothing"
        );
        w.pull(0).unwrap();
        w.reset_pulls();
        assert_eq!((w.state(), w.pulls()), (State::Optimized, 0));
        w.pull(1).unwrap();
        w.pull(1).unwrap();
        assert_eq!((w.state(), w.pulls()), (State::Pulling, 1));
        assert_near(w.pull(0).unwrap(), &expected);
        assert_eq!(w.state(), State::Pulled);
        w.reset();
    }
    assert_eq!(w.steps(), 2);
}

#[test]
fn refused_and_abandoned_pushes_leave_no_trace() {
    let mut w = momentum_for_two();
    w.push(0, dense(&[50.0, 50.0]).learning_rate(7.0)).unwrap();
    w.reset();
    w.push(0, dense(&[1.0, 1.0])).unwrap();
    for (bad, words) in [
        (dense(&[1.0]), "it takes 2"),
        (dense(&[1.0, f32::NAN]), "element 1 is NaN"),
        (dense(&[1.0, 1.0]).samples(0), "sample count is 0"),
        (
            dense(&[1.0, 1.0]).learning_rate(-1.0),
            "learning rate is -1",
        ),
        (Update::rows(vec![0], vec![1.0, 1.0]), "only a table"),
    ] {
        refused(w.push(1, bad), words);
    }
    refused(w.set("weight", &[1.0]), "it takes 2");
    refused(w.set("weight", &[0.0, f32::INFINITY]), "element 1 is inf");
    refused(w.set("velocity", &[0.0, 0.0]), "\"momentum\"");
    refused(w.set_push_quota(0), "at least 1 push");
    w.push(1, dense(&[3.0, 5.0])).unwrap();
    w.optimize().unwrap();
    assert_near(w.get(), &[0.8, 1.7]);
}

#[test]
fn buffers_rates_and_quotas_can_be_changed() {
    let mut w = momentum_for_two();
    w.set("weight", &[10.0, 10.0]).unwrap();
    w.set("momentum", &[10.0, 0.0]).unwrap();
    w.push(0, dense(&[1.0, 1.0]).learning_rate(0.5)).unwrap();
    w.set_push_quota(1).unwrap();
    w.optimize().unwrap();
    assert_near(w.get(), &[5.0, 9.5]);
    assert_eq!(w.buffer("learning_rate").unwrap(), [0.5]);
}

#[test]
fn federated_averaging_weighs_by_samples() {
    let mut w = Aggregator::new(vec![0.0], Kernels::new(WeightedMean, Replace)).unwrap();
    w.set_push_quota(2).unwrap();
    w.push(0, dense(&[1.0]).samples(1)).unwrap();
    w.push(1, dense(&[5.0]).samples(3)).unwrap();
    w.optimize().unwrap();
    assert_eq!(w.get(), [4.0]);
}

#[test]
fn a_finite_mean_never_overflows() {
    let huge = 2f64.powi(1023);
    let mut w = Aggregator::new(vec![0.0; 2], Kernels::new(Mean, Replace)).unwrap();
    w.set_push_quota(4).unwrap();
    for (client, value) in [0.0, huge, huge, huge].into_iter().enumerate() {
        w.push(client, Update::dense(vec![value, 0.1])).unwrap();
    }
    w.optimize().unwrap();
    assert_eq!(w.get(), [huge * 0.75, 0.1]);

    let mut table = Aggregator::table(vec![0.0], 1, Kernels::new(Mean, Replace)).unwrap();
    let rows = vec![huge, huge, huge, -huge, -huge];
    table.push(0, Update::rows(vec![0; 5], rows)).unwrap();
    table.optimize().unwrap();
    assert_eq!(table.get(), [huge]);
}

/// Limits each element of each push.
struct Clip(f32);

impl AggregationKernel<f32> for Clip {
    fn prepare(&self, push: &mut [f32], _: u64) {
        push.iter_mut().for_each(|x| *x = x.clamp(-self.0, self.0));
    }

    fn combine(&self, _: &mut [f32], _: &[f32]) {}
}

/// Keeps the sum of the weights after every step.
struct Total;

impl OptimizerKernel<f32> for Total {
    fn state(&self) -> &[&str] {
        &["total"]
    }

    fn step(&self, mut step: Step<'_, f32>) {
        step.state[0]
            .iter_mut()
            .zip(step.weight)
            .for_each(|(total, w)| *total += *w);
    }
}

/// Clips pushes to 2, takes their mean, steps with momentum, and keeps a total.
pub fn chained() -> Kernels<f32> {
    Kernels::new(Clip(2.0), Sgd::new(1.0).momentum(0.5))
        .then_aggregate(Mean)
        .then_optimize(Total)
}

#[test]
fn kernels_run_in_chains() {
    let mut w = Aggregator::new(vec![0.0], chained()).unwrap();
    w.set_push_quota(2).unwrap();
    w.push(0, dense(&[100.0])).unwrap();
    w.push(1, dense(&[1.0])).unwrap();
    assert_eq!(w.optimize_next().unwrap(), State::Optimizing);
    assert_eq!(w.buffer("total").unwrap(), [0.0]);
    assert_eq!(w.optimize_next().unwrap(), State::Optimized);
    assert_eq!(
        ["momentum", "weight", "total"].map(|name| w.buffer(name).unwrap()[0]),
        [1.5, -1.5, -1.5]
    );
}

#[test]
fn a_table_sums_duplicates_and_steps_only_pushed_rows() {
    let mut table = Aggregator::table(vec![0.0; 6], 2, chained()).unwrap();
    table.set_push_quota(2).unwrap();
    refused(
        table.push(0, Update::rows(vec![3], vec![1.0, 1.0])),
        "row 3 is out of range",
    );
    table
        .push(0, Update::rows(vec![2, 2], vec![1.5, 0.5, 1.5, 0.5]))
        .unwrap();
    table
        .push(
            1,
            Update::rows(vec![0, 2, 0], vec![2.0, 1.0, 1.0, 1.0, 2.0, 0.0]),
        )
        .unwrap();
    table.optimize().unwrap();
    assert_eq!(table.get(), [-1.0, -0.5, 0.0, 0.0, -1.5, -1.0]);

    table.reset();
    table.set_push_quota(1).unwrap();
    table
        .push(0, Update::rows(vec![0], vec![0.0, 0.0]))
        .unwrap();
    table.optimize().unwrap();
    assert_eq!(table.get(), [-1.5, -0.75, 0.0, 0.0, -1.5, -1.0]);
}
