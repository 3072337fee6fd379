//! Feeds any bytes to a message link, while sends and receives wait on it.

use super::frame::HEADER_BYTES;
use crate::Gang;
use crate::control::lock;
use std::pin::pin;
use std::task::{Context, Waker};

/// Random bytes seldom make a header, so a byte below 6 takes the next three as its small fields.
pub fn message_frames(mut bytes: &[u8]) {
    let gang = Gang::emulate(0, 1);
    let (mut short, mut long, sent) = ([0u8; 16], vec![0u8; 1000], vec![0u8; 40_000]);
    let mut short = pin!(gang.recv(&mut short, 0, 0));
    let mut long = pin!(gang.recv_any(&mut long, 1));
    let mut sending = pin!(gang.send(&sent, 0, 2));
    let cx = &mut Context::from_waker(Waker::noop());
    while let Some((&[kind, id, tag, length], rest)) = bytes.split_first_chunk() {
        let header: [u8; HEADER_BYTES] = bytemuck::cast([kind, id, tag, length].map(u64::from));
        let (piece, rest) = match kind {
            ..6 => (&header[..], rest),
            _ => rest.split_at(rest.len().min(length.into())),
        };
        if let Some(port) = &mut lock(&gang.0.mailroom).channel(0).port {
            let _ = port.link().try_send(&[], piece);
        }
        let _ = (
            short.as_mut().poll(cx),
            long.as_mut().poll(cx),
            sending.as_mut().poll(cx),
        );
        bytes = rest;
    }
}
