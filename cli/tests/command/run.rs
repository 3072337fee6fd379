//! `rallier run`, with shell scripts as the ranks.

use crate::support::{RALLIER, Running, finish, rallier, start, wait_until};
use rustix::process::Signal;
use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, Stdio};

/// Prints the rank's process id and its child's, then waits.
const WITH_A_CHILD: &str = "sleep 600 & echo $$ $!; wait";

fn job(options: &str, script: &str) -> Command {
    let mut command = rallier(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

fn process_ids(job: &Running, ranks: usize) -> Vec<String> {
    let lines = Vec::from_iter((0..ranks).map(|_| job.line())).join(" ");
    lines.split(' ').map(String::from).collect()
}

/// The letter that `ps` shows, with `Z` for a process that is gone.
fn state(pid: &str) -> char {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or(") Z".into());
    stat.rsplit_once(") ").unwrap().1.chars().next().unwrap()
}

#[track_caller]
fn wait_for_state(pids: &[String], letter: char) {
    let what = format!("{pids:?} are in state {letter}");
    wait_until(&what, || pids.iter().all(|pid| state(pid) == letter));
}

#[test]
fn each_rank_gets_its_place_and_none_of_an_outer_job() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE \
                  $OMP_NUM_THREADS$TORCHELASTIC_USE_AGENT_STORE";
    let outer = [
        ("RANK", "7"),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        ("OMP_NUM_THREADS", "9"),
    ];
    let done = finish(job("-n 3", script).envs(outer)).expect(0, "");
    assert_eq!(done.errors, "");
    assert_eq!(done.sorted_lines(), ["0 3 0 3 9", "1 3 1 3 9", "2 3 2 3 9"]);
}

#[test]
fn jobs_side_by_side_get_their_own_port_and_secret() {
    let script = "echo $MASTER_PORT $RALLIER_SECRET; exec sleep 600";
    let jobs = [(); 3].map(|()| start(&mut job("-n 2", script)));
    let mut seen = HashSet::new();
    for job in &jobs {
        let line = job.line();
        assert_eq!(line, job.line());
        let (port, secret) = line.split_once(' ').unwrap();
        assert_eq!(secret.len(), 64);
        assert!(seen.insert(port.to_owned()) && seen.insert(secret.to_owned()));
    }
    let given = finish(job("-n 1", "echo $RALLIER_SECRET").env("RALLIER_SECRET", "mine"));
    assert_eq!(given.lines, ["mine"]);
}

#[test]
fn arguments_reach_the_ranks_untouched() {
    let done = finish(rallier("run -n 1 printf %s\\n -n --help").args(["two words", "$HOME", ""]));
    assert_eq!(done.lines, ["-n", "--help", "two words", "$HOME", ""]);
}

#[test]
fn only_rank_zero_reads_the_input() {
    let mut running = start(job("-n 3 --label", "cat").stdin(Stdio::piped()));
    let input = running.child.stdin.take();
    input.unwrap().write_all(b"one\ntwo").unwrap();
    assert_eq!(running.finish().expect(0, "").lines, ["[0] one", "[0] two"]);
}

#[test]
fn lines_stay_whole() {
    let script = "printf $RANK; sleep 0.2; echo $RANK
                  for i in 1 2 3; do head -c 200000 /dev/zero | tr '\\0' $RANK; echo; done
                  printf error >&2; printf $RANK$RANK$RANK";
    let done = finish(&mut job("-n 4", script)).expect(0, "");
    assert_eq!(done.errors, "error\n".repeat(4));
    let lengths = [2, 3, 200_000, 200_000, 200_000];
    let expected = (0..4).flat_map(|rank| lengths.map(|length| rank.to_string().repeat(length)));
    assert!(done.sorted_lines().into_iter().eq(expected));
}

#[test]
fn a_line_over_the_limit_loses_nothing() {
    let script = "[ $RANK = 1 ] || { head -c 3000000 /dev/zero | tr '\\0' x; echo; }";
    let done = finish(&mut job("-n 2 --label", script)).expect(0, "");
    assert!(done.lines == [format!("[0] {}", "x".repeat(3_000_000))]);
}

#[test]
fn the_output_of_a_lone_writer_arrives_byte_for_byte() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = [&b"a\r\nb\r\0\xff\n"[..], &[7; 3 << 20], b"no newline"].concat();
    std::fs::write(folder.path().join("in"), &bytes).unwrap();
    for ranks in [1, 3] {
        let script = format!(
            "'{RALLIER}' run -n {ranks} sh -c '[ $RANK != 0 ] || cat in; echo $RANK >&2' >out"
        );
        finish(
            Command::new("sh")
                .args(["-c", &script])
                .current_dir(&folder),
        )
        .expect(0, "");
        assert!(std::fs::read(folder.path().join("out")).unwrap() == bytes);
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    for (redirection, words) in [
        (">/dev/full", "cannot write the job's output: No space left"),
        ("2>/dev/full", ""),
        (">&-", "cannot write the job's output: Bad file descriptor"),
        ("2>&-", ""),
    ] {
        let script = format!(
            "'{RALLIER}' run -n 2 sh -c '[ $RANK = 1 ] || {{ echo a; echo b >&2; }}' {redirection}"
        );
        finish(Command::new("sh").args(["-c", &script])).expect(1, words);
    }
}

#[test]
fn a_filter_that_outlives_its_rank_is_waited_for() {
    let bash =
        |options: &str, script| finish(rallier(&format!("run {options} bash -c")).arg(script));
    for ranks in [1, 2] {
        // The last `sleep` keeps the filter's input open.
        let script = "exec > >(sleep 1; sort); echo data; sleep 600 &";
        let done = bash(&format!("-n {ranks}"), script).expect(0, "");
        assert_eq!(done.lines, vec!["data"; ranks]);
    }
    bash("-n 1 --grace 0", "exec > >(sleep 600; cat); echo data").expect(1, "has not read all");
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let script = format!(
        "trap '' HUP; exec '{RALLIER}' run -n 2 sh -c 'kill -HUP $PPID $$; sleep 0.3; echo alive'"
    );
    let done = finish(Command::new("sh").args(["-c", &script])).expect(0, "");
    assert_eq!(done.lines, ["alive"; 2]);
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    let script = format!("'{RALLIER}' run -n 2 yes | head -n 1");
    let done = finish(Command::new("sh").args(["-c", &script])).expect(0, "SIGPIPE");
    assert_eq!(done.lines, ["y"]);
}

#[test]
fn a_failure_names_the_rank_and_ends_the_others() {
    for (ending, code, words) in [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -9 $$", 137, "rank 1 was killed by signal 9 (SIGKILL)"),
    ] {
        let script = format!("[ $RANK = 1 ] && {ending}; {WITH_A_CHILD}");
        let done = finish(&mut job("-n 3", &script)).expect(code, words);
        assert_eq!(done.errors.lines().count(), 1, "{done:?}");
        let pids = done.lines.iter().flat_map(|line| line.split(' '));
        wait_for_state(&Vec::from_iter(pids.map(String::from)), 'Z');
    }
}

#[test]
fn a_rank_that_ignores_the_request_to_end_is_killed() {
    for grace in ["0", "100ms"] {
        let script = format!("trap '' TERM; {WITH_A_CHILD}");
        let running = start(&mut job(&format!("-n 2 --grace {grace}"), &script));
        let pids = process_ids(&running, 2);
        running.signal(Signal::TERM);
        running.finish().expect(143, "killing 2 of the ranks");
        wait_for_state(&pids, 'Z');
    }
}

#[test]
fn min_ranks_lets_the_job_outlive_a_failure() {
    let script = "[ $RANK = 0 ] && exit 5; sleep 1.5; echo done";
    let done = finish(&mut job("-n 3 --min-ranks 2", script));
    let done = done.expect(
        0,
        "rank 0 exited with status 5; the job goes on with 2 of 3",
    );
    assert_eq!(done.lines, ["done", "done"]);
    let script = "[ $RANK = 2 ] && exec sleep 600; exit 5";
    finish(&mut job("-n 3 --min-ranks 2", script)).expect(5, "the job failed");
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'echo usr1' USR1; trap 'echo saved; exit 0' TERM; echo ready
                  while :; do sleep 0.05; done";
    let running = start(&mut job("-n 2", script));
    assert_eq!([running.line(), running.line()], ["ready"; 2]);
    running.signal(Signal::USR1);
    assert_eq!([running.line(), running.line()], ["usr1"; 2]);
    running.signal(Signal::TERM);
    assert_eq!(running.finish().expect(0, "").lines, ["saved"; 2]);
}

#[test]
fn the_job_is_suspended_and_resumed_as_a_whole() {
    let running = start(&mut job("-n 2", WITH_A_CHILD));
    let mut pids = process_ids(&running, 2);
    pids.push(running.child.id().to_string());
    running.signal(Signal::TSTP);
    wait_for_state(&pids, 'T');
    running.signal(Signal::CONT);
    wait_for_state(&pids, 'S');
}

#[test]
fn killing_the_launcher_leaves_no_orphans() {
    let running = start(&mut job("-n 3", WITH_A_CHILD));
    let pids = process_ids(&running, 3);
    running.signal(Signal::KILL);
    wait_for_state(&pids, 'Z');
}

#[test]
fn what_a_successful_job_leaves_running_is_ended() {
    let done = finish(&mut job("-n 2", "sleep 600 & echo $!")).expect(0, "");
    assert_eq!(done.lines.len(), 2);
    wait_for_state(&done.lines, 'Z');
}

#[test]
fn ranks_get_their_own_cores_unless_told_otherwise() {
    let all = rustix::thread::sched_getaffinity(None).unwrap().count();
    let script = "env -u OMP_NUM_THREADS nproc; grep Cpus_allowed: /proc/self/status";
    let lines = finish(&mut job("-n 2", script)).sorted_lines();
    let counts = lines[..2].iter().map(|line| line.parse::<u32>().unwrap());
    assert_eq!(counts.sum::<u32>(), all.max(2));
    assert_eq!(lines[2] == lines[3], all == 1, "{lines:?}");
    let lines = finish(&mut job("-n 2 --no-pin", script)).sorted_lines();
    assert_eq!(lines[..2], [all.to_string(), all.to_string()]);
}

#[test]
fn bad_command_lines_start_nothing() {
    for (line, code, words) in [
        ("run -n 0 echo ran", 2, "is 0, but must be from 1 to 65536"),
        ("run -n 65537 echo ran", 2, "from 1 to 65536"),
        (
            "run -n 2 --min-ranks 3 echo ran",
            2,
            "from 1 to the job's 2",
        ),
        ("run -n 2 --grace soon echo ran", 2, "15m or 2h, or 0"),
        ("run -n 2", 2, "<COMMAND>"),
        (
            "run -n 2 ./absent",
            1,
            "cannot start \"./absent\" as rank 0",
        ),
    ] {
        assert!(
            finish(&mut rallier(line))
                .expect(code, words)
                .lines
                .is_empty()
        );
    }
    let done = finish(rallier("run -n 2 echo ran").env("RALLIER_TIMEOUT", "soon"));
    assert!(
        done.expect(2, "RALLIER_TIMEOUT is \"soon\"")
            .lines
            .is_empty()
    );
}
