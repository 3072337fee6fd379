use crate::job::{Servers, assert_fails, members, run};
use futures::future::join_all;
use rallier::roles::{Client, Method, Role, Server};
use rallier::{Error, ErrorKind, ReduceOp, Result};
use smol::Timer;
use std::time::Duration;

const LONG: Duration = Duration::from_secs(100);
const WHO: Method<(), (usize, usize)> = Method::new("who");
const ECHO: Method<String, String> = Method::new("echo");
const NAP: Method<u64, u64> = Method::new("nap");
const MEET: Method<u32, u32> = Method::new("meet");
const FAIL: Method<bool, ()> = Method::new("fail");

const AT_ONCE: u32 = 200;

async fn serve(server: Server) -> Result<()> {
    let rank = server.member().context().rank();
    let meeting = std::sync::Arc::new(smol::lock::Barrier::new(AT_ONCE as usize));
    server
        .handle(WHO, move |client, ()| async move { Ok((rank, client)) })
        .handle(ECHO, |_, text| async { Ok(text) })
        .handle(NAP, |_, millis| async move {
            Timer::after(Duration::from_millis(millis)).await;
            Ok(millis)
        })
        .handle(MEET, move |_, number| {
            let meeting = meeting.clone();
            async move {
                meeting.wait().await;
                Ok(number * 2)
            }
        })
        .handle(FAIL, |_, panic| async move {
            assert!(!panic, "out of cheese");
            Err(Error::new(ErrorKind::Handler, "sample", "no such node"))
        })
        .serve()
        .await
}

fn with_clients(servers: usize, clients: usize, body: impl AsyncFnOnce(&[Client])) {
    let (servers, members) = Servers::start(servers, clients, serve);
    let clients: Vec<_> = members
        .into_iter()
        .map(|m| Client::new(m).unwrap())
        .collect();
    run(async {
        body(&clients).await;
        for client in &clients {
            client.close().await.unwrap();
        }
    });
    servers.outcomes().into_iter().for_each(Result::unwrap);
}

#[test]
fn every_client_reaches_every_server() {
    with_clients(2, 3, async |clients| {
        for (rank, client) in clients.iter().enumerate() {
            for server in 0..2 {
                assert_eq!(
                    client.call(server, WHO, &(), LONG).await.unwrap(),
                    (server, rank)
                );
            }
        }
        for len in [0, 2000, 2030, 2050, 20_000, 3 << 20] {
            let text = "x".repeat(len);
            assert!(clients[0].call(1, ECHO, &text, LONG).await.unwrap() == text);
        }
    });
}

#[test]
fn many_calls_are_in_flight_at_once() {
    with_clients(1, 1, async |clients| {
        // No handler returns before 200 have started, and twice that is over the limit in flight.
        let numbers = Vec::from_iter(0..2 * AT_ONCE);
        let calls = numbers.iter().map(|n| clients[0].call(0, MEET, n, LONG));
        for (number, reply) in numbers.iter().zip(join_all(calls).await) {
            assert_eq!(reply.unwrap(), number * 2);
        }
    });
}

#[test]
fn failures_reach_the_caller_and_break_nothing() {
    with_clients(1, 1, async |clients| {
        let client = &clients[0];
        assert_fails(
            client.call(0, FAIL, &false, LONG).await,
            ErrorKind::Handler,
            "sample: no such node",
        );
        assert_fails(
            client.call(0, FAIL, &true, LONG).await,
            ErrorKind::Handler,
            "out of cheese",
        );
        let unknown = Method::<(), ()>::new("ecco");
        assert_fails(
            client.call(0, unknown, &(), LONG).await,
            ErrorKind::InvalidArgument,
            "\"echo\"",
        );
        let mistyped = Method::<(u8, u8), ()>::new("nap");
        assert_fails(
            client.call(0, mistyped, &(1, 2), LONG).await,
            ErrorKind::Protocol,
            "not a u64",
        );
        assert_fails(
            client.call(1, WHO, &(), LONG).await,
            ErrorKind::InvalidArgument,
            "no server 1",
        );

        let brief = Duration::from_millis(20);
        let late = assert_fails(
            client.call(0, NAP, &1_000_000, brief).await,
            ErrorKind::Timeout,
            "server 0",
        );
        assert_eq!(late.culprit(), Some(0));
        // These are given up at all stages of their sending.
        let text = "x".repeat(1 << 20);
        for micros in [0, 100, 1000, 10_000] {
            let _ = client
                .call(0, ECHO, &text, Duration::from_micros(micros))
                .await;
        }
        assert_eq!(client.call(0, NAP, &1, Duration::MAX).await.unwrap(), 1);
    });
}

#[test]
fn each_role_has_a_gang_beside_the_global_one() {
    let sums = |member: rallier::roles::Member| async move {
        let [mut all, mut own] = [[member.context().global_rank() as u32]; 2];
        member
            .global()
            .all_reduce(&mut all, ReduceOp::Sum)
            .await
            .unwrap();
        member
            .gang()
            .all_reduce(&mut own, ReduceOp::Sum)
            .await
            .unwrap();
        assert_eq!(member.gang().rank(), member.context().rank());
        assert_eq!(
            Client::new(member.clone()).is_ok(),
            member.context().role() == Role::Client
        );
        (all[0], own[0])
    };
    let of = |members: Vec<_>| run(join_all(members.iter().cloned().map(sums)));
    assert_eq!(of(members(2, 2)), [(6, 1), (6, 1), (6, 5), (6, 5)]);
    assert_eq!(of(members(0, 2)), [(1, 1), (1, 1)]);
}
