//! Authenticated connections between ranks.

mod contact;
pub(crate) mod descriptors;
mod exposure;
mod handshake;
mod listener;
mod secret;
mod stream;

pub(crate) use contact::{Contact, DialError, Route, dial, host_key, machine_key};
pub(crate) use exposure::Exposure;
pub(crate) use handshake::{Credentials, Guest, PROTOCOL};
pub(crate) use listener::Listener;
pub(crate) use secret::{Key, Secret, Token, digest, random};
pub(crate) use stream::{Stream, decode, frame};
