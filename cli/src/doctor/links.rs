//! Holds one link of a transport to its contract, with both ends in this process.

use rallier_core::LinkError;
use rallier_core::link::{Backend, Directions, Link, LinkOptions, Reach};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

pub type Verdict<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PATIENCE: Duration = Duration::from_secs(10);
const STREAM_BYTES: usize = 12 << 20;
/// How long a message may take to arrive, within one host, before it counts as held back.
const DELIVERY_LIMIT: Duration = Duration::from_secs(2);
const SEND: Directions = Directions {
    send: true,
    recv: false,
};
const RECV: Directions = Directions {
    send: false,
    recv: true,
};

fn sockets(reach: Reach) -> std::io::Result<[OwnedFd; 2]> {
    let ends: [OwnedFd; 2] = if reach == Reach::Host {
        <[_; 2]>::from(UnixStream::pair()?).map(Into::into)
    } else {
        let listener = TcpListener::bind("localhost:0")?;
        [
            TcpStream::connect(listener.local_addr()?)?,
            listener.accept()?.0,
        ]
        .map(Into::into)
    };
    for end in &ends {
        use rustix::net::sockopt::{Timeout, set_socket_timeout};
        set_socket_timeout(end, Timeout::Recv, Some(3 * PATIENCE))?;
    }
    Ok(ends)
}

fn explain(link: &dyn Link, error: LinkError) -> String {
    link.failure().map_or(error.to_string(), Into::into)
}

/// Sleeps as the library would, but with no clock to make up for a lost wake-up.
fn sleep(link: &mut dyn Link, wanted: Directions) -> Verdict {
    let Some(events) = link.arm(wanted) else {
        return Ok(());
    };
    let mut flags = PollFlags::empty();
    flags.set(PollFlags::IN, events.recv);
    flags.set(PollFlags::OUT, events.send);
    let (descriptor, limit) = (link.descriptor(), Timespec::try_from(PATIENCE)?);
    match poll(&mut [PollFd::new(&descriptor, flags)], Some(&limit))? {
        0 => Err(format!(
            "after `arm` for {wanted:?}, the descriptor stayed silent for {PATIENCE:?}"
        )
        .into()),
        _ => Ok(()),
    }
}

/// Lengths from one byte to a few hundred thousand.
fn length(turn: usize) -> usize {
    1 + turn.wrapping_mul(0x9e37_79b9) % [7, 100, 5000, 300_000][turn % 4]
}

/// Flushes as the library would: only a link whose backend asks for that.
fn flush(link: &mut dyn Link, backend: &dyn Backend) -> Verdict {
    let began = Instant::now();
    while backend.capabilities().needs_flush
        && !link.try_flush().map_err(|error| explain(link, error))?
    {
        if began.elapsed() > PATIENCE {
            return Err("`try_flush` never says that it is done".into());
        }
        sleep(link, SEND)?;
    }
    Ok(())
}

fn open(backend: &dyn Backend, socket: OwnedFd, dialled: bool) -> std::io::Result<Box<dyn Link>> {
    let mut options = LinkOptions::default();
    options.dialled = dialled;
    backend.open(socket, options)
}

fn write(mut link: Box<dyn Link>, backend: &dyn Backend, mut rest: &[u8]) -> Verdict {
    let (mut turn, mut moved) = (0, Instant::now());
    while !rest.is_empty() {
        turn += 1;
        let offered = &rest[..length(turn).min(rest.len())];
        let (head, body) = offered.split_at([0, 32, 5, 200, 32][turn % 5].min(offered.len()));
        match link
            .try_send(head, body)
            .map_err(|error| explain(&*link, error))?
        {
            0 if moved.elapsed() > PATIENCE => return Err("the link stays full".into()),
            0 => {
                flush(&mut *link, backend)?;
                sleep(&mut *link, SEND)?;
            }
            sent => {
                (rest, moved) = (
                    rest.get(sent..).ok_or("it took more than it was given")?,
                    Instant::now(),
                )
            }
        }
    }
    flush(&mut *link, backend)?;
    while !link.is_settled() {
        if moved.elapsed() > PATIENCE {
            return Err("the link never says that it is settled, so a rank could not leave".into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn read(mut link: Box<dyn Link>, mut due: &[u8]) -> Verdict {
    // The writer fills the link meanwhile, and has to be woken.
    std::thread::sleep(Duration::from_millis(200));
    let (mut turn, mut moved, mut copy) = (0, Instant::now(), vec![0; 300_000]);
    loop {
        turn += 1;
        let wanted = length(turn);
        let taken = match turn % 3 {
            0 => link.try_recv(&mut copy[..wanted]),
            _ => link
                .peek(wanted)
                .map(|lent| {
                    let count = lent.len().min(wanted);
                    copy[..count].copy_from_slice(&lent[..count]);
                    count
                })
                .inspect(|&count| link.consume(count)),
        };
        match taken {
            Err(LinkError::Closed) if due.is_empty() => return Ok(()),
            Err(error) => {
                return Err(format!(
                    "{}, with {} bytes still due",
                    explain(&*link, error),
                    due.len()
                )
                .into());
            }
            Ok(0) if moved.elapsed() > PATIENCE => {
                return Err("neither bytes nor the end arrive".into());
            }
            Ok(0) => sleep(&mut *link, RECV)?,
            Ok(count) => {
                due = due
                    .strip_prefix(&copy[..count])
                    .ok_or("it delivers other bytes than were sent")?;
                moved = Instant::now();
            }
        }
    }
}

/// Sends a long stream one way in pieces of all lengths, and closes the link behind it.
pub fn stream(backend: &dyn Backend, from_dialler: bool) -> Verdict {
    let bytes = Vec::from_iter((0..STREAM_BYTES).map(|at| (at ^ at >> 8 ^ at >> 16) as u8));
    let [one, other] = sockets(backend.reach())?;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| write(open(backend, one, from_dialler)?, backend, &bytes));
        let read = open(backend, other, !from_dialler)
            .map_err(Into::into)
            .and_then(|link| read(link, &bytes));
        let written = writer.join().unwrap_or(Err("the sender panicked".into()));
        match (written, read) {
            (Err(sending), Err(receiving)) => {
                Err(format!("sending: {sending}; receiving: {receiving}").into())
            }
            (written, read) => written.and(read),
        }
    })
}

/// Sends messages each way, and makes no further call on the sending end until they have arrived.
pub fn lone_messages(backend: &dyn Backend) -> Verdict {
    let [one, other] = sockets(backend.reach())?;
    let (one, other) = std::thread::scope(|scope| {
        let dialler = scope.spawn(|| open(backend, one, true));
        let other = open(backend, other, false);
        (dialler.join(), other)
    });
    let mut ends = [one.or(Err("`open` panicked"))??, other?];
    // The last ones fill the link, since some hold bytes back only then.
    let (few, many) = (
        [
            (1, 1),
            (40, 2),
            (33, 3),
            (1000, 1),
            (5000, 2),
            (1, 2),
            (300_007, 1),
        ],
        [(1000, 50_000), (70_001, 1000)],
    );
    for (length, times) in few.into_iter().chain(many) {
        let ([from, to], message, mut due) = (&mut ends, vec![7; length], 0);
        let (head, body) = message.split_at(length.min(32));
        for _ in 0..times {
            match from
                .try_send(head, body)
                .map_err(|error| explain(&**from, error))?
            {
                0 => break,
                sent => due += sent,
            }
        }
        let (sent, mut is_flushed, mut moved) =
            (due, !backend.capabilities().needs_flush, Instant::now());
        while due > 0 {
            is_flushed = is_flushed || from.try_flush().map_err(|error| explain(&**from, error))?;
            let arrived = to.peek(due).map(|lent| lent.len().min(due));
            let arrived = arrived.map_err(|error| explain(&**to, error))?;
            to.consume(arrived);
            due -= arrived;
            if arrived > 0 {
                moved = Instant::now();
            } else if moved.elapsed() > DELIVERY_LIMIT {
                let remedy = match backend.capabilities().needs_flush {
                    true => "`try_flush` must push out all of them, and say so only then",
                    false => {
                        "send them at once, or provide `try_flush` (in Rust, also declare `needs_flush`)"
                    }
                };
                return Err(format!(
                    "the link holds back {due} of the {sent} bytes that it accepted: {remedy}"
                )
                .into());
            }
        }
        ends.swap(0, 1);
    }
    Ok(())
}
