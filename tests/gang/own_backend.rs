//! A backend that is a value of the program's, and a gang as core's `Collective`.

use crate::messages::{LARGE, bytes};
use crate::support::{Job, ranks};
use rallier::link::{Backend, Capabilities, Directions, Link, LinkError, LinkOptions, Reach};
use rallier::{Call, Collective, CollectiveError, ErrorKind, Gang, ReduceOp};
use std::io::{self, BufRead, BufReader, ErrorKind::WouldBlock, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// Sends nothing until it is flushed.
struct Buffered;

struct BufferedLink {
    socket: BufReader<UnixStream>,
    held: Vec<u8>,
}

impl Backend for Buffered {
    fn name(&self) -> &str {
        "buffered"
    }

    fn reach(&self) -> Reach {
        Reach::Host
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.needs_flush = true;
        capabilities
    }

    fn open(&self, socket: OwnedFd, _: LinkOptions) -> io::Result<Box<dyn Link>> {
        let (socket, held) = (BufReader::new(UnixStream::from(socket)), Vec::new());
        socket.get_ref().set_nonblocking(true)?;
        Ok(Box::new(BufferedLink { socket, held }))
    }
}

impl Link for BufferedLink {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        if self.held.len() > 400_000 {
            return Ok(0);
        }
        let body = &body[..body.len().min(100_000)];
        self.held.extend_from_slice(head);
        self.held.extend_from_slice(body);
        Ok(head.len() + body.len())
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        match self.socket.get_mut().write(&self.held) {
            Ok(count) => drop(self.held.drain(..count)),
            Err(error) if error.kind() == WouldBlock => {}
            Err(_) => return Err(LinkError::Closed),
        }
        Ok(self.held.is_empty())
    }

    fn peek(&mut self, _: usize) -> Result<&[u8], LinkError> {
        match self.socket.fill_buf() {
            Ok(arrived @ [_, ..]) => Ok(arrived),
            Err(error) if error.kind() == WouldBlock => Ok(&[]),
            _ => Err(LinkError::Closed),
        }
    }

    fn consume(&mut self, count: usize) {
        self.socket.consume(count);
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        (!wanted.recv || self.socket.buffer().is_empty()).then_some(wanted)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

async fn exercise(gang: &Gang) {
    let (rank, size) = (gang.rank(), gang.size());
    let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [0, 5, LARGE] {
        let (mut sums, mut got) = (vec![1u8; len], bytes(rank, len));
        gang.all_reduce(&mut sums, ReduceOp::Sum).await.unwrap();
        assert!(sums == vec![size as u8; len]);
        gang.broadcast(&mut got, 1).await.unwrap();
        assert!(got == bytes(1, len));
        let sent = bytes(rank + 7, len);
        gang.send_recv(&sent, next, &mut got, last, 0)
            .await
            .unwrap();
        assert!(got == bytes(last + 7, len));
    }
    assert_eq!(gang.backend(next).as_deref(), Some("buffered"));
}

#[test]
fn a_backend_that_needs_flushing_serves_a_gang_its_sub_gangs_and_its_survivors() {
    Job::new(3).backend("tcp").victim(2).run_main(|| {
        rallier::block_on(async {
            let gang = Gang::builder()
                .with_backend(Buffered)
                .build()
                .await
                .unwrap();
            exercise(&gang).await;
            let backwards = gang.create_gang(&[2, 1, 0]).await.unwrap().unwrap();
            exercise(&backwards).await;
            backwards.close().await.unwrap();
            if gang.rank() == 2 {
                // Once the others need nothing more of it.
                for other in 0..2 {
                    gang.recv::<u8>(&mut [], other, 1).await.unwrap();
                }
                std::process::abort();
            }
            gang.send::<u8>(&[], 2, 1).await.unwrap();
            assert_eq!(gang.barrier().await.unwrap_err().kind(), ErrorKind::Died);
            let survivors = gang.shrink().await.unwrap();
            exercise(&survivors).await;
            survivors.close().await.unwrap();
        });
    });
}

#[test]
fn named_backends_can_come_before_a_programs_own() {
    Job::new(2).backend("shm").run_main(|| {
        rallier::block_on(async {
            for (names, first) in [("tcp", "buffered"), ("tcp,Buffered", "tcp")] {
                let builder = Gang::builder().with_backend(Buffered).backend(names);
                let gang = builder.build().await.unwrap();
                assert_eq!(gang.all_sum(1).await, Ok(2));
                assert_eq!(gang.backend(1 - gang.rank()).as_deref(), Some(first));
                gang.close().await.unwrap();
            }
        });
    });
}

async fn sum(ranks: &mut impl Collective, count: usize) -> Result<Vec<u32>, CollectiveError> {
    let mut values = vec![ranks.rank() as u32 + 1; count];
    ranks
        .run(Call::all_reduce(&mut values, ReduceOp::Sum))
        .await?;
    Ok(values)
}

#[test]
fn code_that_is_generic_over_collective_runs_on_a_gang() {
    ranks(3, async |parent| {
        let mut gang = parent.create_gang(&[0, 1, 2]).await.unwrap().unwrap();
        assert_eq!(sum(&mut gang, 300_000).await, Ok(vec![6; 300_000]));
        let refused = gang.run(Call::broadcast(&mut [0u8], 3)).await;
        assert!(matches!(refused, Err(CollectiveError::Invalid(_))));
        assert_eq!(gang.all_sum(1).await, Ok(3));
        parent.barrier().await.unwrap();
        let count = 1 + usize::from(gang.rank() == 1);
        assert_eq!(sum(&mut gang, count).await, Err(CollectiveError::Backend));
        let error = gang.collective_error().unwrap();
        assert_eq!(
            (error.kind(), error.culprits()),
            (ErrorKind::Mismatch, &[1][..])
        );
    });
}
