//! The processor time that this process's control group may use, as a container's limit sets it.

use serde::{Deserialize, Serialize};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quota {
    /// Names the control group within its machine. Its processes share the quota.
    pub group: u64,
    /// How many cores it may keep busy.
    pub cores: f32,
}

impl Quota {
    /// The tightest on this process, if there is any.
    pub fn of_this_process() -> Option<Self> {
        let read = |file| fs::read_to_string(file).ok();
        Self::find(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
    }

    fn find(groups: &str, mounts: &str) -> Option<Self> {
        let folders = mounts.lines().filter_map(|mount| own_folder(groups, mount));
        let quotas = folders.flat_map(|(top, own)| {
            let visible = own.ancestors().take_while(|each| each.starts_with(&top));
            Vec::from_iter(visible.filter_map(Self::read))
        });
        quotas.min_by(|one, other| one.cores.total_cmp(&other.cores))
    }

    /// No limit is "max" in version 2 of control groups, and -1 in version 1.
    fn read(folder: &Path) -> Option<Self> {
        let read = |file| fs::read_to_string(folder.join(file)).ok();
        let version_1 = || Some([read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?].join(" "));
        let text = read("cpu.max").or_else(version_1)?;
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        let (time, period) = (numbers.next()??, numbers.next()??);
        Some(Self {
            group: folder.metadata().ok()?.ino(),
            cores: time as f32 / period.max(1) as f32,
        })
    }
}

/// Where a line of `mountinfo` mounts the processor's control groups, and this process's there.
fn own_folder(groups: &str, mount: &str) -> Option<(PathBuf, PathBuf)> {
    let (places, system) = mount.split_once(" - ")?;
    let (mut places, mut system) = (places.split(' ').skip(3), system.split(' '));
    let (root, top) = (places.next()?, Path::new(places.next()?));
    let has = |list: &str, name| list.split(',').any(|each| each == name);
    let controller = match (system.next()?, system.nth(1)?) {
        ("cgroup2", _) => "",
        ("cgroup", options) if has(options, "cpu") => "cpu",
        _ => return None,
    };
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has(controllers, controller).then_some(Path::new(path))
    })?;
    Some((top.into(), top.join(own.strip_prefix(root).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(groups: &str, root: &str, system: &str, files: &[(&str, &str)]) -> Option<f32> {
        let top = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = top.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let top = top.path().display();
        let mounts = format!("1 0 8:1 / / rw - ext4 sda rw\n2 1 0:9 {root} {top} rw - {system}\n");
        Quota::find(groups, &mounts).map(|quota| quota.cores)
    }

    #[test]
    fn the_tightest_quota_above_this_process_counts_in_both_versions() {
        let (two, one) = ("cgroup2 none rw", "cgroup none rw,cpu,cpuacct");
        let nested = [
            ("pod/cpu.max", "150000 100000\n"),
            ("pod/own/cpu.max", "max 100000\n"),
            ("other/cpu.max", "1000 100000\n"),
        ];
        assert_eq!(cores("0::/pod/own\n", "/", two, &nested), Some(1.5));
        assert_eq!(cores("0::/\n", "/", two, &nested), None);
        let groups = "3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/\n";
        let period = ("cpu.cfs_period_us", "100000\n");
        for (quota, expected) in [("200000\n", Some(2.0)), ("-1\n", None)] {
            let files = [("cpu.cfs_quota_us", quota), period];
            assert_eq!(cores(groups, "/docker/a", one, &files), expected);
        }
    }
}
