//! Chooses and opens the HIP library. One that was opened is never closed, because it may have started threads.

use std::error::Error;
use std::path::{Path, PathBuf};

use super::search;
use super::table::Table;
use crate::error::Reason;

const OVERRIDE: &str = "COLLECTIX_HIP_LIBRARY";

#[derive(Clone)]
pub(crate) struct Library {
    pub path: PathBuf,
    pub table: Table,
}

impl Library {
    /// The one that hip-rs links. Its handles would mean nothing to any other.
    pub fn linked() -> Option<Self> {
        Table::LINKED.map(|table| Self { path: libloading::library_filename("amdhip64").into(), table })
    }

    pub fn find() -> Result<Self, Reason> {
        if let Some(path) = std::env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
            return Self::open(path.as_ref());
        }
        // A second runtime would not know the pointers and streams that the program got from its own.
        if let Some((name, library)) =
            search::NAMES.iter().find_map(|name| Some((name, search::loaded(name)?)))
        {
            return Self::resolve(name.as_ref(), library);
        }
        let directories = std::iter::once(PathBuf::new()).chain(search::rocm_directory());
        Self::first_of(directories.flat_map(|directory| search::NAMES.map(|name| directory.join(name))))
    }

    pub fn open(path: &Path) -> Result<Self, Reason> {
        Self::first_of([path.to_owned()])
    }

    /// Whether both are the same loaded copy, under whatever names.
    pub fn is(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.table.hipMalloc, other.table.hipMalloc)
    }

    fn first_of(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self, Reason> {
        let mut tried = Vec::new();
        for path in paths {
            match search::open(&path) {
                Ok(library) => return Self::resolve(&path, library),
                Err(error) => tried.push(explain(&path, &error)),
            }
        }
        Err(Reason::NoLibrary(tried))
    }

    fn resolve(path: &Path, library: libloading::Library) -> Result<Self, Reason> {
        match Table::resolve(Box::leak(Box::new(library))) {
            Ok(table) => Ok(Self { path: path.to_owned(), table }),
            Err(symbol) => Err(Reason::MissingSymbol { library: path.to_owned(), symbol }),
        }
    }
}

/// The system's own words, led by the path exactly once. They may name a missing dependency instead.
fn explain(path: &Path, error: &libloading::Error) -> String {
    let (path, cause) = (format!("{}: ", path.display()), error.source().unwrap_or(error).to_string());
    format!("{path}{}", cause.strip_prefix(&path).unwrap_or(&cause))
}
