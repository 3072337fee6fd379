//! `rallier status`, on jobs of `rallier bench`.

use crate::support::*;
use serde_json::Value;
use std::process::Command;

/// Has `script` run where only its own jobs can be found. `$0` is the command.
fn isolated(script: &str) -> Option<Command> {
    let unshare = |script: &str| {
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
        ]);
        command.args(["--mount-proc", "sh", "-ec", script, RALLIER]);
        let path = concat!(env!("PATH"), ":/usr/sbin:/sbin");
        command.env_clear().env("PATH", path);
        command
    };
    let up = "ip link set lo up";
    let works = unshare(up).output().is_ok_and(|done| done.status.success());
    works.then(|| unshare(&format!("{up}\n{script}")))
}

#[test]
fn it_finds_the_users_jobs_and_shows_whom_a_frozen_rank_holds_up() {
    let script = r#"
        "$0" status
        "$0" run -n 3 -- sh -c 'echo $$ >$HOME/$RANK; exec "$0" bench -b 4 -e 4 --iters 1000000000' "$0" >/dev/null &
        until [ "$("$0" status | grep -c all_reduce)" = 3 ]; do sleep 0.1; done
        kill -STOP "$(cat "$HOME/1")"
        sleep 0.5
        RALLIER_SECRET=wrong "$0" status >"$HOME/wrong" && exit 1
        grep -m 1 RALLIER_SECRET "$HOME/wrong"
        "$0" status --json >"$HOME/json" &
        "$0" status
        wait $!"#;
    let Some(mut command) = isolated(script) else {
        return eprintln!("skipped: namespaces cannot be made here");
    };
    let home = tempfile::tempdir().unwrap();
    let lines = finish(command.env("HOME", home.path())).expect(0, "").lines;
    assert_eq!(lines[0], "none of your jobs has a rank on this host");
    assert!(lines[1].contains("holds another secret"), "{lines:#?}");
    assert!(lines[2].ends_with(", 3 ranks"), "{lines:#?}");
    assert!(lines[5].contains("does not answer"), "{lines:#?}");
    for line in [&lines[4], &lines[6]] {
        assert!(
            line.contains("0-2") && line.contains("waits for "),
            "{line}"
        );
    }
    let read = |name| std::fs::read_to_string(home.path().join(name)).unwrap();
    let json: Value = serde_json::from_str(&read("json")).unwrap();
    let ranks = &json["jobs"][0]["ranks"];
    assert_eq!(ranks[1]["pid"].to_string(), read("1").trim());
    for gang in [0, 2].map(|rank| &ranks[rank]["gangs"][0]) {
        assert!(gang["waits_for"].as_array().unwrap().contains(&1.into()));
        assert!(gang["age"].as_f64().unwrap() > 0.2, "{gang}");
    }
}
