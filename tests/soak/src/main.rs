//! Kills, freezes, disconnects and adds ranks of real jobs at random, and checks what the others
//! make of it.

mod rank;
mod soak;
mod survivor;

use std::process::ExitCode;

const USAGE: &str = "\
usage: rallier-soak FAULTS [SEED]   strike that many times, and print how long recovery took
       rallier-soak survive FILE    be one rank: sum, shrink and grow, until FILE exists";

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let numbers: Option<Vec<u64>> = words.iter().map(|word| word.parse().ok()).collect();
    match (&words[..], numbers.as_deref()) {
        ([verb, stop], _) if verb == "survive" => survivor::survive(stop.as_ref()),
        (_, Some(&[faults])) => soak::soak(faults, 1),
        (_, Some(&[faults, seed])) => soak::soak(faults, seed),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
