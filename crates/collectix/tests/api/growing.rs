//! Processes join a running job, or are told exactly why they cannot.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use collectix::store::MemoryStore;
use collectix::{Builder, ErrorKind, Group, ReduceOp, Transport, Work};

use crate::cluster::{Port, TIMEOUT, finish};
use crate::reference::assert_error;

fn at_a_store() -> Builder {
    Builder::new().store(Arc::new(MemoryStore::new())).timeout(TIMEOUT).dump_dir(None)
}

fn found(builder: &Builder, size: usize) -> Vec<Group> {
    finish((0..size).map(|rank| builder.clone().rank(rank, size).init()))
}

/// Grows the members by these newcomers, and returns everybody in order of rank.
fn admit(members: &[Group], newcomers: impl IntoIterator<Item = Work<Group>>) -> Vec<Group> {
    let newcomers = Vec::from_iter(newcomers);
    let size = members.len() + newcomers.len();
    let mut groups = finish(members.iter().map(|group| group.grow_to(size..)).chain(newcomers));
    groups.sort_by_key(Group::rank);
    groups
}

/// Every pair of ranks talks, and all know the members by these world ranks.
#[track_caller]
fn assert_members(groups: &[Group], world_ranks: &[usize]) {
    let gather = |group: &Group| {
        assert!((0..group.size()).flat_map(|rank| group.world_rank(rank)).eq(world_ranks.iter().copied()));
        group.with_algorithm(collectix::Algorithm::Direct).all_gather(vec![world_ranks[group.rank()]; 9000])
    };
    let expected = Vec::from_iter(world_ranks.iter().flat_map(|&rank| [rank; 9000]));
    assert!(finish(groups.iter().map(gather)).iter().all(|gathered| *gathered == expected));
}

fn await_applications(groups: &[Group], count: usize) {
    let start = Instant::now();
    while groups.iter().any(|group| group.newcomers_waiting() != count) {
        assert!(start.elapsed() < TIMEOUT, "{count} applications have not arrived");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn newcomers_come_last_and_get_world_ranks_that_are_new() {
    for transport in [Transport::Auto, Transport::Tcp] {
        let builder = at_a_store().transport(transport);
        let mut groups = found(&builder, 3);
        groups.remove(0);
        let groups = admit(&groups, [(); 2].map(|()| builder.clone().join_running()));
        assert_members(&groups, &[1, 2, 3, 4]);
        assert!(groups.iter().map(Group::is_newcomer).eq([false, false, true, true]));
        assert!(groups.iter().all(|group| group.newcomers_waiting() == 0));
        let halves = finish(groups.iter().map(|group| group.split(group.rank() % 2, 0)));
        assert_eq!(finish(halves.iter().map(|half| half.all_reduce([1], ReduceOp::Sum))), [[2]; 4]);
    }
}

#[test]
fn a_job_is_still_found_when_all_its_first_ranks_have_gone() {
    let builder = at_a_store().token("sesame");
    let mut groups = found(&builder, 2);
    for oldest in 1..12 {
        groups.remove(0);
        groups = admit(&groups, [builder.clone().join_running()]);
        assert_members(&groups, &[oldest, oldest + 1]);
    }
}

#[test]
fn a_newcomer_waits_until_there_is_room() {
    let builder = at_a_store();
    let groups = found(&builder, 2);
    let newcomer = builder.join_running();
    await_applications(&groups, 1);
    let groups = finish(groups.iter().map(|group| group.grow_to(..=2)));
    let groups = finish([groups[0].grow(), groups[1].shrink()]);
    assert_members(&groups, &[0, 1]);
    assert!(!newcomer.wait_timeout(Duration::ZERO));
    await_applications(&groups, 1);
    assert_members(&finish(groups.iter().map(Group::grow).chain([newcomer])), &[0, 1, 2]);
}

#[test]
fn a_grow_lets_the_calls_before_it_end() {
    let groups = collectix::local(2).unwrap();
    let first = (groups[0].all_reduce(vec![1_u8; 1 << 20], ReduceOp::Sum), groups[0].grow());
    assert!(!first.1.wait_timeout(Duration::from_millis(50)));
    assert_eq!(groups[1].all_reduce(vec![2_u8; 1 << 20], ReduceOp::Sum).wait().unwrap()[0], 3);
    assert_members(&finish([first.1, groups[1].grow()]), &[0, 1]);
    assert_eq!(first.0.wait().unwrap()[0], 3);
}

#[test]
fn too_few_newcomers_are_a_timeout_after_which_the_members_can_go_on() {
    let groups = collectix::local(2).unwrap();
    let growing = [0, 1].map(|rank| groups[rank].with_timeout(Duration::from_secs(2)).grow_to(3..));
    for work in growing {
        assert_error(&work.wait().unwrap_err(), ErrorKind::Timeout, &["with 2 of at least 3 ranks"]);
    }
    assert_members(&finish(groups.iter().map(Group::shrink)), &[0, 1]);
}

#[test]
fn a_grow_that_makes_no_sense_is_refused() {
    let group = collectix::local(1).unwrap().remove(0);
    let refused =
        |work: Work<Group>, why| assert_error(&work.wait().unwrap_err(), ErrorKind::InvalidArgument, &[why]);
    refused(group.grow_to(3..3), "at least 3 and at most 2");
    refused(group.grow_to(..1), "at least 1 and at most 0");
    refused(group.lane("side").grow(), "a subgroup or a lane cannot grow");
    group.grow().wait().unwrap();
    refused(group.grow(), "shrunk or grown already");
}

#[test]
#[cfg_attr(not(any(target_os = "linux", windows)), ignore = "ranks are listed only on Linux and Windows")]
fn a_rank_that_was_left_out_comes_back_through_the_master_port_that_nobody_serves() {
    let port = Port::reserve();
    let groups = finish((0..3).map(|rank| port.builder(rank, 3).init()));
    let members = finish(groups[1..].iter().map(|group| group.with_timeout(Duration::from_secs(2)).shrink()));
    assert_eq!(groups[0].shrink().wait().unwrap_err().kind(), ErrorKind::Excluded);
    let members = Vec::from_iter(members.iter().map(|group| group.with_timeout(TIMEOUT)));
    assert_members(&admit(&members, [port.builder(0, 3).join_running()]), &[1, 2, 3]);
}

#[test]
fn one_live_member_is_enough_and_it_wants_the_token() {
    let [dead, live] = [(); 2].map(|()| Port::reserve());
    let (builder, number) = (at_a_store().token("sesame"), live.address.port());
    let groups =
        finish([builder.clone().rank(0, 2).init(), builder.rank(1, 2).ports(number..=number).init()]);
    let newcomer =
        Builder::new().timeout(TIMEOUT).dump_dir(None).members(format!("{}, {}", dead.address, live.address));

    let error = newcomer.clone().token("barley").join_running().wait().unwrap_err();
    assert_error(&error, ErrorKind::Join, &["do not accept it", "COLLECTIX_TOKEN"]);
    assert_error(
        &newcomer.clone().join_running().wait().unwrap_err(),
        ErrorKind::Settings,
        &["needs the job's"],
    );
    assert_members(&admit(&groups, [newcomer.token("sesame").join_running()]), &[0, 1, 2]);
}

#[test]
fn a_newcomer_that_cannot_join_says_why() {
    let fails = |builder: Builder, why| {
        assert_error(&builder.join_running().wait().unwrap_err(), ErrorKind::Join, &[why])
    };
    let (builder, soon) = (at_a_store().token("sesame"), Duration::from_secs(2));
    fails(builder.clone().timeout(soon), "no job has started at the store");
    let groups = found(&builder, 2);
    fails(builder.clone().token("barley"), "its job has another COLLECTIX_TOKEN");
    fails(builder.clone().timeout(soon), "has not called `grow` with room for it");
    await_applications(&groups, 0);
    drop(groups);
    fails(builder, "the job has ended");
    fails(Port::reserve().builder(0, 2), "set COLLECTIX_MEMBERS");
}
