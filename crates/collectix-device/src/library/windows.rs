//! Where the vendors' libraries are on Windows. Neither the current directory nor `PATH` is searched, since anyone who can leave a
//! file there could then run code in this process. cudarc makes its own search, once ours has found a driver.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library};

/// The display driver puts them in System32.
pub const HIP: &[&str] = &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"];
pub const CUDA: &[&str] = &["nvcuda.dll"];
/// Neither vendor ships these for Windows.
pub const RCCL: &[&str] = &["rccl.dll"];
pub const NCCL: &[&str] = &["nccl.dll"];

pub fn rocm_directory() -> Option<PathBuf> {
    std::env::var_os("HIP_PATH").map(|root| Path::new(&root).join("bin")).filter(|bin| bin.is_absolute())
}

pub fn loaded(name: &str) -> Option<libloading::Library> {
    Library::open_already_loaded(name).ok().map(Into::into)
}

pub fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // A path with a directory is loaded from there, with the dependencies beside it. That needs it in full.
    let (path, flags) = match std::path::absolute(path) {
        Ok(full) if path.components().count() > 1 => (full, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR),
        _ => (path.to_owned(), 0),
    };
    // SAFETY: the library is a vendor's by its name or by the user's word, and their initialisers ask nothing of us.
    unsafe { Library::load_with_flags(path, flags | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) }.map(Into::into)
}
