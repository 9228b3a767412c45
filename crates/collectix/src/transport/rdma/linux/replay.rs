//! Moves one direction of a link from a broken queue pair to the data stream, and loses nothing.
//!
//! The sender cannot tell which of its writes arrived. So it sends the positions of all its unconsumed slots, and then
//! their bytes, which the receiver puts into its ring. A slot that had arrived is overwritten with what it already holds.
//! Whatever follows on the stream belongs to the TCP link.

use std::ops::Range;

use collectix_core::critical;
use collectix_core::frame::Corrupt;

use super::receiver::Receiver;
use super::sender::Sender;
use crate::transport::resumable::ResumableStream;

const PIECE: usize = 64 << 10;

pub(super) fn write(sender: &Sender, stream: &ResumableStream) {
    let ((positions, ring), mut stream) = (sender.unconsumed(), stream.lock());
    stream.write([&positions.start.to_le_bytes(), &positions.end.to_le_bytes()]);
    for span in ring.layout.spans(positions) {
        critical::charge(span.len());
        ring.bytes(span).chunks(PIECE).for_each(|piece| stream.write([piece, &[]]));
    }
    stream.flush_to_the_end();
}

/// How much of the peer's replay has been read.
#[derive(Default)]
pub(super) struct Replay {
    positions: [u64; 2],
    positions_read: usize,
    /// What is still to come of the ring, once the positions are known.
    missing: Option<[Range<usize>; 2]>,
}

impl Replay {
    /// Reads what has arrived, and returns whether the replay is complete.
    pub fn read(&mut self, stream: &ResumableStream, receiver: &mut Receiver) -> Result<bool, Corrupt> {
        let mut stream = stream.lock();
        if self.missing.is_none() {
            let rest = &mut bytemuck::bytes_of_mut(&mut self.positions)[self.positions_read..];
            self.positions_read += stream.read(rest, rest.len());
            if self.positions_read < size_of_val(&self.positions) {
                return Ok(false);
            }
            let positions = self.positions[0]..self.positions[1];
            if !receiver.fits_replay(&positions) {
                return Err(Corrupt("a replay that does not fit the ring"));
            }
            self.missing = Some(receiver.ring.layout.spans(positions));
        }
        for span in self.missing.iter_mut().flatten().filter(|span| span.start < span.end) {
            let len = stream.read(receiver.ring.bytes_mut(span.clone()), span.len());
            critical::charge(len);
            span.start += len;
            if span.start < span.end {
                return Ok(false);
            }
        }
        drop(stream);
        receiver.handle_replay(self.positions[1]);
        Ok(true)
    }
}
