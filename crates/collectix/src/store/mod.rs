//! Key-value stores, through which ranks find each other.
//!
//! A group needs its store only while it forms. [`Builder::url`](crate::Builder::url) picks one of the
//! stores here, and [`Builder::store`](crate::Builder::store) takes any [`Store`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use collectix::Builder;
//! use collectix::store::MemoryStore;
//!
//! let builder = Builder::new().store(Arc::new(MemoryStore::new()));
//! let works = [0, 1].map(|rank| builder.clone().rank(rank, 2).init());
//! for work in works {
//!     assert_eq!(work.wait()?.size(), 2);
//! }
//! # Ok::<(), collectix::Error>(())
//! ```

#[cfg(test)]
mod conformance;
mod file;
mod memory;
mod prefix;
#[cfg(feature = "redis")]
mod redis;
mod table;
pub(crate) mod tcp;
pub(crate) mod url;

use std::io;
use std::time::Duration;

pub use self::file::FileStore;
pub use self::memory::MemoryStore;
pub use self::prefix::PrefixStore;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use self::tcp::TcpStore;
pub use self::url::open;
use crate::deadline::Deadline;

/// A map from text to bytes that several processes share, with the verbs of PyTorch's `Store`.
///
/// Every method blocks. Each write is atomic, and every client sees it once it has returned. Joining
/// calls a store only on threads of its own, so a slow one delays nothing else.
pub trait Store: Send + Sync {
    /// Creates or replaces a value.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value, if there is one now. To block for it as PyTorch does, first [`wait`](Self::wait).
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Adds to a counter that starts at zero and is kept as decimal text, and returns the sum.
    fn add(&self, key: &str, delta: i64) -> io::Result<i64>;

    /// Extends a value, or creates it.
    fn append(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Sets the value if it is `expected`, and returns the value afterwards.
    ///
    /// An empty `expected` matches a missing key. Any other leaves the key missing, and is itself returned.
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>>;

    /// Whether all the keys exist now.
    fn check(&self, keys: &[&str]) -> io::Result<bool>;

    /// Removes a key, and returns whether it existed.
    fn delete(&self, key: &str) -> io::Result<bool>;

    /// How many keys there are. Behind a [`PrefixStore`], those under other prefixes count too.
    fn num_keys(&self) -> io::Result<usize>;

    /// Whether all the keys came to exist within `timeout`. By default this polls [`check`](Self::check).
    fn wait(&self, keys: &[&str], timeout: Duration) -> io::Result<bool> {
        let mut pauses = Deadline::after(timeout).pauses();
        while !self.check(keys)? {
            let Some(pause) = pauses.next() else { return Ok(false) };
            std::thread::sleep(pause);
        }
        Ok(true)
    }

    /// [`get`](Self::get) for each key.
    fn multi_get(&self, keys: &[&str]) -> io::Result<Vec<Option<Vec<u8>>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// [`set`](Self::set) for each entry. A reader may see some before the rest.
    fn multi_set(&self, entries: &[(&str, &[u8])]) -> io::Result<()> {
        entries.iter().try_for_each(|(key, value)| self.set(key, value))
    }
}

fn not_a_counter(key: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{key:?} holds no counter, or it would overflow"))
}
