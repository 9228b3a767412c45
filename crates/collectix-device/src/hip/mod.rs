//! AMD's HIP runtime, ROCm 5 to 7.
//!
//! It is loaded once, on first use, and never unloaded. `COLLECTIX_HIP_LIBRARY` names the library if it is
//! set. Otherwise a copy that the process already has comes first, such as PyTorch's, and then the newest on
//! the system's search path or in ROCm's directory. With the `hip-rs` feature it is always the library that
//! the program is linked against.

mod calls;
#[cfg(feature = "hip-rs")]
pub mod interop;
mod library;
#[cfg_attr(unix, path = "search/unix.rs")]
#[cfg_attr(windows, path = "search/windows.rs")]
mod search;
mod table;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use self::calls::Hip;
use self::library::Library;
use crate::error::Reason;
pub use crate::error::Unavailable;
use crate::runtime::{Failure, Outcome};

static RUNTIME: OnceLock<Result<Hip, Unavailable>> = OnceLock::new();

pub(crate) fn runtime() -> Result<&'static Hip, Unavailable> {
    runtime_or(Library::find)
}

/// For calls on a device, which cannot say more than HIP itself would.
pub(crate) fn started() -> Outcome<&'static Hip> {
    runtime().map_err(|_| Failure { call: "hipGetDeviceCount", name: "hipErrorNoDevice".into() })
}

fn runtime_or(load: impl FnOnce() -> Result<Library, Reason>) -> Result<&'static Hip, Unavailable> {
    RUNTIME
        .get_or_init(|| Ok(Hip::start(Library::linked().map_or_else(load, Ok)?)?))
        .as_ref()
        .map_err(Clone::clone)
}

/// Whether there is a runtime with at least one device. [`probe`] says why not.
pub fn is_available() -> bool {
    runtime().is_ok()
}

/// Describes the runtime and its devices, or says why there are none.
pub fn probe() -> Result<Info, Unavailable> {
    let hip = runtime()?;
    let library = hip.library().path.clone();
    let describe = || {
        let devices = (0..hip.devices()).map(|ordinal| hip.describe(ordinal)).collect::<Result<_, _>>()?;
        Ok(Info { library: library.clone(), version: hip.version()?, devices })
    };
    describe().map_err(|failure| Reason::Broken { library, failure }.into())
}

/// Does what `COLLECTIX_HIP_LIBRARY` does, for a process that already has threads. It fails if the process
/// has settled on another library.
#[doc(hidden)]
pub fn use_library(path: impl AsRef<Path>) -> Result<(), Unavailable> {
    let wanted = Library::open(path.as_ref())?;
    let used = runtime_or(|| Ok(wanted.clone()))?.library();
    if !used.is(&wanted) {
        return Err(Reason::Taken { wanted: wanted.path, library: used.path.clone() }.into());
    }
    Ok(())
}

/// What [`probe`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The name or path by which the library was loaded.
    pub library: PathBuf,
    /// The runtime's version.
    pub version: Version,
    /// The devices, by ordinal. There is at least one.
    pub devices: Vec<DeviceInfo>,
}

/// One GPU, as the runtime describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Its memory in bytes.
    pub memory: usize,
}

/// A version of HIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Version {
    /// The same as ROCm's.
    pub major: u32,
    /// The same as ROCm's.
    pub minor: u32,
    /// A build number, unrelated to ROCm's patch level.
    pub patch: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}
