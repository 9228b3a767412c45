//! Addresses that belong to nothing else, and that fault when touched.
#![allow(unsafe_code)]

use windows_sys::Win32::System::Memory::{
    MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, VirtualAlloc, VirtualFree,
};

pub struct Reservation {
    start: usize,
}

impl Reservation {
    pub fn new(len: usize) -> Option<Self> {
        // SAFETY: a new reservation at an address of the system's choice disturbs nothing.
        let start = unsafe { VirtualAlloc(std::ptr::null(), len, MEM_RESERVE, PAGE_NOACCESS) };
        (!start.is_null()).then(|| Self { start: start as usize })
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the reservation that `new` made.
        unsafe { VirtualFree(self.start as _, 0, MEM_RELEASE) };
    }
}
