use crate::support::{RALLIER, finish, rallier};
use serde_json::Value;

fn json(words: &str) -> Value {
    let command = &mut rallier(&format!("bench --json --iters 1 -w 0 {words}"));
    let document: Value =
        serde_json::from_str(&finish(command).expect(0, "").lines.concat()).unwrap();
    assert_eq!(document["wrong"], 0, "{document:#}");
    document
}

fn column(document: &Value, name: &str) -> Vec<Value> {
    let results = document["results"].as_array().unwrap();
    results.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let lines = finish(&mut rallier("bench -b 8 -e 1k -f 8 --iters 3"))
        .expect(0, "")
        .lines;
    let words = |line: usize| lines[line].split_whitespace().collect::<Vec<_>>();
    assert_eq!(lines[0], "# all_reduce: 2 ranks over shm");
    assert_eq!(
        words(1).join(" "),
        "# size count type redop root time algbw busbw #wrong"
    );
    assert_eq!(words(5)[..5], ["512", "128", "f32", "sum", "-1"]);
    assert!(
        lines[6].starts_with("# 2 ranks, 0 wrong elements"),
        "{lines:#?}"
    );
}

#[test]
fn every_operation_is_right_and_its_rates_follow_from_its_time() {
    let document = json("-n 3 --op all -b 100K -e 100K -r 2 --backend tcp");
    assert_eq!(
        (&document["ranks"], &document["backend"]),
        (&3.into(), &"tcp".into())
    );
    assert_eq!(column(&document, "op").len(), 10);
    for (row, factor, count) in [
        (0, 4.0 / 3.0, 25_600),
        (1, 2.0 / 3.0, 8_533),
        (4, 1.0, 25_600),
    ] {
        let number = |name| document["results"][row][name].as_f64().unwrap();
        assert_eq!(number("count"), f64::from(count));
        assert!((number("algbw") * number("time_us") * 1e3 / number("size") - 1.0).abs() < 1e-9);
        assert!((number("busbw") / number("algbw") - factor).abs() < 1e-9);
    }
}

#[test]
fn every_operation_is_right_on_shared_buffers() {
    let document = json("-n 3 --op all -b 300K -e 300K -r 2 --shared");
    assert_eq!(column(&document, "shared"), [true; 10]);
    assert_eq!(column(&document, "wrong"), [0; 10]);
}

#[test]
fn every_type_reduction_and_algorithm_is_right() {
    let all = json("-n 3 -d all -o all -b 1000 -e 1000");
    assert_eq!(column(&all, "type").len(), 8 * 8 + 4 * 5);
    let all = json("-n 3 --op Bcast,AllToAll -d half --algorithm all -b 1000 -e 1000");
    assert_eq!(
        column(&all, "algorithm")[4..],
        ["two_level", "pairwise", "bruck"]
    );
}

#[test]
fn it_is_one_rank_under_a_launcher() {
    let under = |words: &str| finish(rallier("run -n 3").arg(RALLIER).args(words.split(' ')));
    let lines = under("bench -e 8 --iters 1").expect(0, "").lines;
    assert!(
        lines.len() == 5 && lines[4].starts_with("# 3 ranks, 0 wrong"),
        "{lines:#?}"
    );
    under("bench -n 2").expect(2, "-n is 2, but the launcher started 3");
}

#[test]
fn the_plot_has_a_line_for_each_series() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a plot.svg");
    for sizes in ["-b 0 -e 4K -f 8", "-n 1 -b 8 -e 8"] {
        let words = format!("bench --iters 1 -d f32,bf16 {sizes} --plot");
        finish(rallier(&words).arg(&file)).expect(0, "");
        let svg = std::fs::read_to_string(&file).unwrap();
        for text in [
            "time (µs)",
            "bw (GB/s)",
            "all_reduce f32 sum",
            "all_reduce bf16 sum",
        ] {
            assert!(svg.contains(text), "{text} is not in {svg}");
        }
    }
}

#[test]
fn bad_flags_are_refused_once_and_before_any_rank_starts() {
    for (words, code, message) in [
        ("-b 2M -e 1M", 2, "must be at most -e"),
        ("-e 12Q", 2, "such as 8, 4K"),
        ("-f 1", 2, "1 is not in 2"),
        ("-i 0", 2, "give a larger -i"),
        ("-n 0", 2, "must be from 1 to 65536"),
        ("--op sort", 2, "takes all_reduce, all_gather"),
        ("-o bitxor", 2, "needs an integer type"),
        ("-r 2", 2, "must be from 0 to 1"),
        (
            "--algorithm bruck",
            2,
            "takes binomial_tree, recursive_doubling",
        ),
        ("--backend pigeon", 2, "\"pigeon\" is unknown"),
        ("--plot x.png", 2, "must end in .svg"),
        ("--plot no/such/folder.svg", 1, "cannot plot to"),
    ] {
        let done = finish(&mut rallier(&format!("bench {words}"))).expect(code, message);
        assert!(
            done.lines.is_empty() && !done.errors.contains("job failed"),
            "{done:#?}"
        );
    }
}
