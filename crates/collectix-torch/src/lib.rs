//! The native half of the Python package `collectix`. It knows addresses and lengths; the Python half knows tensors.
//!
//! Invariant: no thread of the library ever takes the interpreter's lock. So none can deadlock with a caller
//! that holds it, or be caught running Python while the interpreter shuts down.
#![cfg(feature = "extension")]

mod call;
mod error;
mod group;
mod inbox;
#[cfg_attr(unix, path = "interrupts/unix.rs")]
#[cfg_attr(not(unix), path = "interrupts/other.rs")]
mod interrupts;
mod memory;
mod operation;
mod store;

use std::time::Duration;

/// How long a blocked caller goes without running Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Private: it trusts its caller with raw addresses.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        call::Call,
        group::{Group, Line},
        inbox::Inbox,
        interrupts::count_interrupts,
        memory::Stream,
        operation::{Operation, Operator},
    };
}
