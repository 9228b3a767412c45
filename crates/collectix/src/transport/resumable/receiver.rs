//! The receiving half of a resumable stream. It checks records, and drops the bytes that it has yielded before.

use std::io::{self, ErrorKind, IoSliceMut, Read};

use super::record::{RecordHeader, damage};

/// From this size on, a payload that needs no check is read straight into the reader's memory.
const DIRECT: usize = 2 << 10;
/// How much is read beyond a long payload. That takes in the next record's header, and a frame's.
const LOOKAHEAD: usize = 128;

pub(super) struct Receiver {
    /// How much is read at once while no long payload is expected.
    read_size: usize,
    /// The bytes from the connection that have not been looked at lie at `start..end`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The record that the connection is in.
    record: Option<Record>,
    /// The offset of the first record that has not been yielded in full, and how much of its payload has been.
    received: u64,
    yielded: usize,
    /// Counts the bytes from all connections, needed or not.
    pub bytes_read: u64,
    /// The highest acknowledgement that any record has carried.
    pub acknowledged_by_peer: u64,
    /// A record has asked for an acknowledgement since this was last cleared.
    pub owes_acknowledgement: bool,
}

struct Record {
    header: RecordHeader,
    /// How much of the payload lies ahead, and how much of that has been yielded from an earlier connection.
    left: usize,
    to_skip: usize,
    /// Nothing of the payload may be yielded until all of it has arrived and matches its checksum.
    needs_check: bool,
}

impl Receiver {
    pub fn new(read_size: usize) -> Self {
        let (buffer, start, end, record, received, yielded) = Default::default();
        let (bytes_read, acknowledged_by_peer, owes_acknowledgement) = Default::default();
        Self {
            read_size,
            buffer,
            start,
            end,
            record,
            received,
            yielded,
            bytes_read,
            acknowledged_by_peer,
            owes_acknowledgement,
        }
    }

    /// The offset up to which the peer need not send anything again.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How many more bytes the current record needs from the connection.
    pub fn missing(&self) -> usize {
        self.record.as_ref().map_or(0, |record| record.left).saturating_sub(self.end - self.start)
    }

    /// Forgets what the last connection left unfinished. The next one starts at a record's header.
    pub fn restart(&mut self) {
        (self.start, self.end, self.record) = (0, 0, None);
    }

    /// Yields payload into `target` until it has `wanted` bytes or `source` has run dry. Returns how many bytes it has
    /// yielded, and the error that stopped it, if one did.
    ///
    /// `source` must return less than its first buffer holds only if it has nothing more for now.
    pub fn read(
        &mut self,
        source: &mut impl Read,
        target: &mut [u8],
        wanted: usize,
    ) -> (usize, io::Result<()>) {
        let (mut filled, mut has_run_dry) = (0, false);
        let mut run = || loop {
            self.yield_buffered(target, &mut filled)?;
            if filled >= wanted || has_run_dry {
                return Ok(());
            }
            has_run_dry = match self.direct_len(target.len() - filled) {
                Some(len) => self.read_directly(source, &mut target[filled..][..len], &mut filled)?,
                None => self.read_into_buffer(source)?,
            };
        };
        let result = run();
        (filled, result)
    }

    fn yield_buffered(&mut self, target: &mut [u8], filled: &mut usize) -> io::Result<()> {
        loop {
            let held = &self.buffer[self.start..self.end];
            let Some(record) = &mut self.record else {
                let Some(bytes) = held.first_chunk() else { return Ok(()) };
                self.begin_record(RecordHeader::decode(bytes)?)?;
                continue;
            };
            if record.needs_check {
                let Some(payload) = held.get(..record.left) else { return Ok(()) };
                if crc32fast::hash(payload) != record.header.payload_checksum {
                    return Err(damage());
                }
                record.needs_check = false;
            }
            let skipped = record.to_skip.min(held.len());
            (record.to_skip, record.left) = (record.to_skip - skipped, record.left - skipped);
            let len = record.left.min(held.len() - skipped).min(target.len() - *filled);
            target[*filled..][..len].copy_from_slice(&held[skipped..][..len]);
            (self.start, *filled) = (self.start + skipped + len, *filled + len);
            if !self.count_yielded(len) {
                return Ok(());
            }
        }
    }

    fn begin_record(&mut self, header: RecordHeader) -> io::Result<()> {
        let (left, is_repeat) = (header.len as usize, header.offset < self.received);
        // A gap means that something between the ranks has dropped whole records.
        if header.offset > self.received || !is_repeat && left < self.yielded {
            return Err(damage());
        }
        let to_skip = if is_repeat { left } else { self.yielded };
        let needs_check = header.has(RecordHeader::CHECKED) && !is_repeat;
        self.record = Some(Record { header, left, to_skip, needs_check });
        self.start += RecordHeader::SIZE;
        self.acknowledged_by_peer = self.acknowledged_by_peer.max(header.acknowledged);
        Ok(())
    }

    /// Returns whether the record has ended.
    fn count_yielded(&mut self, len: usize) -> bool {
        self.yielded += len;
        let has_ended = |record: &mut Record| {
            record.left -= len;
            record.left == 0
        };
        let Some(Record { header, .. }) = self.record.take_if(has_ended) else { return false };
        if header.offset == self.received {
            (self.received, self.yielded) =
                (header.offset + (RecordHeader::SIZE as u64 + u64::from(header.len)), 0);
        }
        self.owes_acknowledgement |= header.has(RecordHeader::WANTS_ACKNOWLEDGEMENT);
        true
    }

    /// How much to read straight into the reader's memory, if anything.
    fn direct_len(&self, room: usize) -> Option<usize> {
        let record = self.record.as_ref().filter(|record| !record.needs_check && record.to_skip == 0)?;
        Some(record.left.min(room)).filter(|&len| len >= DIRECT)
    }

    /// The buffer is empty here. Returns whether the source has run dry.
    fn read_directly(
        &mut self,
        source: &mut impl Read,
        target: &mut [u8],
        filled: &mut usize,
    ) -> io::Result<bool> {
        let room = target.len();
        let mut buffers = [target, &mut self.buffer[..LOOKAHEAD]].map(IoSliceMut::new);
        let len = bytes_read(source.read_vectored(&mut buffers))?;
        (self.start, self.end, self.bytes_read) = (0, len.saturating_sub(room), self.bytes_read + len as u64);
        *filled += len.min(room);
        self.count_yielded(len.min(room));
        Ok(len < room)
    }

    /// Returns whether the source has run dry.
    fn read_into_buffer(&mut self, source: &mut impl Read) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let unchecked =
            self.record.as_ref().filter(|record| record.needs_check).map_or(0, |record| record.left);
        let limit = self.read_size.max(unchecked + LOOKAHEAD);
        if self.buffer.len() < limit {
            self.buffer.resize(limit, 0);
        }
        let len = bytes_read(source.read(&mut self.buffer[self.end..limit]))?;
        (self.end, self.bytes_read) = (self.end + len, self.bytes_read + len as u64);
        Ok(self.end < limit)
    }
}

/// Makes the end of the connection an error, and a read that would block an empty one.
fn bytes_read(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if super::is_transient(&error) => Ok(0),
        result => result,
    }
}
