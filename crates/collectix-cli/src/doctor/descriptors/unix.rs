//! How many files and sockets a process may have open, on Unix.

use rustix::process::{Resource, Rlimit, getrlimit};

pub fn limit() -> String {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let show = |limit: Option<u64>| limit.map_or("any number".into(), |limit| limit.to_string());
    if current == maximum {
        format!("{} a process", show(current))
    } else {
        format!("{} a process; `ulimit -n` can raise that to {}", show(current), show(maximum))
    }
}
