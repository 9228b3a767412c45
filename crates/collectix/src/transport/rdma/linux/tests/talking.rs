//! Frames arrive whole, once and in order, however they are read and whenever the queue pair breaks.

use std::time::Duration;

use collectix_core::link::{Link, Placement};
use fastrand::Rng;

use super::super::link::RdmaLink;
use super::super::notice::{Notice, NoticeKind};
use super::super::sender::MAX_FRAMES;
use super::{LIMIT, Medium, Rig, SEGMENT, header, payload, shared_buffer};
use crate::buffer::SharedBuffer;
use crate::transport::Wake;

/// One end, which sends random frames and reads the same ones.
struct Talker {
    lengths: Vec<usize>,
    random: Rng,
    sent: usize,
    sent_bytes: usize,
    received: usize,
    target: SharedBuffer<u8>,
    placement: Option<Placement>,
    grants: usize,
}

impl Talker {
    fn new(seed: u64, side: u64, frames: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let length = |_| match random.usize(..8) {
            0 => 0,
            1..4 => random.usize(..300),
            4 => random.usize(..SEGMENT),
            5 => SEGMENT,
            _ => random.usize(SEGMENT / 2..SEGMENT),
        };
        let (lengths, target) = ((0..frames).map(length).collect(), shared_buffer(2 * SEGMENT));
        let random = Rng::with_seed(2 * seed + side);
        Self { lengths, random, sent: 0, sent_bytes: 0, received: 0, target, placement: None, grants: 0 }
    }

    /// Returns whether it has nothing more to do.
    fn act(&mut self, link: &mut RdmaLink) -> bool {
        for _ in 0..self.random.usize(..4) {
            if let Some(&len) = self.lengths.get(self.sent).filter(|&&len| link.room(len) == Some(len)) {
                link.send(&header(self.sent, len), payload(self.sent, len));
                (self.sent, self.sent_bytes) = (self.sent + 1, self.sent_bytes + 44 + len);
            }
        }
        (0..self.random.usize(..4)).for_each(|_| self.read(link));
        let held = link.flush();
        assert!(held <= self.sent_bytes);
        held == 0 && self.sent.min(self.received) == self.lengths.len()
    }

    fn read(&mut self, link: &mut RdmaLink) {
        let Some(arrival) = link.peek().unwrap() else { return };
        let (number, len) = (self.received, self.lengths[self.received]);
        assert_eq!(arrival.header, header(number, len));
        let rest = &payload(number, len)[len - arrival.remaining..];
        // Another channel may ask for the payload at any time, even while it is being placed.
        let taken = if self.random.usize(..12) == 0 {
            let arrived = link.payload();
            let taken = arrived.len().min(1 + self.random.usize(..SEGMENT));
            assert!(arrived[..taken] == rest[..taken], "frame {number} is wrong");
            link.consume(taken);
            taken
        } else {
            let target = &mut self.target[number * 1237 % 8192..][..rest.len()];
            if let Some(placement) = link.offer_target(target) {
                (self.placement, self.grants) = (Some(placement), self.grants + 1);
            }
            let landed = link.land(target, 1);
            assert!(target[..landed] == rest[..landed], "frame {number} has landed wrong");
            landed
        };
        self.received += usize::from(taken == arrival.remaining);
    }
}

/// Breaks the queue pair once the first end has received so many frames. Returns how many payloads were granted.
async fn talk(mut rig: Rig, seed: u64, frames: usize, break_at: Option<usize>) -> usize {
    let (mut talkers, mut pending_break) = ([0, 1].map(|side| Talker::new(seed, side, frames)), break_at);
    while !(talkers[0].act(&mut rig.links[0]) & talkers[1].act(&mut rig.links[1])) {
        if pending_break.take_if(|at| talkers[0].received >= *at).is_some() {
            rig.break_queue_pair();
        }
        rig.step().await;
    }
    let kind = if break_at.is_some() { "tcp" } else { "rdma" };
    for link in &mut rig.links {
        assert_eq!((link.kind(), link.peek().unwrap().map(|arrival| arrival.header)), (Some(kind), None));
    }
    talkers.iter().map(|talker| talker.grants).sum()
}

#[tokio::test]
async fn frames_arrive_whole_and_in_order() {
    let mut grants = 0;
    // A buffer is registered in the background, so a busy machine may need more runs before any is granted.
    for seed in 0.. {
        grants += talk(Rig::fake(seed), seed, 400, None).await;
        assert!(seed < 1000, "only {grants} payloads have been granted");
        if seed >= 3 && grants >= 100 {
            break;
        }
    }
}

#[tokio::test]
async fn a_break_at_any_point_loses_nothing() {
    for seed in 0..80 {
        talk(Rig::fake(seed), seed, 70, Some(seed as usize % 40)).await;
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_frames_arrive_whole_and_in_order() {
    assert!(talk(Rig::on_device(), 1, 200, None).await > 0);
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_a_break_loses_nothing() {
    for seed in 0..4 {
        talk(Rig::on_device(), seed, 60, Some(10 * seed as usize)).await;
    }
}

#[tokio::test]
async fn a_frame_is_held_until_it_has_arrived() {
    let mut rig = Rig::fake(0);
    rig.links[0].send(&header(0, 100), payload(0, 100));
    assert_eq!(rig.links[0].flush(), 144);
    while rig.links[0].flush() > 0 {
        rig.step().await;
    }
    assert!(rig.links[1].peek().unwrap().is_some());
}

#[tokio::test]
async fn a_peer_that_does_not_read_stops_the_sender_before_a_queue_overflows() {
    let (mut rig, mut sent) = (Rig::fake(0), 0);
    for _ in 0..4 * MAX_FRAMES {
        if rig.links[0].room(0).is_some() {
            rig.links[0].send(&header(sent, 0), &[]);
            sent += 1;
        }
        rig.links[0].flush();
        rig.step().await;
    }
    assert_eq!(sent, MAX_FRAMES);
    while rig.links[0].room(0).is_none() {
        if rig.links[1].peek().unwrap().is_some() {
            rig.links[1].consume(0);
        }
        rig.links[1].flush();
        rig.step().await;
    }
}

#[tokio::test]
async fn an_idle_sender_replays_what_its_peer_has_lost() {
    let mut rig = Rig::fake(0);
    rig.links[0].send(&header(0, 100), payload(0, 100));
    rig.links[0].flush();
    rig.links[1].outbound.fall_back("the test says so");
    // The network carries nothing, and nobody touches the sender's link.
    while rig.links[1].peek().unwrap().is_none() {
        assert!(rig.started.elapsed() < LIMIT, "the test hangs");
        tokio::task::yield_now().await;
    }
    assert_eq!(rig.links[1].payload(), payload(0, 100));
}

#[tokio::test]
async fn a_notice_that_breaks_the_protocol_is_reported() {
    for kind in [NoticeKind::Written, NoticeKind::Pushed, NoticeKind::Granted, NoticeKind::Consumed] {
        let mut rig = Rig::fake(0);
        let Medium::Fake(network) = &rig.medium else { unreachable!() };
        network.forge(0, Notice::new(kind, 1 << 30).encode());
        assert_eq!(rig.links[0].peek().unwrap_err().0, "a position outside the ring");
    }
    let mut rig = Rig::fake(0);
    let Medium::Fake(network) = &rig.medium else { unreachable!() };
    network.forge(0, Notice::new(NoticeKind::Placed, 0).encode());
    assert_eq!(rig.links[0].peek().unwrap_err().0, "a payload that was placed without a grant");
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_a_sleeper_is_woken_by_a_frame_and_not_before() {
    let mut rig = Rig::on_device();
    for number in 0..3 {
        let Wake::Ready(mut woken) = crate::transport::Link::watch(&mut rig.links[1], false) else {
            panic!()
        };
        assert!(tokio::time::timeout(Duration::from_millis(50), &mut woken).await.is_err());
        rig.links[0].send(&header(number, 0), &[]);
        rig.links[0].flush();
        tokio::time::timeout(LIMIT, woken).await.unwrap();
        assert_eq!(rig.links[1].peek().unwrap().unwrap().header, header(number, 0));
        rig.links[1].consume(0);
    }
}
