//! Authenticated and encrypted connections between ranks, and the rendezvous at which they learn of each other.

mod connection;
mod contact;
mod crowding;
mod encryption;
mod exposure;
mod handshake;
mod listener;
mod local;
pub(crate) mod rendezvous;
mod roster;
mod secret;
pub(crate) mod store;
pub(crate) mod tls;

pub(crate) use connection::{Connection, decode, frame};
pub(crate) use contact::{Contact, DialError, Route, dial};
pub(crate) use crowding::Crowding;
pub(crate) use encryption::{Disagreement, Encryption};
pub(crate) use exposure::Exposure;
pub(crate) use handshake::{Credentials, Inbound, PROTOCOL};
pub(crate) use listener::Listener;
pub(crate) use roster::{Hello, Member, Offer, Roster};
pub(crate) use secret::{Key, Secret};
