//! Tries a gang's links one by one, where a call would fail the gang on the first bad one.

use super::{Claim, Lane, LinkTable, Port};
use crate::runtime::clock;
use crate::text;
use rallier_core::LinkError;
use smol::Timer;
use std::sync::Arc;
use std::time::Duration;

/// Enough for full packets, which a path with a smaller MTU than its ends may swallow.
const PATTERN_BYTES: usize = 32 << 10;
const PAUSE: Duration = Duration::from_millis(5);

/// The backend that works, or a sentence on what does not.
type Outcome = Result<String, String>;

struct Probe {
    peer: usize,
    port: Option<Port>,
    sent: usize,
    received: usize,
    outcome: Option<Result<(), String>>,
}

/// Exchanges bytes with every peer, until all is done or nothing has moved for `stillness`.
/// Every member calls it. It uses up the links for collectives.
pub(crate) async fn probe_links(
    links: &Arc<LinkTable>,
    stillness: Duration,
) -> Vec<(usize, Outcome)> {
    let gang = &links.members;
    // The last byte is sent only once the peer's pattern is in, so both ends learn the same.
    let pattern: Vec<_> = (0..=PATTERN_BYTES).map(|at| (at % 251) as u8).collect();
    let peers = (0..gang.size()).filter(|&peer| peer != gang.rank);
    let mut probes: Vec<_> = peers.map(Probe::new).collect();
    let (mut progress, mut moved) = (0, clock::now());
    while probes.iter().any(|probe| probe.outcome.is_none()) && clock::since(moved) < stillness {
        for probe in probes.iter_mut().filter(|probe| probe.outcome.is_none()) {
            let outcome = probe.advance(links, &pattern).transpose();
            let link = (Lane::Collectives, probe.peer);
            let describe = |cause| links.explain(link, probe.port.as_mut(), cause);
            probe.outcome = outcome.map(|outcome| outcome.map_err(describe));
        }
        let now = probes.iter().map(|probe| probe.sent + probe.received).sum();
        if std::mem::replace(&mut progress, now) != now {
            moved = clock::now();
        }
        Timer::after(PAUSE).await;
    }
    let judge = |probe: Probe| (probe.peer, probe.judge(links, stillness));
    probes.into_iter().map(judge).collect()
}

impl Probe {
    fn new(peer: usize) -> Self {
        Self {
            peer,
            port: None,
            sent: 0,
            received: 0,
            outcome: None,
        }
    }

    /// `Some` once the exchange is complete.
    fn advance(&mut self, links: &Arc<LinkTable>, pattern: &[u8]) -> Result<Option<()>, LinkError> {
        let port = match &mut self.port {
            Some(port) => port,
            None => match links.claim(Lane::Collectives, self.peer) {
                Claim::Opened(port) => self.port.insert(port),
                Claim::Opening => return Ok(None),
                Claim::Failed => return Err(LinkError::Closed),
            },
        };
        let link = port.link();
        while self.received < pattern.len() {
            let due = &pattern[self.received..];
            let arrived = link.peek(due.len())?;
            let count = arrived.len();
            if !due.starts_with(arrived) {
                return Err(LinkError::Corrupt);
            } else if count == 0 {
                break;
            }
            link.consume(count);
            self.received += count;
        }
        let end = PATTERN_BYTES + usize::from(self.received >= PATTERN_BYTES);
        if self.sent < end {
            let rest = &pattern[self.sent..end];
            self.sent += link.try_send(&[], rest)?;
        }
        let is_flushed = port.try_flush()?;
        Ok((is_flushed && self.sent.min(self.received) == pattern.len()).then_some(()))
    }

    fn judge(self, links: &LinkTable, stillness: Duration) -> Outcome {
        let gang = &links.members;
        let time = text::seconds(stillness);
        let stuck = || match (&self.port, gang.member(self.peer)) {
            (None, Some(member)) => {
                let contact = &member.contact;
                format!("it did not open in {time}: does a firewall hide {contact}?")
            }
            _ => format!("it opened, but then stood still for {time}: do the MTUs differ?"),
        };
        let outcome = self.outcome.unwrap_or_else(|| Err(stuck()));
        let (own, peer) = (gang.name(gang.rank), gang.name(self.peer));
        outcome
            .map(|()| links.backend(self.peer).unwrap_or_default())
            .map_err(|how| format!("from {own} to {peer}: {how}"))
    }
}
