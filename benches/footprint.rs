//! What a job costs beside its calls' time: `cargo bench --bench footprint`.
//!
//! It fails if a figure is over its target.

use rallier::{ErrorKind, Gang, Launch, ReduceOp, Result};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

fn report(what: &str, figure: f64, target: f64) {
    println!("{what}: {figure:.2} (target: under {target})");
    assert!(figure < target);
}

fn peak_mebibytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    peak.and_then(|kibibytes| kibibytes.parse().ok())
        .unwrap_or(f64::NAN)
        / 1024.0
}

/// Of all this process's threads.
fn cpu_seconds() -> f64 {
    let threads = std::fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten();
    let nanoseconds = |thread: std::fs::DirEntry| {
        let statistics = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        statistics.split(' ').next()?.parse::<f64>().ok()
    };
    threads.filter_map(nanoseconds).sum::<f64>() / 1e9
}

async fn take_part(topic: &str) -> Result<()> {
    let mut buffer = vec![1f32; if topic == "memory" { 1 << 28 } else { 1 }];
    let before = peak_mebibytes();
    let gang = Gang::from_env().await?;
    gang.all_reduce(&mut buffer, ReduceOp::Sum).await?;
    let (first, backend) = (gang.rank() == 0, gang.backend(1).unwrap_or_default());
    let (began, used) = (Instant::now(), cpu_seconds());
    match topic {
        "memory" if first => report(
            &format!("MiB beside a buffer of 1 GiB, {backend}"),
            peak_mebibytes() - before,
            16.0,
        ),
        "waiting" if first => {
            gang.barrier().await?;
            let share = (cpu_seconds() - used) / began.elapsed().as_secs_f64();
            report(
                &format!("% of a core while a peer is late, {backend}"),
                100.0 * share,
                2.0,
            );
            return gang.close().await;
        }
        "waiting" => {
            std::thread::sleep(Duration::from_secs(1));
            gang.barrier().await?;
        }
        "mismatch" => {
            // Each waits for another to send, so only the control threads can notice.
            let failed = gang
                .broadcast(&mut buffer, (gang.rank() + 1) % gang.size())
                .await
                .is_err_and(|error| error.kind() == ErrorKind::Mismatch);
            let seconds = if failed {
                began.elapsed().as_secs_f64()
            } else {
                f64::NAN
            };
            first.then(|| {
                report(
                    &format!("s until a silent mismatch is named, {backend}"),
                    seconds,
                    2.0,
                )
            });
            return Ok(());
        }
        _ => {}
    }
    gang.close().await
}

fn main() -> Result<ExitCode> {
    if Launch::is_rank()? {
        let topic = std::env::args().nth(1).unwrap_or_default();
        return rallier::block_on(take_part(&topic)).map(|()| ExitCode::SUCCESS);
    }
    for backend in rallier::backends() {
        for (topic, ranks) in [
            ("memory", 2),
            ("waiting", 2),
            ("mismatch", 3),
            ("scale", 128),
        ] {
            let began = Instant::now();
            let outcome = Launch::new(ranks).run(|_| {
                let mut rank = Command::new(std::env::current_exe().unwrap_or_default());
                rank.arg(topic).env("RALLIER_BACKEND", &backend);
                rank
            })?;
            if !outcome.success() {
                return Ok(ExitCode::FAILURE);
            } else if topic == "scale" {
                report(
                    &format!("s for a whole job of 128 ranks, {backend}"),
                    began.elapsed().as_secs_f64(),
                    10.0,
                );
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
