//! From `cuda.h`.

use super::{c_char, c_int, c_uint, c_void, size_t};

super::library! {
    type CUresult = c_uint;
    type CUdevice = c_int;
    type CUdeviceptr = u64;
    type CUcontext = *mut c_void;
    type CUstream = *mut c_void;
    type CUevent = *mut c_void;
    type CUstreamCaptureMode = c_uint;
    type CUstreamCaptureStatus = c_uint;

    const CUDA_SUCCESS: CUresult = 0;
    const CUDA_ERROR_NOT_READY: CUresult = 600;
    const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: CUresult = 906;
    const CU_STREAM_CAPTURE_MODE_RELAXED: CUstreamCaptureMode = 2;
    const CU_STREAM_CAPTURE_STATUS_NONE: CUstreamCaptureStatus = 0;
    const CU_STREAM_NON_BLOCKING: c_uint = 1;
    const CU_EVENT_DISABLE_TIMING: c_uint = 2;

    fn cuInit(flags: c_uint) -> CUresult;
    fn cuGetErrorString(error: CUresult, text: *mut *const c_char) -> CUresult;
    fn cuDeviceGetCount(count: *mut c_int) -> CUresult;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
    fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult;
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CUresult;
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) -> CUresult;
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> CUresult;
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult;
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> CUresult;
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> CUresult;
    fn cuStreamSynchronize(stream: CUstream) -> CUresult;
    fn cuStreamDestroy_v2(stream: CUstream) -> CUresult;
    fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> CUresult;
    fn cuEventRecord(event: CUevent, stream: CUstream) -> CUresult;
    fn cuEventQuery(event: CUevent) -> CUresult;
    fn cuEventDestroy_v2(event: CUevent) -> CUresult;
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: size_t) -> CUresult;
    fn cuMemFree_v2(address: CUdeviceptr) -> CUresult;
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: size_t, flags: c_uint) -> CUresult;
    fn cuMemFreeHost(pointer: *mut c_void) -> CUresult;
    fn cuMemcpyHtoDAsync_v2(
        to: CUdeviceptr, from: *const c_void, bytes: size_t, stream: CUstream,
    ) -> CUresult;
    fn cuMemcpyDtoHAsync_v2(
        to: *mut c_void, from: CUdeviceptr, bytes: size_t, stream: CUstream,
    ) -> CUresult;
}
