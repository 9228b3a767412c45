//! The session of two processes: their control stream, and their data stream if their link needs one.
//!
//! Any thread writes to the control stream directly, so the news of a fault has reached the kernel before the program
//! hears of the fault and can exit. [`session_task`](super::session_task) does the reading.

use std::sync::Arc;

use collectix_core::control::ControlMessage;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::ControlChannel;
use super::directory::Directory;
use super::resumable::{MAX_RECORD, Position, RailId, ResumableStream};
use crate::codec;

/// What travels on a control stream.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    Message(ControlMessage),
    Doorbell,
    Directory(Arc<Directory>),
    /// How far the sender's end of the data stream has got. Like any packet, it acknowledges the control stream too.
    Report {
        sent: u64,
        received: u64,
        wants_answer: bool,
    },
    /// The sender is about to end, and could then send nothing again. It asks the receiver to read the data stream up
    /// to `sent` now. A goodbye says that the sender is ending in good order.
    Closing {
        sent: u64,
        is_goodbye: bool,
    },
    /// The answer to `Closing`, once everything has arrived.
    Drained {
        is_goodbye: bool,
    },
    /// The sender has dialled this rail, and has its end of it.
    RailOpen(RailId),
}

pub(crate) struct Session {
    pub control: ResumableStream,
    pub data: Option<Arc<ResumableStream>>,
    /// Something has been sent that must not be lost in silence.
    pub needs_check: Notify,
}

impl Session {
    pub fn new(data: Option<ResumableStream>) -> Arc<Self> {
        Arc::new(Self {
            control: ResumableStream::for_control(),
            data: data.map(Arc::new),
            needs_check: Notify::new(),
        })
    }

    pub fn send_packet(&self, packet: &Packet) {
        let mut control = self.control.lock();
        // A peer this far behind is not reading, and its own deadlines will tell it so.
        if control.unacknowledged() < 2 * codec::LIMIT {
            codec::encode(packet).chunks(MAX_RECORD).for_each(|piece| control.write([piece, &[]]));
        }
        control.flush_to_the_end();
        // A rank that misses a doorbell probes this one, and a report is part of a check.
        if !matches!(packet, Packet::Doorbell | Packet::Report { .. }) {
            self.needs_check.notify_one();
        }
    }

    pub fn send_report(&self, wants_answer: bool) {
        let Position { sent, received, .. } = self.data_position();
        self.send_packet(&Packet::Report { sent, received, wants_answer });
    }

    pub fn send_closing(&self, is_goodbye: bool) {
        self.data.iter().for_each(|data| data.lock().flush_to_the_end());
        self.send_packet(&Packet::Closing { sent: self.data_position().sent, is_goodbye });
    }

    pub fn data_position(&self) -> Position {
        self.data.as_ref().map(|data| data.lock().position()).unwrap_or_default()
    }
}

impl ControlChannel for Session {
    fn send(&self, message: ControlMessage) {
        self.send_packet(&Packet::Message(message));
    }

    fn ring_doorbell(&self) {
        self.send_packet(&Packet::Doorbell);
    }

    fn say_goodbye(&self) {
        self.send_closing(true);
    }
}
