//! The elastic example under a launcher, with real kills.
#![cfg(unix)]

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use collectix::launch::Job;

const RANKS: usize = 4;
const KILLS: usize = 8;

/// Cargo builds the examples beside the tests, unless it is told to build only this one.
fn example() -> PathBuf {
    env::current_exe().unwrap().with_file_name("../examples/elastic")
}

/// A launcher prints its ranks' output, so it needs a process of its own for that to be read.
#[test]
#[ignore = "started by the other test"]
fn launcher() {
    let Ok(folder) = env::var("CHECKPOINTS") else { return };
    let args = "--steps 20000 --batch 8 --least 3 --most 4 --every 2 --sharded --log-steps --checkpoints";
    let job = Job::new(RANKS, example())
        .args(args.split(' '))
        .args([folder])
        .env("COLLECTIX_TIMEOUT", "120")
        .env("COLLECTIX_DUMP_DIR", "off");
    job.max_restarts(KILLS).run().unwrap();
}

/// A running job, and what its ranks have printed. Dropping it kills the launcher, and with it the ranks.
struct Watched {
    launcher: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// By the label that the launcher gives a process, such as `rank 2` or `rank 2, restart 3`.
    pids: HashMap<String, String>,
    has_stepped: HashSet<String>,
    hashes: BTreeMap<usize, String>,
}

impl Watched {
    fn start(folder: &Path) -> Self {
        let mut launcher = Command::new(env::current_exe().unwrap());
        launcher
            .args(["--exact", "launcher", "--ignored", "--nocapture", "--quiet"])
            .env("CHECKPOINTS", folder);
        let mut launcher = launcher.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        Self { launcher, lines, pids: HashMap::new(), has_stepped: HashSet::new(), hashes: BTreeMap::new() }
    }

    /// Reads the output until `is_done`, and checks that no two ranks have different weights after one step.
    fn read_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        while !is_done(self) {
            let line = self.lines.next().expect("the job has ended").unwrap();
            let Some((label, text)) = line.strip_prefix('[').and_then(|line| line.split_once("] ")) else {
                continue;
            };
            match text.split(' ').collect::<Vec<_>>()[..] {
                ["pid", pid] => drop(self.pids.insert(label.into(), pid.into())),
                ["step", step, .., hash] => {
                    assert_eq!(
                        self.hashes.entry(step.parse().unwrap()).or_insert(hash.into()),
                        hash,
                        "{line}"
                    );
                    self.has_stepped.insert(label.into());
                }
                _ => panic!("{line}"),
            }
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}

/// Copies the newest checkpoint and returns its step, unless there is none or the job removes it first.
fn copy_newest(from: &Path, to: &Path) -> Option<usize> {
    let names = from.read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let newest = names.filter(|name| name.ends_with(".safetensors")).max()?;
    fs::copy(from.join(&newest), to.join(&newest)).ok()?;
    newest.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().ok()
}

#[test]
fn every_step_has_one_set_of_weights_through_kills_and_a_checkpoint_has_the_same() {
    let (folder, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut job = Watched::start(folder.path());
    let mut labels = Vec::from_iter((0..RANKS).map(|rank| format!("rank {rank}")));
    for kill in 0..=KILLS {
        job.read_until(|job| labels.iter().all(|label| job.has_stepped.contains(label)));
        // The victim is the oldest process, which is the one that writes the checkpoints.
        if kill < KILLS {
            let victim = kill % RANKS;
            let command = format!("kill -9 {}", job.pids[&labels[victim]]);
            assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
            labels[victim] = format!("rank {victim}, restart {}", kill + 1);
        }
    }
    let mut saved = None;
    job.read_until(|job| {
        saved = saved.or_else(|| copy_newest(folder.path(), copy.path()));
        saved.is_some_and(|step| job.hashes.contains_key(&step))
    });
    let step = saved.unwrap();
    assert!(job.hashes.keys().copied().take(step).eq(1..=step), "a step is missing");

    let mut alone = Command::new(example());
    let output =
        alone.args(["--steps", "1", "--batch", "8", "--checkpoints"]).arg(copy.path()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.ends_with(&format!("the weights have the hash {}\n", job.hashes[&step])), "{printed}");
}
