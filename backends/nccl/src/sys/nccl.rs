//! From `nccl.h`.

use super::{c_char, c_int, c_uint, c_void, size_t};

/// 2.27.3, whose configuration this is. Earlier releases keep a non-blocking call's state in the
/// thread that made it, which breaks when one thread drives two communicators.
pub const VERSION: c_int = 22703;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ncclUniqueId {
    pub internal: [u8; NCCL_UNIQUE_ID_BYTES],
}

/// Later releases append to it, and use the defaults for what lies past `size`.
#[repr(C)]
pub struct ncclConfig_t {
    pub size: size_t,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    pub trafficClass: c_int,
    pub commName: *const c_char,
    pub collnetEnable: c_int,
    pub CTAPolicy: c_int,
    pub shrinkShare: c_int,
    pub nvlsCTAs: c_int,
}

pub const NON_BLOCKING: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: VERSION as c_uint,
    blocking: 0,
    cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
    minCTAs: NCCL_CONFIG_UNDEF_INT,
    maxCTAs: NCCL_CONFIG_UNDEF_INT,
    netName: std::ptr::null(),
    splitShare: NCCL_CONFIG_UNDEF_INT,
    trafficClass: NCCL_CONFIG_UNDEF_INT,
    commName: std::ptr::null(),
    collnetEnable: NCCL_CONFIG_UNDEF_INT,
    CTAPolicy: NCCL_CONFIG_UNDEF_INT,
    shrinkShare: NCCL_CONFIG_UNDEF_INT,
    nvlsCTAs: NCCL_CONFIG_UNDEF_INT,
};

super::library! {
    type ncclResult_t = c_uint;
    type ncclDataType_t = c_uint;
    type ncclRedOp_t = c_uint;
    type ncclComm_t = *mut c_void;
    type cudaStream_t = *mut c_void;

    const NCCL_UNIQUE_ID_BYTES: usize = 128;
    const NCCL_API_MAGIC: c_uint = 0xcafe_beef;
    const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;
    const ncclSuccess: ncclResult_t = 0;
    const ncclInProgress: ncclResult_t = 7;
    const ncclSum: ncclRedOp_t = 0;
    const ncclProd: ncclRedOp_t = 1;
    const ncclMax: ncclRedOp_t = 2;
    const ncclMin: ncclRedOp_t = 3;
    const ncclAvg: ncclRedOp_t = 4;
    const ncclInt8: ncclDataType_t = 0;
    const ncclUint8: ncclDataType_t = 1;
    const ncclInt32: ncclDataType_t = 2;
    const ncclUint32: ncclDataType_t = 3;
    const ncclInt64: ncclDataType_t = 4;
    const ncclUint64: ncclDataType_t = 5;
    const ncclFloat16: ncclDataType_t = 6;
    const ncclFloat32: ncclDataType_t = 7;
    const ncclFloat64: ncclDataType_t = 8;
    const ncclBfloat16: ncclDataType_t = 9;

    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char;
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    fn ncclCommInitRankConfig(
        comm: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t,
    ) -> ncclResult_t;
    fn ncclCommSplit(
        comm: ncclComm_t, colour: c_int, key: c_int, child: *mut ncclComm_t,
        config: *mut ncclConfig_t,
    ) -> ncclResult_t;
    fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclBroadcast(
        input: *const c_void, output: *mut c_void, count: size_t, data_type: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclReduce(
        input: *const c_void, output: *mut c_void, count: size_t, data_type: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclAllReduce(
        input: *const c_void, output: *mut c_void, count: size_t, data_type: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclAllGather(
        input: *const c_void, output: *mut c_void, count: size_t, data_type: ncclDataType_t,
        comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclReduceScatter(
        input: *const c_void, output: *mut c_void, count: size_t, data_type: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclSend(
        input: *const c_void, count: size_t, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
    fn ncclRecv(
        output: *mut c_void, count: size_t, data_type: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    ) -> ncclResult_t;
}
