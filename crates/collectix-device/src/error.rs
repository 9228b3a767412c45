//! Why a device cannot be had, and how a call to one failed.

use std::path::PathBuf;

use crate::Device;
use crate::runtime::Failure;

/// A call that the device's runtime refused, or an earlier fault on the device that it brought to light.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} on {device}: {}", failure.call, failure.name)]
pub struct DeviceError {
    pub(crate) device: Device,
    pub(crate) failure: Failure,
}

impl DeviceError {
    /// The device that was called.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The runtime's name for the error, such as `hipErrorIllegalAddress`.
    pub fn name(&self) -> &str {
        &self.failure.name
    }
}

/// The reason why a runtime or a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("HIP is not available: {0}")]
pub struct Unavailable(pub(crate) Reason);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Reason {
    #[error("no library could be loaded; tried{}", .0.iter().map(|line| format!("\n  {line}")).collect::<String>())]
    NoLibrary(Vec<String>),
    #[error("{library} lacks the symbol {symbol}")]
    MissingSymbol { library: PathBuf, symbol: &'static str },
    #[error("{library} found no device")]
    NoDevice { library: PathBuf },
    #[error("{} in {library}: {}", failure.call, failure.name)]
    Broken { library: PathBuf, failure: Failure },
    #[error("there is no device {ordinal}; the last is {}", devices - 1)]
    NoSuchDevice { ordinal: usize, devices: usize },
    #[error("{wanted} was asked for, but this process already uses {library}")]
    Taken { wanted: PathBuf, library: PathBuf },
}

impl From<Reason> for Unavailable {
    fn from(reason: Reason) -> Self {
        Self(reason)
    }
}
