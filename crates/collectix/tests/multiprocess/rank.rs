//! Starts a test's ranks as copies of the test binary, and gives each its group and its device.

use std::process::Command;
use std::{env, thread};

use collectix::ReduceOp::Sum;
use collectix::device::{Device, DeviceBuffer, cuda, hip};
use collectix::{Builder, Group, Vendor};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};

use crate::cluster::{Port, TIMEOUT, watchdog};
use crate::rig;

/// Set in the copies, to their rank.
const RANK: &str = "TEST_RANK";
const PORT: &str = "TEST_PORT";

/// The way that device memory travels.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Library,
    /// Through pinned memory, with a `wait_on` that holds the stream.
    StreamWait,
}

pub struct Rank {
    pub group: Group,
    pub device: Device,
    pub me: usize,
    metrics: Snapshotter,
}

/// Runs `body` as each of `size` ranks. The copies run only the calling test, from its start.
pub fn run(size: usize, path: Path, body: impl FnOnce(Rank)) {
    let _watchdog = watchdog();
    match env::var(RANK) {
        Ok(rank) => body(Rank::join(rank.parse().unwrap(), size, path)),
        Err(_) => start_copies(size, path),
    }
}

/// The launcher is of no use here, because it gives every rank the same variables.
fn start_copies(size: usize, path: Path) {
    let (port, thread) = (Port::reserve(), thread::current());
    // A wrong name would select no test, and so pass.
    let test = thread.name().filter(|name| name.contains("::")).expect("called on the test's own thread");
    let shares_a_device = device_count() < size;
    let start = |rank: usize| {
        let mut copy = Command::new(env::current_exe().unwrap());
        copy.args([test, "--exact", "--nocapture", "--quiet"])
            .env(RANK, rank.to_string())
            .env(PORT, port.address.port().to_string())
            .env("COLLECTIX_STREAM_WAIT", if path == Path::StreamWait { "1" } else { "0" });
        if shares_a_device {
            // NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
            copy.env("NCCL_HOSTID", format!("rank-{rank}"));
        }
        copy.spawn().unwrap()
    };
    let copies = Vec::from_iter((0..size).map(start));
    let statuses = Vec::from_iter(copies.into_iter().map(|mut copy| copy.wait().unwrap()));
    for (rank, status) in statuses.into_iter().enumerate() {
        assert!(status.success(), "rank {rank} ended with {status}");
    }
}

fn device_count() -> usize {
    rig::emulator_if_any();
    if rig::is_cuda() { cuda::probe() } else { hip::probe() }.unwrap().devices.len()
}

impl Rank {
    fn join(me: usize, size: usize, path: Path) -> Self {
        let recorder = DebuggingRecorder::new();
        let metrics = recorder.snapshotter();
        recorder.install().unwrap();
        if rig::emulator_if_any().is_some() {
            collectix_gpu_emulator::install_collectives();
        }
        let device = rig::device_numbered(me % device_count());
        let builder = Builder::new()
            .rank(me, size)
            .master("127.0.0.1", env::var(PORT).unwrap().parse().unwrap())
            .vendor(if path == Path::Library { Vendor::Required } else { Vendor::Off })
            .timeout(TIMEOUT)
            .dump_dir(None);
        Self { group: builder.init().wait().unwrap(), device, me, metrics }
    }

    pub fn upload(&self, elements: &[u32]) -> DeviceBuffer<u32> {
        rig::upload(&self.device, elements)
    }

    /// Makes a first call of two ranks, which may block while the library makes its communicator and connects it.
    ///
    /// Keep the result until the test ends. Freeing device memory waits for the device, and may hold up the driver.
    #[must_use]
    pub fn warm_up(&self, group: &Group) -> DeviceBuffer<u32> {
        let sum = group.all_reduce(self.upload(&[1 + self.me as u32; 4]), Sum).wait().unwrap();
        assert_eq!(sum.to_vec().unwrap(), [3; 4]);
        sum
    }

    /// Runs `call`, and checks by the metrics that its bytes went through the library and none through the host.
    #[track_caller]
    pub fn through_library<T>(&self, call: impl FnOnce() -> T) -> T {
        self.take_byte_counts();
        let result = call();
        let [library, host] = self.take_byte_counts();
        assert!(
            library > 0 && host == 0,
            "{library} bytes went through the library, and {host} through the host"
        );
        result
    }

    /// The bytes on the library's path and on the host's since the last reading.
    fn take_byte_counts(&self) -> [u64; 2] {
        let mut counts = [0; 2];
        for (key, _, _, value) in self.metrics.snapshot().into_vec() {
            if let ("collectix_device_bytes_total", DebugValue::Counter(bytes)) = (key.key().name(), value) {
                let is_host =
                    key.key().labels().any(|label| (label.key(), label.value()) == ("path", "host"));
                counts[usize::from(is_host)] += bytes;
            }
        }
        counts
    }
}
