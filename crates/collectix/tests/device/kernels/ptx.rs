//! A real CUDA kernel, which the driver compiles from `fill.ptx`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use collectix::device::{DeviceBuffer, Stream};
use collectix_device::cudarc::driver::{CudaContext, sys};

use crate::rig::{driver_has, upload};

const SOURCE: &str = concat!(include_str!("fill.ptx"), "\0");

pub struct FillKernel {
    context: Arc<CudaContext>,
    function: sys::CUfunction,
}

impl FillKernel {
    /// False when the emulator is installed as the system's driver, since it cannot run PTX.
    pub fn is_supported() -> bool {
        driver_has("cuModuleLoadData")
    }

    /// The module is never unloaded, because that would wait for the whole device.
    pub fn load(stream: &Stream) -> Self {
        let context = CudaContext::new(stream.device().ordinal()).unwrap();
        context.bind_to_thread().unwrap();
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the outputs point to locals, and both strings end in a zero.
        unsafe {
            sys::cuModuleLoadData(&mut module, SOURCE.as_ptr().cast()).result().unwrap();
            sys::cuModuleGetFunction(&mut function, module, c"fill".as_ptr()).result().unwrap();
        }
        // The driver may finish loading a kernel at its first launch, and wait for the device to do so.
        let (kernel, trial) = (Self { context, function }, upload(stream.device(), &[0_u32; 3]));
        kernel.launch(stream, &trial, 1, Duration::ZERO);
        stream.synchronize().unwrap();
        assert_eq!(trial.to_vec().unwrap(), [1; 3], "the test's own kernel is broken");
        // Freeing it in the background could wait behind the test's first kernel, and hold up the driver.
        std::mem::forget(trial);
        kernel
    }

    pub fn launch(&self, stream: &Stream, buffer: &DeviceBuffer<u32>, value: u8, delay: Duration) {
        let (mut words, mut len) = (buffer.as_ptr(), buffer.len() as u64);
        let (mut value, mut nanos) = (u32::from(value), delay.as_nanos() as u64);
        let mut parameters: [*mut c_void; 4] = [
            (&raw mut words).cast(),
            (&raw mut len).cast(),
            (&raw mut value).cast(),
            (&raw mut nanos).cast(),
        ];
        let (stream, parameters) = (stream.as_raw().cast(), parameters.as_mut_ptr());
        self.context.bind_to_thread().unwrap();
        // SAFETY: the parameters have the kernel's types, and the test keeps the buffer until the stream is done.
        let status = unsafe {
            sys::cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, null_mut())
        };
        status.result().unwrap();
    }
}
