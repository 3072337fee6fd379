//! The `rallier` command.

// By `main`, Rust has replaced a closed descriptor with one that swallows what is written.
// SAFETY: the section holds pointers to C functions, and this one only opens a file.
#[allow(unsafe_code)]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = rallier_cli::reserve_closed_descriptors;

fn main() -> std::process::ExitCode {
    rallier_cli::main(std::env::args_os()).into()
}
