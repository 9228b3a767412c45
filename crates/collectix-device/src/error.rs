//! Why a device cannot be had, and how a call to one failed.

use std::path::PathBuf;

use crate::runtime::DriverFailure;
use crate::{Device, Version};

pub(crate) const CAPTURING: &str = "it is capturing a graph, and collectix's calls cannot be captured";

/// A call that the device's runtime refused, or an earlier fault on the device that the call revealed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} on {device}: {}", failure.call, failure.name)]
pub struct DeviceError {
    pub(crate) device: Device,
    pub(crate) failure: DriverFailure,
}

impl DeviceError {
    /// The device that was called.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The runtime's name for the error, such as `hipErrorIllegalAddress`.
    pub fn name(&self) -> &str {
        self.failure.name.split(" (").next().unwrap_or_default()
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self.name(), "hipErrorOutOfMemory" | "hipErrorMemoryAllocation" | "CUDA_ERROR_OUT_OF_MEMORY")
    }

    /// Whether a stream was refused because it is capturing a graph. The capture is unharmed.
    #[doc(hidden)]
    pub fn is_capture(&self) -> bool {
        self.name() == CAPTURING
    }

    /// Whether the device runs no more work after this error.
    pub(crate) fn is_fatal(&self) -> bool {
        const FATAL: [&str; 16] = [
            "hipErrorECCNotCorrectable",
            "hipErrorIllegalAddress",
            "hipErrorLaunchTimeOut",
            "hipErrorAssert",
            "hipErrorLaunchFailure",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "CUDA_ERROR_LAUNCH_TIMEOUT",
            "CUDA_ERROR_ASSERT",
            "CUDA_ERROR_HARDWARE_STACK_ERROR",
            "CUDA_ERROR_ILLEGAL_INSTRUCTION",
            "CUDA_ERROR_MISALIGNED_ADDRESS",
            "CUDA_ERROR_INVALID_ADDRESS_SPACE",
            "CUDA_ERROR_INVALID_PC",
            "CUDA_ERROR_LAUNCH_FAILED",
            "CUDA_ERROR_TENSOR_MEMORY_LEAK",
        ];
        FATAL.contains(&self.name())
    }
}

/// The reason why a runtime or a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not available: {1}")]
pub struct Unavailable(&'static str, Reason);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Reason {
    #[error("no library could be loaded; tried{}", .0.iter().map(|line| format!("\n  {line}")).collect::<String>())]
    NoLibrary(Vec<String>),
    #[error("{library} lacks the symbol {symbol}")]
    MissingSymbol { library: PathBuf, symbol: &'static str },
    #[error("{library} is version {version}, and the oldest that works is {oldest}")]
    TooOld { library: PathBuf, version: Version, oldest: &'static str },
    #[error("{library} found no device")]
    NoDevice { library: PathBuf },
    #[error("{} in {library}: {}", failure.call, failure.name)]
    Broken { library: PathBuf, failure: DriverFailure },
    #[error("there is no device {ordinal}; the last is {}", devices - 1)]
    NoSuchDevice { ordinal: usize, devices: usize },
    #[error("{wanted} was asked for, but this process already uses {library}")]
    Taken { wanted: PathBuf, library: PathBuf },
}

impl Reason {
    /// Makes this the reason why the named runtime or library is not available.
    pub fn of(self, name: &'static str) -> Unavailable {
        Unavailable(name, self)
    }
}
