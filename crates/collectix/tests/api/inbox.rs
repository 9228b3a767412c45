//! Inboxes, and values from rank to rank.

use std::collections::BTreeMap;
use std::time::Duration;

use collectix::{ErrorKind, Group, Inbox, Work};
use futures::executor::block_on;
use futures::{FutureExt, StreamExt};
use serde::{Serialize, Serializer};

use crate::cluster::{Link, finish, on_every_link, with_every_link};
use crate::reference::{assert_error, assert_healthy, message};

fn next<M>(inbox: &mut Inbox<M>) -> (M, usize) {
    block_on(inbox.recv()).expect("the inbox has not ended").unwrap()
}

/// Mostly short, with some that need an acceptance before their content travels.
fn numbered(number: usize) -> Vec<u32> {
    let len = if number % 5000 == 4999 { 100_000 } else { 1 + number % 13 };
    vec![number as u32; len]
}

#[test]
fn a_hundred_thousand_messages_that_are_raced_against_a_timer_all_come_once_and_in_order() {
    const EACH: usize = 50_000;
    on_every_link(3, |group| {
        if group.rank() > 0 {
            for first in (0..EACH).step_by(250) {
                finish((first..first + 250).map(|number| group.send(numbered(number), 0, 7)));
                if first % 5000 == 0 {
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
            return;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (mut inbox, mut counts, mut lost_races) = (group.inbox::<u32>(7), [0; 3], 0);
        runtime.block_on(async {
            let mut timer = tokio::time::interval(Duration::from_micros(200));
            loop {
                tokio::select! {
                    received = inbox.recv() => {
                        let Some((elements, sender)) = received.transpose().unwrap() else { break };
                        assert!(elements == numbered(counts[sender]), "message {} of rank {sender}", counts[sender]);
                        counts[sender] += 1;
                    }
                    _ = timer.tick() => lost_races += 1,
                }
            }
        });
        assert_eq!(counts, [0, EACH, EACH]);
        assert!(lost_races > 100, "the timer won only {lost_races} times");
    });
}

#[test]
fn messages_of_any_length_arrive_whole_with_the_rank_of_their_sender_in_the_group() {
    with_every_link(3, |worlds| {
        let groups = finish(worlds[1..].iter().map(|world| world.new_group(&[2, 1])));
        let mut inbox = groups[0].inbox::<u32>(1);
        for len in [0, 1, 4096, 4097, 262_145, 1_500_000] {
            for (sender, group) in [(0, &groups[1]), (1, &groups[0])] {
                let sent = group.send(message(len, len), 1, 1);
                assert!(next(&mut inbox) == (message(len, len), sender), "{len} elements");
                sent.wait().unwrap();
            }
        }
    });
}

#[test]
fn a_message_that_is_too_long_or_of_another_type_fails_at_both_ends_and_harms_nothing() {
    on_every_link(2, |group| {
        let reasons = [
            "104 bytes are over its limit of 100",
            "400000 bytes are over",
            "inbox(u32, tag 1) takes another type",
        ];
        let check = |error: collectix::Error, why| {
            assert_error(&error, ErrorKind::InvalidData, &["rank 0 declined send(", "from rank 1", why]);
            assert_eq!(error.ranks(), [1]);
        };
        if group.rank() == 0 {
            let mut inbox = group.inbox::<u32>(1).with_limit(100);
            reasons.into_iter().for_each(|why| check(block_on(inbox.recv()).unwrap().unwrap_err(), why));
            assert_eq!(next(&mut inbox), (message(0, 25), 1));
        } else {
            let long = [26, 100_000].map(|len| group.send(message(0, len), 0, 1));
            let (other, last) = (group.send([1_u8], 0, 1), group.send(message(0, 25), 0, 1));
            let errors = long.map(|work| work.wait().unwrap_err()).into_iter().chain(other.wait().err());
            errors.zip(reasons).for_each(|(error, why)| check(error, why));
            last.wait().unwrap();
        }
        assert_healthy(&group);
    });
}

#[test]
fn an_inbox_takes_nothing_before_it_is_polled_or_after_it_is_dropped() {
    with_every_link(2, |groups| {
        let (_unpolled, mut dropped) = (groups[0].inbox::<u8>(1), groups[0].inbox::<u8>(1));
        assert!(dropped.recv().now_or_never().is_none());
        drop(dropped);
        let sent = groups[1].send([5_u8], 0, 1);
        assert_eq!(groups[0].recv([0_u8], 1, 1).wait().unwrap(), [5]);
        sent.wait().unwrap();
    });
}

#[test]
fn a_closed_inbox_still_yields_what_it_had_taken() {
    with_every_link(2, |groups| {
        let mut inbox = groups[0].inbox::<u8>(1);
        assert!(inbox.recv().now_or_never().is_none());
        groups[1].send([1_u8], 0, 1).wait().unwrap();
        let later = groups[1].send([2_u8], 0, 1);
        inbox.close();
        assert_eq!(
            Vec::from_iter(block_on(inbox.collect::<Vec<_>>()).into_iter().map(Result::unwrap)),
            [(vec![1], 1)]
        );
        assert_eq!(next(&mut groups[0].inbox::<u8>(1)), (vec![2], 1));
        later.wait().unwrap();
    });
}

#[test]
fn an_inbox_yields_its_group_s_error_once() {
    let groups = Link::Local.groups(2);
    let inbox = groups[0].inbox::<u8>(1);
    groups[1].abort();
    let [Err(error)] = &block_on(inbox.collect::<Vec<_>>())[..] else { panic!("it did not yield one error") };
    assert_error(error, ErrorKind::Aborted, &["inbox on group \"world\": rank 1 aborted"]);
}

/// Rank 7 has a link to few of the others. Some of those end, and some only drop the group.
#[test]
fn an_inbox_ends_when_all_other_members_have_left_and_not_before() {
    with_every_link(8, |mut worlds| {
        let mut groups = finish(worlds.iter().map(|world| world.new_group(&[0, 1, 2, 3, 4, 5, 6, 7])));
        let (mut inbox, last) = (groups.pop().unwrap().inbox::<u8>(1), groups.pop().unwrap());
        drop((groups, worlds.drain(..3).collect::<Vec<_>>()));
        assert!(inbox.recv().now_or_never().is_none());
        std::thread::sleep(Duration::from_millis(500));
        last.send([6_u8], 7, 1).wait().unwrap();
        assert_eq!(next(&mut inbox), (vec![6], 6));
        drop(last);
        assert!(block_on(inbox.recv()).is_none());
    });
}

#[test]
fn values_reach_a_receive_and_an_inbox() {
    with_every_link(2, |groups| {
        let mut inbox = groups[0].value_inbox::<BTreeMap<String, Vec<u32>>>(2);
        for len in [0, 10, 100_000] {
            let value = BTreeMap::from([("größe".to_owned(), message(1, len))]);
            let sent = [1, 2].map(|tag| groups[1].send_value(&value, 0, tag));
            assert!(groups[0].recv_value::<BTreeMap<String, Vec<u32>>>(1, 1).wait().unwrap() == value);
            assert!(next(&mut inbox) == (value, 1));
            finish(sent);
        }
    });
}

#[test]
fn a_value_of_another_type_is_an_error_of_the_receiver_alone() {
    let groups = Link::Local.groups(2);
    let sent = [
        groups[1].send_value("text", 0, 1),
        groups[1].send_value("text", 0, 1),
        groups[1].send_value(&7, 0, 1),
    ];
    let mut inbox = groups[0].value_inbox::<u32>(1);
    for error in
        [groups[0].recv_value::<u32>(1, 1).wait().unwrap_err(), block_on(inbox.recv()).unwrap().unwrap_err()]
    {
        assert_error(&error, ErrorKind::InvalidData, &["the value of rank 1 is not a u32"]);
    }
    assert_eq!(next(&mut inbox), (7, 1));
    finish(sent);
}

/// Fails to serialise if it is zero.
struct NonZero(u32);

impl Serialize for NonZero {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0 == 0 { Err(serde::ser::Error::custom("it is zero")) } else { self.0.serialize(serializer) }
    }
}

#[test]
fn a_step_whose_value_was_refused_is_a_mismatch_for_a_receive_and_nothing_to_an_inbox() {
    fn send_steps(group: &Group, tag: u32) -> Work<()> {
        let [refused, sent] = [0, 1].map(|step| group.send_value(&NonZero(step), 0, tag));
        assert_error(&refused.wait().unwrap_err(), ErrorKind::InvalidArgument, &["send_value", "it is zero"]);
        sent
    }
    let groups = Link::Local.groups(2);
    let sent = send_steps(&groups[1], 1);
    assert_eq!(next(&mut groups[0].value_inbox::<u32>(1)), (1, 1));
    sent.wait().unwrap();
    let _sent = send_steps(&groups[1], 2);
    assert_eq!(groups[0].recv_value::<u32>(1, 2).wait().unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_sender_with_a_backlog_does_not_keep_another_from_its_turn() {
    with_every_link(3, |groups| {
        finish(groups.iter().map(|group| group.all_to_all(vec![0_u8; 3000])));
        for [busy, other] in [[1, 2], [2, 1]] {
            let mut inbox = groups[0].inbox::<u8>(1);
            let backlog = Vec::from_iter((0..200).map(|_| groups[busy].send([0_u8], 0, 1)));
            (0..50).for_each(|_| drop(next(&mut inbox)));
            let single = groups[other].send([1_u8], 0, 1);
            // Any call that waited for the offer to arrive would also read its link.
            std::thread::sleep(Duration::from_millis(200));
            let senders = Vec::from_iter((0..151).map(|_| next(&mut inbox).1));
            assert!(
                senders[..3].contains(&other),
                "it came {:?}th",
                senders.iter().position(|&it| it == other)
            );
            finish(backlog.into_iter().chain([single]));
        }
    });
}
