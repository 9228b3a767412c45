//! Frames over a resumable stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix_core::dtype::GRAIN;
use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::{Arrival, copy_units};
use collectix_core::network::LONGEST_FRAME;

use crate::telemetry::LinkMeters;
use crate::transport::resumable::{MAX_RECORD, ResumableStream, WINDOW};
use crate::transport::{Link, Wake};

/// A shorter payload waits for the next flush, and headers are read this far ahead.
const SMALL: usize = 16 << 10;
/// Short frames are gathered into one write up to this size.
const GATHERED: usize = 62 << 10;
/// A peer that has gone may leave its socket open. After so long with nothing from it, no more is expected.
const LINGER: Duration = Duration::from_secs(5);

const _: () = assert!(Header::SIZE + LONGEST_FRAME <= MAX_RECORD);

pub(crate) struct TcpLink {
    stream: Arc<ResumableStream>,
    meters: LinkMeters,
    /// Received bytes lie at `start..end`.
    inbox: Vec<u8>,
    start: usize,
    end: usize,
    head: Option<Arrival>,
    /// Once the peer has gone: how many bytes had arrived, and since when that has not changed.
    quiet_since: Option<(u64, Instant)>,
}

impl TcpLink {
    pub fn new(stream: Arc<ResumableStream>, meters: LinkMeters) -> Self {
        Self { stream, meters, inbox: vec![0; SMALL], start: 0, end: 0, head: None, quiet_since: None }
    }

    /// Reads until the inbox holds `wanted` bytes, if they have arrived, and up to `ahead` more.
    fn fill(&mut self, wanted: usize, ahead: usize) {
        let held = self.end - self.start;
        if held >= wanted {
            return;
        }
        if held < SMALL || self.start + wanted + ahead > self.inbox.len() {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, held);
        }
        let limit = self.start + wanted + ahead;
        if self.inbox.len() < limit {
            self.inbox.resize(limit, 0);
        }
        self.end += self.stream.lock().read(&mut self.inbox[self.end..limit], wanted - held);
    }

    fn advance_head(&mut self, bytes: usize) {
        self.meters.received.increment(bytes as u64);
        if let Some(head) = &mut self.head {
            head.remaining -= bytes;
            if head.remaining == 0 {
                self.head = None;
            }
        }
    }
}

impl collectix_core::link::Link for TcpLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        let mut stream = self.stream.lock();
        let is_full = stream.held().max(stream.untransmitted()) >= GATHERED && !stream.flush();
        (!is_full && stream.unacknowledged() < WINDOW).then_some(wanted.min(LONGEST_FRAME))
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        let mut stream = self.stream.lock();
        stream.write([header.as_bytes(), payload]);
        self.meters.sent.increment(payload.len() as u64);
        if payload.len() >= SMALL {
            stream.flush();
        }
    }

    fn flush(&mut self) -> usize {
        let mut stream = self.stream.lock();
        if stream.held() > 0 {
            stream.flush();
        }
        stream.held()
    }

    fn kind(&self) -> Option<&'static str> {
        Some(self.meters.kind)
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if self.head.is_none() {
            self.fill(Header::SIZE, SMALL - Header::SIZE);
            if let Some(bytes) = self.inbox[self.start..self.end].first_chunk() {
                let header = Header::decode(bytes)?;
                self.start += Header::SIZE;
                self.head = Some(Arrival { header, remaining: header.len as usize });
            }
        }
        Ok(self.head)
    }

    fn payload(&mut self) -> &[u8] {
        let remaining = self.head.map_or(0, |head| head.remaining);
        self.fill(remaining, Header::SIZE);
        &self.inbox[self.start..self.end.min(self.start + remaining)]
    }

    fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        self.advance_head(bytes);
    }

    /// Has the stream copy straight into `target`.
    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        let remaining = self.head.map_or(0, |head| head.remaining);
        let (held, len) = (self.end - self.start, target.len().min(remaining));
        if len <= held.max(GRAIN) {
            self.fill(len, Header::SIZE);
            let landed = copy_units(&self.inbox[self.start..self.end], &mut target[..len], unit);
            self.consume(landed);
            return landed;
        }
        target[..held].copy_from_slice(&self.inbox[self.start..self.end]);
        let total = held + self.stream.lock().read(&mut target[held..len], len - held);
        let landed = total & !(unit - 1);
        (self.start, self.end) = (0, total - landed);
        // The front of an element waits in the inbox for the rest.
        self.inbox[..self.end].copy_from_slice(&target[landed..total]);
        self.advance_head(landed);
        landed
    }

    fn is_settled(&mut self) -> bool {
        let stream = self.stream.lock();
        let bytes_read = stream.position().bytes_read;
        self.quiet_since.take_if(|(earlier, _)| *earlier != bytes_read);
        stream.has_ended()
            || self.quiet_since.get_or_insert((bytes_read, Instant::now())).1.elapsed() >= LINGER
    }
}

impl Link for TcpLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        let stream = self.stream.lock();
        // The Transport wakes the Scheduler when a full window is acknowledged.
        if for_room && stream.held() == 0 && stream.unacknowledged() >= WINDOW {
            return Wake::Doorbell;
        }
        // The caller's last look may read part of a record. So what to wait for is decided when the future is polled.
        let stream = Arc::clone(&self.stream);
        Wake::Ready(Box::pin(async move { stream.ready(for_room).await }))
    }
}

#[cfg(test)]
mod tests {
    use collectix_core::frame::{GroupId, Kind};
    use collectix_core::link::Link;
    use collectix_core::signature::{Method, Signature};

    use super::*;
    use crate::transport::tcp::fuzz::{Relay, attach_pair};

    fn header(len: usize) -> Header {
        Header {
            len: len as u32,
            ..Header::new(Kind::Data, GroupId::WORLD, 0, Signature::bare(Method::Barrier))
        }
    }

    #[test]
    fn a_socket_that_is_left_open_settles_once_it_has_long_been_quiet() {
        let (mut relay, mut link) = Relay::new(false);
        assert!(!link.is_settled());
        link.quiet_since.iter_mut().for_each(|(_, since)| *since -= LINGER);
        assert!(link.is_settled());

        relay.write(header(0).as_bytes());
        relay.pass(usize::MAX);
        while link.peek().unwrap().is_none() {}
        assert!(!link.is_settled());
    }

    #[test]
    fn a_link_takes_no_more_than_a_window_until_that_is_acknowledged() {
        let streams = [(); 2].map(|()| Arc::new(ResumableStream::for_data(true)));
        attach_pair(&streams);
        let [mut sender, mut receiver] =
            streams.clone().map(|stream| TcpLink::new(stream, LinkMeters::open("tcp", 0, 1)));
        let (payload, mut sent) = (vec![0; LONGEST_FRAME], 0);
        while sender.room(LONGEST_FRAME).is_some() || sender.flush() > 0 {
            if sender.room(LONGEST_FRAME).is_some() {
                sender.send(&header(LONGEST_FRAME), &payload);
                sent += LONGEST_FRAME;
            }
            if receiver.peek().unwrap().is_some() {
                let len = receiver.payload().len();
                receiver.consume(len);
            }
        }
        assert_eq!(sent, WINDOW);
        let received = streams[1].lock().position().received;
        streams[0].lock().acknowledge(received);
        assert_eq!(sender.room(1), Some(1));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_sleeper_is_woken_by_the_end_of_a_frame_and_then_by_any_header() {
        let watch = |link: &mut TcpLink| crate::transport::Link::watch(link, false);
        fn wakes_within(wake: Wake, millis: u64) -> bool {
            let Wake::Ready(ready) = wake else { panic!("it has no socket to wait for") };
            let wait = async { tokio::time::timeout(Duration::from_millis(millis), ready).await.is_ok() };
            crate::fuzz::RUNTIME.with(|runtime| runtime.block_on(wait))
        }

        let (mut relay, mut link) = Relay::new(false);
        relay.write(&[header(1000).as_bytes(), &[0; 1000]].concat());
        relay.pass(relay.waiting() - 1000);
        while link.peek().unwrap().is_none() {}

        relay.pass(999);
        assert!(!wakes_within(watch(&mut link), 50));
        // The engine looks once more after it has asked to be woken.
        let ready = watch(&mut link);
        assert_eq!(link.payload().len(), 999);
        relay.pass(1);
        assert!(wakes_within(ready, 30_000));
        assert_eq!(link.payload().len(), 1000);
        link.consume(1000);

        relay.write(header(0).as_bytes());
        relay.pass(usize::MAX);
        assert!(wakes_within(watch(&mut link), 30_000));
    }
}
