//! The flight recorder and trace files.

use crate::helpers::*;
use crate::support::{Job, is_rank};
use serde_json::Value;

#[test]
fn an_error_quotes_the_last_calls_however_many_were_made() {
    Job::new(2).run_owned(async |gang| {
        for count in 1..=1500 {
            checked_sum(&gang, count).await.unwrap();
        }
        let error = checked_sum(&gang, gang.rank()).await.unwrap_err();
        assert_says(
            &error,
            &["the last calls here were #1499 all_reduce", "1500 u32"],
        );
    });
}

#[test]
fn each_rank_writes_a_whole_trace_even_without_closing() {
    let folder = (!is_rank()).then(|| tempfile::tempdir().unwrap());
    let path = folder
        .as_ref()
        .map(|folder| folder.path().join("a \"new\" folder"));
    let job = Job::new(2).env("RALLIER_TRACE", path.clone().unwrap_or_default().display());
    job.run_owned(async |gang| {
        let peer = 1 - gang.rank();
        checked_sum(&gang, 3).await.unwrap();
        gang.send_recv(&[1u8], peer, &mut [0u8], peer, 7)
            .await
            .unwrap();
        std::mem::forget(gang);
    });
    let files: Vec<_> = std::fs::read_dir(path.unwrap())
        .unwrap()
        .flatten()
        .collect();
    assert_eq!(files.len(), 2 * crate::support::backends().len());
    for file in files {
        let events: Vec<Value> =
            serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
        let find = |name: &str| events.iter().find(|event| event["name"] == name).unwrap();
        assert!(find("all_reduce")["ph"] == "X" && find("all_reduce")["dur"].is_number());
        assert_eq!(
            (&find("send")["args"]["tag"], &find("recv")["args"]["bytes"]),
            (&"7".into(), &1.into())
        );
    }
}
