//! A process that is killed while it writes checkpoints.

use std::collections::HashMap;
use std::env;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use collectix_train::{Options, Parameter, State, Synchronizer};

use crate::checkpoints::{name, names};
use crate::on_ranks;

const LEN: usize = 1 << 17;
const FOLDER: &str = "CHECKPOINT_FOLDER";

/// Each step adds one to every weight and to the optimiser's count for it, so a checkpoint can be checked by its step.
/// Returns the step that it resumed from.
fn count(folder: &Path, ranks: usize, steps: usize) -> usize {
    let firsts = on_ranks(ranks, async |group| {
        let (mut weights, mut counts) = (vec![0.0_f32; LEN], HashMap::new());
        let options = Options::new().sharded(true).checkpoints(folder, 1).keep_checkpoints(1);
        let mut sync =
            Synchronizer::new(&group, [Parameter::new("w", &[LEN], &mut weights)], options).await.unwrap();
        let first = sync.next_step(State::new([&mut weights]).optimizer("count", &mut counts)).await.unwrap();
        assert!(weights.iter().chain(counts.values().flatten()).all(|&number| number == first as f32));
        assert_eq!(counts.values().map(Vec::len).sum::<usize>(), if first == 0 { 0 } else { LEN / ranks });

        for _ in 0..steps {
            sync.begin(1).unwrap();
            sync.push(0, &vec![1.0; LEN]).unwrap();
            sync.finish().await.unwrap();
            for (piece, gradient) in sync.gradients() {
                let counts = counts.entry(piece.clone()).or_insert_with(|| vec![0.0; gradient.len()]);
                counts.iter_mut().chain(&mut weights[piece.range()]).for_each(|number| *number += 1.0);
            }
            sync.gather([&mut weights]).await.unwrap();
            sync.next_step(State::new([&mut weights]).optimizer("count", &mut counts)).await.unwrap();
        }
        first
    });
    firsts[0]
}

#[test]
#[ignore = "started by the test below"]
fn victim() {
    if let Some(folder) = env::var_os(FOLDER) {
        count(folder.as_ref(), 2, 10_000);
    }
}

#[test]
fn a_kill_in_the_middle_of_a_write_leaves_the_last_checkpoint_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (mut resumed, mut torn_writes) = (0, 0);
    let deadline = Instant::now() + Duration::from_secs(300);
    while torn_writes < 5 {
        let mut victim = Command::new(env::current_exe().unwrap());
        victim.args(["--exact", "checkpoint_kills::victim", "--ignored"]).env(FOLDER, folder.path());
        let mut victim = victim.stdout(Stdio::null()).spawn().unwrap();
        // It is killed once it has completed one checkpoint and begun another.
        let is_writing = |names: &[String]| names.iter().any(|name| name.ends_with(".partial"));
        let has_advanced =
            |names: &[String]| names.iter().any(|new| new.len() == name(0).len() && *new > name(resumed));
        while !Some(names(folder.path())).is_some_and(|names| is_writing(&names) && has_advanced(&names)) {
            if victim.try_wait().unwrap().is_some() || Instant::now() > deadline {
                break;
            }
            std::thread::yield_now();
        }
        victim.kill().unwrap();
        victim.wait().unwrap();
        torn_writes += usize::from(is_writing(&names(folder.path())));

        let before = std::mem::replace(&mut resumed, count(folder.path(), 4, 0));
        assert!(resumed > before && Instant::now() < deadline, "step {resumed} follows step {before}");
    }
}
