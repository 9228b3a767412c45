//! Groups made from groups.

use collectix::ReduceOp::Max;
use collectix::{ErrorKind, Group, Transport};

use crate::cluster::{SHM, finish, in_processes, on_every_link, with_every_link};
use crate::reference::{BEYOND_WINDOW, assert_error, assert_healthy, message};

/// The world ranks of the members, as they report them themselves.
fn members(group: &Group, world: &Group) -> Vec<usize> {
    let members = group.all_gather(vec![world.rank()]).wait().unwrap();
    assert!(members.iter().copied().eq((0..).map_while(|rank| group.world_rank(rank))));
    members
}

#[test]
fn split_groups_by_color_and_orders_by_key_then_rank() {
    on_every_link(6, |world| {
        let (color, key) = [(7, 5), (usize::MAX, 0), (7, 1), (0, 0), (7, 5), (0, 0)][world.rank()];
        let expected: &[usize] = match color {
            7 => &[2, 0, 4],
            0 => &[3, 5],
            _ => &[1],
        };
        let group = world.split(color, key).wait().unwrap();
        assert_eq!(members(&group, &world), expected);
        let nested = group.split(group.rank() % 2, 0).wait().unwrap();
        assert!(members(&nested, &world).iter().eq(expected.iter().skip(group.rank() % 2).step_by(2)));
    });
}

#[test]
fn new_group_needs_only_its_members_and_keeps_their_order() {
    on_every_link(4, |world| {
        for list in [&[3, 0, 2][..], &[1], &[3, 0, 2], &[2, 1]] {
            if list.contains(&world.rank()) {
                assert_eq!(members(&world.new_group(list).wait().unwrap(), &world), list);
            }
        }
        assert_healthy(&world);
    });
}

fn call_overlapping_groups_in_different_orders(world: Group) {
    let me = world.rank();
    let mut lists = vec![&[0, 1, 2][..], &[2, 1, 0], &[0, 1], &[1, 2], &[2, 0]];
    lists.retain(|list| list.contains(&me));
    lists.rotate_left(me);
    let groups = finish(lists.iter().map(|list| world.new_group(list)));
    let data = |list: &[usize], rank: usize| message(100 * list.len() + 10 * list[0] + rank, BEYOND_WINDOW);
    let results =
        finish(groups.iter().zip(&lists).map(|(group, list)| group.all_reduce(data(list, me), Max)));
    for (result, list) in results.into_iter().zip(lists) {
        assert!(result == data(list, *list.iter().max().unwrap()), "{list:?}");
    }
}

#[test]
fn overlapping_groups_may_be_called_in_different_orders() {
    for transport in [SHM, Transport::Tcp] {
        in_processes(3, transport, call_overlapping_groups_in_different_orders);
    }
    on_every_link(3, call_overlapping_groups_in_different_orders);
}

#[test]
fn a_small_call_passes_a_large_one_that_is_stuck_on_an_absent_rank() {
    with_every_link(2, |worlds| {
        let twins = finish(worlds.iter().map(|world| world.new_group(&[0, 1])));
        let large = |rank: usize| worlds[rank].broadcast(message(rank, 2 * BEYOND_WINDOW), 0);
        let stuck = large(0);
        for round in 0..100 {
            assert_eq!(
                finish(twins.iter().map(|twin| twin.all_reduce(vec![round + twin.rank()], Max))),
                [[round + 1]; 2]
            );
        }
        assert!(!stuck.is_completed());
        assert!(finish([stuck, large(1)])[1] == message(0, 2 * BEYOND_WINDOW));
    });
}

#[test]
fn a_subgroup_outlives_its_parent() {
    on_every_link(4, |world| {
        let half = world.split(world.rank() / 2, 0).wait().unwrap();
        drop(world);
        assert_healthy(&half);
        let quarter = half.new_group(&[1, 0]).wait().unwrap();
        drop(half);
        assert_healthy(&quarter);
    });
}

#[test]
fn a_subgroup_fails_alone() {
    on_every_link(3, |world| {
        let twin = world.split(0, 0).wait().unwrap();
        let error = twin.all_reduce(message(0, BEYOND_WINDOW + world.rank()), Max).wait().unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["world/color 0"]);
        assert!(
            world.all_reduce(message(world.rank(), BEYOND_WINDOW), Max).wait().unwrap()
                == message(2, BEYOND_WINDOW)
        );
    });
}

#[test]
fn threads_may_call_different_groups_of_one_rank_at_once() {
    on_every_link(3, |world| {
        let groups = finish((0..3).map(|_| world.split(0, 0)));
        std::thread::scope(|scope| {
            for (index, group) in groups.iter().enumerate() {
                scope.spawn(move || {
                    for round in 0..60 {
                        let data =
                            |rank| message(100 * index + round + rank, [1, 999, 50_000][(round + index) % 3]);
                        let mut own = data(group.rank());
                        group.blocking().all_reduce(&mut own, Max).unwrap();
                        assert!(own == data(2));
                    }
                });
            }
        });
    });
}
