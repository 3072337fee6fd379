//! A plan as a picture: a column for each stage, and an arrow for each cut edge.

use super::Plan;
use super::svg::{BLUE, CHARACTER, GREEN, GREY, INK, ORANGE, PALE, Svg};
use super::table::bytes;

const MARGIN: f64 = 20.0;
const COLUMN: f64 = 200.0;
const PITCH: f64 = 320.0;
const HEAD: f64 = 130.0;
const ROW: f64 = 46.0;

struct Arrow<'a> {
    from: usize,
    to: usize,
    name: &'a str,
    detail: String,
    colour: &'static str,
    gradient: bool,
}

impl Plan {
    /// An SVG picture of the stages, their weights and the cut edges.
    pub fn to_svg(&self) -> String {
        let arrows = self.arrows();
        let bottom = MARGIN + HEAD + ROW * arrows.len() as f64;
        let mut svg = Svg::default();
        self.draw_stages(&mut svg, bottom);
        for (row, arrow) in arrows.iter().enumerate() {
            arrow.draw(&mut svg, MARGIN + HEAD + ROW * (row as f64 + 0.4));
        }
        let mut notes = vec![
            "Blue: a cut value. Orange: a shared weight. Two heads: a gradient comes back.".into(),
        ];
        if self.stages.iter().any(|stage| stage.guessed_compute > 0) {
            notes.push("Grey: the part of the compute that is a guess.".into());
        }
        notes.extend(self.notes().iter().map(|note| shortened(note, 90)));
        for (line, note) in notes.iter().enumerate() {
            svg.text(MARGIN, bottom + 24.0 + 18.0 * line as f64, INK, note);
        }
        let width = left(self.stages.len()) - PITCH + COLUMN + MARGIN;
        let height = bottom + 24.0 + 18.0 * notes.len() as f64;
        svg.finish("Pipeline stages", width.max(700.0), height)
    }

    fn draw_stages(&self, svg: &mut Svg, bottom: f64) {
        let most_compute = self.stages.iter().map(|s| s.compute).fold(1, u64::max);
        let most_bytes = self
            .stages
            .iter()
            .map(|s| s.parameter_bytes)
            .fold(1, u64::max);
        for (number, stage) in self.stages.iter().enumerate() {
            let (x, title) = (
                left(number),
                format!("stage {number}: {} nodes", stage.nodes.len()),
            );
            svg.rectangle([x, MARGIN, COLUMN, bottom - MARGIN], PALE, &title);
            svg.text(x + 10.0, MARGIN + 22.0, INK, &title);
            let mut bar = |y: f64, label: String, size: u64, most: u64, colour| {
                let length = (COLUMN - 20.0) * size as f64 / most as f64;
                svg.text(x + 10.0, MARGIN + y, INK, &label);
                svg.rectangle([x + 10.0, MARGIN + y + 6.0, length, 10.0], colour, &label);
            };
            let label = format!("compute {}", self.compute_text(stage.compute));
            bar(50.0, label, stage.compute, most_compute, GREEN);
            let label = format!("weights {}", bytes(stage.parameter_bytes));
            bar(88.0, label, stage.parameter_bytes, most_bytes, ORANGE);
            if stage.guessed_compute > 0 {
                let length = (COLUMN - 20.0) * stage.guessed_compute as f64 / most_compute as f64;
                let tip = format!("a guess: {}", self.compute_text(stage.guessed_compute));
                svg.rectangle([x + 10.0, MARGIN + 56.0, length, 10.0], GREY, &tip);
            }
        }
    }

    fn arrows(&self) -> Vec<Arrow<'_>> {
        let cuts = self.edges.iter().map(|edge| Arrow {
            from: edge.from,
            to: edge.to,
            name: &edge.value,
            detail: format!("{} {}", bytes(edge.bytes), edge.signature()),
            colour: BLUE,
            gradient: edge.gradient,
        });
        let weights = self
            .shared
            .iter()
            .filter(|p| p.gradient)
            .flat_map(|parameter| {
                parameter.borrowers.iter().map(|&to| Arrow {
                    from: parameter.owner,
                    to,
                    name: &parameter.name,
                    detail: format!("{} shared", bytes(parameter.bytes)),
                    colour: ORANGE,
                    gradient: true,
                })
            });
        cuts.chain(weights).collect()
    }
}

impl Arrow<'_> {
    fn draw(&self, svg: &mut Svg, y: f64) {
        let (start, end) = (left(self.from) + COLUMN / 2.0, left(self.to) + COLUMN / 2.0);
        let room = ((end - start - 20.0) / CHARACTER) as usize;
        let tip = format!("{}: {}", self.name, self.detail);
        svg.rectangle(
            [start + 4.0, y - 1.0, (end - start - 8.0).max(0.0), 2.0],
            self.colour,
            &tip,
        );
        svg.arrowhead(end, y, 9.0, self.colour);
        if self.gradient {
            svg.arrowhead(start, y, -9.0, self.colour);
        }
        svg.text(start + 12.0, y - 6.0, INK, &shortened(self.name, room));
        svg.text(
            start + 12.0,
            y + 15.0,
            self.colour,
            &shortened(&self.detail, room),
        );
    }
}

fn left(stage: usize) -> f64 {
    MARGIN + PITCH * stage as f64
}

/// Drops the middle, since the names in a model differ at both ends.
fn shortened(text: &str, room: usize) -> String {
    let length = text.chars().count();
    if length <= room {
        return text.into();
    }
    let kept = room.saturating_sub(1) / 2;
    let (head, tail) = (text.chars().take(kept), text.chars().skip(length - kept));
    head.chain(['…']).chain(tail).collect()
}
