//! What a caller asks of a split.

use super::refuse;
use crate::Result;
use crate::pipeline::MAX_STAGES;

const MAX_SPEED: f64 = 1e6;

/// What automatic cuts keep small in the heaviest stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// The cost of its nodes.
    #[default]
    Compute,
    /// The size of its parameters.
    ParameterBytes,
}

/// How to split. The default has pipelining off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitOptions {
    pub(super) stages: usize,
    pub(super) labels: Vec<(String, usize)>,
    pub(super) balance: Balance,
    pub(super) bandwidth: Option<u64>,
    /// The bits of each `f64`, so that options stay `Eq`.
    speeds: Vec<u64>,
    memory_limits: Vec<u64>,
}

impl Default for SplitOptions {
    fn default() -> Self {
        Self::stages(1)
    }
}

impl SplitOptions {
    /// A split into `stages` stages. Without labels, the cuts are chosen automatically.
    pub fn stages(stages: usize) -> Self {
        Self {
            stages,
            labels: Vec::new(),
            balance: Balance::default(),
            bandwidth: None,
            speeds: Vec::new(),
            memory_limits: Vec::new(),
        }
    }

    /// Puts the nodes whose names start with `prefix` in `stage`. The longest prefix wins.
    pub fn label(mut self, prefix: impl Into<String>, stage: usize) -> Self {
        self.labels.push((prefix.into(), stage));
        self
    }

    /// What automatic cuts balance.
    pub fn balance(self, balance: Balance) -> Self {
        Self { balance, ..self }
    }

    /// Has automatic cuts count the time that a stage takes to receive and send its values, over
    /// links of `bytes_per_second`.
    pub fn bandwidth(mut self, bytes_per_second: u64) -> Self {
        self.bandwidth = Some(bytes_per_second);
        self
    }

    /// The speed of each stage. One of speed 2 computes twice as fast as the costs say.
    pub fn speeds(mut self, speeds: impl IntoIterator<Item = f64>) -> Self {
        self.speeds = speeds.into_iter().map(f64::to_bits).collect();
        self
    }

    /// The most bytes that each stage may hold, or one limit for all. They count its parameters,
    /// its results, and the most values that are alive at once.
    pub fn memory_limits(mut self, bytes: impl IntoIterator<Item = u64>) -> Self {
        self.memory_limits = bytes.into_iter().collect();
        self
    }

    pub(super) fn speed(&self, stage: usize) -> f64 {
        self.speeds
            .get(stage)
            .map_or(1.0, |&bits| f64::from_bits(bits))
    }

    pub(super) fn slowest(&self) -> f64 {
        (0..self.stages)
            .map(|stage| self.speed(stage))
            .fold(f64::MAX, f64::min)
    }

    pub(super) fn memory_limit(&self, stage: usize) -> Option<u64> {
        self.memory_limits
            .get(stage)
            .or(self.memory_limits.first())
            .copied()
    }

    pub(super) fn check(&self) -> Result<()> {
        let (stages, speeds, limits) = (self.stages, self.speeds.len(), self.memory_limits.len());
        let timed = self.bandwidth.is_some() || speeds > 0;
        let in_range = 1.0 / MAX_SPEED..=MAX_SPEED;
        let problem = if !(1..=MAX_STAGES).contains(&stages) {
            format!("{stages} stages were asked for; 1 to {MAX_STAGES} would work")
        } else if ![0, stages].contains(&speeds) {
            format!("{speeds} speeds were given for {stages} stages; give one for each")
        } else if ![0, 1, stages].contains(&limits) {
            format!(
                "{limits} memory limits were given for {stages} stages; give one, or one for each"
            )
        } else if let Some(speed) = (0..speeds)
            .map(|s| self.speed(s))
            .find(|s| !in_range.contains(s))
        {
            format!(
                "a speed of {speed} was given; {} to {} would work",
                in_range.start(),
                in_range.end()
            )
        } else if self.bandwidth == Some(0) {
            "the bandwidth must be at least 1 byte per second".into()
        } else if !self.labels.is_empty() && (timed || limits > 0) {
            "a bandwidth, speeds and memory limits guide automatic cuts, so give no labels".into()
        } else if timed && self.balance != Balance::Compute {
            "a bandwidth and speeds change a stage's time, so balance its compute".into()
        } else {
            return Ok(());
        };
        Err(refuse(problem))
    }
}
