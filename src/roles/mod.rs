//! Servers and clients: who is which, and typed requests between them.
//!
//! A job is all workers, or servers followed by clients. A [`Member`] is a process's place in one.
//! A [`Server`] answers the calls that a [`Client`] makes to a [`Method`].
//!
//! ```no_run
//! use rallier::roles::{Client, Member, Method, Role, Server};
//! use std::time::Duration;
//!
//! const SQUARE: Method<i64, i64> = Method::new("square");
//!
//! # rallier::block_on(async {
//! let member = Member::new(rallier::Gang::from_env().await?, 2).await?;
//! if member.context().role() == Role::Server {
//!     let square = |_client, x: i64| async move { Ok(x * x) };
//!     return Server::new(member)?.handle(SQUARE, square).serve().await;
//! }
//! let client = Client::new(member)?;
//! assert_eq!(client.call(1, SQUARE, &7, Duration::from_secs(5)).await?, 49);
//! client.close().await
//! # });
//! ```

mod assignment;
mod background;
mod client;
mod clients;
mod context;
mod environment;
mod joining;
mod member;
mod server;
pub(crate) mod wire;

pub use assignment::{clients_of, servers_of};
pub use client::Client;
pub use context::{Role, RoleContext};
pub use member::Member;
pub use server::Server;
pub use wire::Method;

pub(crate) use member::{describe, lost, without_timeout};
