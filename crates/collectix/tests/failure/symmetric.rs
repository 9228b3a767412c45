//! Waits and accesses whose peer is gone.

use collectix::{Compare, ErrorKind};

use crate::check::{assert_blames, assert_prompt};
use crate::stage::{self, board, fate};

#[test]
fn a_wait_for_a_signal_names_a_killed_rank() {
    stage::run(6, |group| {
        let flags = group.symmetric("flags", 1).wait().unwrap();
        board::meet("allocated");
        if group.rank() == 3 {
            fate::die();
        }
        let error = flags.blocking().wait_until(0, Compare::Equal(1)).unwrap_err();
        assert_prompt("ending a wait for a signal");
        assert_blames(&error, ErrorKind::PeerLost, 3, "");
    });
}

#[test]
fn a_get_from_a_killed_rank_on_another_host_names_it() {
    stage::Job::new(2, stage::Link::Tcp).run(|group| {
        let data = group.symmetric::<u8>("data", 1 << 20).wait().unwrap();
        board::meet("allocated");
        if group.rank() == 1 {
            fate::die();
        }
        let error =
            std::iter::repeat_with(|| data.get(vec![0; 1 << 20], 1, 0).wait()).find_map(Result::err).unwrap();
        assert_blames(&error, ErrorKind::PeerLost, 1, "died");
    });
}

#[test]
fn a_wait_names_the_only_other_rank_once_that_has_left() {
    stage::run_and_exit(2, |group| {
        let flags = group.symmetric("flags", 1).wait().unwrap();
        if group.rank() == 0 {
            assert_blames(
                &flags.wait_until(0, Compare::Equal(1)).wait().unwrap_err(),
                ErrorKind::PeerLost,
                1,
                "",
            );
        }
    });
}
