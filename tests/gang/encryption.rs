//! Encrypted jobs, behind proxies that read, alter, replay and cut what passes.

use crate::support::reserve_port;
use rallier::link::{Backend, Link, LinkOptions, Reach};
use rallier::{Builder, ErrorKind, Gang, ReduceOp};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::spawn;
use std::time::Duration;

const TEXT: &[u8] = b"private weights!";
/// What a dialler sends before its first record: two challenges' proofs and its terms.
const OPENING: usize = 24 + 40 + 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Attack {
    Alter,
    Replay,
    Skip,
    CutBetween,
    CutInside,
    /// Of the bytes before the first record, this one.
    AlterOpening(usize),
}
use Attack::*;

/// Copies `opening` bytes and then records, and attacks the record with the number `target`.
fn pass_on(
    (mut from, mut to): (&TcpStream, &TcpStream),
    opening: usize,
    (attack, target): (Attack, usize),
    seen: &Mutex<Vec<u8>>,
) -> io::Result<()> {
    for at in 0..opening {
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        to.write_all(&[byte[0] ^ u8::from(attack == AlterOpening(at))])?;
    }
    for number in 0.. {
        let mut record = vec![0; 5];
        from.read_exact(&mut record)?;
        let length = u16::from_be_bytes([record[3], record[4]]);
        from.take(length.into()).read_to_end(&mut record)?;
        seen.lock().unwrap().extend(&record);
        match attack {
            _ if number != target => {}
            Alter => record[9] ^= 1,
            Replay => record.extend_from_within(..),
            Skip => continue,
            CutBetween => break,
            CutInside => return to.write_all(&record[..record.len() / 2]),
            AlterOpening(_) => {}
        }
        to.write_all(&record)?;
    }
    Ok(())
}

/// Joins two sockets until either ends. Only what `near` sends is attacked.
fn proxy(near: TcpStream, far: TcpStream, opening: usize, plan: (Attack, usize), seen: Seen) {
    let sockets = Arc::new((near, far));
    for is_forward in [true, false] {
        let (sockets, seen) = (sockets.clone(), seen.clone());
        spawn(move || {
            let (near, far) = (&sockets.0, &sockets.1);
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let _ = match is_forward {
                true => pass_on((near, far), opening, plan, &seen),
                false => io::copy(&mut &*far, &mut &*near).map(drop),
            };
            if is_forward { far } else { near }.shutdown(Shutdown::Write)
        });
    }
}

type Seen = Arc<Mutex<Vec<u8>>>;

/// The tcp backend, with a proxy in each link.
struct Proxied((Attack, usize), Seen);

impl Backend for Proxied {
    fn name(&self) -> &str {
        "tcp"
    }

    fn reach(&self) -> Reach {
        Reach::Network
    }

    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let own = TcpStream::connect(listener.local_addr()?)?;
        proxy(
            listener.accept()?.0,
            socket.into(),
            0,
            self.0,
            self.1.clone(),
        );
        rallier_tcp::Tcp.open(own.into(), options)
    }
}

fn rank_at(port: u16, rank: usize) -> Builder {
    let builder = Gang::builder().rank(rank).size(2).secret("test");
    let builder = builder.timeout(Duration::from_secs(60)).backend("tcp");
    builder.address(format!("127.0.0.1:{port}"))
}

/// Runs two ranks as threads.
fn run<T: Send>(
    ranks: [Builder; 2],
    body: impl AsyncFn(Gang) -> rallier::Result<T> + Sync,
) -> [rallier::Result<T>; 2] {
    let rank = |builder: Builder| rallier::block_on(async { body(builder.build().await?).await });
    std::thread::scope(|scope| {
        let threads = ranks.map(|builder| scope.spawn(|| rank(builder)));
        threads.map(|thread| thread.join().unwrap())
    })
}

fn holds(seen: &Seen, text: &[u8]) -> bool {
    (seen.lock().unwrap().windows(text.len())).any(|each| each == text)
}

/// Rank 0 sends text through a proxy. Returns what came of it for rank 1.
fn send_through(plan: (Attack, usize), as_message: bool) -> rallier::Result<()> {
    let ((_reserved, port), seen) = (reserve_port(), Seen::default());
    let sender = rank_at(port, 0).with_backend(Proxied(plan, seen.clone()));
    let ranks = [sender, rank_at(port, 1)].map(|rank| rank.encrypt(true));
    let [_, outcome] = run(ranks, async |gang| {
        let text = TEXT.repeat(10_000);
        let mut buffer = Vec::from_iter(text.iter().map(|byte| byte * (1 - gang.rank() as u8)));
        match (as_message, gang.rank()) {
            (false, _) => gang.broadcast(&mut buffer, 0).await?,
            (true, 0) => gang.send(&buffer, 1, 0).await?,
            (true, _) => drop(gang.recv(&mut buffer, 0, 0).await?),
        }
        assert!(buffer == text, "{plan:?} went unnoticed");
        gang.close().await
    });
    assert!(!seen.lock().unwrap().is_empty() && !holds(&seen, TEXT));
    outcome
}

#[test]
fn a_link_whose_records_are_altered_replayed_or_cut_fails_and_gives_no_wrong_bytes() {
    for as_message in [false, true] {
        send_through((Alter, usize::MAX), as_message).unwrap();
        for attack in [Alter, Replay, Skip, CutBetween, CutInside] {
            let error = send_through((attack, 3), as_message).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Link, "{attack:?}: {error}");
            let is_named = error.message().contains("altered, replayed or cut");
            assert!(
                is_named || matches!(attack, CutBetween | CutInside),
                "{error}"
            );
        }
    }
}

#[test]
fn a_rendezvous_through_a_proxy_is_encrypted_by_default_and_tried_again_if_attacked() {
    // The first of the terms is the setting, so altering it would turn encryption off.
    let in_terms = [64, 65, 70].map(|at| (AlterOpening(at), 0));
    // The records are the hello, a filler, the dialler's proof, and its request to join.
    let in_records = [
        (Alter, 0),
        (Alter, 2),
        (Replay, 2),
        (Alter, 3),
        (CutInside, 3),
    ];
    for plan in in_terms.into_iter().chain(in_records) {
        let ((_reserved, port), seen) = (reserve_port(), Seen::default());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (at, recorded) = (listener.local_addr().unwrap().port(), seen.clone());
        let proxying = spawn(move || {
            let mut plans = vec![(Alter, usize::MAX), plan];
            while !plans.is_empty() {
                let near = listener.accept().unwrap().0;
                if let Ok(far) = TcpStream::connect(("127.0.0.1", port)) {
                    proxy(near, far, OPENING, plans.pop().unwrap(), recorded.clone());
                }
            }
        });
        let outcomes = run([rank_at(port, 0), rank_at(at, 1)], async |gang| {
            let mut sum = [1 + gang.rank() as u32];
            gang.all_reduce(&mut sum, ReduceOp::Sum).await?;
            gang.close().await.map(|()| sum)
        });
        assert_eq!(outcomes.map(Result::unwrap), [[3], [3]], "{plan:?}");
        assert!(proxying.is_finished(), "{plan:?} went unnoticed");
        assert!(!holds(
            &seen,
            format!("pid {}", std::process::id()).as_bytes()
        ));
    }
}

#[test]
fn ranks_that_disagree_on_encryption_are_both_told() {
    for settings in [
        [None, Some(false)],
        [Some(false), Some(true)],
        [Some(true), None],
    ] {
        let (_reserved, port) = reserve_port();
        let rank =
            |rank: usize| (settings[rank].into_iter()).fold(rank_at(port, rank), Builder::encrypt);
        for outcome in run([0, 1].map(rank), async |_| Ok(())) {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config, "{error}");
            assert_eq!(
                error.message().matches("RALLIER_ENCRYPT").count(),
                2,
                "{error}"
            );
        }
    }
}
