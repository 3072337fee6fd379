//! Both ends prove the job's key before anything else is parsed.
//!
//! 1. The dialler sends the magic bytes and a challenge.
//! 2. The listener sends the magic bytes, its identity and a challenge.
//! 3. The dialler sends its protocol version, its rank and a proof over all of the above.
//! 4. If that holds, the listener sends its version and its own proof; otherwise zeros.
//!
//! These bytes never change, so that any two versions can tell each other apart. If the
//! versions are the same, each end then says which endpoints it sees, which shows a proxy.

use super::{Connection, DialError, Key, frame};
use crate::sys::random::{Token, digest, random};
use std::io;

/// The version of everything that follows the handshake: frames, fingerprints and schedules.
pub(crate) const PROTOCOL: u32 = 2;
const MAGIC: [u8; 8] = *b"RALLIER\n";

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
    let proof = key.sign(&[b"dial", &identity, &ours, &theirs, &claim]);
    connection.write(&[&claim[..], &proof].concat()).await?;
    let answer: [u8; 36] = connection.read().await?;
    let (their_version, proof) = answer.split_at(4);
    if !key.verifies(&[b"take", &identity, &ours, &theirs, their_version], proof) {
        return Err(DialError::Secret);
    }
    match u32::from_le_bytes([answer[0], answer[1], answer[2], answer[3]]) {
        same if same == version => Ok(compare_endpoints(connection).await?),
        other => Err(DialError::Version(other)),
    }
}

async fn compare_endpoints(connection: &mut Connection) -> io::Result<()> {
    let mut endpoints = connection.endpoints();
    endpoints.iter_mut().for_each(|both| both.sort());
    let seen = digest(&[&frame(&endpoints)]).to_le_bytes();
    connection.write(&seen).await?;
    connection.is_direct = connection.read().await? == seen;
    Ok(())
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
    let (version, rank) = (connection.read().await?, connection.read().await?);
    let proof: [u8; 32] = connection.read().await?;
    if !key.verifies(
        &[b"dial", &identity, &theirs, &ours, &version, &rank],
        &proof,
    ) {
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
    if version == PROTOCOL {
        compare_endpoints(&mut connection).await?;
    }
    Ok(Inbound {
        connection,
        rank,
        version,
    })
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
