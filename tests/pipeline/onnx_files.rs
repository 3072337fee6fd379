//! Damaged and hostile ONNX files, and what a split leaves on disk.

use crate::refused;
use rallier::pipeline::onnx::{Measurements, Model};
use rallier::pipeline::{Plan, SplitOptions};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 128 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn number(tag: usize, value: usize) -> Vec<u8> {
    [varint(tag << 3), varint(value)].concat()
}

fn field(tag: usize, content: impl AsRef<[u8]>) -> Vec<u8> {
    [
        &varint(tag << 3 | 2),
        &varint(content.as_ref().len()),
        content.as_ref(),
    ]
    .concat()
}

fn add(a: &str, b: &str, sum: &str) -> Vec<u8> {
    field(
        1,
        [field(1, a), field(1, b), field(2, sum), field(4, "Add")].concat(),
    )
}

/// A model from the float `x`, with the axis `n`, to `y`.
fn model(parts: &[Vec<u8>]) -> Vec<u8> {
    let tensor = field(
        2,
        field(
            1,
            [number(1, 1), field(2, field(1, field(2, "n")))].concat(),
        ),
    );
    let ends = [(11, "x"), (12, "y")]
        .map(|(tag, name)| field(tag, [field(1, name), tensor.clone()].concat()));
    [
        number(1, 8),
        field(7, [parts, &ends].concat().concat()),
        field(8, number(2, 17)),
    ]
    .concat()
}

fn chain() -> Vec<u8> {
    model(&[add("x", "x", "a"), add("a", "x", "b"), add("b", "a", "y")])
}

/// A model whose weight is two floats in another file.
fn external(address: &[(&str, &str)]) -> Vec<u8> {
    let mut weight = vec![number(1, 2), number(2, 1), field(8, "w"), number(14, 1)];
    weight.extend(
        address
            .iter()
            .map(|(key, value)| field(13, [field(1, key), field(2, value)].concat())),
    );
    model(&[
        add("x", "x", "a"),
        add("a", "w", "y"),
        field(5, weight.concat()),
    ])
}

fn listing(folder: &Path) -> String {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    Vec::from_iter(names.collect::<std::collections::BTreeSet<_>>()).join(" ")
}

fn contents(folder: &Path) -> Vec<Vec<u8>> {
    let read = |name| fs::read(folder.join(name)).unwrap();
    listing(folder).split(' ').map(read).collect()
}

fn split(model: &Model, folder: &Path, stages: usize) -> rallier::Result<Plan> {
    model.split_into(folder, &SplitOptions::stages(stages))
}

#[test]
fn every_truncation_is_refused() {
    let whole = chain();
    for length in 0..whole.len() {
        refused(
            Model::from_bytes(whole[..length].to_vec()),
            &["truncated, or not an ONNX model"],
        );
    }
    assert_eq!(
        Model::from_bytes(whole)
            .unwrap()
            .graph()
            .unwrap()
            .nodes
            .len(),
        3
    );
}

#[test]
fn other_files_are_refused() {
    for other in [
        &b"{\"stages\": []}"[..],
        b"PK\x03\x04",
        b"<!DOCTYPE html>",
        &[0; 99],
        &[255; 99],
    ] {
        refused(Model::from_bytes(other.to_vec()), &["not an ONNX model"]);
    }
    refused(
        Model::from_bytes(b"version https://git-lfs.github.com/spec/v1".to_vec()),
        &["git lfs pull"],
    );
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("huge.onnx");
    refused(Model::open(&path), &["cannot read", "huge.onnx"]);
    refused(Model::open(folder.path()), &["not a regular file"]);
    fs::File::create(&path).unwrap().set_len(3 << 30).unwrap();
    refused(Model::open(&path), &["huge.onnx", "2 GiB"]);
}

#[test]
fn nesting_has_a_limit() {
    let nested = |depth| {
        let wrap = |graph, _| {
            field(
                1,
                [field(2, "y"), field(4, "If"), field(5, field(6, graph))].concat(),
            )
        };
        Model::from_bytes(model(&[(0..depth).fold(add("x", "x", "y"), wrap)]))
    };
    assert_eq!(nested(32).unwrap().graph().unwrap().nodes[0].inputs, ["x"]);
    refused(nested(33), &["nested more than 32"]);
    refused(nested(3000), &["nested more than 32"]);
}

#[test]
fn a_cycle_leaves_no_output() {
    let folder = tempfile::tempdir().unwrap();
    let cyclic = Model::from_bytes(model(&[add("x", "y", "a"), add("a", "x", "y")])).unwrap();
    refused(
        split(&cyclic, &folder.path().join("out"), 2),
        &["cycle through node \"a\""],
    );
    assert_eq!(listing(folder.path()), "");
}

#[test]
fn measurements_replace_the_estimates_or_say_what_is_wrong() {
    let graph = |text: &str| {
        Model::from_bytes(chain())?
            .measured(Measurements::from_json(text)?)
            .graph()
    };
    let nodes =
        graph("\u{feff}{\"microseconds\": {\"a\": 1.5,\r\n\"y\": 2e3}, \"bytes\": {\"b\": 64}}")
            .unwrap()
            .nodes;
    let figures = nodes
        .iter()
        .map(|node| (node.compute, node.outputs[0].bytes));
    assert_eq!(
        Vec::from_iter(figures),
        [(1500, 4), (0, 64), (2_000_000, 4)]
    );
    for (text, words) in [
        (
            r#"{"microseconds": {"z": 1}}"#,
            "the node \"z\", which this model does not have",
        ),
        (
            r#"{"microseconds": {"a": 1}, "bytes": {"z": 1}}"#,
            "the value \"z\"",
        ),
        (
            r#"{"microseconds": {"a": 1, "a": 2}}"#,
            "\"a\" is given twice",
        ),
        (r#"{"microseconds": {"a": -1}}"#, "\"a\" has -1"),
        (r#"{"microseconds": {"a": 0}}"#, "no node any time"),
        (r#"{"seconds": {"a": 1}}"#, "unknown field `seconds`"),
        (r#"{"microseconds": {"a": "1,5"}}"#, "string \"1,5\""),
    ] {
        refused(graph(text), &[words]);
    }
}

#[test]
fn a_dim_must_exist_and_fit() {
    let model = || Model::from_bytes(chain()).unwrap();
    refused(model().dim("m", 4), &["\"m\"", "[\"n\"]"]);
    refused(model().dim("n", 0), &["\"n\" was given 0"]);
    assert_eq!(
        model().dim("n", 7).unwrap().graph().unwrap().nodes[1].outputs[0].bytes,
        28
    );
}

#[test]
fn external_data_must_lie_whole_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, [0; 8]).unwrap();
    fs::write(folder.join("data"), b"..weights!").unwrap();
    symlink(&outside, folder.join("link")).unwrap();
    let open = |address: &[(&str, &str)]| {
        fs::write(folder.join("model.onnx"), external(address)).unwrap();
        Model::open(folder.join("model.onnx"))
    };
    for location in ["../outside", "link", outside.to_str().unwrap()] {
        refused(
            open(&[("location", location)]),
            &["\"w\"", location, "outside the model's folder"],
        );
    }
    refused(
        open(&[("location", "gone")]),
        &["\"gone\"", "cannot be read"],
    );
    refused(open(&[]), &["not a regular file"]);
    refused(
        open(&[("location", "data"), ("offset", "3")]),
        &["truncated", "10 bytes"],
    );
    refused(
        open(&[("location", "data"), ("offset", &u64::MAX.to_string())]),
        &["truncated"],
    );
    refused(open(&[("location", "data"), ("length", "-1")]), &["\"-1\""]);
    refused(
        Model::from_bytes(external(&[("location", "data")])),
        &["no folder"],
    );

    let (model, out) = (
        open(&[("location", "data"), ("offset", "2")]).unwrap(),
        root.path().join("a/b"),
    );
    split(&model, &out, 2).unwrap();
    assert_eq!(fs::read(out.join("stage1.onnx.data")).unwrap(), b"weights!");

    // A failure half way keeps an earlier split, and leaves no new folder.
    fs::write(folder.join("data"), "..w").unwrap();
    refused(split(&model, &out, 1), &["truncated"]);
    assert_eq!(
        listing(&out),
        "plan.json plan.svg stage0.onnx stage1.onnx stage1.onnx.data"
    );
    refused(split(&model, &root.path().join("c/d"), 2), &["truncated"]);
    assert_eq!(listing(root.path()), "a model outside");
}

#[test]
fn the_links_of_the_hugging_face_cache_are_followed() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    ["blobs", "snapshot"]
        .iter()
        .for_each(|folder| fs::create_dir(at(folder)).unwrap());
    fs::write(at("blobs/1"), external(&[("location", "data")])).unwrap();
    fs::write(at("blobs/2"), b"weights!").unwrap();
    symlink("../blobs/1", at("snapshot/model.onnx")).unwrap();
    symlink("../blobs/2", at("snapshot/data")).unwrap();
    split(
        &Model::open(at("snapshot/model.onnx")).unwrap(),
        &at("out"),
        2,
    )
    .unwrap();
    assert_eq!(fs::read(at("out/stage1.onnx.data")).unwrap(), b"weights!");
}

#[test]
fn only_an_earlier_split_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let (out, model) = (folder.path(), Model::from_bytes(chain()).unwrap());
    fs::write(out.join("notes"), "mine").unwrap();
    split(&model, out, 3).unwrap();
    let plan = split(&model, out, 2).unwrap();
    assert_eq!(
        listing(out),
        "notes plan.json plan.svg stage0.onnx stage1.onnx"
    );
    assert_eq!(
        Plan::from_json(&fs::read_to_string(out.join("plan.json")).unwrap()).unwrap(),
        plan
    );

    refused(
        split(&Model::open(out.join("stage1.onnx")).unwrap(), out, 1),
        &["is part of the model"],
    );
    fs::write(out.join("plan.json"), "mine").unwrap();
    refused(
        split(&model, out, 2),
        &["plan.json", "no split there has a record"],
    );
}

#[test]
fn a_file_that_the_user_made_or_changed_is_never_touched() {
    let model = Model::from_bytes(chain()).unwrap();
    let after = |edit: &dyn Fn(&Path)| {
        let folder = tempfile::tempdir().unwrap();
        split(&model, folder.path(), 3).unwrap();
        edit(folder.path());
        let before = contents(folder.path());
        let result = split(&model, folder.path(), 2);
        assert!(result.is_ok() || contents(folder.path()) == before);
        result.map(|_| listing(folder.path()))
    };
    let mine = ["stage0.onnx.data", "stage2.onnx.data", "stage3.onnx"];
    assert_eq!(
        after(&|out| mine
            .iter()
            .for_each(|name| fs::write(out.join(name), "mine").unwrap()))
        .unwrap(),
        "plan.json plan.svg stage0.onnx stage0.onnx.data stage1.onnx stage2.onnx.data stage3.onnx"
    );
    for name in ["stage0.onnx", "stage2.onnx", "plan.svg", "plan.json"] {
        let same_length = |out: &Path| {
            let mut bytes = fs::read(out.join(name)).unwrap();
            *bytes.iter_mut().find(|byte| **byte == b'a').unwrap() = b'z';
            fs::write(out.join(name), bytes).unwrap();
        };
        refused(after(&same_length), &[name, "has changed"]);
    }
    let linked = |out: &Path| {
        fs::rename(out.join("stage1.onnx"), out.join("moved")).unwrap();
        symlink("moved", out.join("stage1.onnx")).unwrap();
    };
    refused(after(&linked), &["stage1.onnx", "has changed"]);
}

#[test]
fn a_replaced_file_keeps_its_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let (out, model) = (folder.path(), Model::from_bytes(chain()).unwrap());
    let modes = [
        ("plan.json", 0o640),
        ("plan.svg", 0o666),
        ("stage1.onnx", 0o400),
    ];
    split(&model, out, 3).unwrap();
    for (name, mode) in modes {
        fs::set_permissions(out.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    split(&model, out, 2).unwrap();
    for (name, mode) in modes {
        assert_eq!(
            fs::metadata(out.join(name)).unwrap().permissions().mode() & 0o777,
            mode
        );
    }
}

#[test]
fn a_new_file_is_as_private_as_the_earlier_stages() {
    let folder = tempfile::tempdir().unwrap();
    let (out, model) = (folder.path(), Model::from_bytes(chain()).unwrap());
    split(&model, out, 2).unwrap();
    for (name, mode) in [("stage0.onnx", 0o640), ("stage1.onnx", 0o604)] {
        fs::set_permissions(out.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    split(&model, out, 3).unwrap();
    let new = fs::metadata(out.join("stage2.onnx")).unwrap();
    assert_eq!(new.permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_next_split_clears_one_that_was_interrupted_at_any_step() {
    let model = Model::from_bytes(chain()).unwrap();
    // The moves by which three stages, in the scratch folder `s`, replace two.
    let moves = [
        ("plan.json", "s/earlier.json"),
        ("s/plan.svg", "plan.svg"),
        ("s/stage0.onnx", "stage0.onnx"),
        ("s/stage1.onnx", "stage1.onnx"),
        ("s/stage2.onnx", "stage2.onnx"),
        ("s/plan.json", "plan.json"),
    ];
    for done in 0..=moves.len() {
        let folder = tempfile::tempdir().unwrap();
        let at = |path: &str| folder.path().join(path);
        split(&model, folder.path(), 2).unwrap();
        split(&model, &at("s"), 3).unwrap();
        for (from, to) in &moves[..done] {
            fs::rename(at(from), at(to)).unwrap();
        }
        fs::rename(at("s"), at(".split-rallier-dead")).unwrap();
        fs::create_dir(at(".splits")).unwrap();
        split(&model, folder.path(), 1).unwrap();
        assert_eq!(
            listing(folder.path()),
            ".splits plan.json plan.svg stage0.onnx"
        );
    }
}

#[test]
fn splits_into_one_folder_take_turns() {
    let folder = tempfile::tempdir().unwrap();
    let again = || split(&Model::from_bytes(chain()).unwrap(), folder.path(), 2).unwrap();
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(again))));
    assert_eq!(
        listing(folder.path()),
        "plan.json plan.svg stage0.onnx stage1.onnx"
    );
}

#[test]
fn fields_from_a_later_onnx_are_kept() {
    let (in_node, in_graph, in_model) =
        (field(900, "node"), field(901, "graph"), field(902, "model"));
    let node = field(
        1,
        [
            field(1, "a"),
            field(2, "y"),
            field(4, "Neg"),
            in_node.clone(),
        ]
        .concat(),
    );
    let bytes = [
        model(&[add("x", "x", "a"), node, in_graph.clone()]),
        in_model.clone(),
    ]
    .concat();
    let folder = tempfile::tempdir().unwrap();
    split(&Model::from_bytes(bytes).unwrap(), folder.path(), 2).unwrap();
    let written = fs::read(folder.path().join("stage1.onnx")).unwrap();
    for kept in [in_node, in_graph, in_model] {
        assert!(written.windows(kept.len()).any(|window| window == kept));
    }
}
