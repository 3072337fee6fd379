//! A queue pair, with its completion queue and its two registered rings.

#![allow(unsafe_code)]

use crate::device::{Device, check, made};
use crate::ring::RING;
use crate::sys::*;
use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};
use std::ffi::{CStr, c_int};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

/// No verb tells how much a device can take inline, so these are tried in turn.
const INLINE: [u32; 3] = [220, 64, 0];

/// Where the peer's incoming ring is.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub key: u32,
}

/// A handle is null until it has been made.
pub struct Queue {
    device: &'static Device,
    /// The outgoing ring, and then the incoming one.
    memory: MmapRaw,
    regions: [*mut ibv_mr; 2],
    channel: *mut ibv_comp_channel,
    completions: Handle,
    pair: *mut ibv_qp,
    inline: usize,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Queue {}

/// Calls an entry of the context's table, as the inline functions of `verbs.h` do.
macro_rules! fast {
    ($queue:ident.$entry:ident($($argument:expr),*)) => {
        (*$queue.device.context).$entry.map_or(-1, |entry| entry($($argument),*))
    };
}

impl Queue {
    /// `depth` is the most work requests that are outstanding in each direction.
    pub fn new(device: &'static Device, depth: u32) -> io::Result<Self> {
        let Device {
            verbs,
            context,
            domain,
            ..
        } = *device;
        let mut queue = Self {
            device,
            memory: MmapOptions::new().len(2 * RING).map_anon()?.into(),
            regions: [null_mut(); 2],
            channel: null_mut(),
            completions: null_mut(),
            pair: null_mut(),
            inline: 0,
        };
        // SAFETY: each handle is checked before it is used, and the memory outlives its regions.
        unsafe {
            for (ring, access) in [0, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE]
                .into_iter()
                .enumerate()
            {
                // A frame is read only after its completion, so its bytes may land in any order.
                // A device or a kernel that cannot relax the order ignores the flag.
                let (at, access) = (queue.at(ring * RING), access | IBV_ACCESS_RELAXED_ORDERING);
                let region = (verbs.ibv_reg_mr_iova2)(domain, at.cast(), RING, at as u64, access);
                queue.regions[ring] =
                    made("ibv_reg_mr", region).map_err(advise_on_locked_memory)?;
            }
            queue.channel = made(
                "ibv_create_comp_channel",
                (verbs.ibv_create_comp_channel)(context),
            )?;
            rustix::io::ioctl_fionbio(queue.descriptor(), true)?;
            let completions =
                (verbs.ibv_create_cq)(context, 2 * depth as c_int, null_mut(), queue.channel, 0);
            queue.completions =
                made("ibv_create_cq", completions).map_err(advise_on_locked_memory)?;
            for max_inline_data in INLINE {
                let mut wanted = ibv_qp_init_attr {
                    send_cq: completions,
                    recv_cq: completions,
                    cap: ibv_qp_cap {
                        max_send_wr: depth,
                        max_recv_wr: depth,
                        max_send_sge: 1,
                        max_recv_sge: 1,
                        max_inline_data,
                    },
                    qp_type: IBV_QPT_RC,
                    ..Default::default()
                };
                queue.pair = (verbs.ibv_create_qp)(domain, &mut wanted);
                if !queue.pair.is_null() {
                    queue.inline = wanted.cap.max_inline_data as usize;
                    break;
                }
            }
        }
        made("ibv_create_qp", queue.pair).map_err(advise_on_locked_memory)?;
        Ok(queue)
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    /// The pair's number, and what the peer needs to write to this end.
    pub fn identity(&self) -> (u32, Target) {
        // SAFETY: `new` made both.
        let (number, key) = unsafe { ((*self.pair).qp_num, (*self.regions[1]).rkey) };
        (
            number,
            Target {
                address: self.at(RING) as u64,
                key,
            },
        )
    }

    /// Readable when there is a completion event.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns it until this is dropped.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    pub fn modify(&mut self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.device.verbs.ibv_modify_qp;
        // SAFETY: the pair is live, and the pointer is to a local.
        check("ibv_modify_qp", unsafe {
            modify(self.pair, &mut attributes, IBV_QP_STATE | mask)
        })
    }

    /// A part of the outgoing ring. The device must have finished with it.
    pub fn outgoing(&mut self, part: Range<usize>) -> &mut [u8] {
        assert!(part.start <= part.end && part.end <= RING);
        // SAFETY: the part lies in the mapping, and the device only ever reads this ring.
        unsafe { std::slice::from_raw_parts_mut(self.at(part.start), part.len()) }
    }

    /// A part of the incoming ring, which has arrived and for which no credit has gone back.
    pub fn incoming(&self, part: Range<usize>) -> &[u8] {
        assert!(part.start <= part.end && part.end <= RING);
        // SAFETY: the part lies in the mapping, and the peer writes only where it has credit.
        unsafe { std::slice::from_raw_parts(self.at(RING + part.start), part.len()) }
    }

    /// Makes room for one write with an immediate. It needs no buffer.
    pub fn post_receive(&mut self) -> io::Result<()> {
        // SAFETY: the pair is live, and the request is copied before the call returns.
        check("ibv_post_recv", unsafe {
            fast!(self.post_recv(self.pair, &mut ibv_recv_wr::default(), &mut null_mut()))
        })
    }

    /// Writes a part of the outgoing ring to the same part of `target`. An `immediate` tells the
    /// peer. With a `signal`, there will be a completion that carries it.
    pub fn post_write(
        &mut self,
        part: Range<usize>,
        target: Target,
        immediate: Option<u32>,
        signal: Option<u64>,
    ) -> io::Result<()> {
        assert!(part.start <= part.end && part.end <= RING);
        // SAFETY: `new` made the region.
        let lkey = unsafe { (*self.regions[0]).lkey };
        let mut source = ibv_sge {
            addr: self.at(part.start) as u64,
            length: part.len() as u32,
            lkey,
        };
        let is_inline = !part.is_empty() && part.len() <= self.inline;
        let mut request = ibv_send_wr {
            wr_id: signal.unwrap_or(0),
            sg_list: &mut source,
            // Some devices take an entry of length 0 for 2 GiB.
            num_sge: (!part.is_empty()).into(),
            opcode: immediate.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM),
            send_flags: signal.map_or(0, |_| IBV_SEND_SIGNALED)
                | (u32::from(is_inline) * IBV_SEND_INLINE),
            imm_data: immediate.unwrap_or(0).to_be(),
            remote_addr: target.address.wrapping_add(part.start as u64),
            rkey: target.key,
            ..Default::default()
        };
        // SAFETY: as in `post_receive`, and the bytes stay registered until the pair is destroyed.
        check("ibv_post_send", unsafe {
            fast!(self.post_send(self.pair, &mut request, &mut null_mut()))
        })
    }

    /// The next completion. One that has failed is an error.
    pub fn poll(&mut self) -> io::Result<Option<ibv_wc>> {
        let mut done = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { fast!(self.poll_cq(self.completions, 1, &mut done)) } {
            0 => Ok(None),
            1 if done.status == IBV_WC_SUCCESS => Ok(Some(done)),
            1 => Err(self.explain(&done)),
            _ => Err(io::Error::other(format!(
                "ibv_poll_cq failed on {}",
                self.device.name
            ))),
        }
    }

    #[cold]
    fn explain(&self, done: &ibv_wc) -> io::Error {
        // SAFETY: it gives a static string for any number.
        let status = unsafe { CStr::from_ptr((self.device.verbs.ibv_wc_status_str)(done.status)) };
        let advice = match done.status {
            IBV_WC_RETRY_EXC_ERR => {
                "the peer is down, or its port cannot be reached from this one: check with \
                 ib_write_bw, and set RALLIER_RDMA_DEVICE or RALLIER_RDMA_GID_INDEX"
            }
            _ => "see dmesg on both hosts, or set RALLIER_BACKEND=shm,tcp",
        };
        let (name, status, vendor) = (&self.device.name, status.to_string_lossy(), done.vendor_err);
        io::Error::other(format!(
            "a write on {name} ended with \"{status}\" (vendor error {vendor}); {advice}"
        ))
    }

    /// Takes the events so far, and asks for one at the next completion. Poll after this.
    pub fn arm(&mut self) -> io::Result<()> {
        let verbs = self.device.verbs;
        // SAFETY: the channel is live and does not block, and it serves only this one queue.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel, &mut null_mut(), &mut null_mut()) == 0 {
                (verbs.ibv_ack_cq_events)(self.completions, 1);
            }
            check(
                "ibv_req_notify_cq",
                fast!(self.req_notify_cq(self.completions, 0)),
            )
        }
    }
}

fn advise_on_locked_memory(error: io::Error) -> io::Error {
    use io::ErrorKind::{OutOfMemory, PermissionDenied};
    match (error.kind(), getrlimit(Resource::Memlock).current) {
        (OutOfMemory | PermissionDenied, Some(limit)) => io::Error::other(format!(
            "{error}; each link locks over {} KiB, and the limit is {} KiB: set `ulimit -l unlimited`",
            (2 * RING) >> 10,
            limit >> 10
        )),
        _ => error,
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let verbs = self.device.verbs;
        // SAFETY: this owns them all, each goes before what it uses, and every event that was
        // taken has been acknowledged.
        unsafe {
            (!self.pair.is_null()).then(|| (verbs.ibv_destroy_qp)(self.pair));
            (!self.completions.is_null()).then(|| (verbs.ibv_destroy_cq)(self.completions));
            (!self.channel.is_null()).then(|| (verbs.ibv_destroy_comp_channel)(self.channel));
            for region in self.regions.into_iter().filter(|region| !region.is_null()) {
                (verbs.ibv_dereg_mr)(region);
            }
        }
    }
}
