//! optimizers.json comes from `torch.optim`, by way of optimizer_reference.py.

use rallier::params::{Adagrad, Adam, Aggregator, Kernels, Mean, Scalar, Sgd, Update};
use std::collections::BTreeMap;

fn pattern<T: Scalar>(step: i32) -> Vec<T> {
    let value = |i| f64::from((i * 37 + step * 11) % 29 - 13) / 16.0;
    (0..19).map(value).map(T::from_f64).collect()
}

fn kernels<T: Scalar>(name: &str) -> Kernels<T> {
    let sgd = |sgd: Sgd| Kernels::new(Mean, sgd);
    let adam = |adam: Adam| Kernels::new(Mean, adam);
    let adagrad = |adagrad: Adagrad| Kernels::new(Mean, adagrad);
    match name {
        "sgd" => sgd(Sgd::new(0.1)),
        "sgd, decay" => sgd(Sgd::new(0.1).weight_decay(0.05)),
        "momentum" => sgd(Sgd::new(0.1).momentum(0.9)),
        "nesterov, decay" => sgd(Sgd::new(0.05)
            .momentum(0.8)
            .nesterov(true)
            .weight_decay(0.01)),
        "adam" => adam(Adam::new(0.01)),
        "adam, tuned" => adam(
            Adam::new(0.02)
                .betas(0.8, 0.9)
                .epsilon(1e-3)
                .weight_decay(0.1),
        ),
        "adamw" => adam(Adam::adamw(0.01)),
        "adamw, decay" => adam(Adam::adamw(0.02).weight_decay(0.3)),
        "adagrad" => adagrad(Adagrad::new(0.1)),
        "adagrad, tuned" => adagrad(
            Adagrad::new(0.1)
                .rate_decay(0.05)
                .epsilon(1e-3)
                .weight_decay(0.02),
        ),
        other => panic!("the reference has an unknown optimizer {other:?}"),
    }
}

fn check<T: Scalar>(name: &str, expected: &[f64]) {
    let mut weight = Aggregator::new(pattern::<T>(0), kernels(name)).unwrap();
    weight.set_pull_quota(0);
    for step in 1..=50 {
        weight.push(0, Update::dense(pattern(step))).unwrap();
        weight.optimize().unwrap();
    }
    assert_eq!(weight.get().len(), expected.len());
    for (ours, theirs) in weight.get().iter().zip(expected) {
        assert!(
            (ours.to_f64() - theirs).abs() < 1e-5,
            "{name}: {ours:?}, not {theirs}"
        );
    }
}

#[test]
fn fifty_steps_match_torch() {
    let reference: BTreeMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("optimizers.json")).unwrap();
    assert_eq!(reference.len(), 10);
    for (name, expected) in reference {
        check::<f32>(&name, &expected);
        check::<f64>(&name, &expected);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (kernels, words) in [
        (Kernels::new(Mean, Sgd::new(-0.1)), "learning rate is -0.1"),
        (
            Kernels::new(Mean, Sgd::new(f64::NAN)),
            "learning rate is NaN",
        ),
        (Kernels::new(Mean, Sgd::new(1e300)), "finite f32"),
        (Kernels::new(Mean, Sgd::new(0.1).momentum(-1.0)), "momentum"),
        (Kernels::new(Mean, Sgd::new(0.1).nesterov(true)), "nesterov"),
        (Kernels::new(Mean, Adam::new(0.1).betas(0.9, 1.0)), "betas"),
        (Kernels::new(Mean, Adam::new(0.1).epsilon(1e-60)), "epsilon"),
        (
            Kernels::new(Mean, Adagrad::new(0.1).rate_decay(-1.0)),
            "decay",
        ),
        (
            Kernels::new(Mean, Adam::new(0.1)).then_optimize(Adam::new(0.1)),
            "name of its own",
        ),
    ] {
        let error = Aggregator::new(vec![0.0f32], kernels).err().expect(words);
        assert!(error.message().contains(words), "{error}");
    }
}
