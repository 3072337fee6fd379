//! Sorts the rows of a call by the server that has them.

use crate::params::spec::Placement;

/// The rows of a call that one holder has.
#[derive(Clone, Default)]
pub(super) struct Share {
    /// Their numbers on that server.
    pub ids: Vec<u64>,
    /// Where they are in the call.
    pub places: Vec<u64>,
}

pub(super) fn by_holder(placement: &Placement, ids: &[u64]) -> Vec<Share> {
    let mut shares = vec![Share::default(); placement.holders.len()];
    for (place, &id) in (0..).zip(ids) {
        let (holder, id) = placement.locate(id);
        shares[holder].ids.push(id);
        shares[holder].places.push(place);
    }
    shares
}
