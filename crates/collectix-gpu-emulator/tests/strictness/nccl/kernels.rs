//! The order of kernels, their buffers and their time, and members that disagree.

use std::time::{Duration, Instant};

use collectix_gpu_emulator::install;

use super::*;
use crate::alone;

aborts! {
    a_collective_is_checked_for_races: "nothing orders the write by ncclAllReduce" => |_| {
        let [member, _] = connected_pair();
        member.sum();
        member.kit.with_stream(0).download();
    };
}

#[test]
fn launches_in_different_orders_deadlock() {
    alone(&[], |_| {
        let (a, b) = (connected_pair(), connected_pair());
        [a[0], b[0], a[1], b[1]].into_iter().for_each(Member::sum);
        assert_eq!([results(a), results(b)], [[6, 6]; 2]);

        let crossed = [a[0], b[0], b[1], a[1]];
        crossed.into_iter().for_each(Member::sum);
        pause();
        assert!(crossed.iter().all(|member| member.kit.is_busy()));
        abort_all(crossed);
    });
}

#[test]
fn lone_transfers_run_side_by_side_unless_they_are_told_to_take_turns() {
    alone(&[], |_| {
        let (out, back) = (pair(), pair());
        let _ = [out[0].send(1), back[1].send(0), out[1].receive(0), back[0].receive(1)];
        let _ = [results(out), results(back)];
        // Now that they are connected, each device launches its send before its receive.
        let exchange = || {
            let _ = [out[0].send(1), back[1].send(0)];
            let _ = [out[0].settle(), back[1].settle()];
            let _ = [out[1].receive(0), back[0].receive(1)];
            [out[0], out[1], back[0], back[1]].map(Member::settle)
        };
        exchange();
        assert_eq!([results(out), results(back)], [[1, 1], [2, 2]]);

        out.iter().for_each(|member| install().order_lone_transfers(&member.kit.device()));
        let members = exchange();
        pause();
        assert!(members.iter().all(|member| member.kit.is_busy()));
        abort_all(members);
    });
}

#[test]
fn a_group_is_one_kernel_and_may_use_pinned_memory() {
    alone(&[], |_| {
        let members = pair();
        for member in members {
            let (Kit { memory, host, stream, device, .. }, comm) = (member.kit, member.enter());
            ok!(ncclGroupStart());
            ok!(ncclAllReduce(memory, host, 1usize, UINT32, SUM, comm, stream));
            for (index, peer) in [(1, 1 - device), (2, device), (3, 1 - device)] {
                ok!(ncclRecv(host + 4 * index, 1usize, UINT32, peer, comm, stream));
                ok!(ncclSend(memory, 1usize, UINT32, peer, comm, stream));
            }
            assert_eq!(status!(ncclGroupEnd()), IN_PROGRESS);
        }
        results(members);
        // SAFETY: the memory is pinned and aligned, and the kernels have ended.
        let received = members.map(|member| unsafe { *(member.kit.host as *const [u32; 4]) });
        assert_eq!(received, [[3, 2, 1, 2], [3, 1, 2, 1]]);
        abort_all(members);
    });
}

#[test]
fn a_kernels_time_counts_from_when_the_last_member_starts() {
    const TIME: Duration = Duration::from_millis(50);
    alone(&[], |_| {
        let members @ [first, second] = connected_pair();
        install().set_collective_time(&first.kit.device(), TIME);
        first.sum();
        pause();
        let start = Instant::now();
        second.sum();
        first.kit.synchronize();
        assert!(start.elapsed() >= TIME);
        abort_all(members);
    });
}

#[test]
fn another_operation_gives_garbage_and_another_size_hangs() {
    const MAX: u32 = 2;
    alone(&[], |_| {
        let members @ [first, second] = connected_pair();
        let _ = [first.all_reduce(COUNT, SUM), second.all_reduce(COUNT, MAX)];
        assert_eq!(results(members), [6, 3]);

        let _ = [first.all_reduce(COUNT, SUM), second.all_reduce(COUNT - 1, SUM)];
        pause();
        assert!(members.iter().all(|member| member.settle().kit.is_busy()));
        abort_all(members);
        assert!(members.iter().all(|member| !member.kit.is_busy()));
    });
}
