//! Rallier's RDMA backend: one reliable-connected queue pair for each link.
//!
//! `libibverbs.so.1` is opened at run time, so building needs nothing of it. This backend has been
//! tested on Soft-RoCE, and not yet on hardware.

mod device;
mod handshake;
mod link;
mod ports;
mod queue;
mod ring;
mod sys;

use rallier_core::link::{Backend, Link, LinkOptions, Reach};
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;

/// The backend named `rdma`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rdma;

impl Backend for Rdma {
    fn name(&self) -> &str {
        "rdma"
    }

    fn reach(&self) -> Reach {
        Reach::Network
    }

    fn probe(&self) -> io::Result<()> {
        // Only trying shows whether memory can be locked, and the device has reliable connections.
        queue::Queue::new(ports::choose(None)?.device, 1).map(drop)
    }

    fn open(&self, socket: OwnedFd, _: LinkOptions) -> io::Result<Box<dyn Link>> {
        let socket = TcpStream::from(socket);
        let (queue, peer) = handshake::connect(&socket)?;
        Ok(Box::new(link::RdmaLink::new(queue, peer, socket)?))
    }
}
