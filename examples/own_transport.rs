//! Runs collectives over a link of your own: here, a socket pair between each two threads.
//!
//! Any ordered byte stream that can be read and written without blocking fits the same shape: a
//! serial port, a mailbox between cores, a DMA ring.

use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll};

use rallier_core::{Call, Collective, Driver, Interest, LinkError, ReduceOp, Transport};
use smol::Async;

struct Wire {
    socket: Async<UnixStream>,
    arrived: BufReader<UnixStream>,
}

struct Wires {
    rank: usize,
    /// One for each other rank, in rank order.
    wires: Vec<Wire>,
}

impl Wires {
    fn to(&mut self, peer: usize) -> &mut Wire {
        &mut self.wires[peer - usize::from(peer > self.rank)]
    }
}

/// Having to wait is no error: it moves no bytes.
fn or_nothing<T: Default>(result: io::Result<T>) -> Result<T, LinkError> {
    result.or_else(|error| match error.kind() {
        io::ErrorKind::WouldBlock => Ok(T::default()),
        _ => Err(LinkError::Failed(error.raw_os_error().unwrap_or(0))),
    })
}

impl Transport for Wires {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.wires.len() + 1
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let mut socket = self.to(peer).socket.get_ref();
        or_nothing(socket.write_vectored(&[IoSlice::new(head), IoSlice::new(body)]))
    }

    fn peek(&mut self, peer: usize, _wanted: usize) -> Result<&[u8], LinkError> {
        match self.to(peer).arrived.fill_buf() {
            Ok([]) => Err(LinkError::Closed),
            arrived => or_nothing(arrived),
        }
    }

    fn consume(&mut self, peer: usize, count: usize) {
        self.to(peer).arrived.consume(count);
    }

    fn poll_wait(&mut self, cx: &mut Context, interest: Interest) -> Poll<Result<(), LinkError>> {
        let can_send = interest
            .send
            .is_some_and(|peer| self.to(peer).socket.poll_writable(cx).is_ready());
        let can_recv = interest.recv.is_some_and(|peer| {
            let Wire { socket, arrived } = self.to(peer);
            !arrived.buffer().is_empty() || socket.poll_readable(cx).is_ready()
        });
        if can_send || can_recv {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }
}

fn connect(size: usize) -> io::Result<Vec<Wires>> {
    let mut ranks: Vec<_> = (0..size)
        .map(|rank| Wires {
            rank,
            wires: Vec::new(),
        })
        .collect();
    for (low, high) in (0..size).flat_map(|low| (low + 1..size).map(move |high| (low, high))) {
        let (one, other) = UnixStream::pair()?;
        for (rank, socket) in [(low, one), (high, other)] {
            let arrived = BufReader::new(socket.try_clone()?);
            ranks[rank].wires.push(Wire {
                socket: Async::new(socket)?,
                arrived,
            });
        }
    }
    Ok(ranks)
}

async fn average(wires: Wires) -> Result<Vec<f32>, rallier_core::Error> {
    let mut values = vec![wires.rank as f32; 200_000];
    let mut driver = Driver::new(wires, [0; 4096]);
    driver
        .run(Call::all_reduce(&mut values, ReduceOp::Mean))
        .await?;
    Ok(values)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let start = |wires| std::thread::spawn(|| smol::block_on(average(wires)));
    let threads: Vec<_> = connect(4)?.into_iter().map(start).collect();
    for (rank, thread) in threads.into_iter().enumerate() {
        let values = thread.join().expect("a rank panicked")?;
        assert!(values.iter().all(|&value| value == 1.5));
        println!("rank {rank}: the mean of 0, 1, 2 and 3 is {}", values[0]);
    }
    Ok(())
}

#[test]
fn four_ranks_agree() {
    let (done, finished) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(main().map_err(|error| error.to_string())));
    assert_eq!(
        finished.recv_timeout(std::time::Duration::from_secs(60)),
        Ok(Ok(()))
    );
}
