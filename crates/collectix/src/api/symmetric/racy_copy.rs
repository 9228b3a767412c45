//! A copy that has defined behaviour while other threads or processes read and write the same bytes.
//!
//! In Rust such a race is undefined for `ptr::copy`, and is defined for relaxed atomic accesses of each byte. Those are
//! far too slow, because the compiler may not merge them. But the processor's own loads and stores, of any width, act
//! as atomic accesses of each byte. So the copy is made in inline assembly, whose meaning is what the processor does
//! and about which the compiler assumes nothing. The assembly calls the machine code of the C library's `memcpy`, and
//! is therefore exactly as fast. A racing copy leaves each byte as one of the values that were written to it.
#![allow(unsafe_code)]

/// # Safety
/// Both ranges must be allocated and must not overlap. Whatever races with this copy must be such a copy too, or atomic.
#[inline]
pub(super) unsafe fn racy_copy(source: *const u8, target: *mut u8, len: usize) {
    collectix_core::critical::charge(len);
    // SAFETY: the caller's promise is passed on.
    unsafe { by_processor(source, target, len) }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline]
unsafe fn by_processor(source: *const u8, target: *mut u8, len: usize) {
    use std::arch::asm;
    use std::ffi::c_void;

    unsafe extern "C" {
        fn memcpy(target: *mut c_void, source: *const c_void, len: usize) -> *mut c_void;
    }
    // SAFETY: each block is a call under the platform's C convention, and the caller vouches for the ranges.
    unsafe {
        #[cfg(all(target_arch = "x86_64", not(windows)))]
        asm!("call {}", in(reg) memcpy, in("rdi") target, in("rsi") source, in("rdx") len, clobber_abi("C"));
        // The Windows convention has the caller reserve 32 bytes of stack for the callee.
        #[cfg(all(target_arch = "x86_64", windows))]
        asm!("sub rsp, 32", "call {}", "add rsp, 32", in(reg) memcpy, in("rcx") target, in("rdx") source, in("r8") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) memcpy, in("x0") target, in("x1") source, in("x2") len, clobber_abi("C"));
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn by_processor(source: *const u8, target: *mut u8, len: usize) {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    for at in 0..len {
        // SAFETY: both bytes are allocated, and a relaxed load of one byte is allowed on read-only memory too.
        unsafe {
            AtomicU8::from_ptr(target.add(at))
                .store(AtomicU8::from_ptr(source.add(at).cast_mut()).load(Relaxed), Relaxed)
        }
    }
}
