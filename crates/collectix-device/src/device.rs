//! A GPU's name, and the one way into its runtime.

use std::fmt;
use std::sync::OnceLock;

use collectix_core::critical::assert_may_block;

use crate::error::{DeviceError, Reason, Unavailable};
use crate::runtime::{Failure, Outcome, Runtime, Sharing};
use crate::{cuda, hip};

/// A GPU that this process can use. It prints as `hip:0` or `cuda:0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    pub(crate) vendor: Vendor,
    ordinal: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Vendor {
    Hip,
    Cuda,
    Simulated,
}

static SIMULATOR: OnceLock<&dyn Runtime> = OnceLock::new();

impl Vendor {
    /// For an ordinal that came from the runtime.
    pub fn device(self, ordinal: usize) -> Device {
        Device { vendor: self, ordinal }
    }

    fn device_among(self, ordinal: usize, devices: usize) -> Result<Device, Reason> {
        if ordinal < devices {
            Ok(self.device(ordinal))
        } else {
            Err(Reason::NoSuchDevice { ordinal, devices })
        }
    }

    fn runtime(self) -> Outcome<&'static dyn Runtime> {
        match self {
            Self::Hip => Ok(hip::started()?),
            Self::Cuda => Ok(cuda::started()?),
            Self::Simulated => Ok(*SIMULATOR.get().expect("a simulated device is made with its runtime")),
        }
    }
}

impl Device {
    /// The AMD GPU that HIP numbers `ordinal`. The first call loads the runtime.
    pub fn hip(ordinal: usize) -> Result<Self, Unavailable> {
        Vendor::Hip.device_among(ordinal, hip::runtime()?.devices()).map_err(|reason| reason.of(hip::NAME))
    }

    /// The NVIDIA GPU that CUDA numbers `ordinal`. The first call loads the driver.
    pub fn cuda(ordinal: usize) -> Result<Self, Unavailable> {
        Vendor::Cuda.device_among(ordinal, cuda::runtime()?.devices()).map_err(|reason| reason.of(cuda::NAME))
    }

    /// A device of the simulator. A process has one such runtime, which is the first that was given.
    ///
    /// # Safety
    ///
    /// The runtime must do what its methods say.
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn simulated(ordinal: usize, runtime: &'static dyn Runtime) -> Self {
        SIMULATOR.get_or_init(|| runtime);
        Self { vendor: Vendor::Simulated, ordinal }
    }

    /// Its place on its host, which is the same in every process.
    #[doc(hidden)]
    pub fn bus_id(&self) -> Result<String, DeviceError> {
        let id = self.sharing().map_or_else(|| Ok(self.to_string()), |sharing| sharing.bus_id(self.ordinal));
        id.map_err(|failure| self.error(failure))
    }

    pub(crate) fn sharing(&self) -> Option<&'static dyn Sharing> {
        match self.vendor {
            Vendor::Hip => Some(hip::started().ok()?),
            Vendor::Cuda => Some(cuda::started().ok()?),
            Vendor::Simulated => None,
        }
    }

    /// The device's number in its runtime.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Runs `calls` with this device current, and then restores the one that the caller's own code relies on.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce(&dyn Runtime) -> Outcome<T>) -> Result<T, DeviceError> {
        if self.vendor != Vendor::Simulated {
            assert_may_block("a driver call");
        }
        let outcome = self.vendor.runtime().and_then(|runtime| {
            let entered = runtime.enter(self.ordinal)?;
            let outcome = calls(runtime);
            // An error here would disown what `calls` has allocated or queued.
            let _ = entered.map(|entered| runtime.leave(entered));
            outcome
        });
        outcome.map_err(|failure| self.error(failure))
    }

    pub(crate) fn error(&self, failure: Failure) -> DeviceError {
        DeviceError { device: self.clone(), failure }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vendor {
            Vendor::Hip => f.pad(&format!("hip:{}", self.ordinal)),
            Vendor::Cuda => f.pad(&format!("cuda:{}", self.ordinal)),
            Vendor::Simulated => f.pad(&format!("sim:{}", self.ordinal)),
        }
    }
}
