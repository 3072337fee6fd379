//! Connections that are not the job's, to ports that the test's own ranks opened.

use crate::helpers::*;
use crate::processes::{descriptors, listening_addresses};
use crate::rendezvous::{assert_works, join, rank_at};
use crate::support::{Job, reserve_port};
use std::io::Write;
use std::net::{SocketAddr, TcpStream};

/// Some say nothing, some junk, and some begin a handshake and then stop or lie.
fn open_junk_connections(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let lie = [&b"RALLIER\n"[..], &[0xff; 200]].concat();
    let greetings: [&[u8]; 8] = [
        b"",
        b"",
        b"",
        b"",
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b"RALL",
        &lie,
    ];
    let connect = |greeting: &&[u8]| {
        let mut stream = loop {
            match TcpStream::connect(address) {
                Ok(stream) => break stream,
                Err(_) => pause(5),
            }
        };
        let _ = stream.write_all(greeting);
        stream
    };
    greetings.iter().cycle().take(count).map(connect).collect()
}

#[test]
fn junk_connections_at_the_rendezvous_do_no_harm() {
    let (_reserved, port) = reserve_port();
    let rank_0 = join(rank_at(port, 0, 2));
    let _connections = open_junk_connections(([127, 0, 0, 1], port).into(), 200);
    assert_works([rank_0, join(rank_at(port, 1, 2))]);
}

#[test]
fn a_loopback_job_listens_only_there_and_junk_connections_use_few_of_its_descriptors() {
    Job::new(2)
        .env("MASTER_ADDR", "localhost")
        .run(async |gang| {
            let own = listening_addresses();
            assert!(
                !own.is_empty() && own.iter().all(|at| at.ip().is_loopback()),
                "{own:?}"
            );
            let all = gang.all_gather_objects(&own).await.unwrap();
            let before = descriptors().len();
            let targets = all[0].iter().filter(|_| gang.rank() == 1);
            let _connections: Vec<_> = targets
                .map(|&address| open_junk_connections(address, 300))
                .collect();
            // Its links are opened behind all of those.
            let fresh = gang.create_gang(&[0, 1]).await.unwrap().unwrap();
            checked_sum(&fresh, 1000).await.unwrap();
            assert!(gang.rank() == 1 || descriptors().len() < before + 150);
        });
}
