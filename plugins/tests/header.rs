//! Keeps `include/rallier_plugin.h` in step with `src/abi`.

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use std::path::Path;

const ENTRY: &str = r#"
#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
const RallierPlugin *rallier_plugin_entry(const RallierHost *host, RallierError *error);"#;

#[allow(clippy::field_reassign_with_default)]
fn generate(root: &Path) -> String {
    let rules = std::fs::read_to_string(root.join("src/abi/rules.txt")).unwrap();
    let rules: String = rules.lines().map(|line| format!("// {line}\n")).collect();
    let mut config = Config::default();
    config.language = Language::C;
    config.style = Style::Type;
    config.documentation_style = DocumentationStyle::C99;
    config.header = Some(format!(
        "// Rallier's plugin ABI. Generated from plugins/src/abi. MIT OR Apache-2.0.\n//\n{}\n\
         #ifndef RALLIER_PLUGIN_H\n#define RALLIER_PLUGIN_H",
        rules.replace("// \n", "//\n")
    ));
    config.trailer = Some(format!("{}\n\n#endif", ENTRY.trim_start()));
    config.no_includes = true;
    config.sys_includes = vec!["stddef.h".into(), "stdint.h".into()];
    config.usize_is_size_t = true;
    config.export.include = vec!["RallierEntry".into()];
    let builder = Builder::new().with_config(config);
    let bindings = builder.with_src(root.join("src/abi/mod.rs")).generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

#[test]
fn the_header_is_in_step() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, wanted) = (root.join("include/rallier_plugin.h"), generate(root));
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &wanted).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == wanted,
        "the header is stale: run `UPDATE_HEADER=1 cargo test -p rallier-plugin --test header`"
    );
}
