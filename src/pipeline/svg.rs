//! The few SVG elements that the pictures need. All text passes through one escape.

use super::table::printable;

pub(super) const INK: &str = "#1f2933";
pub(super) const BLUE: &str = "#2f6fb5";
pub(super) const GREEN: &str = "#2b8560";
pub(super) const ORANGE: &str = "#b8620e";
pub(super) const GREY: &str = "#9aa5b1";
pub(super) const PALE: &str = "#eef2f6";
/// The width of a character, rounded up.
pub(super) const CHARACTER: f64 = 7.3;

#[derive(Default)]
pub(super) struct Svg(String);

impl Svg {
    /// A box with a tooltip.
    pub fn rectangle(&mut self, [x, y, width, height]: [f64; 4], fill: &str, tip: &str) {
        self.0 += &format!(
            "<rect x=\"{x:.2}\" y=\"{y:.2}\" width=\"{width:.2}\" height=\"{height:.2}\" \
             fill=\"{fill}\"><title>{}</title></rect>\n",
            escape(tip)
        );
    }

    pub fn text(&mut self, x: f64, y: f64, fill: &str, text: &str) {
        let text = escape(text);
        self.0 += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" fill=\"{fill}\">{text}</text>\n");
    }

    /// An arrowhead at `x`, which points right if `length` is positive.
    pub fn arrowhead(&mut self, x: f64, y: f64, length: f64, fill: &str) {
        let back = -length;
        self.0 += &format!("<path d=\"M{x:.1} {y:.1}l{back} -4v8z\" fill=\"{fill}\"/>\n");
    }

    pub fn finish(self, title: &str, width: f64, height: f64) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width:.0} {height:.0}\" font-family=\"monospace\" font-size=\"12\">\n\
             <title>{}</title>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            escape(title),
            self.0
        )
    }
}

fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
