//! A plan as text.

use super::{Edge, Plan, SharedParameter};
use std::fmt;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.total_compute();
        let stages = self.stages.iter().enumerate().map(|(number, stage)| {
            [
                number.to_string(),
                stage.nodes.len().to_string(),
                compute(stage.compute, total),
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
        if !self.dims.is_empty() {
            writeln!(f, "\n{}", printable(&self.assumptions()))?;
        }
        Ok(())
    }
}

impl Plan {
    pub(super) fn total_compute(&self) -> f64 {
        self.stages.iter().map(|stage| stage.compute as f64).sum()
    }

    pub(super) fn assumptions(&self) -> String {
        let dims: Vec<_> = self
            .dims
            .iter()
            .map(|(name, n)| format!("{name}={n}"))
            .collect();
        format!("Costs assume {}", dims.join(", "))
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

pub(super) fn compute(cost: u64, total: f64) -> String {
    let share = 100.0 * cost as f64 / total.max(1.0);
    format!("{} ({share:.1}%)", scaled(cost))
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
