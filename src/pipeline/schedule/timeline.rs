//! A schedule laid out in time.

use super::{Action, Schedule, Work};
use crate::pipeline::svg::{BLUE, CHARACTER, GREEN, INK, ORANGE, PALE, Svg};
use std::ops::Range;
use std::time::Duration;

/// How long one stage takes over one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    forward: Duration,
    backward: Duration,
    weights: Duration,
    transfer: Duration,
}

impl Costs {
    /// F, the forward pass; B, all of the backward pass; and W, the part of B that gives the
    /// weights' gradients.
    pub fn new(forward: Duration, backward: Duration, weights: Duration) -> Self {
        Self {
            forward,
            backward,
            weights: weights.min(backward),
            transfer: Duration::ZERO,
        }
    }

    /// How long a value or a gradient takes to reach another rank, while both can go on with other
    /// work. By default that takes no time.
    pub fn transfer(self, transfer: Duration) -> Self {
        Self { transfer, ..self }
    }

    fn of(&self, work: Work) -> Duration {
        match work {
            Work::Forward => self.forward,
            Work::Backward => self.backward,
            Work::BackwardInputs => self.backward - self.weights,
            Work::BackwardWeights => self.weights,
        }
    }
}

/// When each rank runs each of its actions, in seconds from the start of the step.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    ranks: Vec<Vec<(Action, Range<f64>)>>,
}

impl Schedule {
    /// The step that equal stages would make.
    pub fn timeline(&self, costs: Costs) -> Timeline {
        let transfer = costs.transfer.as_secs_f64();
        let times = self.simulate(|work| costs.of(work).as_secs_f64(), transfer);
        let times = times.expect("a schedule is checked when it is made");
        let ranks = self.actions.iter().zip(times);
        let ranks = ranks.map(|(actions, times)| actions.iter().copied().zip(times).collect());
        Timeline {
            ranks: ranks.collect(),
        }
    }
}

impl Timeline {
    /// The length of the step.
    pub fn duration(&self) -> Duration {
        seconds(self.end())
    }

    /// For each rank, how much of the step it spends waiting.
    pub fn idle(&self) -> Vec<Duration> {
        let end = self.end();
        let busy = self
            .ranks
            .iter()
            .map(|rank| rank.iter().map(|(_, at)| at.end - at.start).sum());
        busy.map(|busy: f64| seconds(end - busy)).collect()
    }

    /// An SVG picture with a row for each rank. The numbers in it are micro-batches.
    pub fn to_svg(&self) -> String {
        const LEFT: f64 = 80.0;
        const TOP: f64 = 40.0;
        const ROW: f64 = 30.0;
        let most_actions = self.ranks.iter().map(Vec::len).max().unwrap_or(0);
        let width = (32.0 * most_actions as f64).clamp(640.0, 16_000.0);
        let scale = width / self.end().max(1e-9);
        let mut svg = Svg::default();
        let key = [
            ("forward", BLUE),
            ("backward", GREEN),
            ("weight gradients", ORANGE),
        ];
        for (place, (name, colour)) in key.into_iter().enumerate() {
            let x = LEFT + 110.0 * place as f64;
            svg.rectangle([x, 14.0, 12.0, 12.0], colour, name);
            svg.text(x + 18.0, 24.0, INK, name);
        }
        for (rank, actions) in self.ranks.iter().enumerate() {
            let y = TOP + ROW * rank as f64;
            svg.text(10.0, y + 17.0, INK, &format!("rank {rank}"));
            svg.rectangle([LEFT, y, width, ROW - 4.0], PALE, "idle");
            for (action, at) in actions {
                let colour = match action.work {
                    Work::Forward => BLUE,
                    Work::Backward | Work::BackwardInputs => GREEN,
                    Work::BackwardWeights => ORANGE,
                };
                // A rank's stages alternate between a strong shade and a lighter one.
                let opacity = if (action.stage / self.ranks.len()).is_multiple_of(2) {
                    ""
                } else {
                    "a8"
                };
                let (x, length) = (LEFT + at.start * scale, (at.end - at.start) * scale);
                let area = [x, y, (length - 1.0).max(length / 2.0), ROW - 4.0];
                svg.rectangle(area, &format!("{colour}{opacity}"), &action.to_string());
                let number = action.micro_batch.to_string();
                let spare = length - CHARACTER * number.len() as f64;
                if spare > 0.0 {
                    svg.text(x + spare / 2.0, y + 17.0, "white", &number);
                }
            }
        }
        let bottom = TOP + ROW * self.ranks.len() as f64;
        let idle = self.idle().into_iter().max().unwrap_or_default();
        let summary = format!("step {:.1?}, idle {idle:.1?}", self.duration());
        svg.text(LEFT, bottom + 14.0, INK, &summary);
        svg.finish("Pipeline schedule", LEFT + width + 20.0, bottom + 28.0)
    }

    fn end(&self) -> f64 {
        self.ranks
            .iter()
            .filter_map(|rank| Some(rank.last()?.1.end))
            .fold(0.0, f64::max)
    }
}

fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count.max(0.0)).unwrap_or(Duration::MAX)
}
