//! Where the vendors' libraries are on Linux.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};

/// The unversioned name is last because only development packages and some wheels have it.
pub const HIP: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
pub const CUDA: &[&str] = &["libcuda.so.1"];
pub const RCCL: &[&str] = &["librccl.so.1", "librccl.so"];
pub const NCCL: &[&str] = &["libnccl.so.2"];

pub fn rocm_directory() -> Option<PathBuf> {
    let root = std::env::var_os("ROCM_PATH").map(PathBuf::from).filter(|root| root.is_absolute());
    Some(root.unwrap_or_else(|| "/opt/rocm".into()).join("lib"))
}

pub fn loaded(name: &str) -> Option<libloading::Library> {
    // SAFETY: nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok().map(Into::into)
}

pub fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: the library is a vendor's by its name or by the user's word, and their initialisers ask nothing of us.
    unsafe { libloading::Library::new(path) }
}
