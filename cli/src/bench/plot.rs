//! Time and bandwidth against size, as SVG.

use super::measure::Measurement;
use super::report::Report;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x00, 0x00, 0x00),
];

pub fn svg(report: &Report) -> Outcome<String> {
    let rows: Vec<_> = report.rows.iter().filter(|row| row.count > 0).collect();
    if rows.is_empty() {
        return Err("no size holds an element".into());
    }
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (1100, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let title = format!("rallier bench: {}", report.title());
    let (left, right) = area
        .titled(&title, ("sans-serif", 20))?
        .split_horizontally(550);

    let time = |row: &Measurement| (row.seconds * 1e6).max(1e-3);
    let (least, most) = bounds(rows.iter().map(|row| time(row)));
    let decades = 10f64.powf(least.log10().floor())..10f64.powf(most.log10().floor() + 1.0);
    panel(&left, "time (µs)", decades.log_scale(), &rows, time)?;

    // One rank has no bus.
    let (name, rate): (_, &dyn Fn(&Measurement) -> f64) = match report.ranks {
        1 => ("algbw (GB/s)", &Measurement::algbw),
        _ => ("busbw (GB/s)", &|row| report.busbw(row)),
    };
    let (_, most) = bounds(rows.iter().map(|row| rate(row)));
    panel(&right, name, 0.0..most.max(1e-6) * 1.1, &rows, rate)?;
    area.present()?;
    drop((left, right, area));
    Ok(svg)
}

fn panel<Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>>(
    area: &DrawingArea<SVGBackend, Shift>,
    name: &str,
    range: Y,
    rows: &[&Measurement],
    value: impl Fn(&Measurement) -> f64,
) -> Outcome<()> {
    let power = |row: &Measurement| (row.case.bytes as f64).log2();
    let (least, most) = bounds(rows.iter().map(|row| power(row)));
    let (first, last) = (least.floor(), most.ceil().max(least.floor() + 1.0));
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_right(30)
        .x_label_area_size(45)
        .y_label_area_size(75)
        .build_cartesian_2d(first..last, range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("size")
        .x_labels(7.min((last - first) as usize + 1))
        .x_label_formatter(&size_label)
        .y_desc(name)
        .y_label_formatter(&|y| (*y as f32).to_string())
        .draw()?;
    let lines = rows.chunk_by(|a, b| label(a) == label(b));
    for (line, colour) in lines.zip(COLOURS.into_iter().cycle()) {
        let points = line.iter().map(|row| (power(row), value(row)));
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style).point_size(2))?
            .label(label(line[0]))
            .legend(move |(x, y)| Circle::new((x + 10, y), 3, colour.filled()));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(())
}

fn label(Measurement { case, .. }: &Measurement) -> String {
    let words = [
        Some(case.operation.to_string()),
        Some(case.data_type.to_string()),
        case.reduction_name(),
        case.algorithm.map(|algorithm| algorithm.to_string()),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn size_label(power: &f64) -> String {
    let unit = (*power as usize / 10).min(4);
    let amount = (power - 10.0 * unit as f64).exp2();
    format!("{amount:.0} {}", ["B", "KiB", "MiB", "GiB", "TiB"][unit])
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(least, most), value| {
        (least.min(value), most.max(value))
    })
}
