//! Synthetic dumps, and what `inspect` makes of them.

mod stragglers;
mod timelines;
mod waits;

use std::collections::BTreeMap;

use collectix_core::dump::{CallRecord, CallState, Dump, FaultRecord, GroupRecord};
use serde_json::Value;

use super::{Job, Report, timeline};

const MS: u64 = 1_000_000;
const ALL_REDUCE: &str = "all_reduce(sum, 1000 × f32)";

/// The dumps of a job, built call by call. A group's id is its name.
struct Scene(BTreeMap<usize, Dump>);

impl Scene {
    fn new(world_size: usize) -> Self {
        let dump = |rank| Dump { job: "j".into(), rank, world_size, written_ns: 900 * MS, ..Dump::default() };
        let mut scene = Self((0..world_size).map(|rank| (rank, dump(rank))).collect());
        scene.open("world", None);
        scene
    }

    fn open(&mut self, name: &str, members: Option<Vec<usize>>) {
        let record = GroupRecord { id: name.into(), name: name.into(), members, ..GroupRecord::default() };
        for dump in self.0.values_mut() {
            if record.members.as_ref().is_none_or(|members| members.contains(&dump.rank)) {
                dump.groups.push(record.clone());
            }
        }
    }

    fn dump(&mut self, rank: usize) -> &mut Dump {
        self.0.get_mut(&rank).unwrap()
    }

    fn pending(&mut self, rank: usize, group: &str, waiting_for: &[usize]) -> &mut CallRecord {
        let dump = self.dump(rank);
        let record = dump.groups.iter_mut().find(|record| record.id == group).unwrap();
        record.calls_made += 1;
        dump.calls.push(CallRecord {
            group: group.into(),
            seq: Some(record.calls_made as u32),
            call: ALL_REDUCE.into(),
            algorithm: Some("ring".into()),
            peer: None,
            origin: "train.rs:88".into(),
            made_ns: 800 * MS,
            ended_ns: None,
            state: CallState::Pending,
            waiting_for: waiting_for.into(),
        });
        dump.calls.last_mut().unwrap()
    }

    fn done(&mut self, rank: usize, made_ns: u64, ended_ns: u64) -> &mut CallRecord {
        let call = self.pending(rank, "world", &[]);
        (call.made_ns, call.ended_ns, call.state) = (made_ns, Some(ended_ns), CallState::Done);
        call
    }

    fn receive(&mut self, rank: usize, peer: usize) -> &mut CallRecord {
        let mut call = Self::new(1).pending(0, "world", &[peer]).clone();
        (call.seq, call.peer, call.call) = (None, Some(peer), "recv(8 × u8, tag 0)".into());
        self.dump(rank).calls.push(call);
        self.dump(rank).calls.last_mut().unwrap()
    }

    /// Runs all-reduces of 1 ms in order, each once the last rank has made it at `made(call, rank)`.
    fn run(ranks: usize, calls: u64, mut made: impl FnMut(u64, usize) -> u64) -> Self {
        let (mut scene, mut ended) = (Self::new(ranks), 0);
        for call in 0..calls {
            let times: Vec<u64> = (0..ranks).map(|rank| made(call, rank)).collect();
            ended = times.iter().copied().fold(ended, u64::max) + MS;
            for (rank, made) in times.into_iter().enumerate() {
                scene.done(rank, made, ended);
            }
        }
        scene
    }

    fn skew(&mut self, rank: usize, ns: u64) {
        for call in &mut self.dump(rank).calls {
            (call.made_ns, call.ended_ns) = (call.made_ns + ns, call.ended_ns.map(|ended| ended + ns));
        }
    }

    fn report(&self) -> String {
        Report(&Job::merge(&self.0).unwrap()).to_string()
    }

    #[track_caller]
    fn says(&self, text: &str) {
        let report = self.report();
        assert!(report.contains(text), "{text:?} is not in:\n{report}");
    }

    fn events(&self) -> Vec<Value> {
        let mut json = Vec::new();
        timeline::write(&Job::merge(&self.0).unwrap(), &mut json).unwrap();
        serde_json::from_slice::<Value>(&json).unwrap()["traceEvents"].as_array().unwrap().clone()
    }
}

/// Numbers below a given bound, the same for the same seed.
fn dice(seed: u64) -> impl FnMut(u64) -> u64 {
    let mut state = seed;
    move |bound| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    }
}

#[test]
fn no_numbers_cause_a_panic_or_a_long_report() {
    const EXTREMES: [u64; 8] = [0, 1, 2, 3, 1 << 31, u32::MAX as u64, u64::MAX - 1, u64::MAX];
    for seed in 0..500 {
        let mut roll = dice(seed);
        let mut any = || EXTREMES[roll(8) as usize];
        let mut scene = Scene::run(4, 6, |_, _| 0);
        for dump in scene.0.values_mut() {
            (dump.world_size, dump.written_ns) = (usize::MAX, any());
            let group = &mut dump.groups[0];
            group.calls_made = any();
            group.members = (any() < 2).then(|| vec![any() as usize, any() as usize]);
            group.fault =
                (any() < 2).then(|| FaultRecord { message: "?".into(), ranks: vec![any() as usize] });
            dump.groups.retain(|_| any() > 0);
            for call in &mut dump.calls {
                (call.made_ns, call.ended_ns) = (any(), Some(any()).filter(|&ns| ns > 0));
                call.waiting_for = vec![any() as usize];
                if any() == 0 {
                    (call.seq, call.state) = (any().try_into().ok(), CallState::Pending);
                }
            }
        }
        assert!(scene.report().len() < 5000);
        scene.events();
    }
}
