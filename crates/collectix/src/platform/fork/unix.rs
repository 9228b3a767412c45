//! Keeps a forked child out of its parent's groups.
//!
//! A child has none of the parent's threads, and perhaps a lock that one of them held, so it must not
//! touch a rank at all. Nor may it keep the rank's sockets open, or the parent's death would go unseen.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

static GENERATION: AtomicUsize = AtomicUsize::new(0);
/// The inode of the socket that each descriptor was last seen to be. An entry that has gone stale no
/// longer matches, so none is ever removed. Descriptors beyond the table stay open in a child.
static SOCKETS: [AtomicU64; 1 << 16] = [const { AtomicU64::new(0) }; 1 << 16];
static SOCKETS_END: AtomicUsize = AtomicUsize::new(0);

/// Differs between a process and every child that it forks after calling [`watch`].
#[inline]
pub(crate) fn generation() -> usize {
    GENERATION.load(Relaxed)
}

pub(crate) fn watch() {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only calls that are async-signal-safe.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Has this socket closed in every forked child.
pub(crate) fn withhold(socket: &impl AsFd) {
    let descriptor = socket.as_fd().as_raw_fd();
    if let (Some(entry), Some(inode)) = (SOCKETS.get(descriptor as usize), socket_inode(descriptor)) {
        entry.store(inode, Relaxed);
        SOCKETS_END.fetch_max(descriptor as usize + 1, Relaxed);
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (descriptor, entry) in (0..).zip(&SOCKETS[..SOCKETS_END.load(Relaxed)]) {
        let inode = entry.swap(0, Relaxed);
        if inode != 0 && socket_inode(descriptor) == Some(inode) {
            // SAFETY: the descriptor's owner is a rank, which a child never uses or drops.
            unsafe { libc::close(descriptor) };
        }
    }
}

fn socket_inode(descriptor: RawFd) -> Option<u64> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` when it returns zero.
    let status =
        unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    #[allow(clippy::useless_conversion, reason = "its width differs between systems")]
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino.into())
}
