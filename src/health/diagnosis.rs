//! Turns the members' flight records into a verdict.

use super::Members;
use super::messages::{Report, Suspicion, their_call};
use crate::{Error, ErrorKind, text};
use rallier_core::fingerprint::Signature;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

pub(super) type Reports = BTreeMap<usize, Report>;

/// The most different calls that a mismatch shows.
const SHOWN: usize = 4;

/// The first call in which the members differ, and whether the ranks that have yet to reach it
/// are too few to change who is blamed.
pub(super) fn mismatch(
    gang: &Members,
    reports: &Reports,
    suspicions: &BTreeMap<usize, Suspicion>,
) -> Option<(Error, bool)> {
    let mut calls: BTreeMap<u64, BTreeMap<usize, Signature>> = BTreeMap::new();
    for suspicion in suspicions.values() {
        if let Suspicion::Clash {
            call, peer, theirs, ..
        } = *suspicion
        {
            let (number, signature) = their_call(call, theirs);
            calls.entry(number).or_default().insert(peer, signature);
        }
    }
    for (&rank, report) in reports {
        for (number, signature) in report.calls() {
            calls.entry(number).or_default().insert(rank, signature);
        }
    }
    let differ = |made: &BTreeMap<usize, Signature>| {
        made.values()
            .zip(made.values().skip(1))
            .any(|(one, next)| one != next)
    };
    let (number, made) = calls.into_iter().find(|(_, made)| differ(made))?;
    let mut sides: Vec<(Signature, Vec<usize>)> = Vec::new();
    for (&rank, &signature) in &made {
        match sides.iter_mut().find(|(known, _)| *known == signature) {
            Some((_, ranks)) => ranks.push(rank),
            None => sides.push((signature, vec![rank])),
        }
    }
    // The sort is stable, so a tie goes to the side of the lowest rank.
    sides.sort_by_key(|(_, ranks)| Reverse(ranks.len()));
    let ((usual, majority), odd) = sides.split_first()?;
    let mut culprits: Vec<_> = odd
        .iter()
        .flat_map(|(_, ranks)| ranks.iter().copied())
        .collect();
    culprits.sort_unstable();
    let describe = |(call, ranks): &(Signature, Vec<usize>)| match ranks[..] {
        [rank] => format!("{} called {call}", gang.name(rank)),
        _ => format!("{} called {call}", text::ranks(ranks)),
    };
    let odd_calls: Vec<_> = odd.iter().take(SHOWN - 1).map(describe).collect();
    let unheard = gang.size() - made.len();
    let others = match majority.len() {
        1 => text::ranks(majority),
        count if unheard == 0 => format!("the other {count} ranks"),
        count => format!("{count} other ranks"),
    };
    let (number, odd_calls) = (number.saturating_add(1), odd_calls.join(", "));
    let mut message =
        format!("the ranks differ in call #{number}: {odd_calls}, but {others} called {usual}");
    if let Some(what) = usual.hidden_difference(odd[0].0) {
        message += &format!("; they differ in {what}");
    }
    let settled = unheard == 0 || majority.len() > odd[0].1.len() + unheard;
    Some((
        Error::new(ErrorKind::Mismatch, "gang", message).blaming(culprits),
        settled,
    ))
}

/// Who keeps call number `call` waiting.
pub(super) fn absence(
    gang: &Members,
    reports: &Reports,
    present: &[usize],
    polls: impl Fn(usize) -> bool,
    call: u64,
    waited: Duration,
) -> Error {
    // A rank that waits in an earlier call is not the cause.
    let running = reports
        .values()
        .filter(|report| report.started > report.completed);
    let call = running.map(|report| report.completed).fold(call, u64::min);
    let has_made = |rank: &usize| {
        reports
            .get(rank)
            .is_some_and(|report| report.started > call)
    };
    let missing: Vec<_> = present
        .iter()
        .copied()
        .filter(|rank| !has_made(rank))
        .collect();
    let made = reports
        .values()
        .flat_map(Report::calls)
        .find(|&(number, _)| number == call);
    let what = made.map_or(String::new(), |(_, signature)| format!(", {signature},"));
    let waiting = format!(
        "call #{}{what} has waited {}",
        call.saturating_add(1),
        text::seconds(waited)
    );
    if missing.is_empty() {
        let idle = |rank: &usize| reports[rank].completed <= call && !polls(*rank);
        let idle: Vec<_> = present.iter().copied().filter(idle).collect();
        let names = text::list(idle.iter().map(|&rank| gang.name(rank)));
        let message = match idle.len() {
            0 => format!("{waiting}, though every rank polls it: a link is blocked"),
            _ => format!("{waiting} for {names}, which made the call and stopped polling it"),
        };
        return Error::new(ErrorKind::Timeout, "gang", message).blaming(idle);
    }
    let describe = |&rank: &usize| {
        let state = match reports.get(&rank).map(|report| report.calls().next()) {
            None => "which does not answer".into(),
            Some(None) => "which has made no call".into(),
            Some(Some((number, last))) => {
                format!("whose last call was #{} {last}", number.saturating_add(1))
            }
        };
        format!("{}, {state}", gang.name(rank))
    };
    let message = format!("{waiting} for {}", text::list(missing.iter().map(describe)));
    Error::new(ErrorKind::Timeout, "gang", message).blaming(missing)
}
