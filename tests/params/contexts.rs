use proptest::prelude::*;
use rallier::ErrorKind;
use rallier::roles::{Role, RoleContext, clients_of, servers_of};

#[test]
fn a_context_knows_its_place() {
    let facts = |c: &RoleContext| {
        let ranks = [c.rank(), c.size(), c.global_rank(), c.global_size()];
        (c.role(), c.name(), ranks, [c.servers(), c.clients()])
    };
    let worker = RoleContext::worker(2, 4).unwrap();
    let server = RoleContext::server(1, 2, 3).unwrap();
    let client = RoleContext::client(1, 2, 3).unwrap();
    assert_eq!(
        facts(&worker),
        (
            Role::Worker,
            "_default_worker_2".into(),
            [2, 4, 2, 4],
            [0, 0]
        )
    );
    assert_eq!(
        facts(&server),
        (
            Role::Server,
            "_default_server_1".into(),
            [1, 2, 1, 5],
            [2, 3]
        )
    );
    assert_eq!(
        facts(&client),
        (
            Role::Client,
            "_default_client_1".into(),
            [1, 3, 3, 5],
            [2, 3]
        )
    );
    assert_eq!(RoleContext::of_global_rank(2, 4, 0).unwrap(), worker);
    assert_eq!(RoleContext::of_global_rank(1, 5, 2).unwrap(), server);
    assert_eq!(RoleContext::of_global_rank(3, 5, 2).unwrap(), client);

    let named = client.clone().with_group("trainers").unwrap();
    assert_ne!(named, client);
    assert_eq!(
        named.to_string(),
        "trainers_1 (client 1 of 3, global rank 3 of 5)"
    );
}

#[test]
fn impossible_numbers_are_errors() {
    for context in [
        RoleContext::worker(0, 0),
        RoleContext::worker(4, 4),
        RoleContext::server(2, 2, 3),
        RoleContext::server(0, 2, 0),
        RoleContext::client(3, 2, 3),
        RoleContext::client(0, 0, 3),
        RoleContext::client(0, usize::MAX, 1),
        RoleContext::of_global_rank(0, 2, 2),
        RoleContext::of_global_rank(0, 2, 3),
        RoleContext::of_global_rank(5, 5, 2),
        RoleContext::worker(0, 1).and_then(|context| context.with_group("")),
    ] {
        assert_eq!(context.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    for assigned in [
        servers_of(2, 4, 2),
        servers_of(0, 0, 2),
        clients_of(4, 4, 2),
        clients_of(0, 1, 0),
    ] {
        assert_eq!(assigned.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn servers_are_shared_out_evenly() {
    let all = |s, c| Vec::from_iter((0..c).map(|i| servers_of(i, s, c).unwrap()));
    assert_eq!(all(4, 2), [[0, 1], [2, 3]]);
    assert_eq!(all(2, 5), [[0], [1], [0], [1], [0]]);
    assert_eq!(all(5, 3), [&[0, 1][..], &[2, 3], &[4]]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), cases: 64, ..Default::default() })]

    #[test]
    fn the_inverse_agrees(servers in 1..20usize, clients in 1..20usize) {
        for server in 0..servers {
            let uses = |&client: &usize| servers_of(client, servers, clients).unwrap().contains(&server);
            let users = clients_of(server, servers, clients).unwrap();
            prop_assert!(users.len() == 1 || (clients > servers && !users.is_empty()));
            prop_assert_eq!(users, Vec::from_iter((0..clients).filter(uses)));
        }
    }
}
