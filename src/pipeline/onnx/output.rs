//! Puts a split into its folder. It replaces only files that an earlier split wrote.

use super::io_error;
use super::manifest::{Manifest, PLAN};
use crate::Result;
use crate::pipeline::{Plan, invalid};
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

const PICTURE: &str = "plan.svg";
const SCRATCH_PREFIX: &str = ".split-rallier-";
/// Where the earlier `plan.json` waits, in the scratch folder, while its files are replaced.
const EARLIER_PLAN: &str = "earlier.json";

/// Writes `plan`, and whatever `write_stages` puts in a scratch folder, into `folder`.
///
/// It never replaces one of `sources`.
pub(super) fn write_split(
    folder: &Path,
    plan: &Plan,
    sources: &HashSet<PathBuf>,
    write_stages: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let created: Vec<_> = folder.ancestors().take_while(missing).collect();
    let result = replace(&Path::new(".").join(folder), plan, sources, write_stages);
    if result.is_err() {
        // This removes only what is empty, and there is a better error to report than its own.
        created
            .into_iter()
            .for_each(|path| drop(fs::remove_dir(path)));
    }
    result
}

fn replace(
    folder: &Path,
    plan: &Plan,
    sources: &HashSet<PathBuf>,
    write_stages: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let failed = |error| io_error("write into", folder, error);
    let refuse = |name: &str, problem: &str| {
        let path = folder.join(name);
        let path = path.strip_prefix(".").unwrap_or(&path);
        let advice = "move it away, or choose another folder";
        Err(invalid("split", format!("{path:?} {problem}; {advice}")))
    };
    let exists = |name: &&String| folder.join(name).symlink_metadata().is_ok();

    fs::create_dir_all(folder).map_err(failed)?;
    // Splits into one folder take turns, so any scratch folder there is that of a dead one.
    let lock = File::open(folder).map_err(failed)?;
    lock.lock().map_err(failed)?;
    clear_interrupted(folder).map_err(failed)?;

    let scratch = tempfile::Builder::new()
        .prefix(SCRATCH_PREFIX)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(folder)
        .map_err(failed)?;
    write_stages(scratch.path())?;
    fs::write(scratch.path().join(PICTURE), plan.to_svg()).map_err(failed)?;
    let new = Manifest::write(scratch.path(), plan).map_err(failed)?;

    let earlier = Manifest::read(&folder.join(PLAN));
    for name in earlier.names().chain(new.names()).filter(exists) {
        let real = folder.join(name).canonicalize();
        if real.is_ok_and(|path| sources.contains(&path)) {
            return refuse(name, "is part of the model");
        }
        if !earlier.lists(name) {
            return refuse(
                name,
                "exists, and no split there has a record of writing it",
            );
        }
    }
    for name in earlier.names().filter(exists) {
        if !earlier.matches(folder, name).map_err(failed)? {
            return refuse(name, "has changed since a split wrote it");
        }
        if new.lists(name) {
            copy_permissions(&folder.join(name), &scratch.path().join(name)).map_err(failed)?;
        }
    }
    // Any weight can move to a new file, so that is no more open than any earlier stage's file.
    let stages = earlier
        .names()
        .filter(|name| ![PLAN, PICTURE].contains(&name.as_str()));
    let stages: Vec<_> = stages
        .filter(exists)
        .map(|name| folder.join(name))
        .collect();
    for name in new.names().filter(|name| !exists(name)) {
        copy_common_permissions(&stages, &scratch.path().join(name)).map_err(failed)?;
    }

    // From here on, the scratch folder tells the next split what this one was doing.
    let scratch = scratch.keep();
    swap(folder, &scratch, &earlier, &new).map_err(failed)?;
    fs::remove_dir_all(scratch).map_err(failed)
}

/// The plan goes first and comes last, so that it never describes a mix of two splits.
fn swap(folder: &Path, scratch: &Path, earlier: &Manifest, new: &Manifest) -> io::Result<()> {
    if earlier.lists(PLAN) {
        fs::rename(folder.join(PLAN), scratch.join(EARLIER_PLAN))?;
    }
    for name in earlier.names().filter(|name| !new.lists(name)) {
        if folder.join(name).exists() {
            fs::remove_file(folder.join(name))?;
        }
    }
    let others = new.names().map(String::as_str).filter(|&name| name != PLAN);
    others
        .chain([PLAN])
        .try_for_each(|name| fs::rename(scratch.join(name), folder.join(name)))
}

/// Removes the scratch folders of splits that were interrupted, and what they left half replaced.
fn clear_interrupted(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if !name.to_string_lossy().starts_with(SCRATCH_PREFIX) || !entry.file_type()?.is_dir() {
            continue;
        }
        let scratch = entry.path();
        if !folder.join(PLAN).exists() {
            let [earlier, new] = [EARLIER_PLAN, PLAN].map(|n| Manifest::read(&scratch.join(n)));
            for name in earlier.names().chain(new.names()) {
                let was_moved = !scratch.join(name).exists();
                if earlier.matches(folder, name)? || (was_moved && new.matches(folder, name)?) {
                    fs::remove_file(folder.join(name))?;
                }
            }
        }
        fs::remove_dir_all(scratch)?;
    }
    Ok(())
}

/// Gives `to` the owner of the most private of `files`, and only the rights that all of them grant.
fn copy_common_permissions(files: &[PathBuf], to: &Path) -> io::Result<()> {
    let modes = files.iter().map(|file| Ok((file.metadata()?.mode(), file)));
    let modes = modes.collect::<io::Result<Vec<_>>>()?;
    let Some((_, private)) = modes
        .iter()
        .min_by_key(|(mode, _)| (mode & 0o007, mode & 0o070))
    else {
        return Ok(());
    };
    copy_permissions(private, to)?;
    let common = modes.iter().fold(0o777, |common, (mode, _)| common & mode);
    fs::set_permissions(to, Permissions::from_mode(common))
}

fn copy_permissions(from: &Path, to: &Path) -> io::Result<()> {
    let old = from.metadata()?;
    // Only root can give a file away. The mode means something else for another group, though.
    chown(to, Some(old.uid()), Some(old.gid())).or_else(|_| chown(to, None, Some(old.gid())))?;
    fs::set_permissions(to, old.permissions())
}
