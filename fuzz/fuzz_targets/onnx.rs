//! The ONNX reader: any bytes are refused, or split into stages that can be read again.
#![no_main]

use rallier::pipeline::onnx::Model;
use rallier::pipeline::{Balance, Plan, SplitOptions, split};

/// Arithmetic on shapes, a convolution and a branch. Its edits reach what random bytes seldom do.
const SEED: &[u8] = include_bytes!("shapes.onnx");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes.to_vec(), bytes.len());
    let mut edited = SEED.to_vec();
    for &[low, high, byte] in bytes.as_chunks().0.iter().take(1 + bytes.len() % 4) {
        edited[usize::from(u16::from_le_bytes([low, high])) % SEED.len()] = byte;
    }
    check(edited, bytes.len());
});

fn check(bytes: Vec<u8>, choice: usize) {
    let balance = [Balance::Compute, Balance::ParameterBytes][choice % 2];
    let options = SplitOptions::stages(2).balance(balance);
    let Ok(model) = Model::from_bytes(bytes) else {
        return;
    };
    let Ok(result) = model.graph().and_then(|graph| split(&graph, &options)) else {
        return;
    };
    assert_eq!(
        Plan::from_json(&result.plan.to_json()).unwrap(),
        result.plan
    );
    assert!(!result.plan.to_string().contains('\u{1b}'));

    // Files are slow, so only some inputs get this far.
    if choice.is_multiple_of(7) {
        let folder = tempfile::tempdir().unwrap();
        model.split_into(&folder, &options).unwrap();
        for stage in ["stage0.onnx", "stage1.onnx"] {
            Model::open(folder.path().join(stage))
                .unwrap()
                .graph()
                .unwrap();
        }
    }
}
