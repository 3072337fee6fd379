//! A link, with what the host needs to sleep on it.

#![allow(unsafe_code)]

use crate::sys::process::Private;
use rallier_core::LinkError;
use rallier_core::link::{Capabilities, Directions, Link};
use smol::Async;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::task::{Context, Waker};

// Fields drop in order: the descriptor must outlive the two that refer to it.
pub(crate) struct Port {
    /// Registered at the first sleep, since being watched slows a socket a little.
    watched: Option<Async<BorrowedFd<'static>>>,
    _private: Private,
    link: Box<dyn Link>,
    pub capabilities: Capabilities,
}

impl Port {
    pub fn new(link: Box<dyn Link>, capabilities: Capabilities) -> Self {
        Self {
            watched: None,
            _private: Private::new(link.descriptor()),
            link,
            capabilities,
        }
    }

    #[inline]
    pub fn link(&mut self) -> &mut dyn Link {
        &mut *self.link
    }

    /// True once all that the link has accepted will arrive with no further call.
    pub fn try_flush(&mut self) -> Result<bool, LinkError> {
        match self.capabilities.needs_flush {
            true => self.link.try_flush(),
            false => Ok(true),
        }
    }

    /// Arranges for `waker` to be woken when `wanted` may be possible. False if it may be now.
    pub fn sleep(&mut self, wanted: Directions, waker: &Waker) -> bool {
        let Some(events) = self.link.arm(wanted) else {
            return false;
        };
        if self.watched.is_none() {
            // SAFETY: a link's descriptor is the same, and open, for the life of the link. This
            // copy never leaves `self`, and is dropped before the link.
            let descriptor = unsafe { BorrowedFd::borrow_raw(self.link.descriptor().as_raw_fd()) };
            self.watched = Async::new_nonblocking(descriptor).ok();
        }
        // If the kernel will not watch it, its timer still wakes the sleeper.
        let Some(watched) = &self.watched else {
            return true;
        };
        let cx = &mut Context::from_waker(waker);
        let readable = events.recv && watched.poll_readable(cx).is_ready();
        let writable = events.send && watched.poll_writable(cx).is_ready();
        !readable && !writable
    }
}
