use crate::support::{Finished, RALLIER, finish, rallier};

#[track_caller]
fn assert_has(done: &Finished, lines: &[&str]) {
    let plain = |line: &String| line.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in lines {
        let matching = done.lines.iter().filter(|it| plain(it).starts_with(line));
        assert_eq!(matching.count(), 1, "{line:?} in {done:#?}");
    }
}

#[test]
fn alone_it_describes_the_host_and_keeps_the_secret() {
    let variables = [("RALLIER_SECRET", "hunter2"), ("RALLIER_BACKEND", "tcp")];
    let done = finish(rallier("doctor").envs(variables)).expect(0, "");
    let lines = [
        "launcher none",
        "addresses 127.0.0.1",
        "secret RALLIER_SECRET",
        "encryption between hosts; NCCL's own traffic is never encrypted",
        "backend tcp: usable",
        "backend shm: usable, but not in RALLIER_BACKEND",
        "backend rdma: ",
        "limit open files: ",
    ];
    assert_has(&done, &lines);
    assert!(!format!("{done:?}").contains("hunter2"));
}

#[test]
fn under_a_launcher_it_tests_every_pair() {
    for backend in ["shm", "tcp"] {
        let mut command = rallier("run -n 4");
        let command = command
            .args([RALLIER, "doctor"])
            .env("RALLIER_BACKEND", backend);
        let links = format!("links 6 of 6 pairs work, 6 over {backend}");
        let lines = [
            "launcher rallier run, rank 0 of 4",
            "addresses 127.0.0.1 (loopback only)",
            &links,
            "bandwidth ",
            "latency ",
            "model RALLIER_NETWORK describes links between hosts",
        ];
        assert_has(&finish(command).expect(0, ""), &lines);
    }
}

#[test]
fn it_fails_on_a_setting_that_a_job_would_refuse() {
    for (name, value, message) in [
        ("RALLIER_TIMEOUT", "soon", "RALLIER_TIMEOUT is \"soon\""),
        (
            "RALLIER_INTERFACE",
            "wet0",
            "\"wet0\" (RALLIER_INTERFACE): this host has only lo (127.0.0.1)",
        ),
        ("RALLIER_ENCRYPT", "maybe", "RALLIER_ENCRYPT is \"maybe\""),
        ("RALLIER_NETWORK", "fast", "RALLIER_NETWORK is \"fast\""),
        ("RALLIER_BACKEND", "pigeon", "\"pigeon\" is unknown"),
    ] {
        let variables = [("RALLIER_SECRET", "any"), (name, value)];
        finish(rallier("doctor").envs(variables)).expect(2, message);
    }
}
