//! [`DriverApi`] in terms of the CUDA driver.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::PathBuf;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};

use crate::error::Reason;
use crate::info::text;
use crate::library::{CUDA, Opened};
use crate::runtime::{Direction, DriverApi, DriverFailure, DriverResult, Handle, IpcHandle, SharingApi};
use crate::{DeviceInfo, RuntimeInfo, Version};

/// The newest of the functions below, from CUDA 11.1. cudarc panics on one that is missing.
const NEWEST: &str = "cuIpcOpenMemHandle_v2";

/// A driver that has found at least one device.
pub(crate) struct Cuda {
    pub library: PathBuf,
    /// By ordinal. Each is retained on first use, and for good.
    contexts: Vec<OnceLock<Handle>>,
}

/// Calls a function of the driver, and names it if it fails.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: outputs point to locals. Handles and addresses come only through the unsafe methods of
        // `DriverApi` and `SharingApi`, whose callers vouch for them.
        check(stringify!($name), unsafe { sys::$name($($argument),*) })
    };
}

fn check(call: &'static str, status: CUresult) -> DriverResult {
    status.result().map_err(|_| DriverFailure { call, name: format!("{status:?}").into() })
}

fn address<T>(pointer: *const T) -> CUdeviceptr {
    pointer.expose_provenance() as CUdeviceptr
}

fn handle(address: CUdeviceptr) -> Handle {
    Handle(with_exposed_provenance_mut(address as usize))
}

fn device(ordinal: usize) -> DriverResult<sys::CUdevice> {
    let mut device = 0;
    call!(cuDeviceGet(&mut device, ordinal as c_int)).map(|()| device)
}

impl Cuda {
    pub fn start() -> Result<Self, Reason> {
        // cudarc panics if there is no library, so look first.
        let opened = Opened::find(CUDA, None)?;
        // SAFETY: any symbol has an address.
        unsafe { opened.get::<*const ()>(NEWEST) }?;
        let (library, mut count) = (opened.path, 0);
        match call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) {
            Ok(()) if count > 0 => Ok(Self { library, contexts: vec![OnceLock::new(); count as usize] }),
            Err(failure) if &*failure.name != "CUDA_ERROR_NO_DEVICE" => {
                Err(Reason::Broken { library, failure })
            }
            _ => Err(Reason::NoDevice { library }),
        }
    }

    pub fn devices(&self) -> usize {
        self.contexts.len()
    }

    pub fn describe(&self) -> DriverResult<RuntimeInfo> {
        let mut packed = 0;
        call!(cuDriverGetVersion(&mut packed))?;
        let version = Version { major: packed as u32 / 1000, minor: packed as u32 % 1000 / 10, patch: 0 };
        let describe = |ordinal| {
            let (device, mut memory) = (device(ordinal)?, 0);
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            Ok(DeviceInfo { name: text(|name, len| call!(cuDeviceGetName(name, len, device)))?, memory })
        };
        let devices = (0..self.devices()).map(describe).collect::<DriverResult<_>>()?;
        Ok(RuntimeInfo { library: self.library.clone(), version, devices })
    }

    fn context(&self, ordinal: usize) -> DriverResult<sys::CUcontext> {
        if let Some(context) = self.contexts[ordinal].get() {
            return Ok(context.0.cast());
        }
        let (device, mut context) = (device(ordinal)?, null_mut());
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(self.contexts[ordinal].get_or_init(|| Handle(context.cast())).0.cast())
    }
}

impl DriverApi for Cuda {
    /// The thread may have any context, or none, so ours is pushed on top.
    fn enter(&self, ordinal: usize) -> DriverResult<Option<usize>> {
        let context = self.context(ordinal)?;
        call!(cuCtxPushCurrent_v2(context)).map(|()| Some(ordinal))
    }

    fn leave(&self, _: usize) -> DriverResult {
        call!(cuCtxPopCurrent_v2(&mut null_mut()))
    }

    fn allocate(&self, bytes: usize) -> DriverResult<Handle> {
        let mut memory = 0;
        call!(cuMemAlloc_v2(&mut memory, bytes)).map(|()| handle(memory))
    }

    unsafe fn free(&self, memory: Handle) -> DriverResult {
        call!(cuMemFree_v2(address(memory.0)))
    }

    fn allocate_pinned(&self, bytes: usize) -> DriverResult<Handle> {
        let mut memory = null_mut();
        call!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_PORTABLE)).map(|()| Handle(memory))
    }

    unsafe fn free_pinned(&self, memory: Handle) -> DriverResult {
        call!(cuMemFreeHost(memory.0))
    }

    /// The driver tells the direction from the addresses.
    unsafe fn copy(&self, target: *mut u8, source: *const u8, len: usize, _: Direction) -> DriverResult {
        call!(cuMemcpy(address(target), address(source), len))
    }

    unsafe fn queue_copy(
        &self,
        stream: Handle,
        target: *mut u8,
        source: *const u8,
        len: usize,
        _: Direction,
    ) -> DriverResult {
        call!(cuMemcpyAsync(address(target), address(source), len, stream.0.cast()))
    }

    unsafe fn queue_zeroing(&self, stream: Handle, target: *mut u8, len: usize) -> DriverResult {
        call!(cuMemsetD8Async(address(target), 0, len, stream.0.cast()))
    }

    fn create_stream(&self) -> DriverResult<Handle> {
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
            .map(|()| Handle(stream.cast()))
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> DriverResult {
        call!(cuStreamDestroy_v2(stream.0.cast()))
    }

    unsafe fn synchronize(&self, stream: Handle) -> DriverResult {
        call!(cuStreamSynchronize(stream.0.cast()))
    }

    unsafe fn queue_wait(&self, stream: Handle, event: Handle) -> DriverResult {
        call!(cuStreamWaitEvent(stream.0.cast(), event.0.cast(), 0))
    }

    fn create_event(&self) -> DriverResult<Handle> {
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
            .map(|()| Handle(event.cast()))
    }

    unsafe fn destroy_event(&self, event: Handle) -> DriverResult {
        call!(cuEventDestroy_v2(event.0.cast()))
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> DriverResult {
        call!(cuEventRecord(event.0.cast(), stream.0.cast()))
    }

    unsafe fn is_done(&self, event: Handle) -> DriverResult<bool> {
        // SAFETY: the caller vouches for the event.
        match unsafe { sys::cuEventQuery(event.0.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }
}

impl SharingApi for Cuda {
    fn bus_id(&self, ordinal: usize) -> DriverResult<String> {
        let device = device(ordinal)?;
        text(|id, len| call!(cuDeviceGetPCIBusId(id, len, device)))
    }

    fn enable_peer(&self, ordinal: usize) -> DriverResult {
        let context = self.context(ordinal)?;
        // SAFETY: the context is retained.
        match unsafe { sys::cuCtxEnablePeerAccess(context, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => check("cuCtxEnablePeerAccess", status),
        }
    }

    unsafe fn export(&self, memory: Handle) -> DriverResult<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        call!(cuIpcGetMemHandle(&mut handle, address(memory.0))).map(|()| bytemuck::cast(handle.reserved))
    }

    unsafe fn import(&self, exported: &IpcHandle) -> DriverResult<Handle> {
        let (exported, mut memory) = (sys::CUipcMemHandle { reserved: bytemuck::cast(*exported) }, 0);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        call!(cuIpcOpenMemHandle_v2(&mut memory, exported, flags)).map(|()| handle(memory))
    }

    unsafe fn close_import(&self, memory: Handle) -> DriverResult {
        call!(cuIpcCloseMemHandle(address(memory.0)))
    }
}
