//! Puts a split into its folder: all of it, or nothing.

use super::io_error;
use super::write::{data_name, model_name};
use crate::Result;
use crate::pipeline::{Plan, invalid};
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

const PLAN: &str = "plan.json";
const PICTURE: &str = "plan.svg";

/// Writes `plan`, and whatever `write_stages` puts in a scratch folder, into `folder`.
///
/// Only the files of an earlier split are replaced, and never one of `sources`.
pub(super) fn publish(
    folder: &Path,
    plan: &Plan,
    sources: &HashSet<PathBuf>,
    write_stages: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let earlier = fs::read_to_string(folder.join(PLAN)).ok();
    let earlier = earlier.and_then(|text| Plan::from_json(&text).ok());
    let earlier: BTreeSet<_> = earlier.iter().flat_map(file_names).collect();
    for name in earlier.iter().cloned().chain(file_names(plan)) {
        let path = folder.join(&name);
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        let problem = if path
            .canonicalize()
            .is_ok_and(|path| sources.contains(&path))
        {
            "is part of the model"
        } else if metadata.is_dir() || !earlier.contains(&name) {
            "exists, and is not from an earlier split"
        } else {
            continue;
        };
        return Err(invalid(
            "split",
            format!("{path:?} {problem}; choose another folder"),
        ));
    }

    let missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let created: Vec<_> = folder.ancestors().take_while(missing).collect();
    let result = replace(folder, plan, &earlier, write_stages);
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
    earlier: &BTreeSet<String>,
    write_stages: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let failed = |error| io_error("write into", folder, error);
    fs::create_dir_all(folder).map_err(failed)?;
    let scratch = tempfile::Builder::new()
        .prefix(".split")
        .tempdir_in(folder)
        .map_err(failed)?;
    write_stages(scratch.path())?;
    fs::write(scratch.path().join(PLAN), plan.to_json()).map_err(failed)?;
    fs::write(scratch.path().join(PICTURE), plan.to_svg()).map_err(failed)?;

    // The plan goes first and comes last, so that it never describes a mix of two splits.
    for path in earlier
        .iter()
        .map(|name| folder.join(name))
        .filter(|path| path.exists())
    {
        fs::remove_file(path).map_err(failed)?;
    }
    for name in file_names(plan).filter(|name| scratch.path().join(name).exists()) {
        fs::rename(scratch.path().join(&name), folder.join(name)).map_err(failed)?;
    }
    Ok(())
}

fn file_names(plan: &Plan) -> impl Iterator<Item = String> {
    let stages = (0..plan.stages.len()).flat_map(|stage| [data_name(stage), model_name(stage)]);
    stages.chain([PICTURE, PLAN].map(String::from))
}
