//! What this process uses. Only a test that has a process to itself learns anything from it.

use std::fs;
use std::time::Duration;

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The IPv4 ports on which this process, and no other, listens.
pub fn listening_ports() -> Vec<u16> {
    const LISTEN: &str = "0A";
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = descriptors.flat_map(|descriptor| fs::read_link(descriptor.path())).collect();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_own = fields[3] == LISTEN && own.contains(&format!("socket:[{}]", fields[9]).into());
        is_own.then(|| u16::from_str_radix(fields[1].split_once(':').unwrap().1, 16).unwrap())
    };
    fs::read_to_string("/proc/self/net/tcp").unwrap().lines().filter_map(port).collect()
}

pub fn threads() -> usize {
    status("Threads:")
}

pub fn resident_bytes() -> usize {
    status("VmRSS:") << 10
}

pub fn address_space_bytes() -> usize {
    status("VmSize:") << 10
}

pub fn peak_resident_bytes() -> usize {
    status("VmHWM:") << 10
}

/// Of the living threads. Unlike the process's own total, theirs is counted in nanoseconds.
pub fn cpu_time() -> Duration {
    let nanos = |text: String| text.split(' ').next().unwrap().parse().unwrap();
    of_each_thread("schedstat").map(nanos).map(Duration::from_nanos).sum()
}

/// How often the living threads have gone to sleep.
pub fn sleeps() -> usize {
    of_each_thread("status").map(|text| field(&text, "voluntary_ctxt_switches:")).sum()
}

fn of_each_thread(file: &str) -> impl Iterator<Item = String> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.map(move |thread| fs::read_to_string(thread.path().join(file)).unwrap())
}

fn status(name: &str) -> usize {
    field(&fs::read_to_string("/proc/self/status").unwrap(), name)
}

fn field(status: &str, name: &str) -> usize {
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}
