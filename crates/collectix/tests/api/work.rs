//! A `Work` under any executor or none, and whatever is done to it.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::time::Duration;

use collectix::ReduceOp::Max;
use collectix::{Buffer, BufferMut, Error, Group, Transport, Work};

use crate::cluster::{Link, Port, SHM, TIMEOUT, finish, in_processes, on_every_link, with_every_link};
use crate::reference::{BEYOND_WINDOW, assert_healthy, message};

fn greatest(group: &Group, len: usize) -> Work<Vec<u32>> {
    group.all_reduce(message(group.rank(), len), Max)
}

/// Joins and reduces without ever blocking, so that one thread can be all three ranks.
async fn three_ranks() {
    for transport in [SHM, Transport::Tcp] {
        let port = Port::reserve();
        let rank = |rank| {
            let joining = port.builder(rank, 3).transport(transport).init();
            async move {
                let group = joining.await?;
                for len in [1, 5000, 400_000] {
                    assert!(greatest(&group, len).await? == message(2, len));
                }
                group.barrier().await
            }
        };
        // Unlike the library's timeouts, nothing here would notice a waker that is never woken.
        let _watchdog = crate::cluster::watchdog();
        futures::future::try_join_all([2, 1, 0].map(rank)).await.unwrap();
    }
}

#[test]
fn handles_and_errors_can_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    fn spawnable<T: Future + Send + 'static>() {}
    shared::<(Group, Error)>();
    spawnable::<Work<Vec<f32>>>();
}

#[tokio::test]
async fn awaited_under_single_threaded_tokio() {
    three_ranks().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn awaited_under_multi_threaded_tokio() {
    for task in [tokio::spawn(three_ranks()), tokio::spawn(three_ranks())] {
        task.await.unwrap();
    }
}

#[test]
fn awaited_under_actix() {
    actix::System::new().block_on(three_ranks());
}

#[test]
fn awaited_under_the_futures_executor() {
    futures::executor::block_on(three_ranks());
}

#[tokio::test]
async fn waited_for_inside_a_runtime() {
    with_every_link(2, |groups| {
        assert_eq!(finish(groups.iter().map(|group| greatest(group, 1))), [[1000]; 2])
    });
}

/// Hands its elements over when it is dropped.
struct Reporting(Vec<u32>, mpsc::Sender<Vec<u32>>);

impl Buffer for Reporting {
    type Element = u32;

    fn elements(&self) -> collectix::Elements<'_, u32> {
        self.0.elements()
    }
}

impl BufferMut for Reporting {
    fn elements_mut(&mut self) -> collectix::ElementsMut<'_, u32> {
        self.0.elements_mut()
    }
}

impl Drop for Reporting {
    fn drop(&mut self) {
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

fn drop_everything_and_sleep(group: Group) {
    let (sender, results) = mpsc::channel();
    let last = group.size() - 1;
    drop(group.all_reduce(Reporting(message(group.rank(), BEYOND_WINDOW), sender), Max));
    drop(group);
    assert!(results.recv_timeout(TIMEOUT).unwrap() == message(last, BEYOND_WINDOW));
}

#[test]
fn a_call_finishes_while_every_caller_sleeps_with_its_work_and_group_dropped() {
    for transport in [SHM, Transport::Tcp] {
        in_processes(3, transport, drop_everything_and_sleep);
    }
    on_every_link(3, drop_everything_and_sleep);
}

#[test]
fn a_call_advances_while_its_work_is_held_and_never_polled() {
    with_every_link(3, |groups| {
        let unpolled = [greatest(&groups[0], BEYOND_WINDOW), greatest(&groups[1], BEYOND_WINDOW)];
        assert!(greatest(&groups[2], BEYOND_WINDOW).wait().unwrap() == message(2, BEYOND_WINDOW));
        finish(unpolled);
    });
}

#[test]
fn a_thousand_calls_in_flight_keep_the_order_in_which_they_were_made() {
    on_every_link(3, |group| {
        let data = |call: usize, rank| message(call + rank, call % 7 * 500);
        let mut works: Vec<_> =
            (0..1000).map(|call| (call, group.all_reduce(data(call, group.rank()), Max))).collect();
        works.rotate_right(group.rank() * 333);
        for (call, work) in works {
            assert!(work.wait().unwrap() == data(call, 2));
        }
    });
}

#[test]
fn dropped_and_forgotten_works_still_serve_the_peers() {
    on_every_link(3, |group| {
        for len in [1, 300_000] {
            let work = greatest(&group, len);
            match group.rank() {
                0 => assert!(work.wait().unwrap() == message(2, len)),
                1 => drop(work),
                _ => std::mem::forget(work),
            }
        }
        assert_healthy(&group);
    });
}

#[test]
fn cancelling_after_any_number_of_polls_harms_nothing() {
    on_every_link(2, |group| {
        for polls in 0..40 {
            let mut work = greatest(&group, 300_000);
            if group.rank() == polls % 2 {
                let mut context = Context::from_waker(Waker::noop());
                let _ = (0..polls / 2).find(|_| Pin::new(&mut work).poll(&mut context).is_ready());
            } else {
                assert!(work.wait().unwrap() == message(1, 300_000));
            }
        }
        assert_healthy(&group);
    });
}

#[test]
fn only_the_latest_waker_needs_waking() {
    with_every_link(2, |groups| {
        let mut early = greatest(&groups[0], 1);
        assert!(Pin::new(&mut early).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let late = async { greatest(&groups[1], 1).await };
        let results = futures::executor::block_on(futures::future::try_join(early, late)).unwrap();
        assert_eq!(results, (vec![1000], vec![1000]));
    });
}

#[test]
fn an_expired_wait_leaves_the_work_running_and_the_group_healthy() {
    with_every_link(2, |groups| {
        let early = greatest(&groups[0], 300_000);
        for milliseconds in [0, 1, 20] {
            assert!(!early.wait_timeout(Duration::from_millis(milliseconds)) && !early.is_completed());
        }
        let late = greatest(&groups[1], 300_000);
        assert!(early.wait_timeout(Duration::MAX) && early.is_completed());
        assert!(finish([early, late]).iter().all(|result| *result == message(1, 300_000)));
        finish(groups.iter().map(Group::barrier));
    });
}

#[test]
fn a_waker_may_use_the_group() {
    struct Reentrant(Group, mpsc::Sender<()>);

    impl std::task::Wake for Reentrant {
        fn wake(self: Arc<Self>) {
            self.0.new_group(&[0]).wait().unwrap();
            let _ = self.1.send(());
        }
    }

    let (groups, (sender, woken)) = (Link::Local.groups(2), mpsc::channel());
    let waker = Waker::from(Arc::new(Reentrant(groups[0].clone(), sender)));
    let mut work = groups[0].barrier();
    // It wakes itself for as long as it spins, and then leaves the waker with its rank.
    while Pin::new(&mut work).poll(&mut Context::from_waker(&waker)).is_pending() && woken.try_recv().is_ok()
    {
    }
    groups[1].barrier().wait().unwrap();
    woken.recv_timeout(TIMEOUT).unwrap();
    work.wait().unwrap();
}
