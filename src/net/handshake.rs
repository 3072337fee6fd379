//! Both ends prove the job's key before anything else is parsed.
//!
//! 1. The dialler sends the magic bytes and a challenge.
//! 2. The listener sends the magic bytes, its identity and a challenge.
//! 3. The dialler sends its protocol version, its rank and a proof over all of the above.
//! 4. If that holds, the listener sends its version and its own proof; otherwise zeros.
//!
//! These bytes never change, so that any two versions can tell each other apart. If the versions are
//! the same, each end then signs its [`Terms`], so that nobody between them can turn encryption off.
//! Somebody between them can pass all of that on, but not the TLS handshake that follows, whose key
//! comes from the job's key and both challenges.

use super::encryption::Terms;
use super::tls::Session;
use super::{Connection, DialError, Disagreement, Key, decode, frame};
use crate::sys::host::host_key;
use crate::sys::random::{Token, digest, random};
use std::io;

/// The version of everything that follows the handshake: frames, fingerprints and schedules.
pub(crate) const PROTOCOL: u32 = 4;
const MAGIC: [u8; 8] = *b"RALLIER\n";
/// Room for the longest [`Terms`].
const TERMS_BYTES: usize = 32;

/// What a dialler says about itself.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub key: Key,
    pub rank: u32,
    pub version: u32,
}

/// A dialler that has proved the key.
pub(crate) struct Inbound {
    pub connection: Connection,
    pub rank: usize,
    pub version: u32,
    pub disagreement: Option<Disagreement>,
}

impl Inbound {
    /// Whether the connection can be used. If not, the dialler knows why, and nothing can be sent.
    pub fn is_usable(&self) -> bool {
        self.version == PROTOCOL && self.disagreement.is_none()
    }
}

/// The dialler's side. `expected` is the listener's identity, where that is known.
pub(super) async fn initiate(
    connection: &mut Connection,
    credentials: Credentials,
    expected: Option<Token>,
) -> Result<(), DialError> {
    let Credentials { key, rank, version } = credentials;
    let ours = random()?;
    connection.write(&[&MAGIC[..], &ours].concat()).await?;
    if connection.read().await? != MAGIC {
        return Err(DialError::WrongListener);
    }
    let (identity, theirs): (Token, Token) = (connection.read().await?, connection.read().await?);
    if expected.is_some_and(|expected| expected != identity) {
        return Err(DialError::WrongListener);
    }
    let claim = [version.to_le_bytes(), rank.to_le_bytes()].concat();
    let opening = [&identity[..], &ours, &theirs, &claim].concat();
    let proof = key.sign(&[b"dial", &opening]);
    connection.write(&[&claim[..], &proof].concat()).await?;
    let answer: [u8; 36] = connection.read().await?;
    let (their_version, proof) = answer.split_at(4);
    if !key.verifies(&[b"take", &identity, &ours, &theirs, their_version], proof) {
        return Err(DialError::Secret);
    }
    match u32::from_le_bytes([answer[0], answer[1], answer[2], answer[3]]) {
        same if same == version => {
            (secure(connection, key, &opening, true).await?).map_err(DialError::Encryption)
        }
        other => Err(DialError::Version(other)),
    }
}

/// Agrees on encryption, and starts it. `opening` is all that the first proof covered.
async fn secure(
    connection: &mut Connection,
    key: Key,
    opening: &[u8],
    dialled: bool,
) -> io::Result<Result<(), Disagreement>> {
    let mut endpoints = connection.endpoints();
    endpoints.iter_mut().for_each(|both| both.sort());
    let ours = Terms {
        encryption: key.encryption,
        can_encrypt: cfg!(feature = "encryption"),
        is_tcp: endpoints.is_some(),
        stays_on: (!connection.crosses_hosts()).then(host_key),
        endpoints: digest(&[&frame(&endpoints)]),
    };
    let mut said = [0; TERMS_BYTES];
    postcard::to_slice(&ours, &mut said).map_err(io::Error::other)?;
    let proof = key.sign(&[b"term", opening, &[dialled.into()], &said]);
    connection.write(&[&said[..], &proof].concat()).await?;
    let heard: [u8; TERMS_BYTES + 32] = connection.read().await?;
    let (heard, proof) = heard.split_at(TERMS_BYTES);
    if !key.verifies(&[b"term", opening, &[(!dialled).into()], heard], proof) {
        let message = "the handshake was altered on its way";
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let theirs: Terms = decode(heard)?;
    connection.is_direct = ours.endpoints == theirs.endpoints;
    let settled = match dialled {
        true => Terms::settle(ours, theirs),
        false => Terms::settle(theirs, ours),
    };
    if settled == Ok(true) {
        let session = Session::new(&key.sign(&[b"seed", opening]), dialled)?;
        connection.encrypt(session).await?;
    }
    Ok(settled.map(drop))
}

/// Whether the first bytes are a dialler's.
pub(super) async fn is_dialler(connection: &Connection) -> bool {
    connection.read().await.is_ok_and(|bytes| bytes == MAGIC)
}

/// The listener's side, after [`is_dialler`]. A wrong proof is `PermissionDenied`.
pub(super) async fn accept(
    mut connection: Connection,
    key: Key,
    identity: Token,
) -> io::Result<Inbound> {
    let (theirs, ours): (Token, Token) = (connection.read().await?, random()?);
    connection
        .write(&[&MAGIC[..], &identity, &ours].concat())
        .await?;
    let (version, rank): ([u8; 4], [u8; 4]) = (connection.read().await?, connection.read().await?);
    let opening = [&identity[..], &theirs, &ours, &version, &rank].concat();
    let proof: [u8; 32] = connection.read().await?;
    if !key.verifies(&[b"dial", &opening], &proof) {
        connection.write(&[0; 36]).await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let our_version = PROTOCOL.to_le_bytes();
    let proof = key.sign(&[b"take", &identity, &theirs, &ours, &our_version]);
    connection
        .write(&[&our_version[..], &proof].concat())
        .await?;
    let (rank, version) = (
        u32::from_le_bytes(rank) as usize,
        u32::from_le_bytes(version),
    );
    let disagreement = match version {
        PROTOCOL => secure(&mut connection, key, &opening, false).await?.err(),
        _ => None,
    };
    let inbound = Inbound {
        connection,
        rank,
        version,
        disagreement,
    };
    if !inbound.is_usable() {
        inbound.connection.stop_sending();
    }
    Ok(inbound)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Secret;
    use crate::runtime::control;
    use socket2::SockRef;
    use std::net::{SocketAddr, TcpListener, TcpStream};
    use std::time::Duration;

    /// Passes one connection on to `target`, and returns where it listens.
    fn proxy(target: SocketAddr) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(target)?);
            std::thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &near, &mut &far));
                io::copy(&mut &far, &mut &near).ok();
                near.shutdown(std::net::Shutdown::Both)
            })
        });
        address
    }

    /// Whether the dialler takes the end of a connection for its peer's orderly close.
    async fn seems_closed(is_proxied: bool, is_reset: bool) -> io::Result<bool> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let at = listener.local_addr()?;
        let mut ours = Connection::connect(&if is_proxied { proxy(at) } else { at }.into()).await?;
        let socket = listener.accept()?.0;
        SockRef::from(&socket).set_linger(is_reset.then_some(Duration::ZERO))?;
        let key = Secret::load(Some("test")).unwrap().key;
        let theirs = async {
            let theirs = Connection::new(socket.into())?;
            assert!(is_dialler(&theirs).await);
            accept(theirs, key, Token::default()).await
        };
        let credentials = Credentials {
            key,
            rank: 1,
            version: PROTOCOL,
        };
        let (initiated, theirs) =
            smol::future::zip(initiate(&mut ours, credentials, None), theirs).await;
        initiated.unwrap();
        drop(theirs?);
        while is_reset && ours.try_write(b"x").is_ok() {}
        let end = ours.read::<1>().await.unwrap_err();
        assert_eq!(end.kind(), io::ErrorKind::UnexpectedEof);
        Ok(ours.was_closed_by_peer(&end))
    }

    #[test]
    fn neither_a_reset_nor_a_proxy_passes_for_the_peers_close() {
        control::start("test").unwrap();
        for (is_proxied, is_reset, expected) in [
            (false, false, true),
            (false, true, false),
            (true, false, false),
        ] {
            let seen = crate::runtime::clock::within(
                Duration::from_secs(60),
                seems_closed(is_proxied, is_reset),
            );
            assert_eq!(
                crate::block_on(seen).unwrap().unwrap(),
                expected,
                "{is_proxied} {is_reset}"
            );
        }
    }
}
