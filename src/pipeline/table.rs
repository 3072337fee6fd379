//! A plan as text.

use super::plan::NOMINAL_FLOPS;
use super::{CostSource, Edge, Plan, SharedParameter};
use std::fmt;
use std::time::Duration;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = self.stages.iter().enumerate().map(|(number, stage)| {
            [
                number.to_string(),
                stage.nodes.len().to_string(),
                self.compute_text(stage.compute),
                bytes(stage.parameter_bytes),
                few(&stage.inputs),
                few(&stage.outputs),
            ]
        });
        table(
            f,
            ["stage", "nodes", "compute", "weights", "inputs", "outputs"],
            stages,
        )?;

        if !self.edges.is_empty() {
            let edges = self.edges.iter().map(|edge| {
                [
                    edge.tag.to_string(),
                    format!("{} -> {}", edge.from, edge.to),
                    edge.value.clone(),
                    edge.signature(),
                    bytes(edge.bytes),
                    (if edge.gradient { "yes" } else { "no" }).into(),
                ]
            });
            writeln!(f)?;
            table(
                f,
                ["tag", "stages", "cut value", "type", "size", "gradient"],
                edges,
            )?;
        }

        let (trained, frozen): (Vec<_>, Vec<_>) = self.shared.iter().partition(|p| p.gradient);
        if !trained.is_empty() {
            let row = |parameter: &SharedParameter| {
                [
                    parameter.name.clone(),
                    parameter.owner.to_string(),
                    few(&parameter.borrowers),
                    bytes(parameter.bytes),
                ]
            };
            writeln!(f)?;
            table(
                f,
                ["shared weight", "owner", "also in", "size"],
                trained.into_iter().map(row),
            )?;
        }
        if !frozen.is_empty() {
            let size = bytes(frozen.iter().map(|p| p.bytes).fold(0, u64::saturating_add));
            writeln!(
                f,
                "\nConstants in several stages: {} ({size})",
                frozen.len()
            )?;
        }
        let notes = self.notes();
        if !notes.is_empty() {
            writeln!(f)?;
        }
        notes
            .iter()
            .try_for_each(|note| writeln!(f, "{}", printable(note)))
    }
}

impl Plan {
    fn percent_of_compute(&self, cost: f64) -> f64 {
        let total: f64 = self.stages.iter().map(|stage| stage.compute as f64).sum();
        100.0 * cost / total.max(1.0)
    }

    /// Such as `1.5 G (40.0%)`, or `12.3ms (40.0%)` if it was measured.
    pub(super) fn compute_text(&self, cost: u64) -> String {
        let amount = match self.costs {
            Some(CostSource::Measured { .. }) => format!("{:.1?}", Duration::from_nanos(cost)),
            _ => scaled(cost),
        };
        format!("{amount} ({:.1}%)", self.percent_of_compute(cost as f64))
    }

    /// Where the figures came from, in lines.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let mut speed = String::new();
        match self.costs {
            Some(CostSource::Measured {
                nodes,
                measured_nodes,
            }) => notes.push(format!(
                "Costs are measured, for {measured_nodes} of {nodes} nodes"
            )),
            Some(CostSource::Estimated {
                nodes,
                guessed_nodes,
            }) => {
                speed = format!(", and {}FLOP/s", scaled(NOMINAL_FLOPS as u64));
                let guessed = self.stages.iter().map(|s| s.guessed_compute as f64).sum();
                notes.push("Costs are estimated from the model's shapes".into());
                notes.push(format!(
                    "Unknown without a run: the cost of {guessed_nodes} of {nodes} nodes, \
                     or {:.1}% of the estimate",
                    self.percent_of_compute(guessed)
                ));
                if guessed_nodes > 0 {
                    notes.push(
                        "Their true share can be far larger, and the stages far from even".into(),
                    );
                }
                notes.extend([
                    "To measure: python -m rallier.pipeline measure MODEL INPUTS.npz --out FILE"
                        .into(),
                    "Then split with --measurements FILE".into(),
                ]);
            }
            None => {}
        }
        if !self.dims.is_empty() {
            let dims = self.dims.iter().map(|(name, n)| format!("{name}={n}"));
            notes.push(format!("Costs assume {}", Vec::from_iter(dims).join(", ")));
        }
        if let Some(bandwidth) = self.bandwidth {
            notes.push(format!(
                "Cuts assume links of {}/s{speed}",
                bytes(bandwidth)
            ));
        }
        notes
    }
}

impl Edge {
    /// Such as `f32[batch, 384]`.
    pub(super) fn signature(&self) -> String {
        let dims: Vec<_> = match &self.shape {
            Some(shape) => shape.iter().map(ToString::to_string).collect(),
            None => vec!["...".into()],
        };
        format!("{}[{}]", self.element, dims.join(", "))
    }
}

fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    // One long name should not stretch every row.
    const WIDEST: usize = 80;
    let rows = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(heading.map(String::from))
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0).min(WIDEST)
    });
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(f, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

fn few(items: &[impl ToString]) -> String {
    let shown: Vec<_> = items.iter().take(3).map(ToString::to_string).collect();
    match items.len() - shown.len() {
        0 if shown.is_empty() => "-".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `text`, without characters that a terminal would obey or that XML forbids.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders || matches!(c, '\u{fffe}' | '\u{ffff}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

pub(super) fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

fn scaled(count: u64) -> String {
    let (step, units) = (1000f64, ["", " k", " M", " G", " T"]);
    let power = (1..units.len()).rfind(|&power| count as f64 >= step.powi(power as i32));
    match power {
        Some(power) => format!(
            "{:.1}{}",
            count as f64 / step.powi(power as i32),
            units[power]
        ),
        None => format!("{count}{}", units[0]),
    }
}
