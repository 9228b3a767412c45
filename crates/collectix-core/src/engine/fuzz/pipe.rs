//! A link whose bytes arrive only when they are carried.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::frame::{Corrupt, Header};
use crate::link::{Arrival, Link};

pub(super) struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
    /// Counts the header too.
    pub arrived: usize,
    taken: usize,
}

impl Frame {
    pub fn new(header: Header, payload: Vec<u8>) -> Self {
        Self { header, payload, arrived: 0, taken: 0 }
    }

    fn outstanding(&self) -> usize {
        Header::SIZE + self.payload.len() - self.arrived
    }
}

/// One direction.
#[derive(Clone, Default)]
pub(super) struct Pipe(pub Rc<RefCell<VecDeque<Frame>>>);

impl Pipe {
    /// Lets up to `budget` bytes arrive, and returns whether any did.
    pub fn carry(&self, budget: usize) -> bool {
        let mut left = budget;
        for frame in self.0.borrow_mut().iter_mut() {
            let bytes = frame.outstanding().min(left);
            frame.arrived += bytes;
            left -= bytes;
        }
        left < budget
    }
}

#[derive(Clone, Default)]
pub(super) struct End {
    pub outgoing: Pipe,
    pub incoming: Pipe,
    pub capacity: usize,
    pub segment: usize,
    /// Whether bytes count as held until they arrive, like those that a socket has no room for.
    pub holds_back: bool,
    pub sent: usize,
    pub window: Vec<u8>,
}

impl Link for End {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        let queued: usize = self.outgoing.0.borrow().iter().map(|f| Header::SIZE + f.payload.len()).sum();
        (queued < self.capacity.min(64 * self.segment)).then_some(wanted.min(self.segment))
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        assert!(header.len as usize == payload.len() && payload.len() <= self.segment);
        self.sent += Header::SIZE + payload.len();
        self.outgoing.0.borrow_mut().push_back(Frame::new(*header, payload.to_vec()));
    }

    fn flush(&mut self) -> usize {
        let outstanding: usize = self.outgoing.0.borrow().iter().map(Frame::outstanding).sum();
        if self.holds_back { outstanding.min(self.sent) } else { 0 }
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        let frames = self.incoming.0.borrow();
        Ok(frames.front().filter(|frame| frame.arrived >= Header::SIZE).map(|frame| Arrival {
            header: Header { len: frame.payload.len() as u32, ..frame.header },
            remaining: frame.payload.len() - frame.taken,
        }))
    }

    fn payload(&mut self) -> &[u8] {
        let frames = self.incoming.0.borrow();
        self.window.clear();
        self.window.extend_from_slice(&frames[0].payload[frames[0].taken..frames[0].arrived - Header::SIZE]);
        &self.window
    }

    fn consume(&mut self, bytes: usize) {
        let mut frames = self.incoming.0.borrow_mut();
        frames[0].taken += bytes;
        assert!(Header::SIZE + frames[0].taken <= frames[0].arrived, "only what has arrived is consumed");
        if frames[0].taken == frames[0].payload.len() {
            frames.pop_front();
        }
    }

    fn is_settled(&mut self) -> bool {
        self.incoming.0.borrow().iter().all(|frame| frame.outstanding() == 0)
    }
}
