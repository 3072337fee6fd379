//! A shm link whose peer writes anything anywhere in their memory. The link may fail, but it
//! stays inside the memory and never panics.

#![no_main]

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::{fs::FileExt, net::UnixStream};

use rallier_core::link::{Backend, Directions, Link, LinkOptions};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

/// Where a ring's first stamp lies, and how far apart the stamps are.
const STAMPS: (u64, u64) = (4096, 64);

/// A link, and the socket and memory that its peer holds.
fn open() -> (Box<dyn Link>, UnixStream, File) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    // The peer's confirmation, given early, lets one thread play both ends.
    theirs.write_all(&[1]).unwrap();
    let mut options = LinkOptions::default();
    options.dialled = true;
    let link = rallier_shm::Shm.open(ours.into(), options).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(
        &theirs,
        &mut [IoSliceMut::new(&mut [0; 8])],
        &mut control,
        RecvFlags::empty(),
    )
    .unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut rights)) = control.drain().next() else {
        panic!("no memory was handed over");
    };
    let memory = rights.next().unwrap().into();
    (link, theirs, memory)
}

libfuzzer_sys::fuzz_target!(|moves: Vec<(u8, u32, u32)>| {
    let (mut link, _socket, memory) = open();
    let (size, body) = (memory.metadata().unwrap().len(), vec![7; 1 << 17]);
    let write = |at: u64, word: u64| {
        memory
            .write_all_at(&word.to_ne_bytes(), at % size / 8 * 8)
            .unwrap()
    };

    // If the layout changes, this fails, where the rest would quietly stop reaching the decoder.
    write(STAMPS.0, 1 | 5 << 32);
    assert_eq!(link.peek(1).map(<[u8]>::len), Ok(5));
    let mut frames = 1;

    for (kind, a, b) in moves {
        match kind % 6 {
            0 => write(a.into(), u64::from(b) << 32 | u64::from(a)),
            1 => write(size / 2, u64::from(b) << 32 | u64::from(a)),
            2 => {
                write(
                    STAMPS.0 + frames * STAMPS.1,
                    u64::from(a) << 32 | (frames + 1),
                );
                frames += 1;
            }
            3 => {
                let (head, body) = (&body[..a as usize % 80], &body[..b as usize % body.len()]);
                assert!(link.try_send(head, body).unwrap() <= head.len() + body.len());
            }
            4 => {
                _ = link.arm(Directions {
                    send: a % 2 == 0,
                    recv: b % 2 == 0,
                })
            }
            _ => {
                let Ok(arrived) = link.peek(a as usize) else {
                    return;
                };
                std::hint::black_box((arrived.first().copied(), arrived.last().copied()));
                let count = arrived.len().min(b as usize);
                link.consume(count);
            }
        }
    }
});
