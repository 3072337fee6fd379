//! Feeds any bytes to a message link, while sends and receives wait on it.

use super::frame::HEADER_BYTES;
use super::{ElementType, Messages, Receiving, Sending};
use crate::health::{GangHealth, Members};
use crate::link::LinkTable;
use crate::sys::lock;
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

/// Random bytes seldom make a header, so a byte below 10 takes the next three as its small fields.
pub fn message_frames(mut bytes: &[u8]) {
    let health = GangHealth::alone(Members::new(0, 0, vec![0], None), Duration::MAX);
    let links = LinkTable::new(&health, None, false);
    let gang = Messages::new(health, links, false, None);
    let element = ElementType::of::<u8>(None);
    let (mut short, mut long, sent) = ([0u8; 16], vec![0u8; 1000], vec![0u8; 40_000]);
    let mut short = pin!(Receiving::new(&gang, &mut short, element, Some(0), 0));
    let mut long = pin!(Receiving::new(&gang, &mut long, element, None, 1));
    let mut sending = pin!(Sending::new(&gang, &sent, element, 0, 2));
    let cx = &mut Context::from_waker(Waker::noop());
    while let Some((&[kind, id, tag, length], rest)) = bytes.split_first_chunk() {
        let header: [u8; HEADER_BYTES] = bytemuck::cast([kind, id, tag, length].map(u64::from));
        let (piece, rest) = match kind {
            ..10 => (&header[..], rest),
            _ => rest.split_at(rest.len().min(length.into())),
        };
        if let Some(port) = &mut lock(&gang.state).engine.channel(0).port {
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
