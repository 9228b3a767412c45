//! How the members of a communicator reach each other: by files in a folder of their own, so that they may be in
//! different processes.
//!
//! Each member holds a lock on a file from when it joins until it disconnects. The system drops the lock when the
//! process ends, however it ends, so a free lock means that the member is gone.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

/// What the name of every communicator's folder starts with.
pub const PREFIX: &str = "emulated-nccl-";
/// A folder with no member is litter once it has been left alone for this long.
const STALE: Duration = Duration::from_secs(300);

/// Messages keep their order within a lane, and lanes are independent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Bootstrap,
    /// The two halves of a new connection between a sender and a receiver.
    SenderReady,
    ReceiverReady,
    Collective,
    PointToPoint,
    /// Tells a sender that its message has been received.
    Receipt,
}

pub struct Mailbox {
    folder: PathBuf,
    rank: usize,
    presence: Mutex<Option<File>>,
    sent: Mutex<HashMap<(Lane, usize), u64>>,
    received: Mutex<HashMap<(Lane, usize), u64>>,
}

impl Mailbox {
    pub fn join(id: &str, rank: usize) -> io::Result<Self> {
        let folder = std::env::temp_dir().join(id);
        fs::create_dir_all(&folder)?;
        let presence = File::create(folder.join(format!("{rank}.member")))?;
        presence.lock()?;
        let (sent, received) = Default::default();
        Ok(Self { folder, rank, presence: Mutex::new(Some(presence)), sent, received })
    }

    pub fn send(&self, lane: Lane, peer: usize, bytes: &[u8]) -> io::Result<()> {
        let mut sent = self.sent.lock();
        let count = sent.entry((lane, peer)).or_default();
        let file = self.folder.join(format!("{lane:?}-{}-{peer}-{count}", self.rank));
        *count += 1;
        drop(sent);
        let draft = file.with_extension("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, file))
    }

    /// The peer's next message, if it has come.
    pub fn try_receive(&self, lane: Lane, peer: usize) -> Option<Vec<u8>> {
        let mut received = self.received.lock();
        let count = received.entry((lane, peer)).or_default();
        let file = self.folder.join(format!("{lane:?}-{peer}-{}-{count}", self.rank));
        let bytes = fs::read(&file).ok()?;
        *count += 1;
        let _ = fs::remove_file(file);
        Some(bytes)
    }

    pub fn disconnect(&self) {
        drop(self.presence.lock().take());
    }

    /// Whether any member has joined, and has neither disconnected nor ended.
    pub fn is_anyone_connected(&self) -> bool {
        has_members(&self.folder)
    }

    /// The last member to leave removes the folder.
    pub fn leave(&self) {
        remove_if_deserted(&self.folder);
    }
}

/// Removes the folders of communicators whose last members ended without leaving.
pub fn sweep() {
    for entry in fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && age().is_some_and(|age| age > STALE) {
            remove_if_deserted(&entry.path());
        }
    }
}

fn remove_if_deserted(folder: &Path) {
    if !has_members(folder) {
        let _ = fs::remove_dir_all(folder);
    }
}

fn has_members(folder: &Path) -> bool {
    let mut files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    files.any(|file| file.extension().is_some_and(|kind| kind == "member") && is_held(&file))
}

fn is_held(presence: &Path) -> bool {
    File::open(presence).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
