//! Says what each rank waits for, when a run cannot reach its end.

use std::fmt::Write;
use std::time::Duration;

use collectix::driver::DrivenRank;
use collectix_core::dump::{CallRecord, CallState, Dump};
use collectix_core::fault::name_ranks;

use crate::world::{ProgramState, RunId, Stall};
use crate::{Error, ErrorKind};

/// How many ranks are described.
const SHOWN: usize = 100;

pub fn explain(why: Stall, ranks: &[Option<DrivenRank>], run: RunId) -> Error {
    let program_states = run.with(|world| world.program_states()).unwrap_or_default();
    let (kind, mut message) = match why {
        Stall::Deadlock | Stall::Timeout => (ErrorKind::Deadlock, "deadlock".to_owned()),
        Stall::TimeLimit(limit) => (
            ErrorKind::TimeLimit,
            format!("the run would go past its limit of {:?}", Duration::from_nanos(limit)),
        ),
    };
    let (stuck, gone): (Vec<usize>, Vec<usize>) =
        (0..program_states.len()).partition(|&rank| program_states[rank] == ProgramState::Running);
    let rank_of = |&node: &usize| run.with(|world| world.rank_of(node)).unwrap_or(node);
    for node in stuck.iter().take(SHOWN) {
        let (rank, driven) = (rank_of(node), ranks.get(*node).and_then(Option::as_ref));
        let waits = driven.map_or_else(|| vec!["to be admitted".to_owned()], |driven| waits(&driven.dump()));
        if waits.is_empty() {
            _ = write!(message, "\n  rank {rank} is in no call");
        }
        waits.iter().for_each(|wait| _ = write!(message, "\n  rank {rank} waits {wait}"));
    }
    if stuck.len() > SHOWN {
        _ = write!(message, "\n  and {} more ranks", stuck.len() - SHOWN);
    }
    for (program_state, fate) in [
        (ProgramState::Returned, "returned"),
        (ProgramState::Crashed, "crashed"),
        (ProgramState::Paused, "paused"),
    ] {
        let ranks: Vec<usize> =
            gone.iter().filter(|&&node| program_states[node] == program_state).map(rank_of).collect();
        if !ranks.is_empty() {
            _ = write!(message, "\n  {fate}: {}", name_ranks(&ranks));
        }
    }
    Error::new(kind, message).blaming(stuck.iter().map(rank_of).collect())
}

/// The pending calls. The timeout that gives a deadlock away has just ended its own call, so that counts too.
pub fn stuck_calls(dump: &Dump) -> impl Iterator<Item = &CallRecord> {
    dump.calls.iter().filter(|call| match call.state {
        CallState::Pending => true,
        CallState::Failed => call.ended_ns == Some(dump.written_ns),
        CallState::Done => false,
    })
}

/// Leaves out collectives that are merely queued behind another.
fn waits(dump: &Dump) -> Vec<String> {
    let describe = |call: &CallRecord| {
        let group = dump.groups.iter().find(|group| group.id == call.group);
        let group = group.map(|group| format!(" on group \"{}\"", group.name)).unwrap_or_default();
        let whom = match &call.waiting_for[..] {
            [] => String::new(),
            ranks => format!("for {} ", name_ranks(ranks)),
        };
        format!("{whom}in {}{group} at {}", call.call, call.origin)
    };
    stuck_calls(dump)
        .filter(|call| call.seq.is_none() || !call.waiting_for.is_empty())
        .map(describe)
        .collect()
}
