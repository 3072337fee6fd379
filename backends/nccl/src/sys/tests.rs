//! NVIDIA's own library and headers, which need no GPU. `tests/run nccl` installs them, and sets
//! `LD_LIBRARY_PATH` and `CPATH`.

use super::nccl::ncclConfig_t;
use crate::Nccl;
use rallier_core::communicator::CollectiveBackend;
use std::fmt::Write;
use std::mem::offset_of;
use std::process::{Command, Output};

pub(super) struct Declared {
    pub sizes: &'static [(&'static str, usize)],
    pub constants: &'static [(&'static str, i64)],
    pub functions: &'static [(&'static str, &'static str, &'static [&'static str])],
}

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    match rust.strip_prefix('*').map(str::trim_start) {
        Some(pointer) => match pointer.strip_prefix("const") {
            Some(target) => format!("{} const *", c_type(target)),
            None => format!("{} *", c_type(&pointer["mut".len()..])),
        },
        None => rust
            .replace("c_uint", "unsigned")
            .trim_start_matches("c_")
            .into(),
    }
}

/// Compiles and runs `body` as the `main` of a C program with both headers.
fn run_c(body: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let source = format!(
        "#include <stddef.h>\n#include <stdio.h>\n#include <string.h>\n#include <nccl.h>\n\
         int main(void) {{\n{body}\nreturn 0; }}\n"
    );
    std::fs::write(path("check.c"), source).unwrap();
    let text = |Output {
                    status,
                    stdout,
                    stderr,
                }| match status.success() {
        true => Ok(String::from_utf8(stdout).unwrap()),
        false => Err(format!("{status}: {}", String::from_utf8_lossy(&stderr))),
    };
    let mut compile = Command::new("cc");
    compile
        .args(["check.c", "-o", "check"])
        .current_dir(&folder);
    text(compile.output().unwrap())?;
    text(Command::new(path("check")).output().unwrap())
}

fn assertions(declared: &Declared) -> String {
    let sizes = (declared.sizes.iter()).map(|(name, size)| format!("sizeof({name}) == {size}"));
    let constants = (declared.constants.iter())
        .map(|(name, value)| format!("(long long)({name}) == {value}LL"));
    let functions = declared.functions.iter().map(|(name, result, arguments)| {
        let arguments: Vec<_> = arguments.iter().map(|each| c_type(each)).collect();
        let arguments = if arguments.is_empty() {
            "void".into()
        } else {
            arguments.join(", ")
        };
        let result = c_type(result);
        format!("__builtin_types_compatible_p(__typeof__({name}), {result} ({arguments}))")
    });
    let assert = |claim| format!("_Static_assert({claim}, \"{claim}\");\n");
    sizes
        .chain(constants)
        .chain(functions)
        .map(assert)
        .collect()
}

#[test]
#[ignore = "needs NVIDIA's headers: tests/run nccl"]
fn nvidias_headers_agree_on_every_type_constant_and_prototype() {
    run_c(&assertions(&super::nccl::DECLARED)).unwrap();
    run_c(&assertions(&super::cuda::DECLARED)).unwrap();
    let wrong = Declared {
        sizes: &[],
        constants: &[],
        functions: &[("ncclGetVersion", "ncclResult_t", &["*mut size_t"])],
    };
    assert!(
        run_c(&assertions(&wrong))
            .unwrap_err()
            .contains("ncclGetVersion")
    );
}

#[test]
#[ignore = "needs NVIDIA's headers: tests/run nccl"]
fn nvidias_headers_lay_out_the_configuration_alike_with_the_same_defaults() {
    let ours = super::nccl::NON_BLOCKING;
    let mut body = format!(
        "_Static_assert(sizeof(ncclUniqueId) == {} && sizeof(ncclConfig_t) >= {}, \"sizes\");\n\
         ncclConfig_t c = NCCL_CONFIG_INITIALIZER;\n\
         c.size = offsetof(ncclConfig_t, nvlsCTAs) + sizeof c.nvlsCTAs;\n\
         c.version = NCCL_VERSION(2, 27, 3);\nc.blocking = 0;\n",
        size_of::<super::nccl::ncclUniqueId>(),
        size_of::<ncclConfig_t>(),
    );
    let mut expected = String::new();
    macro_rules! compare {
        ($($field:ident)*) => {$(
            let (name, offset) = (stringify!($field), offset_of!(ncclConfig_t, $field));
            let (size, value) = (size_of_val(&ours.$field), ours.$field as i64);
            writeln!(expected, "{name} {offset} {size} {value}").unwrap();
            let values = format!("offsetof(ncclConfig_t, {name}), sizeof c.{name}, (long long)c.{name}");
            writeln!(body, r#"printf("{name} %zu %zu %lld\n", {values});"#).unwrap();
        )*};
    }
    compare!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare);
    compare!(trafficClass commName collnetEnable CTAPolicy shrinkShare nvlsCTAs);
    assert_eq!(run_c(&body).unwrap(), expected);
}

#[test]
#[ignore = "needs NVIDIA's library: tests/run nccl"]
fn nvidias_library_has_every_symbol_and_the_version_of_its_header() {
    let (library, mut version) = (crate::nccl::library().unwrap(), 0);
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { (library.ncclGetVersion)(&mut version) }, 0);
    let in_header = run_c(r#"printf("%d", NCCL_VERSION_CODE);"#).unwrap();
    assert_eq!(version.to_string(), in_header);
}

#[test]
#[ignore = "needs NVIDIA's library: tests/run nccl"]
fn nvidias_library_gives_a_new_id_each_time() {
    let (first, second) = (Nccl.unique_id().unwrap(), Nccl.unique_id().unwrap());
    assert!(first != second && first != [0; _]);
}

#[test]
#[ignore = "needs NVIDIA's library: tests/run nccl"]
fn nvidias_library_and_the_backend_both_blame_a_missing_driver() {
    if super::open("libcuda.so.1").is_ok() {
        return eprintln!("not checked: this machine has a CUDA driver");
    }
    let ours = Nccl.devices().unwrap_err().to_string();
    assert!(
        ours.contains("no CUDA driver") && ours.contains("libcuda.so.1"),
        "{ours}"
    );
    let (comm, id) = (
        crate::nccl::Comm::unmade().unwrap(),
        Nccl.unique_id().unwrap(),
    );
    let nccls = comm.join(&id, 0, 1).unwrap_err().to_string();
    assert!(
        nccls.contains("NCCL error 1, unhandled cuda error"),
        "{nccls}"
    );
    assert!(nccls.contains("driver"), "{nccls}");
}
