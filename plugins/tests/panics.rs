//! A panic in an exported backend stops at the boundary.

#![allow(unsafe_code)]

use rallier_plugin::link::{Backend, Directions, Link, LinkOptions, Reach};
use rallier_plugin::{LinkError, Plugin};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

struct Brittle;
struct BrittleLink(OwnedFd);

impl Backend for Brittle {
    fn name(&self) -> &str {
        "brittle"
    }

    fn reach(&self) -> Reach {
        Reach::Host
    }

    fn probe(&self) -> io::Result<()> {
        panic!("in probe")
    }

    fn open(&self, socket: OwnedFd, _: LinkOptions) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(BrittleLink(socket)))
    }
}

impl Link for BrittleLink {
    fn try_send(&mut self, head: &[u8], _: &[u8]) -> Result<usize, LinkError> {
        Ok(head.len())
    }

    fn peek(&mut self, _: usize) -> Result<&[u8], LinkError> {
        Ok(&[])
    }

    fn consume(&mut self, _: usize) {}

    fn arm(&mut self, _: Directions) -> Option<Directions> {
        panic!("in arm")
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for BrittleLink {
    fn drop(&mut self) {
        panic!("in drop")
    }
}

rallier_plugin::export!(transport: Brittle);

#[test]
fn panics_become_errors_with_their_text() {
    // SAFETY: `export!` keeps the ABI.
    let plugin = unsafe { Plugin::from_entry(rallier_plugin_entry) }.unwrap();
    let backend = plugin.transport().unwrap();
    assert_eq!(
        backend.probe().unwrap_err().to_string(),
        "the plugin panicked: in probe"
    );
    let socket = UnixStream::pair().unwrap().0.into();
    let mut link = backend.open(socket, LinkOptions::default()).unwrap();
    assert_eq!(link.try_send(b"ab", b""), Ok(2));
    assert_eq!(link.arm(Directions::default()), None);
    assert_eq!(
        link.try_send(b"ab", b""),
        Err(LinkError::Failed(libc::ENOTRECOVERABLE))
    );
    assert!(link.failure().unwrap().contains("panicked: in arm"));
}
