//! The options of one gang.

use crate::engine::Options;
use crate::error::invalid;
use crate::{Compression, Result};
use std::time::Duration;

/// Options for a gang. One that is not set is the parent gang's, or else the default.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct GangOptions {
    timeout: Option<Duration>,
    high_priority: Option<bool>,
    reproducible: Option<bool>,
    monitored: Option<bool>,
    compression: Option<Compression>,
}

impl GangOptions {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a call may go without progress, and a rendezvous may take. The default is
    /// `RALLIER_TIMEOUT`, or 15 minutes. `Duration::MAX` never ends.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// Hints to the backend that this gang's traffic should go first.
    pub fn high_priority(self, high_priority: bool) -> Self {
        Self {
            high_priority: Some(high_priority),
            ..self
        }
    }

    /// Gives the same bits whatever the backend, the algorithm, or how tensors are fused into
    /// buffers: sums run in rank order, and f16 and bf16 are summed in f32 and rounded once.
    /// Every member must choose alike.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self {
            reproducible: Some(reproducible),
            ..self
        }
    }

    /// Puts a barrier before every collective, so that even a rank that only sends waits for all
    /// the others, and names those that are absent. Every member must choose alike.
    pub fn monitored(self, monitored: bool) -> Self {
        Self {
            monitored: Some(monitored),
            ..self
        }
    }

    /// Shrinks floating-point sums and means of 64 KiB or more on their way between hosts, at the
    /// price of their last digits. Every member still gets the same bits, and must choose alike. It
    /// is refused together with [`reproducible`](Self::reproducible).
    pub fn compression(self, compression: Compression) -> Self {
        Self {
            compression: Some(compression),
            ..self
        }
    }

    /// These options, with `base` for those that are not set.
    pub(super) fn over(self, base: Options, operation: &'static str) -> Result<Options> {
        let options = Options {
            timeout: self.timeout.unwrap_or(base.timeout),
            high_priority: self.high_priority.unwrap_or(base.high_priority),
            reproducible: self.reproducible.unwrap_or(base.reproducible),
            monitored: self.monitored.unwrap_or(base.monitored),
            compression: self.compression.unwrap_or(base.compression),
        };
        if options.reproducible && options.compression != Compression::None {
            let problem = format!(
                "a gang cannot be reproducible and have the compression {}, whose rounding depends on where the ranks are: turn one of them off",
                options.compression
            );
            return Err(invalid(operation, problem));
        }
        Ok(options)
    }
}
