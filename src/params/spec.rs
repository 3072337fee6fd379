//! What a weight is, and which servers hold which part of it.

use super::aggregator::LEARNING_RATE;
use super::checks::{check_ids, check_rate, check_rows_size, check_samples};
use super::protocol::Part;
use super::{Mode, Precision, Rule, Scalar};
use serde::{Deserialize, Serialize};
use std::ops::Range;

const MAX_NAME_BYTES: usize = 512;
const MAX_DIMENSIONS: usize = 32;
pub(super) const MAX_ELEMENTS: usize = 1 << 44;

/// The buffer of a keyed table that says which rows it has.
pub(super) const IDS: &str = "ids";

/// Below this size, a message to each server costs more than sharing the work saves.
const SHARDED_FROM_BYTES: usize = 256 << 10;

/// The first values of a table, which the servers make themselves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fill {
    /// All zeros.
    Zeros,
    /// Uniform between `-bound` and `bound`, and the same on any number of servers.
    Uniform {
        /// The largest magnitude.
        bound: f64,
        /// Which random values.
        seed: u64,
    },
}

impl Fill {
    /// Writes the values that row `id` of a keyed table starts with.
    pub fn write_row<T: Scalar>(self, id: u64, row: &mut [T]) {
        match self {
            Self::Zeros => row.fill(T::from_f64(0.0)),
            Self::Uniform { bound, seed } => {
                let seed = mix(seed) ^ id;
                Self::Uniform { bound, seed }.write(row, 0);
            }
        }
    }

    /// Fills zeroed `values`, which start at element `first` of the table.
    pub(super) fn write<T: Scalar>(self, values: &mut [T], first: usize) {
        let Self::Uniform { bound, seed } = self else {
            return;
        };
        let stream = mix(seed);
        for (at, value) in (first as u64..).zip(values) {
            let unit = (mix(stream.wrapping_add(at)) >> 11) as f64 / (1u64 << 52) as f64;
            *value = T::from_f64((unit - 1.0) * bound);
        }
    }
}

/// The `index`th output of SplitMix64.
fn mix(index: u64) -> u64 {
    let x = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Everything about a weight that never changes. Checkpoints store it as it is declared here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Spec {
    pub name: String,
    pub precision: Precision,
    pub shape: Vec<usize>,
    pub is_table: bool,
    pub rule: Rule,
    /// For a table that takes any id, what its rows start as. Its shape then has no rows.
    #[serde(default)]
    pub keyed: Option<Fill>,
}

/// Where a weight's first values come from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Origin {
    Values { checksum: u32 },
    Fill(Fill),
}

impl Origin {
    pub fn check(self, precision: Precision) -> Result<(), String> {
        match self {
            Self::Fill(Fill::Uniform { bound, .. }) => check_rate("bound", bound, precision),
            _ => Ok(()),
        }
    }
}

impl Spec {
    /// The other methods may be used only on a spec that has passed this.
    pub fn check(&self) -> Result<(), String> {
        let (name, shape) = (self.name.len(), &self.shape);
        if !(1..=MAX_NAME_BYTES).contains(&name) {
            return Err(format!(
                "the name has {name} bytes, and must have from 1 to {MAX_NAME_BYTES}"
            ));
        }
        let len = (shape.iter()).fold(1, |len: usize, &n| len.saturating_mul(n.max(1)));
        if shape.len() > MAX_DIMENSIONS || len > MAX_ELEMENTS {
            return Err(format!(
                "the shape {shape:?} is past the limit of {MAX_DIMENSIONS} dimensions and \
                 {MAX_ELEMENTS} elements"
            ));
        }
        let is_keyed = self.keyed.is_some();
        let has_rows = matches!(shape[..], [rows, width] if width > 0 && (rows == 0) == is_keyed);
        if (self.is_table || is_keyed) && !(self.is_table && has_rows) {
            return Err(format!(
                "the shape is {shape:?}, and a table needs at least one row and one column"
            ));
        }
        if self.is_table && (matches!(self.rule.mode, Mode::Federated(_)) || self.rule.is_average())
        {
            return Err(
                "a table cannot be federated or averaged: an update is a whole model".into(),
            );
        }
        if self.precision == Precision::I64 && !self.rule.is_average() {
            return Err("integers have no gradient, and can only be averaged".into());
        }
        self.keyed.map_or(Ok(()), |fill| {
            check_rows_size(1, self.row_bytes())?;
            Origin::Fill(fill).check(self.precision)
        })
    }

    pub fn check_push(&self, part: &Part) -> Result<(), String> {
        check_samples(part.samples)?;
        check_rate(
            "learning rate",
            part.learning_rate.unwrap_or(0.0),
            self.precision,
        )?;
        self.rule.check_push(part)
    }

    pub fn check_is_keyed(&self) -> Result<(), String> {
        match self.keyed {
            Some(_) => Ok(()),
            None => Err("only a keyed table can lose rows".into()),
        }
    }

    /// Whether its pushes need no decision of the ledger's, and can go straight to its holders.
    ///
    /// Those may take two clients' pushes in either order, which would tear a weight that they replace.
    pub fn is_direct(&self) -> bool {
        matches!(self.rule.mode, Mode::Asynchronous(mode) if mode.max_lead.is_none())
            && !(self.rule.is_average() && self.is_sharded())
    }

    /// Whether its holders can end its rounds with no word from the ledger. All servers hold it.
    pub fn can_be_delegated(&self, servers: usize) -> bool {
        matches!(self.rule.mode, Mode::Synchronous(mode) if mode.quota.is_none())
            && self.is_table
            && self.is_sharded()
            && servers > 1
    }

    fn is_sharded(&self) -> bool {
        self.keyed.is_some() || self.len() * self.element_bytes() >= SHARDED_FROM_BYTES
    }

    /// The bytes of an element on the servers.
    pub fn element_bytes(&self) -> usize {
        self.precision.master().bytes()
    }

    /// The memory that it takes on `server` with these `buffers`, apart from the rows of a keyed table.
    pub fn footprint(
        &self,
        buffers: &[String],
        server: usize,
        servers: usize,
        slots: usize,
    ) -> u64 {
        let lasting = buffers.iter().filter(|name| *name != LEARNING_RATE).count();
        // A table's accumulator and pushes hold only some rows. Integers are summed in twice the width.
        let passing = match self.precision {
            _ if self.is_table => 0,
            Precision::I64 => 2 + slots,
            _ => 1 + slots,
        };
        let shard = self.placement(servers).rows(server).len() * self.row_bytes();
        (shard as u64).saturating_mul((lasting + passing) as u64)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements that always stay together: a table's row, or a single one.
    pub fn width(&self) -> usize {
        if self.is_table { self.shape[1] } else { 1 }
    }

    pub fn row_bytes(&self) -> usize {
        self.width() * self.element_bytes()
    }

    pub fn buffer_len(&self, buffer: &str) -> usize {
        if buffer == LEARNING_RATE {
            1
        } else {
            self.len()
        }
    }

    pub fn placement(&self, servers: usize) -> Placement {
        let holders = if self.is_sharded() {
            0..servers
        } else {
            let home = mix(crc32fast::hash(self.name.as_bytes()).into()) as usize % servers;
            home..home + 1
        };
        let rows = self.len() / self.width();
        Placement {
            rows,
            rows_each: rows.div_ceil(holders.len()),
            width: self.width(),
            is_keyed: self.keyed.is_some(),
            holders,
        }
    }
}

/// Each holder has one run of consecutive rows, or of a keyed table the rows that a hash gives it.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub holders: Range<usize>,
    rows: usize,
    rows_each: usize,
    width: usize,
    is_keyed: bool,
}

impl Placement {
    /// Empty for a server that is no holder.
    pub fn rows(&self, server: usize) -> Range<usize> {
        let start_of = |server: usize| {
            let nth = server.clamp(self.holders.start, self.holders.end) - self.holders.start;
            (nth * self.rows_each).min(self.rows)
        };
        start_of(server)..start_of(server + 1)
    }

    /// The bytes of `buffer` that `server` has. Every holder has the one learning rate.
    pub fn bytes(&self, buffer: &str, server: usize, precision: Precision) -> Range<usize> {
        if buffer == LEARNING_RATE {
            return 0..precision.bytes();
        }
        let (rows, row_bytes) = (self.rows(server), self.width * precision.bytes());
        rows.start * row_bytes..rows.end * row_bytes
    }

    /// The holders whose parts make up `buffer`, in order.
    pub fn sources(&self, buffer: &str) -> Range<usize> {
        match buffer {
            LEARNING_RATE => self.holders.start..self.holders.start + 1,
            _ => self.holders.clone(),
        }
    }

    /// Which of the holders has row `id`, and the row's number there.
    pub fn locate(&self, id: u64) -> (usize, u64) {
        if self.is_keyed {
            return ((mix(id) % self.holders.len() as u64) as usize, id);
        }
        let each = self.rows_each as u64;
        ((id / each) as usize, id % each)
    }

    /// Checks that `server` has the rows with these numbers there.
    pub fn check_held(&self, server: usize, ids: &[u64]) -> Result<(), String> {
        if !self.is_keyed {
            return check_ids(ids, self.rows(server).len());
        }
        match ids.iter().find(|&&id| self.locate(id).0 != server) {
            Some(id) => Err(format!("row {id} belongs on another server")),
            None => Ok(()),
        }
    }
}
