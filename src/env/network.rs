//! `RALLIER_NETWORK`: what the links between hosts cost.

use super::values::{Expected, duration};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The bits in a second that are accepted.
const BANDWIDTHS: std::ops::RangeInclusive<f64> = 1e3..=1e14;
const LONGEST_SECONDS: f64 = 100.0;
/// That of a plain socket.
pub(crate) const USUAL_OVERHEAD: f64 = 5e-6;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Network {
    /// In bits a second.
    pub bandwidth: f64,
    /// The seconds until a short message has arrived.
    pub latency: f64,
    /// What each further message adds, if it need not wait for the first.
    pub overhead: f64,
}

impl Network {
    /// Keeps the digits that are shown, so that values which look the same are the same.
    pub(super) fn parse(text: &str) -> Result<Self, Expected> {
        Self::parse_exactly(&Self::parse_exactly(text)?.to_string())
    }

    fn parse_exactly(text: &str) -> Result<Self, Expected> {
        const EXPECTED: Expected = "a bandwidth from 1kbit to 100000Gbit, a latency, and optionally the time of \
            a further message, each time in us, ms or s, above zero and at most 100s, such as \
            940Mbit,25us,5us: `rallier doctor` measures them";
        let seconds = |text: &str| {
            let text = text.trim();
            let seconds = duration(text).ok()?.as_secs_f64();
            (text.ends_with(char::is_alphabetic) && seconds <= LONGEST_SECONDS).then_some(seconds)
        };
        let parts: Vec<_> = text.split(',').collect();
        let (rate, latency, overhead) = match parts[..] {
            [rate, latency] => (rate, seconds(latency), Some(USUAL_OVERHEAD)),
            [rate, latency, overhead] => (rate, seconds(latency), seconds(overhead)),
            _ => return Err(EXPECTED),
        };
        let ((bandwidth, latency), overhead) =
            (bandwidth(rate).zip(latency).zip(overhead)).ok_or(EXPECTED)?;
        Ok(Self {
            bandwidth,
            latency,
            overhead,
        })
    }
}

fn bandwidth(text: &str) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let text = text.trim_end_matches("/s").strip_suffix("bit")?;
    let mut units = [("k", 1e3), ("m", 1e6), ("g", 1e9)].into_iter();
    let (amount, unit) =
        units.find_map(|(prefix, unit)| Some((text.strip_suffix(prefix)?, unit)))?;
    let bits = amount.trim().parse::<f64>().ok()? * unit;
    BANDWIDTHS.contains(&bits).then_some(bits)
}

/// Three digits of `value`, in the largest of `units` that leaves it at least 1.
fn rounded(value: f64, units: [(f64, &str); 3]) -> String {
    let (size, unit) = units
        .into_iter()
        .rfind(|&(size, _)| value >= size)
        .unwrap_or(units[0]);
    let amount = (value / size).max(0.01);
    let scale = 10f64.powi((2 - amount.log10().floor() as i32).clamp(0, 2));
    format!("{}{unit}", (amount * scale).round() / scale)
}

pub(crate) fn show_bandwidth(bits: f64) -> String {
    rounded(bits, [(1e3, "kbit"), (1e6, "Mbit"), (1e9, "Gbit")])
}

pub(crate) fn show_time(seconds: f64) -> String {
    rounded(seconds, [(1e-6, "us"), (1e-3, "ms"), (1.0, "s")])
}

/// A value for the variable.
impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [latency, overhead] = [self.latency, self.overhead].map(show_time);
        write!(f, "{},{latency},{overhead}", show_bandwidth(self.bandwidth))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shown_can_be_read() {
        for (given, shown) in [
            ("940Mbit,25us,4.5us", "940Mbit,25us,4.5us"),
            (" 100 gbit/s , 0.02 s ", "100Gbit,20ms,5us"),
            ("1234.5Mbit,1500µs,0.123us", "1.23Gbit,1.5ms,0.12us"),
        ] {
            assert_eq!(Network::parse(given).unwrap().to_string(), shown);
            assert_eq!(Network::parse(shown), Network::parse(given));
        }
        for bad in [
            "1Gbit",
            "1GB,1ms",
            "0Gbit,1ms",
            "nanGbit,1ms",
            "1Gbit,25",
            "1Gbit,1h",
            "1Gbit,1ms,1us,",
        ] {
            assert!(Network::parse(bad).is_err(), "{bad}");
        }
        for zero in ["1Gbit,25us,0us", "1Gbit,0us"] {
            assert!(Network::parse(zero).unwrap_err().contains("above zero"));
        }
    }
}
