//! The `rallier` command.

fn main() -> std::process::ExitCode {
    rallier_cli::main(std::env::args_os()).into()
}
