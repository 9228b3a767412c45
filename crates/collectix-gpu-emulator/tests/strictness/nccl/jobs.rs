//! When a communicator is in progress, and what a thread may do meanwhile.

use super::*;
use crate::alone;

/// Leaves a job in progress for good, since its peer never comes.
fn join_in_vain() -> Member {
    Member::join(Id::new(), 0, 0)
}

aborts! {
    an_old_nccl_has_one_job_a_thread ["HIP_EMULATOR_NCCL" = "2.26.6"]: "while its job for another" => |_| {
        let [member, _] = pair();
        join_in_vain();
        member.all_reduce(COUNT, SUM);
    };
    an_old_nccl_keeps_a_job_in_its_thread ["HIP_EMULATOR_NCCL" = "2.18.5"]: "may not end" => |_| {
        thread::spawn(join_in_vain).join().unwrap();
    };
    the_oldest_nccl_aborts_only_the_calling_threads_job ["HIP_EMULATOR_NCCL" = "2.18.5"]: "by its own thread" => |_| {
        join_in_vain().abort().join().unwrap();
    };
    a_job_must_be_polled_even_if_it_is_quick: "seen to be idle" => |_| {
        let [member, _] = connected_pair();
        member.all_reduce(COUNT, SUM);
        pause();
        member.all_reduce(COUNT, SUM);
    };
    a_version_has_three_numbers ["HIP_EMULATOR_NCCL" = "2.18"]: "HIP_EMULATOR_NCCL is not valid" => |_| {};
}

#[test]
fn a_new_nccl_lets_a_thread_have_many_jobs() {
    alone(&[], |_| abort_all([join_in_vain(), join_in_vain()]));
}

#[test]
fn an_old_nccl_launches_a_collective_at_once() {
    alone(OLD, |_| {
        let (members, mut version) = (pair(), 0);
        ok!(ncclGetVersion(&raw mut version));
        assert_eq!(version, 21805);
        assert_eq!(members.map(|member| member.all_reduce(COUNT, SUM)), [0, 0]);
        assert_eq!(results(members), [3, 3]);
        abort_all(members);
    });
}

#[test]
fn a_new_nccl_waits_for_the_peers_in_its_first_launch_only() {
    alone(&[], |_| {
        let members @ [first, second] = pair();
        first.all_reduce(COUNT, SUM);
        pause();
        assert_eq!(first.poll(), IN_PROGRESS);
        second.sum();
        assert_eq!(results(members), [3, 3]);
        first.sum();
        second.sum();
        assert_eq!(results(members), [6, 6]);
        abort_all(members);
    });
}

#[test]
fn the_first_send_in_each_direction_waits_for_its_receive() {
    alone(&[], |_| {
        let members @ [first, second] = connected_pair();
        for (sender, receiver) in [(first, second), (second, first)] {
            sender.send(receiver.kit.device);
            pause();
            assert_eq!(sender.poll(), IN_PROGRESS);
            receiver.receive(sender.kit.device);
            results(members);
        }
        first.kit.add(4);
        first.send(1);
        first.settle();
        pause();
        assert!(first.kit.is_busy(), "a send ends only once it has been received");
        second.receive(0);
        assert_eq!(results(members), [7, 7]);
        abort_all(members);
    });
}

#[test]
fn two_members_of_one_host_may_not_share_a_device() {
    const INVALID_USAGE: u32 = 5;
    alone(&[], |_| {
        let id = Id::new();
        let members = [0, 1].map(|rank| Member::join(id, rank, 0));
        until(|| members.map(Member::poll) == [INVALID_USAGE; 2]);
        abort_all(members);
    });
}
