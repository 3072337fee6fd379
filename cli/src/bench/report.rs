//! The table, as nccl-tests prints it, and the same as JSON.

use super::measure::Measurement;
use rallier::Gang;
use serde_json::{Value, json};
use std::io::Write;

/// Rises when a field of the JSON document changes its meaning or goes away.
const JSON_VERSION: u32 = 1;

pub struct Report {
    pub ranks: usize,
    /// The backends that join rank 0 to the others.
    pub backends: String,
    pub rows: Vec<Measurement>,
    /// The table grows as the results come, on rank 0.
    prints_table: bool,
}

impl Report {
    pub fn new(gang: &Gang, prints_table: bool) -> Self {
        Self {
            ranks: gang.size(),
            backends: backends(gang),
            rows: Vec::new(),
            prints_table,
        }
    }

    pub fn add(&mut self, gang: &Gang, row: Measurement) {
        // A link may have fallen back to another backend when it was first used.
        self.backends = backends(gang);
        let operation = row.case.operation;
        let heading = |row: &Measurement| (row.case.operation, row.case.algorithm);
        if self.prints_table && self.rows.last().map(heading) != Some(heading(&row)) {
            let algorithm = row.case.algorithm.map(|name| format!(", {name}"));
            let (algorithm, title) = (algorithm.unwrap_or_default(), self.title());
            let buffers = if row.case.shared {
                ", shared buffers"
            } else {
                ""
            };
            print(format!("# {operation}{algorithm}{buffers}: {title}"));
            let names = "size count type redop root time algbw busbw #wrong".split(' ');
            print(line('#', names));
            print(line('#', "(B) (elements)    (us) (GB/s) (GB/s)".split(' ')));
        }
        if self.prints_table {
            print(line(' ', self.cells(&row)));
        }
        self.rows.push(row);
    }

    pub fn title(&self) -> String {
        match self.ranks {
            1 => "1 rank".into(),
            ranks => format!("{ranks} ranks over {}", self.backends),
        }
    }

    pub fn wrong(&self) -> u64 {
        self.rows.iter().map(|row| row.wrong).sum()
    }

    /// In GB/s, which are 10⁹ bytes.
    pub fn busbw(&self, row: &Measurement) -> f64 {
        row.algbw() * row.case.operation.bus_factor(self.ranks)
    }

    pub fn print_summary(&self) {
        let busbw = self.rows.iter().map(|row| self.busbw(row)).sum::<f64>();
        let (ranks, wrong, mean) = (self.ranks, self.wrong(), busbw / self.rows.len() as f64);
        print(format!(
            "# {ranks} ranks, {wrong} wrong elements, average busbw {mean:.3} GB/s"
        ));
    }

    pub fn print_json(&self) {
        let result = |row: &Measurement| {
            let (case, operation) = (row.case, row.case.operation);
            json!({
                "op": operation.to_string(),
                "algorithm": case.algorithm.map(|algorithm| algorithm.name()),
                "size": case.bytes,
                "count": row.count,
                "type": case.data_type.name(),
                "redop": case.reduction_name(),
                "root": operation.has_root().then_some(case.root),
                "shared": case.shared,
                "iters": row.calls,
                "time_us": row.seconds * 1e6,
                "algbw": row.algbw(),
                "busbw": self.busbw(row),
                "wrong": row.wrong,
            })
        };
        let document = json!({
            "version": JSON_VERSION,
            "ranks": self.ranks,
            "backend": self.backends,
            "wrong": self.wrong(),
            "results": self.rows.iter().map(result).collect::<Value>(),
        });
        print(format!("{document:#}"));
    }

    fn cells(&self, row: &Measurement) -> [String; 9] {
        let case = row.case;
        let root = case.operation.has_root().then(|| case.root.to_string());
        [
            case.bytes.to_string(),
            row.count.to_string(),
            case.data_type.to_string(),
            case.reduction_name().unwrap_or("none".into()),
            root.unwrap_or("-1".into()),
            format!("{:.2}", row.seconds * 1e6),
            format!("{:.3}", row.algbw()),
            format!("{:.3}", self.busbw(row)),
            row.wrong.to_string(),
        ]
    }
}

fn backends(gang: &Gang) -> String {
    let mut names: Vec<_> = (0..gang.size()).flat_map(|p| gang.backend(p)).collect();
    names.sort();
    names.dedup();
    names.join(",")
}

fn line(first: char, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cells = cells.into_iter().zip([11, 12, 5, 8, 5, 12, 9, 9, 7]);
    let cells = cells.map(|(cell, width)| format!(" {:>width$}", cell.as_ref()));
    format!("{first}{}", cells.collect::<String>())
}

/// A reader that has gone, such as `head`, must not make one rank fail amid the others' calls.
fn print(line: String) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
