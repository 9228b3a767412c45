//! The part of HIP's C interface that we call. It is the same from ROCm 5.2 to 7.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

#[cfg(feature = "hip-rs")]
pub use hip_rs::sys::hipIpcMemHandle_t as IpcMemHandle;
#[cfg(feature = "hip-rs")]
use hip_rs::sys::{ihipEvent_t as EventObject, ihipStream_t as StreamObject};
#[cfg(not(feature = "hip-rs"))]
use {c_void as EventObject, c_void as StreamObject};

#[cfg(not(feature = "hip-rs"))]
#[repr(C)]
pub struct IpcMemHandle {
    pub reserved: [c_char; 64],
}

pub type Status = c_uint;
type Event = *mut EventObject;
type Stream = *mut StreamObject;

pub const SUCCESS: Status = 0;
pub const NO_DEVICE: Status = 100;
pub const NOT_READY: Status = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: Status = 704;
pub const CAPTURE_IMPLICIT: Status = 906;

pub const HOST_TO_DEVICE: c_uint = 1;
pub const DEVICE_TO_HOST: c_uint = 2;
pub const DEVICE_TO_DEVICE: c_uint = 3;

pub const HOST_MALLOC_PORTABLE: c_uint = 1;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const WAIT_VALUE_GTE: c_uint = 0;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

// The flags are macros, for which hip-rs has no bindings.
#[cfg(feature = "hip-rs")]
const _: () = {
    use hip_rs::sys::*;
    assert!(SUCCESS == hipError_t_hipSuccess);
    assert!(NO_DEVICE == hipError_t_hipErrorNoDevice);
    assert!(NOT_READY == hipError_t_hipErrorNotReady);
    assert!(PEER_ACCESS_ALREADY_ENABLED == hipError_t_hipErrorPeerAccessAlreadyEnabled);
    assert!(CAPTURE_IMPLICIT == hipError_t_hipErrorStreamCaptureImplicit);
    assert!(crate::runtime::RELAXED_CAPTURE == hipStreamCaptureMode_hipStreamCaptureModeRelaxed);
    assert!(DEVICE_TO_DEVICE == hipMemcpyKind_hipMemcpyDeviceToDevice);
    assert!(HOST_TO_DEVICE == hipMemcpyKind_hipMemcpyHostToDevice);
    assert!(DEVICE_TO_HOST == hipMemcpyKind_hipMemcpyDeviceToHost);
};

macro_rules! table {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        crate::library::table! { $($name($($argument),*) -> $result;)* }

        impl Table {
            /// Compiles only if each signature is the one in AMD's headers.
            #[cfg(feature = "hip-rs")]
            pub const LINKED: Option<Self> = Some(Self { $($name: hip_rs::sys::$name,)* });
            #[cfg(not(feature = "hip-rs"))]
            pub const LINKED: Option<Self> = None;
        }
    };
}

table! {
    hipGetDeviceCount(*mut c_int) -> Status;
    hipRuntimeGetVersion(*mut c_int) -> Status;
    hipGetErrorName(Status) -> *const c_char;
    hipGetLastError() -> Status;

    hipDeviceGet(*mut c_int, c_int) -> Status;
    hipDeviceGetName(*mut c_char, c_int, c_int) -> Status;
    hipDeviceTotalMem(*mut usize, c_int) -> Status;
    hipGetDevice(*mut c_int) -> Status;
    hipSetDevice(c_int) -> Status;
    hipThreadExchangeStreamCaptureMode(*mut c_uint) -> Status;

    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Status;
    hipDeviceEnablePeerAccess(c_int, c_uint) -> Status;
    hipIpcGetMemHandle(*mut IpcMemHandle, *mut c_void) -> Status;
    hipIpcOpenMemHandle(*mut *mut c_void, IpcMemHandle, c_uint) -> Status;
    hipIpcCloseMemHandle(*mut c_void) -> Status;

    hipMalloc(*mut *mut c_void, usize) -> Status;
    hipFree(*mut c_void) -> Status;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> Status;
    hipHostFree(*mut c_void) -> Status;
    hipMemcpy(*mut c_void, *const c_void, usize, c_uint) -> Status;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, c_uint, Stream) -> Status;
    hipMemsetAsync(*mut c_void, c_int, usize, Stream) -> Status;

    hipStreamCreateWithFlags(*mut Stream, c_uint) -> Status;
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> Status;
    hipStreamCreateWithPriority(*mut Stream, c_uint, c_int) -> Status;
    hipStreamIsCapturing(Stream, *mut c_uint) -> Status;
    hipStreamWaitValue32(Stream, *mut c_void, u32, c_uint, u32) -> Status;
    hipStreamDestroy(Stream) -> Status;
    hipStreamSynchronize(Stream) -> Status;
    hipStreamWaitEvent(Stream, Event, c_uint) -> Status;

    hipEventCreateWithFlags(*mut Event, c_uint) -> Status;
    hipEventDestroy(Event) -> Status;
    hipEventRecord(Event, Stream) -> Status;
    hipEventQuery(Event) -> Status;
}
