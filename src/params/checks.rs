//! What makes a push acceptable. Clients, servers and aggregators apply the same rules.

use super::Precision;
use crate::{Error, ErrorKind};
use bytesize::ByteSize;

/// With this limit a round's total fits in a `u64`.
const MAX_SAMPLES: u64 = 1 << 40;

/// For the rows and ids of one table.
const MAX_ROWS_BYTES: usize = 1 << 30;

pub(super) fn refusal(operation: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, operation, message)
}

pub(super) fn check_len(given: usize, wanted: usize) -> Result<(), String> {
    if given == wanted {
        return Ok(());
    }
    Err(format!(
        "{given} elements were given, and it takes {wanted}"
    ))
}

pub(super) fn check_ids(ids: &[u64], rows: usize) -> Result<(), String> {
    match ids.iter().find(|&&id| id >= rows as u64) {
        Some(id) => Err(format!("row {id} is out of range: it has {rows} rows")),
        None => Ok(()),
    }
}

pub(super) fn check_samples(samples: u64) -> Result<(), String> {
    if (1..=MAX_SAMPLES).contains(&samples) {
        return Ok(());
    }
    Err(format!(
        "the sample count is {samples}, and must be from 1 to {MAX_SAMPLES}"
    ))
}

/// For learning rates and the like.
pub(super) fn check_rate(what: &str, rate: f64, precision: Precision) -> Result<(), String> {
    if rate >= 0.0 && precision.round(rate).is_finite() {
        return Ok(());
    }
    Err(format!(
        "the {what} is {rate:?}, and must be a finite {}, 0 or more",
        precision.master()
    ))
}

pub(super) fn check_rows_size(ids: usize, row_bytes: usize) -> Result<(), String> {
    if ids.saturating_mul(row_bytes + size_of::<u64>()) <= MAX_ROWS_BYTES {
        return Ok(());
    }
    Err(format!(
        "{ids} rows of {} are past the limit of {} in one call",
        ByteSize(row_bytes as u64),
        ByteSize(MAX_ROWS_BYTES as u64)
    ))
}
