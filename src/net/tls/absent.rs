//! Stands in for rustls in a build without it, where no session can exist.

use super::Buffer;
use std::io;

pub(super) enum Records {}

impl Records {
    pub fn new(_seed: &[u8; 32], _dialled: bool) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn receive(
        &mut self,
        _: &mut [u8],
        _: &mut Buffer,
        _: &mut dyn FnMut(&[u8]),
    ) -> io::Result<()> {
        match *self {}
    }

    pub fn send(&mut self, _: &[u8], _: &mut Buffer) -> io::Result<()> {
        match *self {}
    }
}
