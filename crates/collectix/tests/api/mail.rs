//! Sends and receives.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use collectix::ReduceOp::Max;
use collectix::{ErrorKind, Group, Transfer, Transport};

use crate::cluster::{Link, SHM, finish, in_processes, on_every_link, with_every_link};
use crate::reference::{BEYOND_WINDOW, Random, assert_error, message};

/// On both sides of what travels with its offer, of a segment and of the credit window.
const LENGTHS: [usize; 8] = [0, 1, 77, 4096, 4097, 8193, 300_001, BEYOND_WINDOW];

#[test]
fn messages_match_by_tag_in_any_order_of_posting_and_any_size() {
    let mut random = Random::seeded(0);
    with_every_link(2, |groups| {
        for _ in 0..4 {
            let mut posts: Vec<_> = (0..LENGTHS.len()).flat_map(|tag| [(tag, true), (tag, false)]).collect();
            random.shuffle(&mut posts);
            let buffers = finish(posts.iter().map(|&(tag, is_send)| match is_send {
                true => groups[0].send(message(tag, LENGTHS[tag]), 1, tag as u32),
                false => groups[1].recv(vec![0; LENGTHS[tag]], 0, tag as u32),
            }));
            assert!(
                posts.iter().zip(buffers).all(|(&(tag, _), buffer)| buffer == message(tag, LENGTHS[tag]))
            );
        }
    });
}

#[test]
fn a_message_that_nobody_has_asked_for_blocks_none_behind_it() {
    with_every_link(2, |groups| {
        let sends: Vec<_> =
            (0..8).rev().map(|tag| groups[0].send(message(tag, LENGTHS[tag]), 1, tag as u32)).collect();
        for (tag, len) in LENGTHS.into_iter().enumerate() {
            assert!(groups[1].recv(vec![0_u32; len], 0, tag as u32).wait().unwrap() == message(tag, len));
        }
        finish(sends);
    });
}

#[test]
fn messages_with_one_tag_arrive_in_order() {
    with_every_link(2, |groups| {
        let lengths = || (0..40).map(|index| (index, LENGTHS[index * 3 % 7]));
        let sends: Vec<_> =
            lengths().map(|(index, len)| groups[0].send(message(index, len), 1, u32::MAX)).collect();
        let received = finish(lengths().map(|(_, len)| groups[1].recv(vec![0_u32; len], 0, u32::MAX)));
        assert!(received == finish(sends));
    });
}

#[test]
fn receiving_from_anyone_reports_the_senders_rank_in_the_group() {
    on_every_link(5, |world| {
        let group = world.split(0, 5 - world.rank()).wait().unwrap();
        for (tag, len) in [(0, 3), (1, 50_000)] {
            if group.rank() != 0 {
                group.blocking().send(&message(group.rank(), len), 0, tag).unwrap();
                continue;
            }
            let mut received = finish((0..3).map(|_| group.recv_any(vec![0_u32; len], tag)));
            let mut last = vec![0; len];
            let sender = group.blocking().recv_any(&mut last, tag).unwrap();
            received.push((last, sender));
            received.sort_by_key(|&(_, sender)| sender);
            assert!(received.into_iter().eq((1..5).map(|sender| (message(sender, len), sender))));
        }
    });
}

#[test]
fn a_rank_can_send_to_itself() {
    for size in [1, 2] {
        on_every_link(size, |group| {
            for len in LENGTHS {
                let (send, mut received) = (group.send(message(1, len), group.rank(), 0), vec![0_u32; len]);
                group.blocking().recv(&mut received, group.rank(), 0).unwrap();
                assert!(received == send.wait().unwrap());
            }
        });
    }
}

/// All sends come before all receives, which would deadlock if they ran in turn.
fn exchange_everything(group: Group) {
    let (me, ranks) = (group.rank(), 0..group.size());
    for len in [0, 5, BEYOND_WINDOW] {
        let sent: Vec<_> = ranks.clone().map(|to| message(10 * me + to, len)).collect();
        let expected: Vec<_> = ranks.clone().map(|from| message(10 * from + me, len)).collect();

        let sends = ranks.clone().map(|to| Transfer::Send { buffer: sent[to].clone(), to, tag: 1 });
        let receives = ranks.clone().map(|from| Transfer::Recv { buffer: vec![0; len], from, tag: 1 });
        assert!(group.batch(sends.chain(receives)).wait().unwrap()[group.size()..] == expected);

        let mut received = vec![vec![0; len]; group.size()];
        let sends = ranks.clone().map(|to| Transfer::Send { buffer: &sent[to][..], to, tag: 1 });
        let receives = received.iter_mut().enumerate().map(|(from, buffer)| Transfer::Recv {
            buffer: &mut buffer[..],
            from,
            tag: 1,
        });
        group.blocking().batch(sends.chain(receives)).unwrap();
        assert!(received == expected);
    }
}

#[test]
fn a_full_exchange_in_one_batch_does_not_deadlock() {
    for transport in [SHM, Transport::Tcp] {
        in_processes(3, transport, exchange_everything);
    }
    on_every_link(3, exchange_everything);
}

#[test]
fn thousands_of_messages_may_be_outstanding() {
    // Together they exceed what a receiver holds of unmatched content.
    with_every_link(2, |groups| {
        let sends: Vec<_> = (0..5000).map(|tag| groups[0].send(vec![tag; 100], 1, tag)).collect();
        let received = finish((0..5000).rev().map(|tag| groups[1].recv(vec![0_u32; 100], 0, tag)));
        assert!(received.iter().rev().eq(&finish(sends)));
    });
}

#[test]
fn mail_runs_beside_collectives() {
    on_every_link(3, |group| {
        let (me, next, previous) = (group.rank(), (group.rank() + 1) % 3, (group.rank() + 2) % 3);
        for len in LENGTHS {
            // Each rank has the collective at another place among its mail.
            let mut calls: [&dyn Fn() -> _; 3] = [
                &|| group.all_reduce(message(me, len), Max),
                &|| group.send(message(me, len), next, 0),
                &|| group.recv(vec![0; len], previous, 0),
            ];
            calls.rotate_left(me);
            let mut results = finish(calls.map(|call| call()));
            results.rotate_right(me);
            assert!(results == [2, me, previous].map(|rank| message(rank, len)));
        }
    });
}

#[test]
fn tags_of_different_groups_do_not_meet() {
    with_every_link(2, |worlds| {
        let twins = finish(worlds.iter().map(|world| world.new_group(&[0, 1])));
        let sends = [worlds[0].send(vec![1], 1, 0), twins[0].send(vec![2], 1, 0)];
        assert_eq!(finish([&twins[1], &worlds[1]].map(|group| group.recv(vec![0], 0, 0))), [[2], [1]]);
        finish(sends);
    });
}

#[test]
fn a_send_that_nobody_receives_times_out_naming_the_receiver() {
    with_every_link(2, |groups| {
        let mut error =
            groups[0].with_timeout(Duration::from_millis(100)).send(vec![7], 1, 0).wait().unwrap_err();
        assert_error(&error, ErrorKind::Timeout, &["rank 1"]);
        assert_eq!(error.take_buffer(), Some(vec![7]));
    });
}

#[test]
fn a_short_message_passes_a_long_one() {
    let groups = Link::Local.groups(2);
    let long = [groups[0].send(vec![0_u8; 1 << 30], 1, 0), groups[1].recv(vec![0; 1 << 30], 0, 0)];
    let short = finish([groups[0].send(vec![2_u8; 100_000], 1, 1), groups[1].recv(vec![0; 100_000], 0, 1)]);
    assert!(short[1] == [2; 100_000] && !long[1].is_completed());
    groups[0].abort();
}

#[test]
fn a_buffer_that_panics_while_it_is_offered_fails_the_send() {
    /// It answers the two questions that come before the call is queued.
    struct Tiring(AtomicUsize);

    impl collectix::Buffer for Tiring {
        type Element = u8;

        fn elements(&self) -> collectix::Elements<'_, u8> {
            assert!(self.0.fetch_add(1, Relaxed) < 2, "the buffer tired");
            b"data"[..].into()
        }
    }

    let groups = Link::Local.groups(2);
    let mut error = groups[0].send(Tiring(AtomicUsize::new(0)), 1, 0).wait().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Panic);
    assert!(error.take_buffer::<Tiring>().is_some());
}
