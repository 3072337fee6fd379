//! What the measured speeds mean.

use super::speeds::{ShortCalls, Speed};
use crate::env::network::{Network, USUAL_OVERHEAD, show_bandwidth, show_time};

/// A link is much slower if it has half of the others' bandwidth, or three times their latency
/// and this many seconds more, which no scheduler's delay explains.
const LEAST_EXTRA_LATENCY: f64 = 500e-6;
const MOST_NAMED: usize = 8;
/// A core that spends this share of its time in the cipher needs the rest for the link's copies.
const CIPHER_SHARE: f64 = 0.3;

pub(super) struct Setting<'a> {
    pub spans_hosts: bool,
    pub short_calls: Option<ShortCalls>,
    /// The bits in a second that one core can encrypt, if the links are encrypted.
    pub cipher: Option<f64>,
    pub name: &'a dyn Fn(usize) -> String,
}

/// A topic, and what there is to say about it. There must be some `speeds`.
pub(super) fn describe(speeds: &[Speed], setting: &Setting<'_>) -> Vec<(&'static str, String)> {
    let quantile = |field: fn(&Speed) -> f64, quarters: usize| {
        let mut values = Vec::from_iter(speeds.iter().map(field));
        values.sort_by(f64::total_cmp);
        values[(values.len() * quarters / 4).min(values.len() - 1)]
    };
    let (bandwidth, latency) = (
        |quarters| quantile(|each| each.bandwidth, quarters),
        |quarters| quantile(|each| each.latency, quarters),
    );
    let short = setting.short_calls.unwrap_or(ShortCalls {
        round: latency(2),
        message: USUAL_OVERHEAD.min(latency(2)),
    });
    // Hosts that slow each other down, as on shared cores, keep the latency of an idle link.
    let is_contended = short.message > latency(0) && latency(4) - latency(0) < LEAST_EXTRA_LATENCY;
    let usual = Network {
        bandwidth: bandwidth(2),
        latency: if is_contended {
            latency(0)
        } else {
            short.round
        },
        overhead: short.message,
    };
    let place = if setting.spans_hosts {
        "between hosts"
    } else {
        "within this host"
    };
    let [low, middle, high] = [0, 2, 4].map(|at| show_bandwidth(bandwidth(at)));
    let mut lines = vec![(
        "bandwidth",
        format!("{middle}/s {place}, from {low}/s to {high}/s"),
    )];
    let [low, middle, high] = [0, 2, 4].map(|at| show_time(latency(at)));
    lines.push(("latency", format!("{middle} one way, from {low} to {high}")));

    // One slow host of three is in most of the links, so the median would hide it.
    let (good_bandwidth, good_latency) = (bandwidth(3), latency(1));
    let mut slow = Vec::from_iter(speeds.iter().filter(|each| {
        each.bandwidth < good_bandwidth / 2.0
            || each.latency > 3.0 * good_latency + LEAST_EXTRA_LATENCY
    }));
    // Within a host there is one link, whose speed depends on where its ranks run just then.
    slow.retain(|_| setting.spans_hosts);
    slow.sort_by(|one, other| one.bandwidth.total_cmp(&other.bandwidth));
    let show =
        |bandwidth, latency| format!("{}/s and {}", show_bandwidth(bandwidth), show_time(latency));
    for link in slow.iter().take(MOST_NAMED) {
        let [from, to] = [link.from, link.to].map(setting.name);
        let (its, good) = (
            show(link.bandwidth, link.latency),
            show(good_bandwidth, good_latency),
        );
        lines.push((
            "SLOW",
            format!("from {from} to {to}: {its}, where others have {good}"),
        ));
    }
    if slow.len() > MOST_NAMED {
        lines.push(("SLOW", format!("and {} more", slow.len() - MOST_NAMED)));
    }

    if let Some(cipher) = setting.cipher {
        let speed = format!("a core encrypts {}/s", show_bandwidth(cipher));
        lines.push(("cipher", match usual.bandwidth > CIPHER_SHARE * cipher {
            true => format!("encryption is what limits the links, since {speed}; on a private network, RALLIER_ENCRYPT=0 turns it off"),
            false => format!("{speed}, so the links are the limit"),
        }));
    }
    lines.push((
        "model",
        match setting.spans_hosts {
            true => format!(
                "to choose algorithms for these links, give every rank RALLIER_NETWORK={usual}"
            ),
            false => "RALLIER_NETWORK describes links between hosts, and this job has none".into(),
        },
    ));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    /// About three hosts, whose links to the last have `bandwidth` and `latency`.
    fn said(bandwidth: f64, latency: f64, cipher: f64) -> String {
        said_with(4e-6, bandwidth, latency, cipher)
    }

    fn said_with(message: f64, bandwidth: f64, latency: f64, cipher: f64) -> String {
        let speeds = [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)].map(|(from, to)| {
            let (bandwidth, latency) = if from + to > 1 {
                (bandwidth, latency)
            } else {
                (1e9, 30e-6)
            };
            Speed {
                from,
                to,
                bandwidth,
                latency,
            }
        });
        let setting = Setting {
            spans_hosts: true,
            short_calls: Some(ShortCalls {
                round: 70e-6,
                message,
            }),
            cipher: Some(cipher),
            name: &|rank| format!("rank {rank}"),
        };
        format!("{:?}", describe(&speeds, &setting))
    }

    #[test]
    fn only_near_hosts_are_taken_to_slow_each_other_down() {
        assert!(said_with(50e-6, 1e9, 60e-6, 30e9).contains("=1Gbit,30us,50us"));
        assert!(said_with(50e-6, 1e9, 5e-3, 30e9).contains("=1Gbit,70us,50us"));
    }

    #[test]
    fn slow_links_and_a_slow_cipher_are_named() {
        let even = said(0.9e9, 60e-6, 30e9);
        assert!(even.contains("RALLIER_NETWORK=900Mbit,70us,4us"), "{even}");
        assert!(!even.contains("SLOW") && even.contains("the links are the limit"));
        for uneven in [said(1e8, 30e-6, 30e9), said(1e9, 5e-3, 30e9)] {
            assert_eq!(uneven.matches("SLOW").count(), 4, "{uneven}");
            assert!(
                uneven.contains("from rank 2 to rank 1")
                    && !uneven.contains("from rank 0 to rank 1")
            );
        }
        assert!(said(1e9, 30e-6, 2e9).contains("encryption is what limits"));
    }
}
