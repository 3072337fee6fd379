//! Passes a link's memory over a Unix socket.

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

/// Changes with the layout of the rings.
const LAYOUT: [u8; 1] = [1];

pub(crate) fn send(socket: &OwnedFd, memory: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, rights) = (SendAncillaryBuffer::new(&mut space), [memory.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&rights));
    let layout = [IoSlice::new(&LAYOUT)];
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(socket, &layout, &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

pub(crate) fn receive(socket: &OwnedFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut layout) = (RecvAncillaryBuffer::new(&mut space), [0]);
    rustix::io::retry_on_intr(|| {
        let into = &mut [IoSliceMut::new(&mut layout)];
        rustix::net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    memory.filter(|_| layout == LAYOUT).ok_or_else(|| {
        io::Error::other("no shared memory came from the peer; is `ulimit -n` used up?")
    })
}

/// Tells the sender that the memory is mapped.
pub(crate) fn confirm(socket: &OwnedFd) -> io::Result<()> {
    rustix::io::retry_on_intr(|| rustix::net::send(socket, &LAYOUT, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(crate) fn await_confirmation(socket: &OwnedFd) -> io::Result<()> {
    match rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut [0], RecvFlags::empty()))? {
        (0, _) => Err(io::Error::other("the peer could not map the shared memory")),
        _ => Ok(()),
    }
}
