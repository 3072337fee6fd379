//! Pass 5: gives each parameter that several stages use to the lowest of them.

use crate::pipeline::{Graph, SharedParameter};

pub(super) fn share(graph: &Graph, users: &[Vec<usize>]) -> Vec<SharedParameter> {
    let shared = graph
        .parameters
        .iter()
        .zip(users)
        .filter(|(_, users)| users.len() > 1);
    let mut shared: Vec<_> = shared
        .map(|(parameter, users)| SharedParameter {
            name: parameter.value.name.clone(),
            owner: users[0],
            borrowers: users[1..].to_vec(),
            bytes: parameter.value.bytes,
            gradient: parameter.trainable,
        })
        .collect();
    shared.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    shared
}
