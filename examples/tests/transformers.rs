//! The candle and the burn example, as their users run them.

use std::env::{self, consts::EXE_SUFFIX};
use std::iter::zip;
use std::process::{Command, Output};

use collectix::launch::Job;

const EXAMPLES: [&str; 2] = ["train_burn", "train_candle"];
const STORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/story.txt");
/// Three ranks get unequal shares of the batch.
const SMALL: &str = "--steps 50 --batch 7 --context 8 --width 16 --layers 1 --write 20";

/// Cargo builds the examples beside the tests, unless it is told to build only this one.
fn command(example: &str) -> Command {
    let path = env::current_exe().unwrap().with_file_name(format!("../examples/{example}{EXE_SUFFIX}"));
    let mut command = Command::new(path);
    command.env("RAYON_NUM_THREADS", "1");
    command
}

fn small(example: &str) -> Command {
    let mut command = command(example);
    command.arg(STORY).args(SMALL.split(' '));
    command
}

/// A launcher prints its ranks' output, so it needs a process of its own for that to be read.
#[test]
#[ignore = "started by the other tests"]
fn launcher() {
    let Ok(example) = env::var("EXAMPLE") else { return };
    let rank = small(&example);
    Job::new(3, rank.get_program()).args(rank.get_args()).env("RAYON_NUM_THREADS", "1").run().unwrap();
}

fn losses(Output { status, stdout, stderr }: Output, ranks: usize) -> Vec<f64> {
    let stdout = String::from_utf8(stdout).unwrap();
    assert!(status.success(), "{stdout}{}", String::from_utf8_lossy(&stderr));
    assert!(stdout.contains(&format!("bitwise identical on every rank, of {ranks}")), "{stdout}");
    stdout.lines().filter_map(|line| line.split_once("  loss ")?.1.parse().ok()).collect()
}

#[test]
fn each_learns_the_same_alone_on_three_processes_and_on_simulated_ranks() {
    for example in EXAMPLES {
        let alone = losses(small(example).output().unwrap(), 1);
        assert!(alone.len() == 11 && alone[10] < 0.85 * alone[0], "{example}: {alone:?}");

        let mut launched = Command::new(env::current_exe().unwrap());
        launched.args(["--exact", "launcher", "--ignored"]).env("EXAMPLE", example);
        let mut simulated = small(example);
        simulated.args(["--simulate", "3"]);
        for mut command in [launched, simulated] {
            let shared = losses(command.output().unwrap(), 3);
            let is_same =
                shared.len() == alone.len() && zip(&shared, &alone).all(|(a, b)| (a - b).abs() < 3e-5);
            assert!(is_same, "{example}: {shared:?} is not {alone:?}");
        }
    }
}

#[test]
fn each_learns_with_a_compressed_wire_and_with_diloco() {
    for example in EXAMPLES {
        for options in ["--wire int4", "--wire int8 --diloco 8"] {
            let output = small(example)
                .args(options.split(' '))
                .args(["--simulate=3", "--held-out=10"])
                .output()
                .unwrap();
            let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
            let first = losses(output, 3)[0];
            let held_out =
                stdout.lines().find_map(|line| line.strip_prefix("held-out loss ")?.parse::<f64>().ok());
            assert!(held_out.unwrap() < 0.9 * first, "{example} {options}: {stdout}");
        }
    }
}

#[test]
fn bad_input_is_named() {
    let cases = [
        (&["missing.txt"][..], "missing.txt: "),
        (&[STORY, "--context", "1000000"], "too few for a --context of 1000000"),
        (&[STORY, "--width", "6"], "a --width of 6 cannot be divided among 4 heads"),
    ];
    for (example, (args, reason)) in zip(EXAMPLES.iter().cycle(), cases) {
        let output = command(example).args(args).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && stderr.contains(reason), "{stderr}");
    }
}
