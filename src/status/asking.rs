//! Asks every rank of a job, each on a connection of its own, so that a frozen one hides no other.

use crate::health::RankReport;
use crate::net::rendezvous::{Location, Visit};
use crate::net::{Contact, DialError, Disagreement, Key, Member, Route};
use crate::runtime::clock;
use crate::sys::{host::host_key, random::Token};
use futures::stream::{self, StreamExt};
use serde::de::DeserializeOwned;
use socket2::SockAddr;
use std::collections::BTreeMap;
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// How many ranks are asked at once. It is well below the usual limit on descriptors.
const AT_ONCE: usize = 256;

/// By the job's ranks.
pub(super) struct Survey {
    pub job: u64,
    pub members: BTreeMap<usize, Member>,
    pub reports: BTreeMap<usize, Result<RankReport, String>>,
}

/// The answer, and the address that gave it. None if there is none in time.
async fn exchange<T: DeserializeOwned>(
    visit: &Visit,
    addresses: &[SockAddr],
    key: Key,
    expected: Option<Token>,
) -> Option<Result<(T, Option<std::net::IpAddr>), DialError>> {
    let exchange = async {
        let connection = visit.pay(addresses, key, expected).await?;
        let reached = connection.addresses().map(|(_, peer)| peer);
        Ok((connection.recv().await?, reached))
    };
    clock::within(ANSWER_LIMIT, exchange).await
}

fn explain<T>(outcome: Option<Result<T, DialError>>) -> Result<T, String> {
    match outcome.ok_or("it does not answer, and may be frozen or still starting")? {
        Ok(answer) => Ok(answer),
        Err(error @ DialError::Secret) => Err(format!("{error}: set RALLIER_SECRET to the job's")),
        Err(error) if error.is_absence() => Err("nothing listens there any more".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// A member of the job that listens at `addresses`, and `key` with that job's encryption.
pub(super) async fn locate(addresses: &[SockAddr], mut key: Key) -> Result<(Contact, Key), String> {
    let mut outcome = exchange(&Visit::Locate, addresses, key, None).await;
    if let Some(Err(DialError::Encryption(Disagreement::Settings(_, theirs)))) = outcome {
        key.encryption = theirs;
        outcome = exchange(&Visit::Locate, addresses, key, None).await;
    }
    let (Location { host, leader }, reached) = explain(outcome)?;
    let mut contact = leader.ok_or("its ranks have not all met yet")?;
    if let Some(reached) = reached.filter(|_| contact.host == host) {
        contact.prefer(reached);
    }
    Ok((contact, key))
}

async fn ask(contact: &Contact, key: Key, with_members: bool) -> Result<RankReport, String> {
    let (visit, addresses) = (
        Visit::Status { with_members },
        contact.candidates(host_key(), Route::Best),
    );
    let outcome = exchange(&visit, &addresses, key, Some(contact.identity)).await;
    explain(outcome).map(|(report, _)| report)
}

/// Asks `first`, then the members of its gangs, then those of theirs.
pub(super) async fn survey(first: Contact, key: Key) -> Result<Survey, String> {
    let report = ask(&first, key, true).await?;
    let mut survey = Survey {
        job: report.job,
        members: report.members.into_iter().collect(),
        reports: BTreeMap::new(),
    };
    if let Some(member) = survey.members.get_mut(&report.rank) {
        member.contact = first;
    }
    loop {
        let Survey {
            members, reports, ..
        } = &mut survey;
        let unasked = members
            .iter()
            .filter(|(rank, _)| !reports.contains_key(rank));
        let unasked = Vec::from_iter(unasked.map(|(&rank, each)| (rank, each.contact.clone())));
        if unasked.is_empty() {
            return Ok(survey);
        }
        let answer = async |(rank, contact)| (rank, ask(&contact, key, false).await);
        let answers = stream::iter(unasked).map(answer).buffer_unordered(AT_ONCE);
        for (rank, answer) in answers.collect::<Vec<_>>().await {
            let gangs = answer.iter().flat_map(|report| &report.gangs);
            let mut peers = gangs.flat_map(|gang| &gang.members);
            if peers.any(|peer| !members.contains_key(peer))
                && let Ok(report) = ask(&members[&rank].contact.clone(), key, true).await
            {
                for (peer, member) in report.members {
                    members.entry(peer).or_insert(member);
                }
            }
            reports.insert(rank, answer);
        }
    }
}
