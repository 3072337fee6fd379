//! What a program does with the CUDA driver by itself.

#![allow(unsafe_code)]

use rallier::{Device, DeviceBuffer, Element, Gang, Stream};
use std::time::Duration;

/// Calls a function of the driver. Every argument is as wide as a pointer, or is widened to one.
pub fn driver(name: &str, arguments: [usize; 4]) -> i32 {
    // SAFETY: the callers pass what `cuda.h` asks for, and the C ABI ignores further arguments.
    unsafe {
        let library =
            std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").unwrap());
        let function =
            library.get::<extern "C" fn(usize, usize, usize, usize) -> i32>(name.as_bytes());
        function.unwrap()(arguments[0], arguments[1], arguments[2], arguments[3])
    }
}

pub fn must(name: &str, arguments: [usize; 4]) {
    assert_eq!(driver(name, arguments), 0, "{name}");
}

/// What a function stores through its first argument.
fn made(name: &str, [second, third]: [usize; 2]) -> usize {
    let mut made = 0usize;
    must(name, [&raw mut made as usize, second, third, 0]);
    made
}

pub fn device_count() -> usize {
    must("cuInit", [0; 4]);
    made("cuDeviceGetCount", [0; 2])
}

/// Makes the gang's device current on this thread, and a stream on it.
pub fn stream_for(gang: &Gang) -> Stream {
    let Device::Cuda(number) = gang.device() else {
        panic!("the gang is on the host")
    };
    let context = made(
        "cuDevicePrimaryCtxRetain",
        [made("cuDeviceGet", [number, 0]), 0],
    );
    must("cuCtxPushCurrent_v2", [context, 0, 0, 0]);
    // SAFETY: it is never destroyed.
    unsafe { Stream::new(made("cuStreamCreateWithPriority", [1, 0])) }
}

pub fn upload<T: Element>(values: &[T], stream: Stream) -> DeviceBuffer<T> {
    let (bytes, host) = (size_of_val(values), values.as_ptr() as usize);
    let address = made("cuMemAlloc_v2", [bytes.max(1), 0]);
    must(
        "cuMemcpyHtoDAsync_v2",
        [address, host, bytes, stream.handle()],
    );
    // SAFETY: it is never freed.
    unsafe { DeviceBuffer::new(address as u64, values.len()) }
}

/// Reads it after all that is on `stream`, and waits for nothing else.
pub fn download<T: Element>(buffer: DeviceBuffer<T>, stream: Stream) -> Vec<T> {
    let mut values = vec![T::zeroed(); buffer.len()];
    let (bytes, host) = (size_of_val(&*values), values.as_mut_ptr() as usize);
    must(
        "cuMemcpyDtoHAsync_v2",
        [host, buffer.address() as usize, bytes, stream.handle()],
    );
    wait_for(stream);
    values
}

pub fn wait_for(stream: Stream) {
    must("cuStreamSynchronize", [stream.handle(), 0, 0, 0]);
}

/// Keeps later work on `stream` waiting for `time`.
pub fn delay(stream: Stream, time: Duration) {
    extern "C" fn sleep(milliseconds: usize) {
        std::thread::sleep(Duration::from_millis(milliseconds as u64));
    }
    let (function, time) = (sleep as *const () as usize, time.as_millis() as usize);
    must("cuLaunchHostFunc", [stream.handle(), function, time, 0]);
}
