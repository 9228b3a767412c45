//! A rank that has no memory for a collective fails the group by its own name, and does not abort.

use collectix::ReduceOp::{self, Sum};
use collectix::{ErrorKind, Group, Result, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize, Serializer};

use crate::cluster::{in_processes_with, usage};
use crate::reference::{assert_error, assert_healthy};

/// What rank 1 may still allocate, and a size that is beyond that.
const HEADROOM: usize = 48 << 20;
const LARGE: usize = 2 * HEADROOM;

/// Runs `call` on what `prepare` has made, while rank 1 is short of memory.
fn assert_rank_1_is_named<T>(prepare: fn(&Group) -> T, call: fn(&Group, T) -> Result<()>) {
    // Each further arena of glibc would reserve more than the headroom.
    in_processes_with(&[("MALLOC_ARENA_MAX", "1")], 2, Transport::Auto, |world| {
        let group = world.new_group(&[0, 1]).wait().unwrap();
        let (input, usual) = (prepare(&group), getrlimit(Resource::As));
        assert_healthy(&world);
        if group.rank() == 1 {
            let current = Some((usage::address_space_bytes() + HEADROOM) as u64);
            setrlimit(Resource::As, Rlimit { current, ..usual }).unwrap();
        }
        let first = call(&group, input);
        assert!(group.rank() == 0 || first.is_err());
        let later = group.barrier().wait().unwrap_err();
        for error in first.err().iter().chain([&later]) {
            assert_error(error, ErrorKind::System, &["rank 1 has no memory for"]);
            assert_eq!(error.ranks(), [1]);
        }
        assert_healthy(&world);
    });
}

#[test]
fn for_an_output() {
    assert_rank_1_is_named(|_| vec![1_u8; LARGE / 2], |group, part| group.all_gather(part).wait().map(drop));
}

/// Serialises as this many bytes, and holds none.
#[derive(Deserialize)]
struct Padding(usize);

impl Serialize for Padding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let piece = " ".repeat(1 << 20);
        serializer.collect_seq(std::iter::repeat_n(&piece, self.0 >> 20))
    }
}

#[test]
fn for_its_own_value() {
    let padding = |group: &Group| Padding(group.rank() * LARGE);
    assert_rank_1_is_named(padding, |group, value| group.all_gather_value(&value).wait().map(drop));
    assert_rank_1_is_named(padding, |group, value| group.all_gather_value_owned(value).wait().map(drop));
}

#[test]
fn for_the_values_of_the_others() {
    assert_rank_1_is_named(
        |group| Padding((1 - group.rank()) * LARGE),
        |group, value| group.all_gather_value(&value).wait().map(drop),
    );
}

#[test]
fn for_sparse_rows() {
    // The first row cannot be packed. The second can be gathered, and not merged.
    assert_rank_1_is_named(
        |_| vec![1_u8; LARGE],
        |group, row| group.all_reduce_sparse(&[0], &row, row.len(), Sum).wait().map(drop),
    );
    assert_rank_1_is_named(
        |group| vec![1_u8; (1 - group.rank()) * HEADROOM * 2 / 3],
        |group, row| {
            group.all_reduce_sparse(&[0][group.rank()..], &row, HEADROOM * 2 / 3, Sum).wait().map(drop)
        },
    );
}

#[test]
fn for_the_private_copy_of_a_symmetric_buffer() {
    assert_rank_1_is_named(
        |group| group.symmetric::<u8>("buffer", LARGE).wait().unwrap(),
        // Only a user's operator makes a call on one host work on a copy.
        |_, buffer| buffer.all_reduce(ReduceOp::custom("max", &u8::max)).wait(),
    );
}
