//! Rallier's RDMA backend: one reliable-connected queue pair for each link.
//!
//! `libibverbs.so.1` is opened at run time, so building needs nothing of it. This backend has been
//! tested on Soft-RoCE, and not yet on hardware.

mod device;
mod handshake;
mod link;
mod pairing;
mod ports;
mod queue;
mod ring;
mod settings;
mod sys;
#[cfg(test)]
mod tests;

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
        let ports = ports::usable(device::all()?, &settings::Settings::from_env()?, None)?;
        // Only trying shows whether memory can be locked.
        queue::Queue::new(ports[0].device, 1).map(drop)
    }

    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>> {
        let socket = TcpStream::from(socket);
        let (queue, peer) = handshake::connect(&socket, options.dialled)?;
        Ok(Box::new(link::RdmaLink::new(queue, peer, socket)?))
    }
}
