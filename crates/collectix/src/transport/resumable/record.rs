//! The unit in which a resumable stream is checked, acknowledged and sent again: a header, and then a payload.

use std::io;

use bytemuck::{Pod, Zeroable};

/// The longest payload. A receiver buffers this much to check a record.
pub(crate) const MAX_RECORD: usize = 260 << 10;

/// Offsets count the bytes of headers and payloads since the stream began, over all of its connections.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RecordHeader {
    /// Where this record begins.
    pub offset: u64,
    /// Where the sender had got to in the other direction. It needs no record before that again.
    pub acknowledged: u64,
    pub len: u32,
    pub flags: u32,
    pub payload_checksum: u32,
    /// Covers the fields above. It is always there, because a damaged length would stall the stream.
    pub checksum: u32,
}

impl RecordHeader {
    pub const SIZE: usize = size_of::<Self>();
    /// `payload_checksum` is set.
    pub const CHECKED: u32 = 1;
    /// The sender holds many unacknowledged bytes, and wants an acknowledgement as soon as this record has been read.
    pub const WANTS_ACKNOWLEDGEMENT: u32 = 2;

    pub fn encode(mut self) -> [u8; Self::SIZE] {
        self.checksum = self.compute_checksum();
        bytemuck::cast(self)
    }

    pub fn decode(bytes: &[u8; Self::SIZE]) -> io::Result<Self> {
        let header: Self = bytemuck::pod_read_unaligned(bytes);
        let is_sound = header.checksum == header.compute_checksum() && header.len as usize <= MAX_RECORD;
        if is_sound { Ok(header) } else { Err(damage()) }
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn compute_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, checksum)])
    }
}

/// The error for bytes that are not what was sent. TLS reports them with the same kind.
pub(super) fn damage() -> io::Error {
    io::ErrorKind::InvalidData.into()
}
