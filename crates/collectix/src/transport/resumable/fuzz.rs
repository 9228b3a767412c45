//! Sends a known stream over connections that are cut, damaged and replaced wherever the input says.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};

use super::receiver::Receiver;
use super::record::{MAX_RECORD, RecordHeader};
use super::sender::Sender;

/// The bytes that are on their way over a connection.
#[derive(Default)]
struct Wire(VecDeque<u8>);

impl Read for Wire {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match self.0.len().min(target.len()) {
            0 => Err(ErrorKind::WouldBlock.into()),
            len => self.0.read_exact(&mut target[..len]).map(|()| len),
        }
    }
}

/// Makes the records of a stream for a test that writes to the socket itself.
pub(crate) struct Encoder(Sender);

impl Encoder {
    pub fn new(has_checksums: bool) -> Self {
        Self(Sender::new(has_checksums, usize::MAX))
    }

    pub fn encode(&mut self, payload: &[u8]) -> Vec<u8> {
        self.0.write([payload, &[]], 0);
        self.0.seal(0);
        let record = self.0.pending().concat();
        self.0.advance(record.len());
        self.0.acknowledge(self.0.end());
        record
    }
}

struct Pair {
    sender: Sender,
    receiver: Receiver,
    wire: Wire,
    /// Everything that has been written, and how much of it has been read.
    written: Vec<u8>,
    read: usize,
    may_be_damaged: bool,
}

impl Pair {
    fn write(&mut self, len: usize) {
        let start = self.written.len();
        self.written.extend((start..start + len).map(|index| (index % 251) as u8));
        let (head, rest) = self.written[start..].split_at(len.min(44));
        self.sender.write([head, rest], 0);
    }

    fn transmit(&mut self, limit: usize) {
        self.sender.seal(0);
        let [bytes, _] = self.sender.pending();
        let len = bytes.len().min(limit);
        self.wire.0.extend(&bytes[..len]);
        self.sender.advance(len);
    }

    fn read(&mut self, room: usize, wanted: usize) {
        let mut target = vec![0; room];
        let (len, result) = self.receiver.read(&mut self.wire, &mut target, wanted.min(room));
        assert!(self.written[self.read..].starts_with(&target[..len]), "it yielded bytes that were not sent");
        assert!(result.is_err() || len >= wanted.min(room) || self.wire.0.is_empty(), "it stopped early");
        self.read += len;
        if result.is_err() {
            assert!(self.may_be_damaged, "it found damage where there is none");
            self.reconnect();
        }
    }

    fn reconnect(&mut self) {
        (self.wire, self.may_be_damaged) = Default::default();
        self.sender.rewind();
        self.receiver.restart();
    }
}

/// Whatever happens on the way, the receiver must yield exactly what was written, and in the end all of it.
pub fn resumption(input: &[u8]) {
    withstand_a_hostile_peer(input);
    let has_checksums = input.first().is_none_or(|byte| byte % 2 == 0);
    let (sender, receiver) = (Sender::new(has_checksums, 4096), Receiver::new(512));
    let mut pair =
        Pair { sender, receiver, wire: Wire::default(), written: Vec::new(), read: 0, may_be_damaged: false };
    for &[step, first, second] in input.as_chunks().0.iter().take(200) {
        let size = |byte: u8| [1, 7, 31, 32, 33, 100, 2048, 5000, 33_000, MAX_RECORD][usize::from(byte) % 10];
        match step % 12 {
            0 | 1 if pair.written.len() < 1 << 19 => pair.write(size(first)),
            0..=4 => pair.transmit(size(first)),
            5..=7 => pair.read(size(first), size(second)),
            8 => pair.sender.acknowledge(pair.receiver.received()),
            9 => pair.reconnect(),
            // One flip at a time, because a checksum is certain to find that.
            _ if has_checksums && !pair.may_be_damaged && !pair.wire.0.is_empty() => {
                let at = (usize::from(first) << 5 | usize::from(second) >> 3) % pair.wire.0.len();
                pair.wire.0[at] ^= 1 << (second % 8);
                pair.may_be_damaged = true;
            }
            _ => {}
        }
    }
    for _ in 0..1000 {
        if pair.read < pair.written.len() {
            pair.transmit(usize::MAX);
            pair.read(MAX_RECORD, MAX_RECORD);
        }
    }
    assert_eq!(pair.read, pair.written.len());
    pair.sender.acknowledge(pair.receiver.received());
    assert_eq!(pair.sender.unacknowledged(), 0);
}

/// Records with sound checksums and any other fields must cause no panic, on either half.
fn withstand_a_hostile_peer(input: &[u8]) {
    let (mut sender, mut receiver, mut wire) = (Sender::new(true, 64), Receiver::new(512), Wire::default());
    for &[offset, acknowledged, len, flags] in input.as_chunks().0 {
        let offset = receiver.received().wrapping_add_signed((offset as i8 / 2).into());
        let (acknowledged, len, flags) = (u64::from(acknowledged) << (flags / 4), len.into(), flags.into());
        wire.0.extend(
            RecordHeader { offset, acknowledged, len, flags, payload_checksum: 0, checksum: 0 }.encode(),
        );
        wire.0.extend(input.iter().take(len as usize));
        sender.write([input.get(..len as usize).unwrap_or(&[1]), &[]], receiver.received());
        if receiver.read(&mut wire, &mut [0; 50], 50).1.is_err() {
            wire.0.clear();
            receiver.restart();
            sender.rewind();
        }
        sender.acknowledge(receiver.acknowledged_by_peer);
        sender.seal(0);
        sender.advance(sender.pending()[0].len());
    }
}
