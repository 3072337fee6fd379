//! Values as people type them. Each parser's error says what would have worked.

use super::variables::config_error;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Completes the sentence "it must be ...".
pub(super) type Expected = &'static str;

const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
const LONGEST_HOST_NAME: usize = 253;

pub(super) fn number(text: &str) -> Result<usize, Expected> {
    text.parse().or(Err("a whole number, 0 or more"))
}

pub(super) fn flag(text: &str) -> Result<bool, Expected> {
    match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("true or false"),
    }
}

pub(super) fn list(text: &str) -> Result<Vec<String>, Expected> {
    let mut names = Vec::new();
    for name in text.split(|c: char| c == ',' || c.is_whitespace()) {
        if !name.is_empty() && !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    if names.is_empty() {
        return Err("one name, or several with commas between them");
    }
    Ok(names)
}

/// Names, or plugins' paths, which keep their case and their spaces.
pub(super) fn backends(text: &str) -> Result<Vec<String>, Expected> {
    if !text.contains('/') {
        return list(&text.to_lowercase());
    }
    let entries = text.split(',').map(str::trim).filter(|e| !e.is_empty());
    Ok(entries.map(String::from).collect())
}

pub(super) fn duration(text: &str) -> Result<Duration, Expected> {
    const EXPECTED: Expected =
        "a time above zero and up to 365 days, such as 30 (seconds), 1.5s, 500ms, 15m or 2h";
    let text = text.to_lowercase();
    let (amount, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let unit_seconds = match unit {
        "us" | "µs" | "μs" => 1e-6,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return Err(EXPECTED),
    };
    let amount: f64 = amount.trim().parse().or(Err(EXPECTED))?;
    Duration::try_from_secs_f64(amount * unit_seconds)
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= LONGEST_DURATION)
        .ok_or(EXPECTED)
}

pub(super) fn port(text: &str) -> Result<u16, Expected> {
    match text.trim().parse() {
        Ok(port) if port != 0 => Ok(port),
        _ => Err("a port from 1 to 65535"),
    }
}

pub(super) fn port_range(text: &str) -> Result<RangeInclusive<u16>, Expected> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (port(first), port(last)) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("a range of ports from 1 to 65535, lowest first, such as 50000-50100"),
    }
}

/// A host, with or without a port. An IPv6 host comes back without its brackets.
pub(super) fn host_and_port(text: &str) -> Result<(String, Option<u16>), Expected> {
    const EXPECTED: Expected = "a host name or an IP address, such as node1, 10.0.0.1 or [::1], \
                                with :PORT (1 to 65535) if it has one";
    let text = text.trim().trim_start_matches("tcp://");
    let link_local = |host: &str| {
        host.parse()
            .is_ok_and(|ip: Ipv6Addr| ip.is_unicast_link_local())
    };
    let (host, after) = if let Some(bracketed) = text.strip_prefix('[') {
        bracketed.split_once(']').ok_or(EXPECTED)?
    } else if text.matches(':').count() > 1 {
        (text, "")
    } else {
        text.split_at(text.find(':').unwrap_or(text.len()))
    };
    if link_local(host.split('%').next().unwrap_or(host)) {
        return Err("an address that every host knows by the same name, not a link-local one");
    }
    if !is_ipv6(host) && !is_name(host) {
        return Err(EXPECTED);
    }
    let port = match after.strip_prefix(':') {
        Some(digits) => Some(port(digits).or(Err(EXPECTED))?),
        None if after.is_empty() => None,
        None => return Err(EXPECTED),
    };
    Ok((host.to_lowercase(), port))
}

fn is_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    (1..=LONGEST_HOST_NAME).contains(&text.len()) && text.bytes().all(allowed)
}

fn is_ipv6(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

/// Splits `HOST:PORT`. An IPv6 host goes in with brackets and comes back without.
pub(crate) fn parse_address(text: &str) -> crate::Result<(String, u16)> {
    match host_and_port(text) {
        Ok((host, Some(port))) => Ok((host, port)),
        _ => Err(config_error(format!(
            "the address is {text:?}, but must be HOST:PORT with a port from 1 to 65535, \
             such as node1:29500 or [::1]:29500"
        ))),
    }
}

/// Reads a time as `RALLIER_TIMEOUT` takes it: a number of seconds, or one with a unit, such as
/// `1.5s`, `500ms`, `15m`, `2h` or `1d`. It must be above zero and at most 365 days.
pub fn parse_duration(text: &str) -> crate::Result<Duration> {
    duration(text.trim()).map_err(|expected| config_error(format!("{text:?} must be {expected}")))
}
