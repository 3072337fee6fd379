//! One way over loopback through rustls's own stream, to compare with
//! `RALLIER_ENCRYPT=1 rallier bench --backend tcp --op broadcast -b 32M -e 32M`.

#[path = "../src/net/tls/config.rs"]
mod config;

use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256 as SUITE;
use rustls::{ClientConnection, ServerConnection, StreamOwned};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Instant;

const BYTES: usize = 32 << 20;
const REPEATS: usize = 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let dialler = ClientConnection::new(
        config::dialler(&[0; 32], SUITE)?,
        Ipv4Addr::LOCALHOST.into(),
    )?;
    let mut sender = StreamOwned::new(dialler, TcpStream::connect(listener.local_addr()?)?);
    let acceptor = ServerConnection::new(config::listener(&[0; 32], SUITE)?)?;
    let mut receiver = StreamOwned::new(acceptor, listener.accept()?.0);
    let sending = std::thread::spawn(move || {
        let buffer = vec![1; BYTES];
        (0..=REPEATS).try_for_each(|_| sender.write_all(&buffer))?;
        sender.flush()
    });
    let mut buffer = vec![0; BYTES];
    receiver.read_exact(&mut buffer)?;
    let start = Instant::now();
    (0..REPEATS).try_for_each(|_| receiver.read_exact(&mut buffer))?;
    let rate = (REPEATS * BYTES) as f64 / start.elapsed().as_secs_f64();
    println!("{:.3} GB/s", rate / 1e9);
    Ok(sending.join().expect("the sender does not panic")?)
}
