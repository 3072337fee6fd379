//! Plots the simulated broadcasts beside their formulas and the default.

use std::error::Error;

use plotters::prelude::*;
use rallier_core::{Algorithm, Operation};
use rallier_simulator::Cluster;
use rallier_simulator::timing::{LINK, broadcast, case, time};

const RANKS: usize = 32;
const ALGORITHMS: [(Algorithm, RGBColor); 4] = [
    (Algorithm::Naive, RGBColor(0xd5, 0x5e, 0x00)),
    (Algorithm::BinomialTree, RGBColor(0x00, 0x72, 0xb2)),
    (Algorithm::LinearPipeline, RGBColor(0x00, 0x9e, 0x73)),
    (Algorithm::ScatterGather, RGBColor(0xcc, 0x79, 0xa7)),
];

pub fn broadcasts() -> Result<String, Box<dyn Error>> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let title = format!("Broadcast to {RANKS} ranks: simulated (dots) and formulas (lines)");
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(5i32..24, (0.05..10_000.0).log_scale())?;
    let bytes = |power: &i32| {
        format!(
            "{} {}",
            1 << (power % 10),
            ["B", "KiB", "MiB"][*power as usize / 10]
        )
    };
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("message")
        .x_label_formatter(&bytes)
        .y_desc("milliseconds")
        .y_label_formatter(&|time: &f64| time.to_string())
        .draw()?;
    for (algorithm, colour) in ALGORITHMS {
        let times: Vec<_> = (5..=24)
            .map(|power| (power, broadcast(algorithm, RANKS, 1 << power)))
            .collect();
        let stated = times
            .iter()
            .map(|&(power, (_, stated))| (power, stated / 1e6));
        chart
            .draw_series(LineSeries::new(stated, colour.stroke_width(2)))?
            .label(algorithm.name())
            .legend(move |(x, y)| Circle::new((x + 10, y), 3, colour.filled()));
        let dot = |&(power, (simulated, _)): &(i32, (f64, f64))| {
            Circle::new((power, simulated / 1e6), 3, colour.filled())
        };
        chart.draw_series(times.iter().map(dot))?;
    }
    let cluster = Cluster::uniform(RANKS, LINK);
    let ring = |power: i32| {
        let default = time(
            &cluster,
            &case(Operation::Broadcast, RANKS, 1 << power),
            u64::MAX,
        )?;
        Some(Circle::new((power, default as f64 / 1e6), 7, BLACK))
    };
    chart
        .draw_series((5..=24).filter_map(ring))?
        .label("the default")
        .legend(|(x, y)| Circle::new((x + 10, y), 7, BLACK));
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .border_style(BLACK)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
