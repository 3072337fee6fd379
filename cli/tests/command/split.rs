//! `rallier split`. The `pipeline` tier runs it on real models.

use crate::support::{Finished, finish, rallier};
use std::path::Path;

/// y = relu(x · w) · wᵀ, where x has the axis `batch`.
const TIED: &[u8] = include_bytes!("tied.onnx");

fn split(folder: &Path, model: &[u8], options: &str) -> Finished {
    std::fs::write(folder.join("m.onnx"), model).unwrap();
    finish(rallier(&format!("split m.onnx --out out {options}")).current_dir(folder))
}

#[test]
fn it_writes_the_stages_and_prints_the_plan() {
    let folder = tempfile::tempdir().unwrap();
    let done = split(
        folder.path(),
        TIED,
        "--stages 2 --label head/=1 --dim batch=8",
    )
    .expect(0, "");
    let words = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
    let lines: Vec<_> = done.lines.iter().map(words).collect();
    for expected in [
        "0 0 -> 1 active f32[batch, 3] 96 B yes",
        "w 0 1 24 B",
        "Costs assume batch=8",
        "Unknown without a run: the cost of 0 of 4 nodes, or 0.0% of the estimate",
    ] {
        assert!(lines.iter().any(|line| line == expected), "{lines:#?}");
    }
    for name in ["stage0.onnx", "stage1.onnx", "plan.json", "plan.svg"] {
        assert!(folder.path().join("out").join(name).is_file());
    }
}

#[test]
fn mistakes_are_named_and_leave_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mistakes = [
        ("--stages 0", "0 stages"),
        ("--stages 2 --label tail=1", "label \"tail\""),
        ("--stages 2 --label head", "a whole number"),
        ("--stages 2 --dim rows=2", "[\"batch\"]"),
        (
            "--stages 2 --label head=1 --balance parameters",
            "cannot be used with",
        ),
    ];
    for (options, words) in mistakes {
        split(folder.path(), TIED, options).expect(2, words);
    }
    split(folder.path(), &TIED[..50], "--stages 2").expect(2, "\"m.onnx\": it is truncated");
    assert!(!folder.path().join("out").exists());
}
