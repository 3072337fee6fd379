//! Undoes a finished receive whose result nobody has taken.

use super::Messages;
use super::frame::MessageInfo;
use super::matching::{Body, Envelope};
use crate::sys::{lock, process};
use std::sync::Weak;

/// The message that a receive has taken, apart from its bytes.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    pub source: usize,
    pub info: MessageInfo,
    pub arrival: u64,
}

/// Lets whoever holds a finished receive's buffer give its message back.
#[doc(hidden)]
pub struct Receipt {
    pub(super) messages: Weak<Messages>,
    pub(super) taken: Taken,
}

impl Receipt {
    /// Puts the message, with which `buffer` starts, back in its place in the queue. False if
    /// `buffer` is too short for it, or the gang is gone.
    pub fn give_back(self, buffer: &[u8]) -> bool {
        let Taken {
            source,
            info,
            arrival,
        } = self.taken;
        let messages = self.messages.upgrade().filter(|_| !process::is_forked());
        let (Some(messages), Some(bytes)) = (messages, buffer.get(..info.bytes as usize)) else {
            return false;
        };
        let body = Body::Returned(bytes.to_vec());
        let mut state = lock(&messages.state);
        state
            .engine
            .give_back(arrival, Envelope { source, info, body });
        messages.wake_ready(&mut state);
        true
    }
}

impl std::fmt::Debug for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}
