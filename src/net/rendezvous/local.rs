//! A job whose ranks are all in this process. They need not meet, so nothing listens.

use super::{Admissions, Joined};
use crate::net::{Listener, Member, Offer, Roster, Secret, local};
use crate::sys::{descriptors, random::random_text};
use std::io;
use std::time::Duration;

/// What a rendezvous would give each of `size` ranks.
pub(crate) fn join_locally(
    size: usize,
    backends: &[Offer],
    heartbeat_timeout: Duration,
) -> io::Result<Vec<Joined>> {
    descriptors::make_room_for(size.saturating_mul(size));
    let listeners = (0..size).map(|_| Listener::local());
    let listeners: Vec<_> = listeners.collect::<io::Result<_>>()?;
    let member = |listener: &Listener| {
        let contact = listener.contact.clone();
        let mut member = Member::this_process(contact, backends.into(), heartbeat_timeout);
        // What a launcher knows of this process says nothing of one of these ranks.
        (member.launched_as, member.slot) = (None, None);
        member
    };
    let members = Vec::from_iter(listeners.iter().map(member));
    let key = (Secret::load(Some(&random_text()?)).map_err(io::Error::other)?).key;
    let join = |(rank, listener)| {
        let roster = Roster::of_new_job(rank, members.clone(), key);
        Joined {
            admissions: Admissions::closed(&roster),
            roster,
            listener,
            connections: Vec::new(),
        }
    };
    let mut ranks = Vec::from_iter(listeners.into_iter().enumerate().map(join));
    for rank in 1..size {
        let (hubs, own) = local::pair()?;
        ranks[0].connections.push((rank, hubs));
        ranks[rank].connections.push((0, own));
    }
    Ok(ranks)
}
