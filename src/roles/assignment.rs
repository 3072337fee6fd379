//! Which servers a client turns to, when each request needs only one of them.

use super::context::{Role, check_rank, job_size};
use crate::Result;
use std::ops::Range;

/// The servers assigned to `client`.
///
/// With more clients than servers, clients take the servers in turn. Otherwise each client gets
/// consecutive servers, and the first clients get one more where the numbers do not divide.
///
/// ```
/// # use rallier::roles::servers_of;
/// assert_eq!(servers_of(1, 4, 2)?, [2, 3]);
/// assert_eq!(servers_of(4, 2, 5)?, [0]);
/// # rallier::Result::<()>::Ok(())
/// ```
pub fn servers_of(client: usize, servers: usize, clients: usize) -> Result<Vec<usize>> {
    job_size(servers, clients)?;
    check_rank(Role::Client, client, clients)?;
    Ok(assigned(client, servers, clients).collect())
}

/// The clients that `server` is assigned to: the inverse of [`servers_of`].
pub fn clients_of(server: usize, servers: usize, clients: usize) -> Result<Vec<usize>> {
    job_size(servers, clients)?;
    check_rank(Role::Server, server, servers)?;
    let uses_server = |&client: &usize| assigned(client, servers, clients).contains(&server);
    Ok((0..clients).filter(uses_server).collect())
}

fn assigned(client: usize, servers: usize, clients: usize) -> Range<usize> {
    if clients > servers {
        return client % servers..client % servers + 1;
    }
    let (each, left_over) = (servers / clients, servers % clients);
    let first = client * each + client.min(left_over);
    first..first + each + usize::from(client < left_over)
}
