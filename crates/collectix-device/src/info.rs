//! What a runtime says of itself.

use std::ffi::CStr;
use std::fmt;
use std::path::PathBuf;

/// A GPU runtime that works.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuntimeInfo {
    /// The name or path by which the library was loaded.
    pub library: PathBuf,
    /// The runtime's version.
    pub version: Version,
    /// The devices, by ordinal. There is at least one.
    pub devices: Vec<DeviceInfo>,
}

/// One GPU, as its runtime describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Its memory in bytes.
    pub memory: usize,
}

/// A version of a vendor's library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Version {
    /// For HIP, the same as ROCm's.
    pub major: u32,
    /// For HIP, the same as ROCm's.
    pub minor: u32,
    /// For HIP a build number, unrelated to ROCm's patch level.
    pub patch: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// The C string that `fill` writes, given a place and its length.
pub(crate) fn text<E>(fill: impl FnOnce(*mut std::ffi::c_char, i32) -> Result<(), E>) -> Result<String, E> {
    let mut bytes = [0_u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
}
