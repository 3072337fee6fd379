//! The `rallier` command as a library, so that another program can embed it.

mod bench;
mod doctor;
mod run;
mod serve;
mod split;
mod status;

use clap::{Parser, Subcommand};
use rallier::{ErrorKind, Result};
pub use run::reserve_closed_descriptors;
use std::ffi::OsString;
use std::io::Write;

/// The status for a command line that makes no sense, as clap has it.
const USAGE_ERROR: u8 = 2;

/// Collective communication for distributed training.
#[derive(Parser)]
#[command(name = "rallier", bin_name = "rallier", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Status(status::Status),
    Bench(bench::Bench),
    Doctor(doctor::Doctor),
    Serve(serve::Serve),
    Split(split::Split),
}

/// Runs the command line `args`, whose first word is the program's name, and returns the status
/// to exit with. The running executable must be the `rallier` command: see [`main_embedded`].
pub fn main(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let executable = std::env::current_exe().unwrap_or_else(|_| "rallier".into());
    main_embedded(&[executable.into()], args)
}

/// Like [`main`], inside another program. `own_command` is what a shell would have to run in
/// place of the word `rallier`, such as `python -m rallier`: some subcommands start ranks with it.
pub fn main_embedded(
    own_command: &[OsString],
    args: impl IntoIterator<Item = impl Into<OsString>>,
) -> u8 {
    reserve_closed_descriptors();
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    let again = [own_command, args.get(1..).unwrap_or_default()].concat();
    let status = match CommandLine::try_parse_from(args) {
        Ok(line) => {
            dispatch(line.command, own_command, &again).unwrap_or_else(|error| report(&error))
        }
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    };
    // Only a Rust `main` does this by itself.
    let _ = std::io::stdout().flush();
    status
}

/// `again` is the whole command that runs this same command line once more.
fn dispatch(command: Command, own_command: &[OsString], again: &[OsString]) -> Result<u8> {
    match command {
        Command::Run(run) => run.run(own_command),
        Command::Status(status) => status.run(),
        Command::Bench(bench) => bench.run(again),
        Command::Doctor(doctor) => doctor.run(again),
        Command::Serve(serve) => serve.run(),
        Command::Split(split) => split.run(),
    }
}

/// Prints `error`, and returns the status to exit with.
fn report(error: &rallier::Error) -> u8 {
    let _ = std::io::stderr().write_all(format!("rallier: {error}\n").as_bytes());
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::Config => USAGE_ERROR,
        _ => 1,
    }
}

/// The process that `words` describe. With no words, it is one that cannot be started.
fn command_from(words: &[OsString]) -> std::process::Command {
    let mut command = std::process::Command::new(words.first().cloned().unwrap_or_default());
    command.args(words.iter().skip(1));
    command
}
