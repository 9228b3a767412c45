//! Addresses that belong to nothing else, and that fault when touched.
#![allow(unsafe_code)]

use libc::{MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_NONE};

pub struct Reservation {
    start: usize,
    len: usize,
}

impl Reservation {
    pub fn new(len: usize) -> Option<Self> {
        // SAFETY: a new anonymous mapping at an address of the system's choice disturbs nothing.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), len, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0) };
        (start != MAP_FAILED).then(|| Self { start: start as usize, len })
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.start as _, self.len) };
    }
}
