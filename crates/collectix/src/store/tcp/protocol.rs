//! The bytes of queries and replies. No I/O, and no allocation by a length that is only claimed.
//!
//! A connection opens with [`GREETING`]. A query is then one byte for its verb and its fields, with
//! no outer length. Strings and lists start with a 64-bit count. PyTorch writes integers in the
//! host's byte order, taken here to be little-endian. A reply has no tag, so only the query tells
//! how to read it, and there is no reply for an error: the server hangs up.

use std::io;

/// The verb that validates a client, and its magic number.
pub(super) const GREETING: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
/// What PyTorch answers to a ping from a host that is not on its allow list.
pub(super) const NOT_ALLOWED: u32 = 0xC10D_0BAD;

/// The reply to a check or a wait whose keys all exist, and to a barrier that is complete.
pub(super) const PRESENT: u8 = 0;
/// The reply to a check that misses a key.
pub(super) const ABSENT: u8 = 1;
/// The reply to every cancellation, even one that comes after its wait was answered.
pub(super) const CANCELLED: u8 = 1;

// The first three limits are those of PyTorch's server.
pub(super) const MAX_KEY_BYTES: usize = 8 << 10;
pub(super) const MAX_VALUE_BYTES: usize = 8 << 20;
pub(super) const MAX_KEYS: usize = 128 << 10;
/// Bounds a whole query or reply, and so what one connection can make its peer buffer.
pub(super) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The variants are in the order of PyTorch's verbs, and [`Verb`] has their numbers.
#[derive(Debug, PartialEq, strum::EnumDiscriminants)]
#[strum_discriminants(name(Verb), derive(strum::FromRepr))]
#[repr(u8)]
pub(in crate::store) enum Query<'a> {
    Set { key: &'a [u8], value: &'a [u8] } = 1,
    CompareSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    Get { key: &'a [u8] },
    Add { key: &'a [u8], delta: i64 },
    Check { keys: Vec<&'a [u8]> },
    Wait { keys: Vec<&'a [u8]> },
    CountKeys,
    Delete { key: &'a [u8] },
    Append { key: &'a [u8], value: &'a [u8] },
    MultiGet { keys: Vec<&'a [u8]> },
    MultiSet { entries: Vec<(&'a [u8], &'a [u8])> },
    CancelWait,
    Ping { nonce: u32 },
    QueuePush { key: &'a [u8], value: &'a [u8] },
    QueuePop { key: &'a [u8] },
    QueueLen { key: &'a [u8] },
    ListKeys,
    Barrier { key: &'a [u8], size: i64 },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(in crate::store) enum Error {
    /// The only error that more bytes can cure.
    #[error("the query is incomplete")]
    Incomplete,
    #[error("the store has no verb {0}")]
    UnknownVerb(u8),
    #[error("{count} {what} exceed the store's limit of {limit}")]
    TooLarge { what: &'static str, count: u64, limit: usize },
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

impl<'a> Query<'a> {
    /// Reads the query at the start of `bytes`, and says how long it was.
    pub(in crate::store) fn decode(bytes: &'a [u8]) -> Result<(Self, usize), Error> {
        let mut input = Reader { bytes, position: 0 };
        let [verb] = input.array()?;
        let query = match Verb::from_repr(verb).ok_or(Error::UnknownVerb(verb))? {
            Verb::Set => Self::Set { key: input.key()?, value: input.value()? },
            Verb::CompareSet => {
                Self::CompareSet { key: input.key()?, expected: input.value()?, desired: input.value()? }
            }
            Verb::Get => Self::Get { key: input.key()? },
            Verb::Add => Self::Add { key: input.key()?, delta: i64::from_le_bytes(input.array()?) },
            Verb::Check => Self::Check { keys: input.list(Reader::key)? },
            Verb::Wait => Self::Wait { keys: input.list(Reader::key)? },
            Verb::CountKeys => Self::CountKeys,
            Verb::Delete => Self::Delete { key: input.key()? },
            Verb::Append => Self::Append { key: input.key()?, value: input.value()? },
            Verb::MultiGet => Self::MultiGet { keys: input.list(Reader::key)? },
            Verb::MultiSet => Self::MultiSet { entries: input.list(Reader::entry)? },
            Verb::CancelWait => Self::CancelWait,
            Verb::Ping => Self::Ping { nonce: u32::from_le_bytes(input.array()?) },
            Verb::QueuePush => Self::QueuePush { key: input.key()?, value: input.value()? },
            Verb::QueuePop => Self::QueuePop { key: input.key()? },
            Verb::QueueLen => Self::QueueLen { key: input.key()? },
            Verb::ListKeys => Self::ListKeys,
            Verb::Barrier => Self::Barrier { key: input.key()?, size: i64::from_le_bytes(input.array()?) },
        };
        Ok((query, input.position))
    }

    pub(super) fn may_grow_the_table(&self) -> bool {
        use Verb::*;
        [Set, MultiSet, CompareSet, Append, Add, Wait, QueuePush, Barrier].contains(&self.into())
    }

    /// [`encode`](Self::encode), for a query that the store's user made.
    pub(in crate::store) fn encode_or_refuse(&self) -> io::Result<Vec<u8>> {
        self.encode().map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }

    /// Fails for a query that a server would hang up on.
    pub(super) fn encode(&self) -> Result<Vec<u8>, Error> {
        use Query::*;
        let out = Writer(vec![Verb::from(self) as u8]);
        let Writer(bytes) = match self {
            CountKeys | CancelWait | ListKeys => out,
            Get { key } | Delete { key } | QueuePop { key } | QueueLen { key } => out.string(key),
            Set { key, value } | Append { key, value } | QueuePush { key, value } => {
                out.string(key).string(value)
            }
            CompareSet { key, expected, desired } => out.string(key).string(expected).string(desired),
            Add { key, delta: number } | Barrier { key, size: number } => {
                out.string(key).raw(&number.to_le_bytes())
            }
            Check { keys } | Wait { keys } | MultiGet { keys } => out.keys(keys),
            MultiSet { entries } => out.entries(entries),
            Ping { nonce } => out.raw(&nonce.to_le_bytes()),
        };
        // The decoder is the one place that applies the limits.
        Query::decode(&bytes)?;
        Ok(bytes)
    }
}

/// The reply that carries `values`. It has no count, since the client knows how many it asked for.
pub(super) fn encode_values<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<u8>, Error> {
    let mut reply = Writer(Vec::new());
    for value in values {
        reply_length((reply.0.len() + size_of::<u64>() + value.len()) as u64)?;
        reply = reply.string(value);
    }
    Ok(reply.0)
}

/// Checks the length of a reply. Appends can grow a value beyond what one query may carry.
pub(super) fn reply_length(length: u64) -> Result<usize, Error> {
    within(length, MAX_MESSAGE_BYTES, "bytes of reply")
}

fn within(count: u64, limit: usize, what: &'static str) -> Result<usize, Error> {
    if count <= limit as u64 { Ok(count as usize) } else { Err(Error::TooLarge { what, count, limit }) }
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        let end = within((self.position + length) as u64, MAX_MESSAGE_BYTES, "bytes of query")?;
        let taken = self.bytes.get(self.position..end).ok_or(Error::Incomplete)?;
        self.position = end;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.take(N)?.first_chunk().copied().ok_or(Error::Incomplete)
    }

    fn count(&mut self, limit: usize, what: &'static str) -> Result<usize, Error> {
        within(u64::from_le_bytes(self.array()?), limit, what)
    }

    fn key(&mut self) -> Result<&'a [u8], Error> {
        let length = self.count(MAX_KEY_BYTES, "bytes of key")?;
        self.take(length)
    }

    fn value(&mut self) -> Result<&'a [u8], Error> {
        let length = self.count(MAX_VALUE_BYTES, "bytes of value")?;
        self.take(length)
    }

    fn entry(&mut self) -> Result<(&'a [u8], &'a [u8]), Error> {
        Ok((self.key()?, self.value()?))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        (0..self.count(MAX_KEYS, "keys")?).map(|_| item(self)).collect()
    }
}

struct Writer(Vec<u8>);

impl Writer {
    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn count(self, count: usize) -> Self {
        self.raw(&(count as u64).to_le_bytes())
    }

    fn string(self, bytes: &[u8]) -> Self {
        self.count(bytes.len()).raw(bytes)
    }

    fn keys(self, keys: &[&[u8]]) -> Self {
        keys.iter().fold(self.count(keys.len()), |out, key| out.string(key))
    }

    fn entries(self, entries: &[(&[u8], &[u8])]) -> Self {
        entries.iter().fold(self.count(entries.len()), |out, (key, value)| out.string(key).string(value))
    }
}
