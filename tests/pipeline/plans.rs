//! `plan.json`, the table and the picture.

use crate::graphs::graph;
use crate::passes::tied;
use crate::refused;
use rallier::pipeline::{Dim, Plan, SplitOptions, split};

const VERSION_1: &str = include_str!("fixtures/plan-v1.json");

#[test]
fn version_1_is_read_and_written() {
    let (mut whole, options) = tied();
    whole.nodes[2].outputs[0].shape = Some(vec!["batch".into(), Dim::Unknown, 4.into()]);
    whole.nodes[3].outputs[0].shape = None;
    let plan = split(&whole, &options).unwrap().plan;
    assert_eq!(plan.to_json(), VERSION_1);
    let from_notepad = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    assert_eq!(Plan::from_json(&from_notepad).unwrap(), plan);
}

#[test]
fn the_plan_of_an_onnx_model_from_release_0_1_opens_whole() {
    let text = include_str!("fixtures/plan-v1-onnx.json");
    let plan = Plan::from_json(text).unwrap();
    assert_eq!((plan.dims["batch"], plan.edges[0].bytes), (8, 96));
    assert_eq!(plan.to_json(), text);
}

#[test]
fn damaged_plans_are_refused() {
    let edited = |from, to| Plan::from_json(&VERSION_1.replacen(from, to, 1));
    refused(
        edited("\"version\": 1", "\"version\": 2"),
        &["version 2", "reads 1"],
    );
    refused(
        edited("\"to\": 1", "\"to\": 0"),
        &["\"a\"", "from stage 0 to stage 0"],
    );
    refused(edited("\"to\": 1", "\"to\": 3"), &["3 stages"]);
    refused(edited("\"to\": 1", "\"to\": 2"), &["\"a\" arrives twice"]);
    refused(edited("\"tag\": 1", "\"tag\": 0"), &["edge 1 has tag 0"]);
    refused(
        edited("\"owner\": 0", "\"owner\": 2"),
        &["\"c\"", "owner 2"],
    );
    refused(
        Plan::from_json(&VERSION_1[..200]),
        &["not a plan.json", "line"],
    );
}

#[test]
fn names_stay_text() {
    let name = "</text><script>&\"\u{1b}\0\u{ffff}";
    let whole = graph(&[&format!("{name} = x"), &format!("b = {name}")]);
    let mut plan = split(&whole, &SplitOptions::stages(2)).unwrap().plan;
    plan.dims.insert(name.into(), 1);
    let (picture, table) = (plan.to_svg(), plan.to_string());
    assert!(picture.contains(r"&lt;/text&gt;&lt;script&gt;&amp;&quot;\u{1b}\u{0}\u{ffff}"));
    assert!(table.contains(r#"</text><script>&"\u{1b}"#) && !picture.contains("<script"));
    assert!(!(picture + &table).contains(['\u{1b}', '\0', '\u{ffff}']));
}
