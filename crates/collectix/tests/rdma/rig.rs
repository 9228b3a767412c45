//! Jobs that use RDMA, what shows that they do, and devices that a test may break.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use collectix::{Group, Transport};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};

use crate::stage::{Job, Link, board};

static METRICS: LazyLock<Snapshotter> = LazyLock::new(|| {
    let recorder = DebuggingRecorder::new();
    let snapshotter = recorder.snapshotter();
    recorder.install().unwrap();
    snapshotter
});

/// Every rank insists on RDMA.
pub fn insisting(size: usize) -> Job {
    Job::new(size, Link::Tcp).setting("COLLECTIX_TRANSPORT", "rdma")
}

/// Ranks 0 and 2 share memory, as on one host, and reach rank 1 by RDMA.
pub fn on_two_hosts(body: impl FnOnce(&Group)) {
    Job::new(3, Link::Mixed).setting("COLLECTIX_RDMA", "1").run_joining(|builder| {
        LazyLock::force(&METRICS);
        let transport = if board::me() == 1 { Transport::Rdma } else { Transport::Auto };
        let group = builder.transport(transport).init().wait().unwrap();
        body(&group);
        board::meet("finished");
    });
}

/// The types of this rank's open links, such as `rdma+shm`.
pub fn links(group: &Group) -> String {
    let peers = group.flight_record().peers.into_iter().filter(|peer| peer.rank != board::me());
    Vec::from_iter(BTreeSet::from_iter(peers.filter_map(|peer| peer.link))).join("+")
}

/// How many bytes peers have written straight into this rank's buffers.
pub fn placed_bytes() -> u64 {
    // Taking a snapshot resets the counters.
    static TOTAL: AtomicU64 = AtomicU64::new(0);
    for (key, _, _, value) in METRICS.snapshot().into_vec() {
        if let ("collectix_rdma_placed_bytes_total", DebugValue::Counter(bytes)) = (key.key().name(), value) {
            TOTAL.fetch_add(bytes, Relaxed);
        }
    }
    TOTAL.load(Relaxed)
}

/// Sets a variable for this rank alone, before it joins.
#[allow(unsafe_code)]
pub fn set(name: &str, value: &str) {
    // SAFETY: the process's other threads are waiting for the test and for its input, and read no variable.
    unsafe { std::env::set_var(name, value) };
}

/// A Soft-RoCE device on an interface that leads nowhere. The test's own process makes and removes it.
pub struct Island(pub String);

impl Island {
    pub fn new(number: u8) -> Self {
        let name = format!("island{number}");
        if !collectix::launch::is_rank() {
            shell(&format!(
                "ip link add {name} type dummy && ip address add 198.18.{number}.1/24 dev {name} && \
                 ip link set {name} up && rdma link add {name} type rxe netdev {name}"
            ));
        }
        Self(name)
    }

    /// Breaks every queue pair of the device.
    pub fn remove_address(&self) {
        shell(&format!("ip address flush dev {}", self.0));
    }
}

impl Drop for Island {
    fn drop(&mut self) {
        if !collectix::launch::is_rank() {
            shell(&format!("rdma link delete {0} && ip link delete {0}", self.0));
        }
    }
}

fn shell(command: &str) {
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success(), "{command}");
}
