//! The sending half of a resumable stream. It makes records, and keeps each until the peer has acknowledged it.

use std::collections::VecDeque;

use super::record::{MAX_RECORD, RecordHeader};

/// Short writes share a chunk up to this size. A longer write has a chunk of its own.
const SHARED_CHUNK: usize = 64 << 10;
/// How many emptied chunks are kept, so that steady traffic allocates nothing.
const SPARE_CHUNKS: usize = 16;

pub(super) struct Sender {
    pub has_checksums: bool,
    /// With this many bytes unacknowledged, records ask for an acknowledgement.
    acknowledge_after: u64,
    /// Whole records, from the oldest that may be needed again up to `end`.
    chunks: VecDeque<Chunk>,
    spare: Vec<Vec<u8>>,
    /// Each of these is an offset. The record from `sealed` to `end` is still growing, and has a blank header.
    acknowledged: u64,
    transmitted: u64,
    sealed: u64,
    end: u64,
    /// The end of the last record that asked for an acknowledgement.
    asked_at: u64,
}

struct Chunk {
    offset: u64,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl Sender {
    pub fn new(has_checksums: bool, acknowledge_after: usize) -> Self {
        let (chunks, spare, acknowledged, transmitted, sealed, end, asked_at) = Default::default();
        let acknowledge_after = acknowledge_after as u64;
        Self {
            has_checksums,
            acknowledge_after,
            chunks,
            spare,
            acknowledged,
            transmitted,
            sealed,
            end,
            asked_at,
        }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn unacknowledged(&self) -> usize {
        (self.end - self.acknowledged) as usize
    }

    pub fn untransmitted(&self) -> usize {
        (self.end - self.transmitted) as usize
    }

    /// Appends the parts to one record. `received` is what a record that ends here may acknowledge.
    pub fn write(&mut self, parts: [&[u8]; 2], received: u64) {
        let len = parts[0].len() + parts[1].len();
        assert!(len <= MAX_RECORD, "a write of {len} bytes does not fit in a record");
        if self.chunks.back().is_none_or(|chunk| chunk.bytes.len() + len > SHARED_CHUNK) {
            self.seal(received);
            // A short write must not tie up a large buffer until it is acknowledged.
            let suits = |spare: &Vec<u8>| (spare.capacity() > 2 * SHARED_CHUNK) == (len > 2 * SHARED_CHUNK);
            let bytes =
                self.spare.iter().rposition(suits).map(|index| self.spare.remove(index)).unwrap_or_default();
            self.chunks.push_back(Chunk { offset: self.end, bytes });
        }
        let chunk = self.chunks.back_mut().expect("there is one with room");
        let header: &[u8] = if self.sealed == self.end { &[0; RecordHeader::SIZE] } else { &[] };
        chunk.bytes.reserve(header.len() + len);
        [header, parts[0], parts[1]].into_iter().for_each(|part| chunk.bytes.extend_from_slice(part));
        self.end = chunk.end();
    }

    /// Ends the growing record, if there is one, so that it can be transmitted.
    pub fn seal(&mut self, received: u64) {
        let Some(chunk) = self.chunks.back_mut().filter(|_| self.sealed < self.end) else { return };
        let record = &mut chunk.bytes[(self.sealed - chunk.offset) as usize..];
        let (header, payload) = record.split_at_mut(RecordHeader::SIZE);
        let (mut flags, mut payload_checksum) = (0, 0);
        if self.has_checksums {
            (flags, payload_checksum) = (RecordHeader::CHECKED, crc32fast::hash(payload));
        }
        if self.end - self.acknowledged >= self.acknowledge_after
            && self.end - self.asked_at >= self.acknowledge_after / 4
        {
            (flags, self.asked_at) = (flags | RecordHeader::WANTS_ACKNOWLEDGEMENT, self.end);
        }
        let (offset, len) = (std::mem::replace(&mut self.sealed, self.end), payload.len() as u32);
        let fields =
            RecordHeader { offset, acknowledged: received, len, flags, payload_checksum, checksum: 0 };
        header.copy_from_slice(&fields.encode());
    }

    /// The next bytes for the connection, which are empty if there are none. The last record must have been sealed.
    pub fn pending(&self) -> [&[u8]; 2] {
        let first = self.chunks.partition_point(|chunk| chunk.end() <= self.transmitted);
        [first, first + 1].map(|index| match self.chunks.get(index) {
            Some(chunk) => &chunk.bytes[self.transmitted.saturating_sub(chunk.offset) as usize..],
            None => &[],
        })
    }

    /// Notes that the connection has taken the front of [`Self::pending`].
    pub fn advance(&mut self, bytes: usize) {
        self.transmitted += bytes as u64;
    }

    /// Frees the records before an offset. One that lies beyond what was sent frees only what was sent.
    pub fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = offset.clamp(self.acknowledged, self.sealed);
        // A connection that is sending records again must not skip any, even if they have been acknowledged since.
        let needed_from = self.acknowledged.min(self.transmitted);
        while self.chunks.front().is_some_and(|chunk| chunk.end() <= needed_from) {
            let mut bytes = self.chunks.pop_front().expect("it has just been seen").bytes;
            bytes.clear();
            if self.spare.len() == SPARE_CHUNKS {
                self.spare.remove(0);
            }
            self.spare.push(bytes);
        }
    }

    /// Starts a new connection at the first record that has not been acknowledged.
    pub fn rewind(&mut self) {
        self.transmitted = self.acknowledged;
    }
}
