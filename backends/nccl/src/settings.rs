//! Refuses the settings of NCCL that would override the backend's configuration.

use std::env::var_os;
use std::io;
use std::path::PathBuf;

const REFUSED: [(&str, &str); 2] = [
    (
        "NCCL_COMM_BLOCKING",
        "a call that waits for a dead rank could not be aborted",
    ),
    (
        "NCCL_COMM_SPLIT_SHARE_RESOURCES",
        "aborting one gang would spoil the results of its parent and its sub-gangs",
    ),
];

pub fn check() -> io::Result<()> {
    for (name, harm) in REFUSED {
        if let Some((value, place)) = find(name)
            && !matches!(value.trim(), "" | "0")
        {
            return Err(io::Error::other(format!(
                "{name}={value} is set in {place}, and with it {harm}: set {name}=0"
            )));
        }
    }
    Ok(())
}

/// The value of `name` and where it is set, from the places that NCCL reads, in its order.
fn find(name: &str) -> Option<(String, String)> {
    if let Some(value) = var_os(name) {
        return Some((value.to_string_lossy().into(), "the environment".into()));
    }
    let named = var_os("NCCL_CONF_FILE").filter(|file| !file.is_empty());
    let own = (named.map(PathBuf::from)).or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
    let mut files = own.into_iter().chain(["/etc/nccl.conf".into()]);
    files.find_map(|file| {
        let bytes = std::fs::read(&file).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let value = (text.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
        Some((value.into(), file.display().to_string()))
    })
}
