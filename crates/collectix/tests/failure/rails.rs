//! Pairs of ranks that stripe their data over several connections. `scripts/test-netns` runs the ignored tests.

use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::Duration;
use std::{fs, process, thread};

use collectix::{ErrorKind, Group, ReduceOp};

use crate::check::{
    DEADLINE, LARGE, Reconnections, SMALL, assert_blames, assert_healthy, sum, sum_until_failure,
};
use crate::healing::close_connections;
use crate::stage::{Job, Link, board, fate, network};

fn striped(size: usize) -> Job {
    Job::new(size, Link::Tcp).setting("COLLECTIX_CONNECTIONS", "4")
}

/// Makes checked calls until `is_done` holds on every rank.
fn sum_until(group: &Group, mut is_done: impl FnMut() -> bool) {
    for salt in 0.. {
        sum(group, if salt % 2 == 0 { LARGE / 8 } else { SMALL }, salt).unwrap();
        if group.agree(is_done()).wait().unwrap() {
            return;
        }
    }
}

fn sum_until_rails_are_used(group: &Group) {
    let before = Reconnections::rail_bytes();
    sum_until(group, || Reconnections::rail_bytes() > before);
}

#[test]
fn a_sum_of_floats_has_the_same_bits_over_rails_as_over_one_connection() {
    Reconnections::record();
    let test = if collectix::launch::is_rank() { parent_id() } else { process::id() };
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("collectix-test-{test}-sum"));
    let sum = |group: &Group| {
        let own = Vec::from_iter((0..300_001).map(|index| 1.0 / (1 + 3 * index + group.rank()) as f32));
        bytemuck::cast_slice::<f32, u8>(&group.all_reduce(own, ReduceOp::Sum).wait().unwrap()).to_vec()
    };
    Job::new(3, Link::Tcp).run(|group| {
        let sum = sum(group);
        assert_eq!(Reconnections::rail_bytes(), 0);
        if group.rank() == 0 {
            fs::write(&file, sum).unwrap();
        }
    });
    striped(3).run(|group| {
        sum_until_rails_are_used(group);
        assert!(sum(group) == fs::read(&file).unwrap());
    });
    fs::remove_file(file).unwrap();
}

#[test]
fn rails_that_end_in_the_middle_of_a_message_lose_nothing_and_are_opened_again() {
    Reconnections::record();
    striped(2).run(|group| {
        let message = Vec::from_iter(0..LARGE as u64);
        for closer in [0, 1, 1] {
            sum_until_rails_are_used(group);
            let work = match group.rank() {
                0 => group.send(message.clone(), 1, 0),
                _ => group.recv(vec![0; message.len()], 0, 0),
            };
            thread::sleep(Duration::from_millis(2));
            if group.rank() == closer {
                close_connections();
            }
            assert!(work.wait().unwrap() == message);
        }
        sum_until_rails_are_used(group);
        assert!(Reconnections::count() >= 3);
    });
}

#[test]
fn a_rank_that_dies_with_rails_open_is_named() {
    Reconnections::record();
    striped(3).run(|group| {
        sum_until_rails_are_used(group);
        board::meet("striped");
        if group.rank() == 1 {
            fate::die();
        }
        assert_blames(&sum_until_failure(group, LARGE / 8), ErrorKind::PeerLost, 1, "");
        assert_healthy(&group.shrink().wait().unwrap(), &[0, 2]);
    });
}

#[test]
fn what_a_rank_has_sent_on_rails_arrives_after_its_exit() {
    Reconnections::record();
    striped(2).run_and_exit(|group| {
        sum_until_rails_are_used(&group);
        let message = Vec::from_iter(0..50_000_u64);
        if group.rank() == 0 {
            group.broadcast(message, 0).wait().unwrap();
            process::exit(0);
        }
        thread::sleep(Duration::from_millis(200));
        assert!(group.broadcast(vec![0; message.len()], 0).wait().unwrap() == message);
    });
}

/// Two hosts that are joined by the switch on `eth0`, and by a cable of their own on `eth1`.
fn on_two_links(body: impl FnOnce(&Group)) {
    Job::new(2, Link::Hosts(&[0, 1])).timeout(8 * DEADLINE).run_joining(|builder| {
        if board::me() == 0 {
            network::add_cable();
        }
        board::meet("cabled");
        network::limit_rate(board::me(), "eth0", "200mbit");
        network::limit_rate(board::me(), "eth1", "400mbit");
        body(&builder.interface("eth0, eth1").init().wait().unwrap());
        board::meet("finished");
    });
}

fn bytes_sent(interface: &str) -> u64 {
    fs::read_to_string(format!("/sys/class/net/{interface}/statistics/tx_bytes"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn sum_until_both_links_are_used(group: &Group) {
    let before = ["eth0", "eth1"].map(|interface| (interface, bytes_sent(interface)));
    sum_until(group, || before.iter().all(|&(interface, before)| bytes_sent(interface) > before + (2 << 20)));
}

#[test]
#[ignore = "needs root"]
fn a_call_finishes_when_either_link_is_cut_in_the_middle_and_the_link_is_taken_back() {
    Reconnections::record();
    for cut in ["eth0", "eth1"] {
        on_two_links(|group| {
            sum_until_both_links_are_used(group);
            let before = bytes_sent(cut);
            let own = Vec::from_iter((0..2 << 20).map(|index| index + group.rank() as u64));
            let work = group.all_reduce(own, ReduceOp::Sum);
            if group.rank() == 1 {
                board::until(|| bytes_sent(cut) > before + (1 << 20));
                network::set_link(1, cut, false);
            }
            assert!(work.wait().unwrap().into_iter().eq((0..2 << 20).map(|index| 2 * index + 1)));
            assert!(Reconnections::count() > 0, "the call had ended before the link was cut");

            board::meet("summed");
            if group.rank() == 1 {
                network::set_link(1, cut, true);
            }
            sum_until_both_links_are_used(group);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_link_that_loses_only_long_packets_does_not_stop_the_job() {
    Reconnections::record();
    on_two_links(|group| {
        let _rule = (group.rank() == 1).then(|| network::Rule::drop_long_packets(1, "eth1"));
        board::meet("broken");
        let patient = group.with_timeout(30 * DEADLINE);
        sum_until(&patient, || Reconnections::count() >= 2);
        sum(&patient, LARGE / 8, 0).unwrap();
    });
}
