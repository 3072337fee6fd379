//! The parts of `verbs.h` that the backend uses, under their C names. A test compiles the layouts
//! and constants against that header.

#![allow(non_camel_case_types, unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

const FILE: &str = "libibverbs.so.1";

/// Declares constants, and structures whose unused fields are gaps that start with `_`.
macro_rules! declare {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident $(as $in_c:literal)?: $type:ty),* $(,)? })*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions that must hold.
        #[cfg(test)]
        fn claims() -> Vec<String> {
            let mut claims = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $($(
                let (name, field) = (stringify!($name), [$($in_c,)? stringify!($field)][0]);
                let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                if !field.starts_with('_') {
                    claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                    claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
                }
            )*)*
            claims
        }
    };
}

pub type Handle = *mut c_void;

declare! {
    const IBV_TRANSPORT_IB: c_int = 0;
    const IBV_TRANSPORT_IWARP: c_int = 1;
    const IBV_PORT_ACTIVE: u32 = 4;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;
    const IBV_GID_TYPE_ROCE_V2: u32 = 2;
    const IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    const IBV_ACCESS_REMOTE_WRITE: c_int = 2;
    const IBV_ACCESS_RELAXED_ORDERING: c_int = 1 << 20;
    const IBV_QPT_RC: u32 = 2;
    const IBV_QPS_INIT: u32 = 1;
    const IBV_QPS_RTR: u32 = 2;
    const IBV_QPS_RTS: u32 = 3;
    const IBV_QP_STATE: c_int = 1;
    const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    const IBV_QP_PORT: c_int = 1 << 5;
    const IBV_QP_AV: c_int = 1 << 7;
    const IBV_QP_PATH_MTU: c_int = 1 << 8;
    const IBV_QP_TIMEOUT: c_int = 1 << 9;
    const IBV_QP_RETRY_CNT: c_int = 1 << 10;
    const IBV_QP_RNR_RETRY: c_int = 1 << 11;
    const IBV_QP_RQ_PSN: c_int = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const IBV_QP_SQ_PSN: c_int = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const IBV_QP_DEST_QPN: c_int = 1 << 20;
    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    const IBV_SEND_SIGNALED: u32 = 2;
    const IBV_SEND_INLINE: u32 = 8;
    const IBV_WC_SUCCESS: u32 = 0;
    const IBV_WC_RETRY_EXC_ERR: u32 = 12;
    const IBV_WC_RECV_RDMA_WITH_IMM: u32 = 129;

    struct ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int }
    struct ibv_context {
        device: Handle,
        _earlier: [usize; 11],
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(Handle, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(Handle, c_int) -> c_int>,
        _between: [usize; 12],
        post_send as "ops.post_send": Option<Post<ibv_send_wr>>,
        post_recv as "ops.post_recv": Option<Post<ibv_recv_wr>>,
    }
    struct ibv_device_attr {
        _identity: [u64; 10], max_mr_size: u64, _vendor: [u32; 6], max_qp_wr: c_int,
        _between: [u32; 4], max_cqe: c_int, _limits: [u8; 91], phys_port_cnt: u8, _rest: [u32; 16],
    }
    struct ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, _between: [u8; 7],
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        _rest: [u32; 16],
    }
    struct ibv_gid_entry {
        gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    struct ibv_comp_channel { context: Handle, fd: c_int }
    struct ibv_mr { _earlier: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    struct ibv_qp { _earlier: [usize; 6], handle: u32, qp_num: u32 }
    struct ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        qp_context: Handle, send_cq: Handle, recv_cq: Handle, srq: Handle, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int,
    }
    struct ibv_global_route {
        dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8,
    }
    struct ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: c_int, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, _between: [u8; 4],
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, _rest: [u32; 2],
    }
    struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    struct ibv_send_wr {
        wr_id: u64, next: Handle, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32, _rest: [u32; 19],
    }
    struct ibv_recv_wr { wr_id: u64, next: Handle, sg_list: *mut ibv_sge, num_sge: c_int }
    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        _rest: [u32; 5],
    }
}

type Post<W> = unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int;

macro_rules! functions {
    ($($name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Verbs { $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)* }

        fn load() -> Result<Verbs, libloading::Error> {
            // SAFETY: this runs the library's initialisers, as linking to it would. Each type is
            // the header's, and the library is never unloaded.
            unsafe {
                let library = std::mem::ManuallyDrop::new(libloading::Library::new(FILE)?);
                Ok(Verbs { $($name: *library.get(stringify!($name).as_bytes())?,)* })
            }
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut Handle;
    ibv_free_device_list(*mut Handle);
    ibv_get_device_name(Handle) -> *const c_char;
    ibv_open_device(Handle) -> *mut ibv_context;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> Handle;
    ibv_reg_mr_iova2(Handle, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, Handle, *mut ibv_comp_channel, c_int) -> Handle;
    ibv_destroy_cq(Handle) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut Handle, *mut Handle) -> c_int;
    ibv_ack_cq_events(Handle, u32);
    ibv_create_qp(Handle, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

pub fn verbs() -> io::Result<&'static Verbs> {
    static VERBS: OnceLock<Result<Verbs, libloading::Error>> = OnceLock::new();
    VERBS.get_or_init(load).as_ref().map_err(|error| {
        let advice = "install rdma-core 32 or later (in Debian, libibverbs1 and ibverbs-providers)";
        io::Error::new(
            io::ErrorKind::Unsupported,
            format!("cannot load {FILE} ({error}): {advice}"),
        )
    })
}

#[test]
#[ignore = "needs verbs.h: tests/run rdma"]
fn the_header_agrees_on_every_layout_and_constant() {
    let compiles = |claims: &[String]| {
        let folder = tempfile::tempdir().unwrap();
        let claims: String = claims
            .iter()
            .map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"))
            .collect();
        std::fs::write(
            folder.path().join("check.c"),
            format!("#include <infiniband/verbs.h>\n{claims}"),
        )
        .unwrap();
        let mut compiler = std::process::Command::new("cc");
        compiler
            .args(["-fsyntax-only", "check.c"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    };
    let mut claims = claims();
    // The library reads or fills these whole.
    macro_rules! sizes {
        ($relation:tt $($name:ident)*) => {$(
            let (name, relation) = (stringify!($name), stringify!($relation));
            claims.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
        )*};
    }
    sizes!(== ibv_wc ibv_sge ibv_gid_entry ibv_send_wr ibv_recv_wr ibv_qp_init_attr ibv_qp_attr);
    sizes!(<= ibv_device_attr ibv_port_attr);
    assert!(compiles(&claims));
    assert!(!compiles(&["sizeof(struct ibv_wc) == 1".into()]));
}
