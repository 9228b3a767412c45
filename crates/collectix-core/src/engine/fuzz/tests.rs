//! Floods and outsized control messages, which take more input than a fuzzer gives. Rank 1 is at fault.

use std::time::Duration;

use super::TIMEOUT;
use super::calls::{CheckedBuffers, GROUPS, RankCall};
use super::harness::Harness;
use super::pipe::Frame;
use crate::algorithm::Collective;
use crate::call::Call;
use crate::control::ControlMessage;
use crate::dtype::DType;
use crate::engine::Request;
use crate::fault::Fault;
use crate::frame::{GroupId, Header, Kind};
use crate::layout::Layout;
use crate::signature::{Method, Signature};

fn harness() -> Harness {
    let mut harness = Harness::new(2, 1 << 20, 4096, false);
    harness.is_tampered = true;
    harness.connect(0, 1);
    harness
}

fn start(harness: &mut Harness, rank: usize, group: usize, request: Request) {
    let buffers = CheckedBuffers { output: vec![0; 8], ..CheckedBuffers::default() };
    harness.plan(vec![RankCall { rank, group: GROUPS[group], request, algorithm: None, buffers }]);
    harness.start_next(rank);
}

fn broadcast() -> Request {
    Call::new(Collective::Broadcast, DType::U8, Layout::Flat(8)).rooted(1).into()
}

fn inject(harness: &mut Harness, headers: impl IntoIterator<Item = Header>) {
    let frames = headers.into_iter().map(|header| Frame::new(header, Vec::new()));
    harness.directions[1][0].frames.0.borrow_mut().extend(frames);
    harness.carry(1, 0, usize::MAX);
}

/// Whether rank 0's first group fails in time, though this frame never stops coming.
fn fails_under_flood(harness: &mut Harness, header: Header) -> bool {
    for _ in 0..20 {
        inject(harness, [header; 200]);
        harness.tick(0, TIMEOUT / 25);
        harness.tick(0, Duration::from_millis(400));
    }
    harness.engines[0].groups.open[&GROUPS[0]].fault.is_some()
}

fn bare(kind: Kind) -> Header {
    Header::new(kind, GROUPS[0], 0, Signature::new(Method::Send, DType::U8, 8))
}

#[test]
fn credits_that_were_not_asked_for_keep_no_call_alive() {
    let mut harness = harness();
    start(&mut harness, 0, 0, broadcast());
    assert!(fails_under_flood(&mut harness, bare(Kind::Credit)));
}

#[test]
fn traffic_of_another_channel_keeps_no_call_alive() {
    let mut harness = harness();
    start(&mut harness, 0, 0, broadcast());
    // A receive that outlasts the test, so that the shared channel is read.
    let (signature, origin) = (bare(Kind::Offer).signature, crate::call::Origin::caller());
    let receive = Signature { method: Method::Recv as u8, ..signature };
    let submission = crate::engine::Submission {
        group: GROUPS[1],
        options: &crate::call::Options::new(9 * TIMEOUT),
        origin,
    };
    let request = Request::Message { signature: receive, peer: Some(1), leniency: Default::default() };
    assert!(harness.engines[0].handle_call(&submission, &request, CheckedBuffers::default()).is_ok());
    assert!(fails_under_flood(&mut harness, bare(Kind::Accept)));
}

#[test]
fn empty_segments_keep_no_collective_alive() {
    let mut harness = harness();
    (0..2).for_each(|rank| start(&mut harness, rank, 0, broadcast()));
    harness.pass(1);
    let header = harness.directions[1][0].frames.0.borrow_mut().pop_front().unwrap().header;
    assert!(fails_under_flood(&mut harness, header));
}

#[test]
fn empty_content_keeps_no_receive_alive() {
    let mut harness = harness();
    start(
        &mut harness,
        0,
        0,
        Request::Message {
            signature: Signature::new(Method::Recv, DType::U8, 8),
            peer: Some(1),
            leniency: Default::default(),
        },
    );
    inject(&mut harness, [bare(Kind::Offer)]);
    assert!(fails_under_flood(&mut harness, bare(Kind::Content)));
}

#[test]
fn only_so_many_invented_groups_are_kept() {
    let mut harness = harness();
    start(&mut harness, 0, 0, broadcast());
    inject(
        &mut harness,
        (0..20_000).map(|epoch| Header { group: GroupId { key: 2, epoch }, ..bare(Kind::Data) }),
    );
    while harness.pass(0) {}
    assert!(harness.directions[1][0].frames.0.borrow().len() >= 20_000 - 16_384);
    harness.engines[0].mux.peer(1).unwrap().audit();
}

#[test]
fn little_is_kept_of_the_failures_of_invented_groups() {
    let engine = &mut harness().engines[0];
    for epoch in 0..2000 {
        let fault = Fault::Panic { peer: 1, message: "€".repeat(5000) }.into();
        engine.handle_control(1, ControlMessage::Failed { group: GroupId { key: 2, epoch }, fault });
    }
    let kept = engine
        .groups
        .retired
        .values()
        .flat_map(|retired| &retired.fault)
        .map(|fault| fault.to_string().len());
    assert!(kept.sum::<usize>() < 5 << 20);
}
