//! What the two ends tell each other. A notice is the 32-bit immediate value of an RDMA write.

use bytemuck::{Pod, Zeroable};
use collectix_core::frame::Corrupt;

use super::ring::SLOT_ALIGNMENT;

const POSITION_BITS: u32 = 29;
const POSITION_MASK: u32 = (1 << POSITION_BITS) - 1;

#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
#[repr(u32)]
pub(super) enum NoticeKind {
    /// To the receiver: the slots up to the position are in its ring, except for deferred payloads.
    Written,
    /// To the receiver: the deferred payload of the slot that ends at the position is in its ring.
    Pushed,
    /// To the receiver: that payload is where its grant asked.
    Placed,
    /// To the sender: the slot that starts at the position has a [`Grant`].
    Granted,
    /// To the sender: push every deferred payload.
    Pull,
    /// To the sender: the slots up to the position are free.
    Consumed,
    /// The same, and the receiver's calls have registered buffers, so deferring long payloads is worthwhile.
    ConsumedAndPlacing,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Notice {
    pub kind: NoticeKind,
    /// The low bits of a position, in units of the slots' alignment.
    position: u32,
}

impl Notice {
    pub fn new(kind: NoticeKind, position: u64) -> Self {
        Self { kind, position: (position / SLOT_ALIGNMENT as u64) as u32 & POSITION_MASK }
    }

    pub fn encode(self) -> u32 {
        (self.kind as u32) << POSITION_BITS | self.position
    }

    pub fn decode(immediate: u32) -> Result<Self, Corrupt> {
        let kind =
            NoticeKind::from_repr(immediate >> POSITION_BITS).ok_or(Corrupt("a notice of no known kind"))?;
        Ok(Self { kind, position: immediate & POSITION_MASK })
    }

    pub fn is_for_receiver(self) -> bool {
        matches!(self.kind, NoticeKind::Written | NoticeKind::Pushed | NoticeKind::Placed)
    }

    /// The whole position, which must lie between these two.
    pub fn position(self, first: u64, last: u64) -> Result<u64, Corrupt> {
        let distance = self.position.wrapping_sub(Self::new(self.kind, first).position) & POSITION_MASK;
        let position = first + u64::from(distance) * SLOT_ALIGNMENT as u64;
        if position <= last { Ok(position) } else { Err(Corrupt("a position outside the ring")) }
    }
}

/// Where the receiver wants the middle of a deferred payload. The bytes before and after it go to the ring.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(super) struct Grant {
    pub address: u64,
    pub key: u32,
    /// Where the middle starts in the payload.
    pub offset: u32,
    pub len: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_recovered_across_the_wrap_of_its_low_bits() {
        let wrap = 3 * ((SLOT_ALIGNMENT as u64) << POSITION_BITS);
        let notice = Notice::decode(Notice::new(NoticeKind::Placed, wrap + 640).encode()).unwrap();
        assert_eq!(
            (notice.kind, notice.position(wrap - 64, wrap + 640)),
            (NoticeKind::Placed, Ok(wrap + 640))
        );
        assert!(
            notice.position(wrap - 64, wrap).is_err() && notice.position(wrap + 704, wrap + 4096).is_err()
        );
        assert!(Notice::decode(u32::MAX).is_err());
    }
}
