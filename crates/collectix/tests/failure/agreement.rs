//! All survivors get one answer from `agree`.

use crate::check::assert_healthy;
use crate::stage;

#[test]
fn the_answer_is_yes_only_if_all_say_so() {
    stage::run(4, |group| {
        let votes = (0..16).map(|ayes: usize| group.agree(ayes >> group.rank() & 1 == 1).wait().unwrap());
        assert_eq!(votes.collect::<Vec<_>>(), Vec::from_iter((0..16).map(|ayes| ayes == 15)));
        assert_healthy(group, &[0, 1, 2, 3]);
    });
}

#[test]
fn many_may_be_in_flight_and_ranks_may_exit_on_the_last() {
    stage::run_and_exit(4, |group| {
        let works: Vec<_> = (0..20).map(|objector| group.agree(objector % 5 != group.rank())).collect();
        for (objector, work) in works.into_iter().enumerate() {
            assert_eq!(work.wait().unwrap(), objector % 5 == 4);
        }
    });
}

#[test]
fn a_member_that_shrinks_instead_objects() {
    stage::run(3, |group| {
        if group.rank() != 1 {
            assert!(!group.agree(true).wait().unwrap());
        }
        assert_healthy(&group.shrink().wait().unwrap(), &[0, 1, 2]);
    });
}

#[cfg(unix)]
mod with_a_death {
    use std::time::Duration;

    use collectix::ErrorKind;

    use crate::check::{assert_blames, assert_prompt};
    use crate::stage::{self, board, fate};

    #[test]
    fn the_dead_have_no_vote_and_the_group_fails() {
        stage::run(4, |group| {
            if group.rank() == 0 {
                fate::die();
            }
            assert!(group.agree(true).wait().unwrap());
            assert_prompt("agreeing after a death");
            assert!(!group.agree(group.rank() != 2).wait().unwrap());
            assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::PeerLost, 0, "");
        });
    }

    #[test]
    fn survivors_decide_alike_when_the_only_objector_dies_at_any_moment() {
        for (victim, delay) in [(0, 3), (0, 11), (2, 7)] {
            stage::run(4, |group| {
                if group.rank() == victim {
                    fate::after(Duration::from_millis(delay), fate::die);
                }
                let refusals =
                    (0..).take_while(|_| !group.agree(group.rank() != victim).wait().unwrap()).count();
                board::assert_alike("refusals", &refusals.to_string());
            });
        }
    }
}
