//! Several TCP connections that act as one, under a resumable stream.
//!
//! The *ordering connection* carries a [`RunHeader`] for each run of the stream's bytes. A short run follows its
//! header there. A long one travels on a *rail*, which is any of the other connections. So the receiver always
//! knows which socket to read next, and needs no buffer to put the runs in order.
//!
//! Invariants:
//!
//! - A rail is named in a header only once the peer has it. No number is given to two rails.
//! - A failure of any socket is a failure of the whole. The stream then resumes on a new ordering connection, which
//!   starts with no rails.

mod balancer;
mod run_header;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use metrics::Counter;

use self::balancer::Load;
use self::run_header::RunHeader;
use super::record::damage;
use super::sender::Sender;
use super::socket::Socket;
use super::{RailId, is_transient};

/// Fewer bytes than this follow their header, and so take one system call at each end.
const LEAST_STRIPED: usize = 16 << 10;
/// The ordering connection takes no more while it holds this many bytes.
const ORDERING_BACKLOG: usize = 64 << 10;
const READ_AHEAD: usize = 4 << 10;
/// The kernel is asked about the rails at most this often.
const READING_INTERVAL: Duration = Duration::from_micros(200);
/// A rail whose handshake ends too late for its dialler stays unused until the whole is replaced. This bounds those.
const MOST_RAILS: usize = 256;

pub(super) struct Striped {
    /// Tells this whole from the stream's earlier ones.
    pub id: u64,
    ordering: Socket,
    rails: Vec<Rail>,
    /// One for each rail.
    loads: Vec<Load>,
    last_reading: Instant,
    inbound: Inbound,
}

struct Rail {
    number: u32,
    socket: Socket,
    sent: Counter,
}

#[derive(Default)]
struct Inbound {
    /// The bytes from the ordering connection that have not been looked at lie at `start..end`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Counts the bytes that have been put into the buffer.
    buffered: u64,
    /// What is left of the current run, and the index of its rail if it has one.
    left: usize,
    rail: Option<usize>,
    /// An error that was met after some bytes had been read. The next read returns it.
    error: Option<io::Error>,
}

impl Striped {
    pub fn new(id: u64, ordering: Socket) -> Self {
        let inbound = Inbound { buffer: vec![0; READ_AHEAD], ..Inbound::default() };
        Self { id, ordering, rails: Vec::new(), loads: Vec::new(), last_reading: Instant::now(), inbound }
    }

    /// Nothing is sent on the rail until it has been [opened](Self::open_rail). `sent` then counts its bytes.
    pub fn add_rail(&mut self, RailId { number, .. }: RailId, socket: Socket, sent: Counter) {
        if self.rails.len() < MOST_RAILS && self.index_of(number).is_none() {
            self.loads.push(Load::new(&self.loads, false, Instant::now()));
            self.rails.push(Rail { number, socket, sent });
        }
    }

    /// Notes that the peer has its end of a rail.
    pub fn open_rail(&mut self, RailId { number, .. }: RailId) {
        self.index_of(number).into_iter().for_each(|index| self.loads[index].is_open = true);
    }

    /// A future that ends when there may be room, or when `missing` more bytes may have arrived.
    pub fn ready(&mut self, for_room: bool, missing: usize) -> BoxFuture<'static, ()> {
        if for_room {
            let full = self.rails.iter_mut().zip(&self.loads).filter(|(_, load)| load.is_full);
            let mut waits = Vec::from_iter(full.map(|(rail, _)| rail.socket.ready(true, 0)));
            if waits.is_empty() || self.ordering.backlog() > 0 {
                waits.push(self.ordering.ready(true, 0));
            }
            return future::select_all(waits).map(drop).boxed();
        }
        match self.inbound {
            Inbound { error: Some(_), .. } => future::ready(()).boxed(),
            Inbound { left: left @ 1.., rail: Some(index), .. } => {
                self.rails[index].socket.ready(false, missing.min(left))
            }
            Inbound { left, .. } => self.ordering.ready(false, missing.min(left)),
        }
    }

    /// Changes whenever the ordering connection is read, and with it perhaps the socket to wait for.
    pub fn ordering_bytes_read(&self) -> u64 {
        self.inbound.buffered
    }

    fn index_of(&self, number: u32) -> Option<usize> {
        self.rails.iter().position(|rail| rail.number == number)
    }
}

/// # Sending
impl Striped {
    /// Gives the kernel all that the sender has. It is an error of kind `WouldBlock` if some is left.
    pub fn transmit(&mut self, sender: &mut Sender) -> io::Result<()> {
        for (rail, load) in self.rails.iter_mut().zip(&mut self.loads) {
            load.is_full = if_not_blocked(rail.socket.flush())?.is_none();
        }
        while sender.untransmitted() > 0 {
            if self.ordering.backlog() >= ORDERING_BACKLOG {
                self.ordering.flush()?;
            }
            let [bytes, _] = sender.pending();
            let is_striped = bytes.len() >= LEAST_STRIPED && self.loads.iter().any(|load| load.is_open);
            match if is_striped { self.write_to_rails(bytes)? } else { Some(self.write_inline(bytes)) } {
                Some(taken) => sender.advance(taken),
                None => break,
            }
        }
        self.ordering.flush()?;
        let is_done = sender.untransmitted() == 0 && self.rails.iter().all(|rail| rail.socket.backlog() == 0);
        if is_done { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    fn write_inline(&mut self, bytes: &[u8]) -> usize {
        self.ordering.append(&RunHeader::encode(RunHeader::INLINE, bytes.len()));
        self.ordering.append(bytes);
        bytes.len()
    }

    /// Returns how much of the front of `bytes` the rails have taken, or nothing if a full rail must be waited for.
    fn write_to_rails(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        let now = Instant::now();
        let elapsed = now - self.last_reading;
        if elapsed >= READING_INTERVAL {
            self.last_reading = now;
            let rails = self.rails.iter().zip(&mut self.loads);
            rails.for_each(|(rail, load)| load.take_reading(rail.socket.send_progress(), elapsed));
        }
        balancer::divide(&mut self.loads, bytes.len(), now);
        let mut taken = None;
        for (rail, load) in self.rails.iter_mut().zip(&mut self.loads).filter(|(_, load)| load.share > 0) {
            let taken = taken.get_or_insert(0);
            let len = if_not_blocked(rail.socket.write([&bytes[*taken..][..load.share], &[]]))?.unwrap_or(0);
            load.is_full = if_not_blocked(rail.socket.flush())?.is_none() || len < load.share;
            if len > 0 {
                self.ordering.append(&RunHeader::encode(rail.number, len));
                load.note_written(len, now);
                rail.sent.increment(len as u64);
                *taken += len;
            }
        }
        Ok(taken)
    }
}

/// # Receiving
impl Striped {
    /// Ends with an error of kind `WouldBlock` once the socket that has the next bytes has run dry.
    fn fill(&mut self, target: &mut [u8], filled: &mut usize) -> io::Result<()> {
        let mut has_ordering_run_dry = false;
        while *filled < target.len() {
            if self.inbound.left == 0 {
                self.begin_run(&mut has_ordering_run_dry)?;
                continue;
            }
            let Inbound { buffer, start, end, left, rail, .. } = &mut self.inbound;
            let room = (target.len() - *filled).min(*left);
            let room = &mut target[*filled..][..room];
            let (len, has_run_dry) = match *rail {
                None if start < end => {
                    let len = (&buffer[*start..*end]).read(room)?;
                    *start += len;
                    (len, false)
                }
                None if has_ordering_run_dry => (0, true),
                None => read_some(&mut self.ordering, room)?,
                Some(index) => read_some(&mut self.rails[index].socket, room)?,
            };
            (*left, *filled) = (*left - len, *filled + len);
            if has_run_dry {
                return Err(ErrorKind::WouldBlock.into());
            }
        }
        Ok(())
    }

    fn begin_run(&mut self, has_run_dry: &mut bool) -> io::Result<()> {
        let Inbound { buffer, start, end, buffered, .. } = &mut self.inbound;
        let header = loop {
            if let Some(bytes) = buffer[*start..*end].first_chunk() {
                break RunHeader::decode(bytes)?;
            }
            if *has_run_dry {
                return Err(ErrorKind::WouldBlock.into());
            }
            buffer.copy_within(*start..*end, 0);
            (*start, *end) = (0, *end - *start);
            let len;
            (len, *has_run_dry) = read_some(&mut self.ordering, &mut buffer[*end..])?;
            (*end, *buffered) = (*end + len, *buffered + len as u64);
        };
        *start += RunHeader::SIZE;
        self.inbound.rail = match header.rail {
            RunHeader::INLINE => None,
            number => Some(self.index_of(number).ok_or_else(damage)?),
        };
        self.inbound.left = header.len as usize;
        Ok(())
    }
}

/// As a socket does, this returns less than `target` holds only if nothing more has arrived.
impl Read for Striped {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        match self.inbound.error.take().map_or_else(|| self.fill(target, &mut filled), Err) {
            Err(error) if filled == 0 => return Err(error),
            Err(error) if !is_transient(&error) => self.inbound.error = Some(error),
            _ => {}
        }
        Ok(filled)
    }
}

/// Returns how many bytes were read, and whether the socket has run dry. Its end is an error.
fn read_some(socket: &mut Socket, target: &mut [u8]) -> io::Result<(usize, bool)> {
    match socket.read(target)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        len => Ok((len, len < target.len())),
    }
}

fn if_not_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_transient(&error) => Ok(None),
        result => result.map(Some),
    }
}
