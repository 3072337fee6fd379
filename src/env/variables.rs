//! Reading one variable, with an error that names it.

use super::Place;
use super::values::{self, Expected};
use crate::{Error, ErrorKind, Result};
use rallier_core::MAX_RANKS;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A source of variables. One that is empty or blank counts as unset.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

pub(super) fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, "configuration", message)
}

impl Variables<'_> {
    fn trimmed(self, name: &str) -> Option<OsString> {
        let value = self.0(name)?;
        let bytes = value.as_bytes().trim_ascii();
        (!bytes.is_empty()).then(|| OsStr::from_bytes(bytes).to_owned())
    }

    pub fn is_set(self, name: &str) -> bool {
        self.trimmed(name).is_some()
    }

    pub fn path(self, name: &str) -> Option<PathBuf> {
        self.trimmed(name).map(PathBuf::from)
    }

    /// The error does not quote the value, which may be the secret.
    pub fn text(self, name: &str) -> Result<Option<String>> {
        let text = self.trimmed(name).map(OsString::into_string).transpose();
        text.map_err(|_| config_error(format!("{name} is not UTF-8 text")))
    }

    /// Those of `names` that are set, as `NAME=VALUE` words.
    pub fn quote(self, names: &[&str]) -> Option<String> {
        let word = |name: &&str| Some(format!("{name}={}", self.trimmed(name)?.display()));
        let words: Vec<_> = names.iter().filter_map(word).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }

    pub fn parse<T>(
        self,
        name: &str,
        parser: impl FnOnce(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name)? else {
            return Ok(None);
        };
        let value = parser(&text).map_err(|expected| {
            config_error(format!("{name} is {text:?}, but must be {expected}"))
        })?;
        Ok(Some(value))
    }

    pub fn number(self, name: &str) -> Result<Option<usize>> {
        self.parse(name, values::number)
    }

    /// The place that two variables give, if both are set.
    pub fn place(self, rank_name: &str, size_name: &str) -> Result<Option<Place>> {
        let (Some(rank), Some(size)) = (self.number(rank_name)?, self.number(size_name)?) else {
            return Ok(None);
        };
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(config_error(format!(
                "{size_name} is {size}, but must be from 1 to {MAX_RANKS}"
            )));
        }
        if rank >= size {
            return Err(config_error(format!(
                "{rank_name} is {rank}, but must be from 0 to {} because {size_name} is {size}",
                size - 1
            )));
        }
        Ok(Some(Place { rank, size }))
    }
}
