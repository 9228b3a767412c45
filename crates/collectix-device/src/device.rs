//! A GPU's name, and the one way into its runtime.

use std::fmt;
use std::sync::OnceLock;

use crate::error::{DeviceError, Reason, Unavailable};
use crate::hip;
use crate::runtime::{Failure, Outcome, Runtime};

/// A GPU that this process can use. It prints as `hip:0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    vendor: Vendor,
    ordinal: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Vendor {
    Hip,
    Simulated,
}

static SIMULATOR: OnceLock<&dyn Runtime> = OnceLock::new();

impl Vendor {
    fn runtime(self) -> Outcome<&'static dyn Runtime> {
        match self {
            Self::Hip => Ok(hip::started()?),
            Self::Simulated => Ok(*SIMULATOR.get().expect("a simulated device is made with its runtime")),
        }
    }
}

impl Device {
    /// The AMD GPU that HIP numbers `ordinal`. The first call loads the runtime.
    pub fn hip(ordinal: usize) -> Result<Self, Unavailable> {
        let devices = hip::runtime()?.devices();
        if ordinal >= devices {
            return Err(Reason::NoSuchDevice { ordinal, devices }.into());
        }
        Ok(Self::known_hip(ordinal))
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

    /// For an ordinal that came from the runtime.
    pub(crate) fn known_hip(ordinal: usize) -> Self {
        Self { vendor: Vendor::Hip, ordinal }
    }

    /// The device's number in its runtime.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Runs `calls` with this device current, and then restores the one that the caller's own code relies on.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce(&dyn Runtime) -> Outcome<T>) -> Result<T, DeviceError> {
        let outcome = self.vendor.runtime().and_then(|runtime| {
            let previous = runtime.current_device()?;
            if previous == self.ordinal {
                return calls(runtime);
            }
            runtime.set_device(self.ordinal)?;
            let outcome = calls(runtime);
            // An error here would disown what `calls` has allocated or queued.
            let _ = runtime.set_device(previous);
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
            Vendor::Simulated => f.pad(&format!("sim:{}", self.ordinal)),
        }
    }
}
