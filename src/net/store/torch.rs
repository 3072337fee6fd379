//! A client of the store that torchrun's agent runs on `MASTER_PORT`.
//!
//! A request is an opcode and its arguments. Numbers are in native byte order, and a string of
//! bytes follows its `u64` length.

use super::{MAX_VALUE_BYTES, Store};
use crate::sys::lock;
use crate::{Error, ErrorKind, Result};
use async_trait::async_trait;
use smol::future::FutureExt;
use smol::io::{AsyncReadExt, AsyncWriteExt};
use smol::{Async, Timer};
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Mutex;
use std::time::Duration;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct TorchStore {
    host: String,
    port: u16,
    prefix: String,
    /// A request takes the connection and returns it when done, so one that is dropped halfway
    /// leaves no half-read reply for the next.
    idle: Mutex<Option<Connection>>,
}

impl TorchStore {
    /// Connects on first use. Every key gets `prefix`.
    pub fn new(host: String, port: u16, prefix: String) -> Self {
        Self {
            host,
            port,
            prefix,
            idle: Mutex::new(None),
        }
    }

    /// Sets `key` if there is a new value, then reads it. The reply shows that the write arrived.
    async fn request(&self, key: &str, new_value: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let key = format!("{}{key}", self.prefix).into_bytes();
        let exchange = async {
            let idle = lock(&self.idle).take();
            let mut connection = match idle {
                Some(connection) => connection,
                None => Connection::open(self.host.clone(), self.port).await?,
            };
            if let Some(value) = new_value {
                connection.send(&[SET], &[&key, value]).await?;
            }
            let value = connection.get(&key).await?;
            *lock(&self.idle) = Some(connection);
            Ok(value)
        };
        exchange.or(expire(REPLY_TIMEOUT)).await.map_err(|error| {
            let message = format!(
                "torchrun's store at {} port {} failed: {error}; if torchrun did not start this \
                 process, unset TORCHELASTIC_USE_AGENT_STORE",
                self.host, self.port
            );
            Error::new(ErrorKind::Rendezvous, "store", message)
        })
    }
}

#[async_trait]
impl Store for TorchStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request(key, Some(value)).await.map(drop)
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.request(key, None).await
    }
}

async fn expire<T>(limit: Duration) -> io::Result<T> {
    Timer::after(limit).await;
    Err(io::ErrorKind::TimedOut.into())
}

struct Connection(Async<TcpStream>);

impl Connection {
    async fn open(host: String, port: u16) -> io::Result<Self> {
        let mut outcome = Err(io::Error::other("the host has no address"));
        for address in crate::runtime::unblock(move || (host, port).to_socket_addrs()).await? {
            let connect = Async::<TcpStream>::connect(address);
            outcome = connect.or(expire(CONNECT_TIMEOUT)).await;
            if outcome.is_ok() {
                break;
            }
        }
        let mut connection = Self(outcome?);
        connection.0.get_ref().set_nodelay(true)?;
        let greeting = [&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat();
        connection.send(&greeting, &[]).await?;
        Ok(connection)
    }

    async fn send(&mut self, head: &[u8], strings: &[&[u8]]) -> io::Result<()> {
        let mut request = head.to_vec();
        for string in strings {
            request.extend((string.len() as u64).to_ne_bytes());
            request.extend(*string);
        }
        self.0.write_all(&request).await
    }

    async fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn get(&mut self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        // GET alone cannot tell a missing key from an empty value.
        let check_one_key = [&[CHECK][..], &1u64.to_ne_bytes()].concat();
        self.send(&check_one_key, &[key]).await?;
        match self.receive().await? {
            [0] => {}
            [1] => return Ok(None),
            _ => return Err(io::Error::other("its reply is not that of a PyTorch store")),
        }
        self.send(&[GET], &[key]).await?;
        let length = u64::from_ne_bytes(self.receive().await?);
        if length > MAX_VALUE_BYTES as u64 {
            return Err(io::Error::other(format!(
                "it sent a value of {length} bytes, but the limit is {MAX_VALUE_BYTES}"
            )));
        }
        let mut value = vec![0; length as usize];
        self.0.read_exact(&mut value).await?;
        Ok(Some(value))
    }
}

// The launchers tier runs the client against the real torchrun. These cover bad servers.
#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::net::{Shutdown, TcpListener};

    /// What `get` makes of a server that answers with `reply` and then closes.
    fn get_from(reply: &[&[u8]]) -> Result<Option<Vec<u8>>> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let reply = reply.concat();
        std::thread::spawn(move || {
            let (mut connection, _) = listener.accept()?;
            connection.write_all(&reply)?;
            connection.shutdown(Shutdown::Write)?;
            io::copy(&mut connection, &mut io::sink())
        });
        crate::block_on(TorchStore::new("127.0.0.1".into(), port, "/".into()).get("key"))
    }

    #[test]
    fn a_missing_key_differs_from_an_empty_value() {
        assert_eq!(get_from(&[&[1]]), Ok(None));
        assert_eq!(get_from(&[&[0], &[0; 8]]), Ok(Some(vec![])));
        assert_eq!(
            get_from(&[&[0], &2u64.to_ne_bytes(), b"hi"]),
            Ok(Some(b"hi".into()))
        );
    }

    #[test]
    fn bad_replies_are_errors() {
        let text = |reply: &[&[u8]]| get_from(reply).unwrap_err().to_string();
        assert!(text(&[b"HTTP/1.1 400"]).contains("not that of a PyTorch store"));
        assert!(text(&[&[0], &[0xff; 8]]).contains("the limit is 1048576"));
        assert!(text(&[&[0], &9u64.to_ne_bytes(), b"cut"]).contains("end of file"));
    }
}
