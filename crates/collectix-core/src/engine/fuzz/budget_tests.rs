//! However much is pending, a pass does a bounded amount of work, and later passes do the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::TIMEOUT;
use super::calls::{CheckedBuffers, GROUPS, RankCall};
use super::harness::Harness;
use super::pipe::{End, Frame};
use crate::algorithm::{Algorithm, Collective};
use crate::call::{Call, Options, Origin};
use crate::control::ControlMessage;
use crate::dtype::DType;
use crate::engine::parking::FEW_GROUPS;
use crate::engine::rota::GROUPS_PER_TURN;
use crate::engine::{Engine, Request, Submission};
use crate::fault::{DisconnectReason, Fault};
use crate::frame::{GroupId, Header, Kind};
use crate::layout::Layout;
use crate::mux::{PASS_BUDGET, VISITS_PER_PASS};
use crate::rma::{Access, Exposed, StridedSpan, Update, Window};
use crate::roster::Roster;
use crate::signature::{Method, Signature};
use crate::topology::Topology;

const SEGMENT: usize = 64 << 10;

/// Two linked ranks, with this many further groups.
fn pair(groups: u32) -> (Harness, Vec<GroupId>) {
    let mut harness = Harness::new(2, usize::MAX, SEGMENT, false);
    harness.connect(0, 1);
    let (ids, topology) =
        ((0..groups).map(|epoch| GroupId { key: 2, epoch }), Arc::new(Topology::one_host(2)));
    for (rank, engine) in harness.engines.iter_mut().enumerate() {
        ids.clone()
            .for_each(|id| engine.open(Arc::new(Roster::all(id, "group".into(), rank, topology.clone()))));
    }
    (harness, ids.collect())
}

fn start(harness: &mut Harness, rank: usize, group: GroupId, request: Request, buffers: CheckedBuffers) {
    harness.plan(vec![RankCall { rank, group, request, algorithm: None, buffers }]);
    harness.start_next(rank);
}

/// Starts a rank's part in a broadcast from rank 1, of bytes that depend on the group.
fn broadcast(harness: &mut Harness, rank: usize, group: GroupId) {
    broadcast_by(harness, rank, group, None);
}

fn broadcast_by(harness: &mut Harness, rank: usize, group: GroupId, algorithm: Option<Algorithm>) {
    let expected = { group.epoch }.to_le_bytes().to_vec();
    let output = if rank == 1 { expected.clone() } else { vec![0xff; 4] };
    let call = Call::new(Collective::Broadcast, DType::U8, Layout::Flat(4)).rooted(1);
    let buffers = CheckedBuffers { output, expected, ..CheckedBuffers::default() };
    harness.plan(vec![RankCall { rank, group, request: call.into(), algorithm, buffers }]);
    harness.start_next(rank);
}

/// The groups of the frames that rank 1 has sent, and rank 0 has not consumed.
fn in_flight(harness: &Harness) -> Vec<GroupId> {
    harness.directions[1][0].frames.0.borrow().iter().map(|frame| frame.header.group).collect()
}

fn inject(harness: &mut Harness, frames: impl IntoIterator<Item = Frame>) {
    harness.directions[1][0].frames.0.borrow_mut().extend(frames);
    harness.carry(1, 0, usize::MAX);
}

/// 16 MiB of a group that rank 0 has no call in.
fn backlog() -> impl Iterator<Item = Frame> {
    let header = Header::new(Kind::Data, GROUPS[1], 1, Signature::bare(Method::Send));
    (0..256).map(move |_| Frame::new(header, vec![0; SEGMENT]))
}

#[test]
fn many_groups_are_visited_in_several_passes_and_each_once_before_any_twice() {
    let (mut harness, groups) = pair(1000);
    // Calls with one algorithm would be pipelined, and so leave in one visit.
    let start_all = |harness: &mut Harness, rank| {
        for algorithm in [Algorithm::Direct, Algorithm::Ring] {
            groups.iter().for_each(|&group| broadcast_by(harness, rank, group, Some(algorithm)));
        }
    };
    start_all(&mut harness, 1);
    let mut sent = 0;
    while harness.pass(1) {
        let before = std::mem::replace(&mut sent, in_flight(&harness).len());
        assert!(sent - before <= VISITS_PER_PASS, "one pass sent {} frames", sent - before);
    }
    assert_eq!(sent, 2000);
    assert_eq!(BTreeSet::from_iter(&in_flight(&harness)[..1000]).len(), 1000);
    start_all(&mut harness, 0);
    harness.finish();
}

#[test]
fn many_stalled_groups_are_not_visited_and_let_the_driver_sleep() {
    let (mut harness, groups) = pair(1000);
    groups.iter().for_each(|&group| broadcast(&mut harness, 0, group));
    let passes = (0..20).take_while(|_| harness.pass(0)).count();
    assert!((1..20).contains(&passes), "{passes} passes");
    assert!(!harness.pass(0));
    // Each visit lists one wait, and so does the poll of the link for all the parked groups.
    assert_eq!(harness.engines[0].waits().len(), FEW_GROUPS + 1);
}

#[test]
fn many_stalled_groups_take_turns_to_probe() {
    let (mut harness, groups) = pair(1000);
    groups.iter().for_each(|&group| broadcast(&mut harness, 0, group));
    while harness.pass(0) {}
    let mut probed = BTreeSet::new();
    for _ in 0..2 * groups.len().div_ceil(GROUPS_PER_TURN) {
        harness.tick(0, Duration::from_millis(50));
        // A tick that follows at once, as for an answer, sends nothing more.
        harness.tick(0, Duration::ZERO);
        let sent = std::mem::take(&mut harness.directions[0][1].control);
        assert!(sent.len() <= GROUPS_PER_TURN);
        probed.extend(sent.into_iter().filter_map(|message| match message {
            ControlMessage::Probe { group, .. } => Some(group),
            _ => None,
        }));
    }
    assert_eq!(probed, BTreeSet::from_iter(groups));
}

#[test]
fn a_death_fails_many_stalled_groups_at_once() {
    let (mut harness, groups) = pair(1000);
    harness.is_tampered = true;
    groups.iter().for_each(|&group| broadcast(&mut harness, 0, group));
    while harness.pass(0) {}
    harness.engines[0].handle_disconnect(1, DisconnectReason::Died);
    (0..2).for_each(|_| harness.tick(0, Duration::from_millis(50)));
    assert!(harness.pending == 0 && harness.engines[0].is_idle());
}

#[test]
fn many_peers_are_visited_in_several_passes() {
    let mut engine: Engine<End, CheckedBuffers> = Engine::new(0);
    engine.open(Arc::new(Roster::world(0, Arc::new(Topology::one_host(1001)))));
    let link = End { capacity: usize::MAX, segment: SEGMENT, ..End::default() };
    let (options, signature) = (Options::new(TIMEOUT), Signature::new(Method::Send, DType::U8, 0));
    let submission = Submission { group: GroupId::WORLD, options: &options, origin: Origin::caller() };
    for peer in 1..=1000 {
        engine.handle_link(peer, Box::new(End { outgoing: Default::default(), ..link.clone() }));
        let send = Request::Message { signature, peer: Some(peer), leniency: Default::default() };
        assert!(engine.handle_call(&submission, &send, CheckedBuffers::default()).is_ok());
    }
    let mut offered = 0;
    while engine.poll_progress() {
        let before =
            std::mem::replace(&mut offered, engine.mux.peers().filter(|(_, peer)| peer.written > 0).count());
        assert!(offered - before <= VISITS_PER_PASS);
    }
    assert_eq!(offered, 1000);
}

#[test]
fn a_deep_backlog_is_read_past_in_several_passes() {
    let (mut harness, _) = pair(0);
    broadcast(&mut harness, 0, GROUPS[0]);
    inject(&mut harness, backlog());
    let mut left = in_flight(&harness).len();
    while harness.pass(0) {
        let before = std::mem::replace(&mut left, in_flight(&harness).len());
        assert!((before - left) * SEGMENT <= PASS_BUDGET);
    }
    assert_eq!(left, 0);
}

#[test]
fn the_backlog_of_a_dead_peer_is_read_in_several_ticks_that_follow_at_once() {
    let (mut harness, _) = pair(0);
    harness.is_tampered = true;
    broadcast(&mut harness, 0, GROUPS[0]);
    harness.engines[0].handle_disconnect(1, DisconnectReason::Died);
    harness.tick(0, Duration::ZERO);
    inject(&mut harness, backlog());
    let mut left = in_flight(&harness).len();
    harness.engines[0].handle_time(50_000_000, |_, _| {});
    while !harness.engines[0].has_finished() {
        let next_tick = harness.engines[0].handle_timeout();
        let before = std::mem::replace(&mut left, in_flight(&harness).len());
        assert!((before - left) * SEGMENT <= PASS_BUDGET);
        assert!(next_tick.is_zero() || harness.engines[0].has_finished());
    }
    assert_eq!(left, 0);
}

#[test]
fn eager_sends_are_offered_in_several_passes() {
    let (mut harness, _) = pair(0);
    let message = |method, peer| Request::Message {
        signature: Signature::new(method, DType::U8, 16 << 10),
        peer,
        leniency: Default::default(),
    };
    for byte in 0..64 {
        let content = vec![byte; 16 << 10];
        let send = CheckedBuffers { input: content.clone(), ..CheckedBuffers::default() };
        start(&mut harness, 1, GROUPS[0], message(Method::Send, Some(0)), send);
        let receive =
            CheckedBuffers { output: vec![0xff; 16 << 10], expected: content, ..CheckedBuffers::default() };
        start(&mut harness, 0, GROUPS[0], message(Method::Recv, Some(1)), receive);
    }
    assert!(harness.pass(1));
    assert!(in_flight(&harness).len() * (16 << 10) <= PASS_BUDGET);
    harness.finish();
}

/// Counts the blocks that are read from it or written to it.
#[derive(Default)]
struct CountingWindow(AtomicUsize);

impl Window for CountingWindow {
    fn bytes(&self) -> usize {
        usize::MAX
    }
    fn write(&self, _: usize, _: &[u8]) {
        self.0.fetch_add(1, Relaxed);
    }
    fn read(&self, _: usize, _: &mut [u8]) {
        self.0.fetch_add(1, Relaxed);
    }
    fn update(&self, _: &Update) -> u64 {
        unreachable!("no access has an update")
    }
    fn load(&self, _: usize) -> u64 {
        unreachable!("nothing waits for a signal")
    }
    fn announce_sleep(&self) {}
}

#[test]
fn a_put_or_get_of_tiny_blocks_takes_several_passes() {
    for reply in [Access::SILENT, Access::SPAN] {
        let (mut harness, window) = (pair(0).0, Arc::new(CountingWindow::default()));
        harness.engines[0].expose(GROUPS[0], 0, Some(Exposed::Host(window.clone())));
        harness.engines[0].serve(GROUPS[0]);
        let span = StridedSpan { at: 0, block: 1, stride: 2, len: SEGMENT as u64 };
        let access = Access { span, reply, ..Access::default() };
        let header = Header::new(Kind::Access, GROUPS[0], 1, Signature::bare(Method::Put));
        let payloads = [bytemuck::bytes_of(&access).to_vec(), vec![0; access.content()]];
        inject(
            &mut harness,
            payloads.into_iter().filter(|bytes| !bytes.is_empty()).map(|bytes| Frame::new(header, bytes)),
        );
        let mut blocks = 0;
        while harness.pass(0) {
            let before = std::mem::replace(&mut blocks, window.0.load(Relaxed));
            assert!(blocks - before <= SEGMENT / 8);
        }
        assert_eq!(blocks, SEGMENT);
    }
}

#[test]
fn many_agreements_in_flight_are_all_decided() {
    let (mut harness, _) = pair(0);
    for number in 0..3000 {
        for rank in 0..2 {
            let buffers = CheckedBuffers { approved: number % 3 > 0, ..CheckedBuffers::default() };
            start(&mut harness, rank, GROUPS[0], Request::Agree(rank == 0 || number % 3 > 0), buffers);
        }
    }
    harness.tick(1, Duration::ZERO);
    assert!((1..600).contains(&harness.directions[1][0].control.len()));
    harness.finish();
}

#[test]
fn frames_of_a_group_that_ends_before_or_after_they_come_are_dropped() {
    for ends_first in [false, true] {
        let (mut harness, _) = pair(0);
        let (unopened, fault) = (GroupId { key: 9, epoch: 0 }, Arc::new(Fault::Aborted { peer: 1 }));
        let held = |harness: &Harness| harness.engines[0].mux.peer(1).unwrap().audit();
        broadcast(&mut harness, 0, GROUPS[0]);
        if ends_first {
            harness.engines[0].handle_failure(unopened, fault.clone());
        }
        inject(
            &mut harness,
            [Frame::new(Header::new(Kind::Data, unopened, 1, Signature::bare(Method::Barrier)), vec![])],
        );
        while harness.pass(0) {}
        assert!(held(&harness) > 0);
        harness.tick(0, Duration::ZERO);
        harness.engines[0].handle_failure(unopened, fault);
        assert_eq!(held(&harness), 0);
    }
}
