//! The bytes behind a block of device memory, which another process may share.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::MmapMut;

use crate::error::require;

/// A shared mapping starts with the count of its importers, and the bytes come after that.
const HEADING: usize = 64;

pub enum Storage {
    Private(Vec<u8>),
    Exported(Shared, File),
    Imported(Shared),
}

pub struct Shared(MmapMut);

impl Shared {
    fn map(file: &File) -> io::Result<Self> {
        // SAFETY: only the emulator has the file, and never shortens it.
        unsafe { MmapMut::map_mut(file) }.map(Self)
    }

    fn importers(&mut self) -> &AtomicU64 {
        // SAFETY: a mapping is aligned, and its heading is only ever reached so.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast()) }
    }
}

impl Storage {
    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Private(bytes) => bytes,
            Self::Exported(shared, _) | Self::Imported(shared) => &mut shared.0[HEADING..],
        }
    }

    /// The path by which another process opens the block.
    pub fn export(&mut self) -> io::Result<String> {
        if let Self::Private(bytes) = self {
            let mut file = tempfile::tempfile()?;
            file.write_all(&[0; HEADING]).and_then(|()| file.write_all(bytes))?;
            *self = Self::Exported(Shared::map(&file)?, file);
        }
        match self {
            #[cfg(target_os = "linux")]
            Self::Exported(_, file) => {
                Ok(format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(file)))
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub fn import(path: &str) -> io::Result<Self> {
        require(
            !path.starts_with(&format!("/proc/{}/", std::process::id())),
            "a process may not open its own handle",
        );
        let mut shared = Shared::map(&File::options().read(true).write(true).open(path)?)?;
        shared.importers().fetch_add(1, SeqCst);
        Ok(Self::Imported(shared))
    }

    /// Checks that the block is freed or closed by the right call, and that no importer still has it open.
    pub fn end(&mut self, is_closed: bool) {
        require(
            is_closed == matches!(self, Self::Imported(_)),
            "imported memory is closed, and other memory freed",
        );
        match self {
            Self::Private(_) => {}
            Self::Exported(shared, _file) => {
                require(
                    shared.importers().load(SeqCst) == 0,
                    "memory may not be freed while another process has it open",
                );
            }
            Self::Imported(shared) => _ = shared.importers().fetch_sub(1, SeqCst),
        }
    }
}
