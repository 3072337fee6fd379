//! Owned streams, events and memory of the CUDA driver.
//!
//! The driver is thread-safe, but works in the calling thread's current context. So each object
//! here is used, and dropped, only while its [`Context`] is entered.

#![allow(unsafe_code)]

use crate::sys::{self, cuda::*};
use rallier_core::DeviceBuffer;
use std::io;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;

const FILE: &str = "libcuda.so.1";

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        check($driver, stringify!($function), ($driver.$function)($($argument),*))
    };
}

fn check(driver: &Functions, function: &str, result: CUresult) -> io::Result<()> {
    if result == CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves null, or a static string.
    let text = unsafe {
        (driver.cuGetErrorString)(result, &mut text);
        sys::string(text)
    };
    Err(io::Error::other(format!(
        "{function} failed: {text} (CUDA error {result})"
    )))
}

fn driver() -> io::Result<&'static Functions> {
    static DRIVER: OnceLock<Result<Functions, String>> = OnceLock::new();
    let load = || {
        let driver = sys::open(FILE).and_then(Functions::find).map_err(|error| {
            format!(
                "there is no CUDA driver ({error}): install NVIDIA's driver, or run on the host"
            )
        })?;
        // SAFETY: it takes no pointer.
        unsafe { call!(&driver, cuInit(0)) }
            .map_err(|error| format!("{error}: check nvidia-smi and CUDA_VISIBLE_DEVICES"))?;
        Ok(driver)
    };
    let driver = DRIVER.get_or_init(load).as_ref();
    driver.map_err(|text| io::Error::other(text.clone()))
}

pub fn device_count() -> io::Result<usize> {
    let (driver, mut count) = (driver()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count.max(0) as usize)
}

/// A device's primary context, which the CUDA runtime uses too. Like the runtime, this never
/// releases it.
#[derive(Clone, Copy)]
pub struct Context {
    driver: &'static Functions,
    handle: usize,
}

/// Keeps a context current on this thread, and its capture mode relaxed, and then restores the
/// caller's. In any other mode, asking about an event would spoil every thread's graph capture.
pub struct Entered(Context, CUstreamCaptureMode, PhantomData<*const ()>);

impl Context {
    pub fn of(ordinal: usize) -> io::Result<Self> {
        let (driver, mut device, mut handle) = (driver()?, 0, null_mut());
        let ordinal = ordinal.try_into().unwrap_or(i32::MAX);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let handle = handle as usize;
        Ok(Self { driver, handle })
    }

    pub fn enter(self) -> io::Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle as _)) }?;
        let mut entered = Entered(self, CU_STREAM_CAPTURE_MODE_RELAXED, PhantomData);
        // SAFETY: the pointer is to a local. This fails only for a mode that does not exist.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut entered.1) };
        Ok(entered)
    }

    /// Whether work on `stream` would go into a graph, or spoil one.
    pub fn is_capturing(self, stream: rallier_core::Stream) -> io::Result<bool> {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the pointer is to a local, and whoever named the stream has promised that it lives.
        match unsafe { (self.driver.cuStreamIsCapturing)(stream.handle() as _, &mut status) } {
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            result => check(self.driver, "cuStreamIsCapturing", result)
                .map(|()| status != CU_STREAM_CAPTURE_STATUS_NONE),
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context, and the mode is the one that it had.
        unsafe {
            (self.0.driver.cuThreadExchangeStreamCaptureMode)(&mut self.1);
            (self.0.driver.cuCtxPopCurrent_v2)(&mut null_mut());
        }
    }
}

/// A stream that does not wait for the default one. Dropping it waits for its work.
pub struct Stream {
    driver: &'static Functions,
    handle: usize,
}

impl Stream {
    pub fn new(Context { driver, .. }: Context, high_priority: bool) -> io::Result<Self> {
        let (mut least, mut greatest, mut handle) = (0, 0, null_mut());
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(
                driver,
                cuCtxGetStreamPriorityRange(&mut least, &mut greatest)
            )?;
            let priority = if high_priority { greatest } else { least };
            call!(
                driver,
                cuStreamCreateWithPriority(&mut handle, CU_STREAM_NON_BLOCKING, priority)
            )?;
        }
        let handle = handle as usize;
        Ok(Self { driver, handle })
    }

    /// It must not be used once this is dropped.
    pub fn lend(&self) -> rallier_core::Stream {
        // SAFETY: the communicator that owns this keeps the handle to itself.
        unsafe { rallier_core::Stream::new(self.handle) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this owns the stream.
        unsafe {
            (self.driver.cuStreamSynchronize)(self.handle as _);
            (self.driver.cuStreamDestroy_v2)(self.handle as _);
        }
    }
}

pub struct Event {
    driver: &'static Functions,
    handle: usize,
}

impl Event {
    pub fn new(Context { driver, .. }: Context) -> io::Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING)) }?;
        let handle = handle as usize;
        Ok(Self { driver, handle })
    }

    /// Makes it stand for the work that is on `stream` now.
    pub fn record(&self, stream: rallier_core::Stream) -> io::Result<()> {
        // SAFETY: this owns the event, and whoever named the stream has promised that it lives.
        unsafe {
            call!(
                self.driver,
                cuEventRecord(self.handle as _, stream.handle() as _)
            )
        }
    }

    /// Makes later work on `later` wait for the work that is on `earlier` now.
    pub fn order(
        &self,
        earlier: rallier_core::Stream,
        later: rallier_core::Stream,
    ) -> io::Result<()> {
        self.record(earlier)?;
        // SAFETY: as in `record`.
        unsafe {
            call!(
                self.driver,
                cuStreamWaitEvent(later.handle() as _, self.handle as _, 0)
            )
        }
    }

    pub fn has_passed(&self) -> io::Result<bool> {
        // SAFETY: this owns the event.
        match unsafe { (self.driver.cuEventQuery)(self.handle as _) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            result => check(self.driver, "cuEventQuery", result).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event, and the driver keeps it for streams that still wait for it.
        unsafe { (self.driver.cuEventDestroy_v2)(self.handle as _) };
    }
}

/// Page-locked host memory, and two areas of the same size on the device: an input and an output.
/// The stream that is given it must be dropped first.
pub struct Stage {
    driver: &'static Functions,
    bytes: usize,
    host: usize,
    device: CUdeviceptr,
    /// Passes when the device is done with the host's part.
    copied: Event,
    is_copying: bool,
}

impl Stage {
    pub fn new(context: Context, bytes: usize) -> io::Result<Self> {
        let (driver, mut host) = (context.driver, null_mut());
        let mut stage = Self {
            driver,
            bytes,
            host: 0,
            device: 0,
            copied: Event::new(context)?,
            is_copying: false,
        };
        // SAFETY: the pointers are to locals, and `bytes` bytes are written where as many were given.
        unsafe {
            call!(driver, cuMemAlloc_v2(&mut stage.device, 2 * bytes))?;
            call!(driver, cuMemHostAlloc(&mut host, bytes, 0))?;
            host.cast::<u8>().write_bytes(0, bytes);
        }
        stage.host = host as usize;
        Ok(stage)
    }

    /// The addresses of the output and of the input.
    pub fn addresses(&self) -> (u64, u64) {
        (self.device + self.bytes as u64, self.device)
    }

    /// The first `bytes` of the output and of the input, for work on the stage's stream.
    pub fn areas(&self, bytes: usize) -> (DeviceBuffer<u8>, DeviceBuffer<u8>) {
        // SAFETY: this owns both areas, and outlives the stream.
        let area = |address| unsafe { DeviceBuffer::new(address, bytes.min(self.bytes)) };
        (area(self.addresses().0), area(self.addresses().1))
    }

    /// The host's part, unless the device may be using it.
    pub fn host(&mut self) -> io::Result<Option<&mut [u8]>> {
        self.is_copying = self.is_copying && !self.copied.has_passed()?;
        // SAFETY: this owns the memory, it is initialised, and no copy is under way.
        let lend = || unsafe { std::slice::from_raw_parts_mut(self.host as *mut u8, self.bytes) };
        Ok((!self.is_copying).then(lend))
    }

    /// Copies the start of the host's part into `to`, as far as both reach.
    pub fn upload(&mut self, to: DeviceBuffer<u8>, stream: &Stream) -> io::Result<()> {
        let (bytes, to, from) = (to.len().min(self.bytes), to.address(), self.host as _);
        if bytes > 0 {
            // SAFETY: both areas are long enough, and last until the stream has passed this.
            unsafe {
                call!(
                    self.driver,
                    cuMemcpyHtoDAsync_v2(to, from, bytes, stream.handle as _)
                )
            }?;
        }
        self.fence(stream)
    }

    /// Copies `from` to the start of the host's part, as far as both reach.
    pub fn download(&mut self, from: DeviceBuffer<u8>, stream: &Stream) -> io::Result<()> {
        let (bytes, from, to) = (from.len().min(self.bytes), from.address(), self.host as _);
        if bytes > 0 {
            // SAFETY: as in `upload`.
            unsafe {
                call!(
                    self.driver,
                    cuMemcpyDtoHAsync_v2(to, from, bytes, stream.handle as _)
                )
            }?;
        }
        self.fence(stream)
    }

    fn fence(&mut self, stream: &Stream) -> io::Result<()> {
        self.is_copying = true;
        self.copied.record(stream.lend())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: this owns both, and no stream uses them any more.
        unsafe {
            if self.host != 0 {
                (self.driver.cuMemFreeHost)(self.host as _);
            }
            if self.device != 0 {
                (self.driver.cuMemFree_v2)(self.device);
            }
        }
    }
}
