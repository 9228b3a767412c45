//! A rank that prefers RDMA uses TCP where it must, and one that insists gets an error with the reason.

use collectix::{Builder, ErrorKind, Transport};

use crate::check::{SMALL, assert_healthy, sum};
use crate::rig::{Island, insisting, links, set};
use crate::stage::{Job, Link, board};

/// Two ranks that prefer RDMA, and end up with the `expected` link. Rank 1 changes its user, so that they share no memory.
#[allow(unsafe_code)]
fn preferring(prepare: impl FnOnce(), expected: &str) {
    Job::new(2, Link::Tcp).setting("COLLECTIX_RDMA", "1").run_joining(|builder| {
        // SAFETY: it takes any number.
        assert!(board::me() == 0 || unsafe { libc::seteuid(65534) } == 0);
        prepare();
        let group = builder.transport(Transport::Auto).init().wait().unwrap();
        assert_healthy(&group, &[0, 1]);
        assert_eq!(links(&group), expected);
    });
}

fn first_error(builder: Builder) -> collectix::Error {
    builder.init().wait().and_then(|group| sum(&group, SMALL, 0)).unwrap_err()
}

#[test]
fn a_job_with_no_device_runs_all_the_same() {
    Job::new(3, Link::Mixed).setting("COLLECTIX_RDMA", "1").run_joining(|builder| {
        set("COLLECTIX_RDMA_DEVICE", "no-such-device");
        let group = builder.init().wait().unwrap();
        assert_healthy(&group, &[0, 1, 2]);
        assert_eq!(links(&group), if board::me() == 1 { "tcp" } else { "shm+tcp" });
    });
}

#[test]
fn insisting_with_no_device_fails_before_any_peer_is_met() {
    insisting(2).run_joining(|builder| {
        set("COLLECTIX_RDMA_DEVICE", "no-such-device");
        let error = first_error(builder);
        assert_eq!(error.kind(), ErrorKind::Settings);
        assert!(error.to_string().contains("the transport is rdma, which cannot be used: "), "{error}");
    });
}

#[test]
#[ignore = "needs an RDMA device and root: scripts/test-rdma"]
fn ranks_that_cannot_share_memory_use_rdma() {
    preferring(|| (), "rdma");
}

#[test]
#[ignore = "needs an RDMA device and root: scripts/test-rdma"]
fn a_peer_with_no_device_is_reached_by_tcp() {
    for lacking in [0, 1] {
        preferring(
            || set("COLLECTIX_RDMA_DEVICE", if board::me() == lacking { "no-such-device" } else { "" }),
            "tcp",
        );
    }
}

#[test]
#[ignore = "needs an RDMA device and root: scripts/test-rdma"]
#[allow(unsafe_code)]
fn a_peer_that_may_lock_too_little_memory_is_reached_by_tcp() {
    let limit = libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 };
    // SAFETY: it only reads the limit. Root is not bound by that, so it binds only the rank that has changed its user.
    preferring(|| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &raw const limit) }, 0), "tcp");
}

#[test]
#[ignore = "needs Soft-RoCE and root: scripts/test-rdma"]
fn with_no_route_tcp_is_used_unless_the_ranks_insist() {
    let islands = [Island::new(0), Island::new(1)];
    let choose_island = || set("COLLECTIX_RDMA_DEVICE", &islands[board::me()].0);
    preferring(choose_island, "tcp");
    insisting(2).run_joining(|builder| {
        choose_island();
        let error = first_error(builder).to_string();
        assert!(error.contains("the transport is rdma, and rank") && error.contains("route"), "{error}");
        board::meet("failed");
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_rank_that_insists_takes_no_other_link_whichever_rank_dials() {
    for insisting in [0, 1] {
        Job::new(2, Link::Tcp).run_joining(|builder| {
            let transport = if board::me() == insisting { Transport::Rdma } else { Transport::Tcp };
            let error = first_error(builder.transport(transport)).to_string();
            assert!(error.contains("rdma"), "{error}");
            board::meet("failed");
        });
    }
}
