//! Floods and outsized notices, which take more input than a fuzzer gives. Rank 1 is at fault.

use std::time::Duration;

use super::TIMEOUT;
use super::calls::{Buffers, GROUPS, Part, Request};
use super::pipe::Frame;
use super::world::World;
use crate::algorithm::Collective;
use crate::call::Call;
use crate::control::ControlMessage;
use crate::dtype::DType;
use crate::fault::Fault;
use crate::frame::{GroupId, Header, Kind};
use crate::layout::Layout;
use crate::signature::{Method, Signature};

fn world() -> World {
    let mut world = World::new(2, 1 << 20, 4096, false);
    world.is_tampered = true;
    world.connect(0, 1);
    world
}

fn start(world: &mut World, rank: usize, group: usize, request: Request) {
    let buffers = Buffers { output: vec![0; 8], ..Buffers::default() };
    world.plan(vec![Part { rank, group: GROUPS[group], request, buffers }]);
    world.start_next(rank);
}

fn broadcast() -> Request {
    Request::Collective(Call::new(Collective::Broadcast, DType::U8, Layout::Flat(8)).rooted(1), None)
}

fn inject(world: &mut World, headers: impl IntoIterator<Item = Header>) {
    let frames = headers.into_iter().map(|header| Frame::new(header, Vec::new()));
    world.ways[1][0].frames.0.borrow_mut().extend(frames);
    world.carry(1, 0, usize::MAX);
}

/// Whether rank 0's first group fails in time, though this frame never stops coming.
fn fails_under_flood(world: &mut World, header: Header) -> bool {
    for _ in 0..20 {
        inject(world, [header; 200]);
        world.tick(0, TIMEOUT / 25);
        world.tick(0, Duration::from_millis(400));
    }
    world.engines[0].groups[&GROUPS[0]].fault.is_some()
}

fn bare(kind: Kind) -> Header {
    Header::new(kind, GROUPS[0], 0, Signature::new(Method::Send, DType::U8, 8))
}

#[test]
fn credits_that_were_not_asked_for_keep_no_call_alive() {
    let mut world = world();
    start(&mut world, 0, 0, broadcast());
    assert!(fails_under_flood(&mut world, bare(Kind::Credit)));
}

#[test]
fn traffic_of_another_channel_keeps_no_call_alive() {
    let mut world = world();
    start(&mut world, 0, 0, broadcast());
    // A receive that outlasts the test, so that the mail is read.
    let (signature, origin) = (bare(Kind::Offer).signature, crate::call::Origin::caller());
    let receive = Signature { method: Method::Recv as u8, ..signature };
    let submission = crate::engine::Submission {
        group: GROUPS[1],
        options: &crate::call::Options::new(9 * TIMEOUT),
        origin,
    };
    let request = crate::engine::Request::Message { signature: receive, peer: Some(1) };
    assert!(world.engines[0].handle_call(&submission, &request, Buffers::default()).is_ok());
    assert!(fails_under_flood(&mut world, bare(Kind::Accept)));
}

#[test]
fn empty_segments_keep_no_collective_alive() {
    let mut world = world();
    (0..2).for_each(|rank| start(&mut world, rank, 0, broadcast()));
    world.pass(1);
    let header = world.ways[1][0].frames.0.borrow_mut().pop_front().unwrap().header;
    assert!(fails_under_flood(&mut world, header));
}

#[test]
fn empty_content_keeps_no_receive_alive() {
    let mut world = world();
    start(&mut world, 0, 0, Request::Letter(Signature::new(Method::Recv, DType::U8, 8), Some(1)));
    inject(&mut world, [bare(Kind::Offer)]);
    assert!(fails_under_flood(&mut world, bare(Kind::Content)));
}

#[test]
fn only_so_many_invented_groups_are_stashed() {
    let mut world = world();
    start(&mut world, 0, 0, broadcast());
    inject(
        &mut world,
        (0..20_000).map(|epoch| Header { group: GroupId { key: 2, epoch }, ..bare(Kind::Data) }),
    );
    while world.pass(0) {}
    assert!(world.ways[1][0].frames.0.borrow().len() >= 20_000 - 16_384);
    world.engines[0].wire.peers[&1].audit();
}

#[test]
fn little_is_kept_of_the_failures_of_invented_groups() {
    let engine = &mut world().engines[0];
    for epoch in 0..2000 {
        let fault = Fault::Panic { peer: 1, message: "€".repeat(5000) }.into();
        engine.handle_control(1, ControlMessage::Failed { group: GroupId { key: 2, epoch }, fault });
    }
    let kept = engine.retired.iter().flat_map(|retired| &retired.fault).map(|fault| fault.to_string().len());
    assert!(kept.sum::<usize>() < 5 << 20);
}
