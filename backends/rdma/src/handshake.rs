//! Connects two queue pairs, over the socket that the library has authenticated.

use crate::device::{self, Device};
use crate::link::{MOST_FRAMES, depth_for};
use crate::pairing::{self, Offer};
use crate::ports::{self, Port};
use crate::queue::{Queue, Target};
use crate::ring::{FRAME, RING};
use crate::settings::Settings;
use crate::sys::*;
use rallier_core::log::{self, Level};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

/// Changes with the rings, or with what is said here.
const LAYOUT: u64 = 2;
const MOST_PORTS: usize = 64;
/// A packet is sent again after 4.096 µs × 2¹⁸, about a second, and seven times at most.
const ACK_TIMEOUT: u8 = 18;
const RETRIES: u8 = 7;
const FIRST_WRITE_LIMIT: Duration = Duration::from_secs(20);

/// What the two ends have agreed on.
pub struct Peer {
    pub target: Target,
    /// The most frames that are in flight in one direction.
    pub frames: usize,
}

fn swap<const N: usize>(mut socket: &TcpStream, words: [u64; N]) -> io::Result<[u64; N]> {
    let mut theirs = [[0; 8]; N];
    let swapped = socket
        .write_all(words.map(u64::to_le_bytes).as_flattened())
        .and_then(|()| socket.read_exact(theirs.as_flattened_mut()));
    swapped.map_err(|error| {
        io::Error::other(format!(
            "the peer could not open its end ({error}); `rallier doctor` there says why"
        ))
    })?;
    Ok(theirs.map(u64::from_le_bytes))
}

/// The most frames in flight that the port's device has room for.
fn frames_for(port: &Port<Device>) -> io::Result<usize> {
    let (limits, name) = (&port.device.limits, &port.device.name);
    let room = limits.max_qp_wr.min(limits.max_cqe / 2).max(0) as usize;
    let takes_frames =
        port.attributes.max_msg_sz as usize >= FRAME && limits.max_mr_size >= RING as u64;
    let frames = (4..=MOST_FRAMES).rfind(|&frames| takes_frames && depth_for(frames) <= room);
    frames.ok_or_else(|| {
        io::Error::other(format!(
            "the queues or the messages of {name} are too short"
        ))
    })
}

pub fn connect(socket: &TcpStream, dialled: bool) -> io::Result<(Queue, Peer)> {
    let (settings, local) = (Settings::from_env()?, socket.local_addr().ok());
    let mut ports = ports::usable(
        device::all()?,
        &settings,
        local.map(|at| at.ip().to_canonical()),
    )?;
    ports.truncate(MOST_PORTS);
    let slot = pairing::slot();
    let [layout, count, their_slot] = swap(socket, [LAYOUT, ports.len() as u64, slot as u64])?;
    if layout != LAYOUT || count > MOST_PORTS as u64 {
        return Err(another_release());
    }
    let own: Vec<_> = ports.iter().map(Port::offer).collect();
    let mut words = [0; 4 * MOST_PORTS];
    (words.as_chunks_mut().0.iter_mut().zip(&own)).for_each(|(to, offer)| *to = offer.encode());
    let words = swap(socket, words)?;
    let theirs = words.as_chunks().0[..count as usize].iter().copied();
    let theirs: Vec<_> = theirs.map(Offer::decode).collect();
    // Both ends work out the dialler's list.
    let attempts = match dialled {
        true => pairing::attempts(&own, &theirs, slot),
        false => pairing::attempts(&theirs, &own, their_slot as usize),
    };
    let mut failures = Vec::new();
    for (diallers, other) in attempts {
        let port = &ports[if dialled { diallers } else { other }];
        match attempt(socket, port, &settings)? {
            Ok(connected) => return Ok(connected),
            Err(error) => failures.push(format!("from {}, {error}", port.name())),
        }
        log::write(
            Level::Debug,
            format_args!("rdma failed {}", failures[failures.len() - 1]),
        );
    }
    Err(io::Error::other(match failures.is_empty() {
        true => {
            "one end is on InfiniBand and the other on Ethernet: set RALLIER_RDMA_DEVICE".into()
        }
        false => failures.join("; "),
    }))
}

fn another_release() -> io::Error {
    io::Error::other("the peer's rdma backend is of another release")
}

/// Swaps `outcome` for that of both ends. The outer error is the socket's.
fn agree(socket: &TcpStream, outcome: io::Result<()>) -> io::Result<io::Result<()>> {
    let [failed] = swap(socket, [outcome.is_err().into()])?;
    let theirs = (failed == 0).then_some(());
    Ok(
        outcome
            .and(theirs.ok_or_else(|| io::Error::other("the peer's port cannot reach this one"))),
    )
}

/// After the inner error, which both ends get, another pair of ports can be tried.
fn attempt(
    socket: &TcpStream,
    port: &Port<'static, Device>,
    settings: &Settings,
) -> io::Result<io::Result<(Queue, Peer)>> {
    let [frames] = swap(socket, [frames_for(port)? as u64])?;
    if frames < 4 {
        return Err(another_release());
    }
    let frames = frames_for(port)?.min(frames as usize);
    let mut queue = Queue::new(port.device, depth_for(frames) as u32)?;
    let initial = ibv_qp_attr {
        qp_state: IBV_QPS_INIT,
        port_num: port.number,
        pkey_index: port.partition_index,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
        ..Default::default()
    };
    queue.modify(
        initial,
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    )?;
    (0..depth_for(frames)).try_for_each(|_| queue.post_receive())?;

    // Numbers of pairs are used again, so late packets of an earlier one must not fit.
    let own_psn = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) & 0xff_ffff;
    let ((number, own), attributes, gid) = (
        queue.identity(),
        port.attributes,
        port.gid.gid.map(u64::from_be),
    );
    let [number, psn, address, key, lid, mtu, prefix, interface] = swap(
        socket,
        [
            number.into(),
            own_psn,
            own.address,
            own.key.into(),
            attributes.lid.into(),
            attributes.active_mtu.into(),
            gid[0],
            gid[1],
        ],
    )?;
    let is_global =
        port.is_ethernet() || prefix != gid[0] || attributes.flags & IBV_QPF_GRH_REQUIRED != 0;
    let grh = ibv_global_route {
        dgid: [prefix, interface].map(u64::to_be),
        sgid_index: port.gid.gid_index as u8,
        hop_limit: u8::MAX,
        traffic_class: settings.traffic_class,
        ..Default::default()
    };
    let receiving = ibv_qp_attr {
        qp_state: IBV_QPS_RTR,
        path_mtu: attributes.active_mtu.min(mtu as u32),
        dest_qp_num: number as u32,
        rq_psn: psn as u32,
        min_rnr_timer: 12,
        ah_attr: ibv_ah_attr {
            grh,
            dlid: lid as u16,
            sl: settings.service_level,
            is_global: is_global.into(),
            port_num: port.number,
            ..Default::default()
        },
        ..Default::default()
    };
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    // On Ethernet, this fails if there is no route.
    let routed = queue.modify(
        receiving,
        path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    );
    if let Err(error) = agree(socket, routed)? {
        return Ok(Err(error));
    }
    let sending = ibv_qp_attr {
        qp_state: IBV_QPS_RTS,
        sq_psn: own_psn as u32,
        timeout: ACK_TIMEOUT,
        retry_cnt: RETRIES,
        rnr_retry: RETRIES,
        ..Default::default()
    };
    let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    queue.modify(sending, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)?;

    // Ports that cannot reach each other must show now, while other ports or backends can take over.
    let target = Target {
        address,
        key: key as u32,
    };
    swap(socket, [0])?;
    if let Err(error) = agree(socket, write_nothing(&mut queue, target))? {
        return Ok(Err(error));
    }
    let (name, index) = (port.name(), port.gid.gid_index);
    log::write(Level::Debug, format_args!("rdma uses {name}, GID {index}"));
    Ok(Ok((queue, Peer { target, frames })))
}

fn write_nothing(queue: &mut Queue, target: Target) -> io::Result<()> {
    let deadline = Instant::now() + FIRST_WRITE_LIMIT;
    queue.post_write(0..0, target, None, Some(0))?;
    while queue.poll()?.is_none() {
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "the first write never completed: check with ib_write_bw",
            ));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}
