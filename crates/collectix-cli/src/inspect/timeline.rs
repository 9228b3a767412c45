//! The calls in Chrome's trace event format, which Perfetto opens: one process for each rank, one track for each group.
//!
//! Perfetto drops slices that overlap without nesting, so calls in flight together get further tracks.

use std::collections::BTreeMap;
use std::io::{self, Write};

use collectix_core::dump::{CallRecord, CallState};
use serde_json::{Value, json};

use super::format::time;
use super::group::{RankRecord, method};
use super::{Job, clock};

/// Each slice is shortened by this, so that two that touch do not overlap when a reader rounds their times.
const GAP_NS: u64 = 2;

/// A call's time on its rank's own clock.
struct Slice<'a> {
    call: &'a CallRecord,
    start_ns: u64,
    end_ns: u64,
}

pub fn write(job: &Job, out: &mut impl Write) -> io::Result<()> {
    let skews = clock::skews(&job.groups);
    let skew = |rank| skews.get(&rank).copied().unwrap_or(0);
    let aligned = |rank, ns| i128::from(ns) - skew(rank);
    // A double cannot hold the time since 1970 to the nanosecond.
    let times = job.dumps.values().flat_map(|dump| dump.calls.iter().map(|call| (dump.rank, call.made_ns)));
    let zero = times.map(|(rank, ns)| aligned(rank, ns)).min().unwrap_or(0);

    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));

    // Perfetto takes id 0 for the idle task, and a thread with its process's id for the main one.
    let pids: BTreeMap<usize, usize> = job.dumps.keys().copied().zip(1..).collect();
    let mut tid = pids.len();
    for (&rank, pid) in &pids {
        let name = process_name(rank, skew(rank));
        emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        emit(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}))?;
    }
    for group in &job.groups {
        for (&rank, part) in &group.parts {
            let pid = pids[&rank];
            for (index, track) in tracks(part, job.dumps[&rank].written_ns).into_iter().enumerate() {
                tid += 1;
                let name = if index == 0 { group.to_string() } else { format!("{group} ({})", index + 1) };
                emit(
                    json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
                )?;
                for slice in track {
                    emit(slice.event(pid, tid, aligned(rank, slice.start_ns) - zero))?;
                }
            }
        }
    }
    out.write_all(b"\n]}\n")
}

fn process_name(rank: usize, skew_ns: i128) -> String {
    let amount = time(u64::try_from(skew_ns.abs()).unwrap_or(u64::MAX));
    match skew_ns {
        0 => format!("rank {rank}"),
        1.. => format!("rank {rank} (clock set back {amount})"),
        ..0 => format!("rank {rank} (clock set forward {amount})"),
    }
}

/// Puts each call on the first track that is free. Collectives choose first, so they stay on one.
fn tracks<'a>(part: &RankRecord<'a>, written_ns: u64) -> Vec<Vec<Slice<'a>>> {
    let collectives = part.collectives.iter().map(|(&index, &call)| (call, part.start_ns(index, call)));
    let mut p2p: Vec<_> = part.p2p.iter().map(|&call| (call, call.made_ns)).collect();
    p2p.sort_by_key(|&(_, start_ns)| start_ns);

    let mut tracks = Vec::<Vec<Slice>>::new();
    for (call, start_ns) in collectives.chain(p2p) {
        let slice = Slice { call, start_ns, end_ns: call.ended_ns.unwrap_or(written_ns).max(start_ns) };
        match tracks.iter_mut().find(|track| track.last().is_some_and(|last| last.end_ns <= start_ns)) {
            Some(track) => track.push(slice),
            None => tracks.push(vec![slice]),
        }
    }
    tracks
}

impl Slice<'_> {
    fn event(&self, pid: usize, tid: usize, at_ns: i128) -> Value {
        let Self { call, start_ns, end_ns } = *self;
        let micros = |ns: u64| ns as f64 / 1e3;
        let mut args = json!({
            "call": call.call,
            "seq": call.seq,
            "algorithm": call.algorithm,
            "peer": call.peer,
            "origin": call.origin,
            "state": call.state,
            "queued_us": micros(start_ns - call.made_ns),
            "waiting_for": call.waiting_for,
        });
        if let Value::Object(args) = &mut args {
            args.retain(|_, value| !value.is_null() && *value != json!([]));
        }
        let name = match call.state {
            CallState::Pending => format!("{} (pending)", method(call)),
            CallState::Done => method(call).into(),
            CallState::Failed => format!("{} (failed)", method(call)),
        };
        let (ts, dur) = (at_ns as f64 / 1e3, micros((end_ns - start_ns).saturating_sub(GAP_NS)));
        json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args})
    }
}
