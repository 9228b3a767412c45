//! What the ordering connection says of each run of a striped stream's bytes.

use std::io;

use bytemuck::{Pod, Zeroable};

use crate::transport::resumable::record::damage;

/// Says where the stream's next `len` bytes are.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RunHeader {
    /// The number of a rail, or [`Self::INLINE`].
    pub rail: u32,
    pub len: u32,
    /// Covers the fields above. It is always there, because a damaged header would put bytes in the wrong order.
    checksum: u32,
}

impl RunHeader {
    pub const SIZE: usize = size_of::<Self>();
    /// The bytes follow the header, on the ordering connection.
    pub const INLINE: u32 = u32::MAX;

    pub fn encode(rail: u32, len: usize) -> [u8; Self::SIZE] {
        let len = len as u32;
        bytemuck::cast(Self { rail, len, checksum: checksum(rail, len) })
    }

    pub fn decode(bytes: &[u8; Self::SIZE]) -> io::Result<Self> {
        let this: Self = bytemuck::pod_read_unaligned(bytes);
        if this.checksum == checksum(this.rail, this.len) { Ok(this) } else { Err(damage()) }
    }
}

fn checksum(rail: u32, len: u32) -> u32 {
    crc32fast::hash(bytemuck::bytes_of(&[rail, len]))
}
