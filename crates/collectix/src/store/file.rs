//! A store in one file: a header, and then a log of writes in the TCP store's encoding.
//!
//! Every call locks the file and first replays what others have logged. A record that a dying writer
//! left unfinished is ignored, and the next writer overwrites it.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;

use parking_lot::Mutex;

use super::table::Table;
use super::tcp::protocol::{self, Query};
use super::{Store, not_a_counter};
use crate::platform::files;

const FILE_HEADER: &[u8] = b"collectix store 1\n";

/// A store in a file that every process can open and lock, on one machine or on a shared file system.
///
/// The file only grows, and may be removed whenever nobody has it open. It is not in PyTorch's format.
///
/// ```no_run
/// use collectix::store::{FileStore, Store};
///
/// FileStore::open("/shared/job-7.store")?.set("step", b"100")?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct FileStore(Mutex<Log>);

struct Log {
    file: File,
    /// The result of replaying the file's first `replayed` bytes.
    table: Table,
    replayed: u64,
}

impl FileStore {
    /// Opens the file, or creates it for this user alone. One with other content is refused, untouched.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = files::private().read(true).write(true).create(true).open(path)?;
        let store = Self(Mutex::new(Log { file, table: Table::default(), replayed: 0 }));
        store.read(|_| ())?;
        Ok(store)
    }

    fn read<T>(&self, read: impl FnOnce(&Table) -> T) -> io::Result<T> {
        self.locked(File::lock_shared, |log| Ok(read(&log.table)))
    }

    fn write(&self, record: &Query) -> io::Result<()> {
        self.locked(File::lock, |log| log.record(record))
    }

    fn locked<T>(
        &self,
        lock: fn(&File) -> io::Result<()>,
        call: impl FnOnce(&mut Log) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut log = self.0.lock();
        lock(&log.file)?;
        let result = log.replay().and_then(|()| call(&mut log));
        files::unlock(&log.file)?;
        result
    }
}

impl Log {
    fn replay(&mut self) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.file.seek(SeekFrom::Start(self.replayed))?;
        if self.replayed == 0 {
            (&self.file).take(FILE_HEADER.len() as u64).read_to_end(&mut bytes)?;
            if !FILE_HEADER.starts_with(&bytes) {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "the file holds something other than a store",
                ));
            } else if bytes.len() < FILE_HEADER.len() {
                return Ok(());
            }
            self.replayed = std::mem::take(&mut bytes).len() as u64;
        }
        self.file.read_to_end(&mut bytes)?;
        let mut rest = &bytes[..];
        loop {
            let (record, length) = match Query::decode(rest) {
                Err(protocol::Error::Incomplete) => return Ok(()),
                decoded => decoded.map_err(|_| damaged())?,
            };
            match record {
                Query::Set { key, value } => self.table.set(key, value),
                Query::Append { key, value } => self.table.append(key, value),
                Query::Delete { key } => _ = self.table.delete(key),
                _ => return Err(damaged()),
            }
            rest = &rest[length..];
            self.replayed += length as u64;
        }
    }

    /// The table sees the record at the next replay, and so only if the record was written whole.
    fn record(&mut self, record: &Query) -> io::Result<()> {
        let header = if self.replayed == 0 { FILE_HEADER } else { &[] };
        let bytes = [header, &record.encode_or_refuse()?].concat();
        if self.file.stream_position()? > self.replayed {
            self.file.set_len(self.replayed)?;
            self.file.seek(SeekFrom::Start(self.replayed))?;
        }
        self.file.write_all(&bytes)
    }
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the store's file is damaged")
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStore").finish_non_exhaustive()
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write(&Query::Set { key: key.as_bytes(), value })
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.read(|table| table.find(key.as_bytes()).map(Vec::from))
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.locked(File::lock, |log| {
            let sum = log.table.sum(key.as_bytes(), delta).ok_or_else(|| not_a_counter(key))?;
            log.record(&Query::Set { key: key.as_bytes(), value: sum.to_string().as_bytes() })?;
            Ok(sum)
        })
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write(&Query::Append { key: key.as_bytes(), value })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        let key = key.as_bytes();
        self.locked(File::lock, |log| {
            if log.table.get(key) != expected {
                return Ok(log.table.find(key).unwrap_or(expected).to_vec());
            }
            log.record(&Query::Set { key, value: desired })?;
            Ok(desired.to_vec())
        })
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        self.read(|table| table.contains_all(keys))
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        self.locked(File::lock, |log| {
            let existed = log.table.contains(key.as_bytes());
            if existed {
                log.record(&Query::Delete { key: key.as_bytes() })?;
            }
            Ok(existed)
        })
    }

    fn num_keys(&self) -> io::Result<usize> {
        self.read(Table::len)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_writer_that_dies_at_any_byte_leaves_a_working_store() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store");
        FileStore::open(&path).unwrap().set("lost", b"a value longer than the next").unwrap();
        let whole = fs::read(&path).unwrap();
        for cut in 0..whole.len() {
            fs::write(&path, &whole[..cut]).unwrap();
            FileStore::open(&path).unwrap().set("kept", b"1").unwrap();
            let values = FileStore::open(&path).unwrap().multi_get(&["lost", "kept"]).unwrap();
            assert_eq!(values, [None, Some(b"1".to_vec())], "cut at {cut}");
        }
    }

    #[test]
    fn a_file_with_other_content_is_refused_and_untouched() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "weights").unwrap();
        assert_eq!(FileStore::open(&file).err().map(|error| error.kind()), Some(ErrorKind::InvalidData));
        assert_eq!(fs::read(&file).unwrap(), b"weights");
    }
}
