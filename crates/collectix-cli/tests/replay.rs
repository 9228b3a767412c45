//! Recording a job, and `collectix sim --replay`.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

const COLLECTIX: &str = env!("CARGO_BIN_EXE_collectix");
/// Eight steps on two ranks. Each starts an all-reduce of 4 MB, computes for 10 ms, waits, and computes for 5 ms.
/// Every later release must open these files.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/recorded-job-v1");

fn replay(folder: impl AsRef<Path>, options: &str) -> Output {
    let mut command = Command::new(COLLECTIX);
    command.args(["sim", "--replay"]).arg(folder.as_ref()).args(options.split(' ')).output().unwrap()
}

fn summary(folder: impl AsRef<Path>, options: &str) -> Value {
    let output = replay(folder, &format!("{options} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// A copy of the golden job, in which rank 1's file is changed.
fn changed(change: impl FnOnce(String) -> String) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let read = |rank| std::fs::read_to_string(format!("{VERSION_1}/golden-rank-{rank}.jsonl")).unwrap();
    std::fs::write(folder.path().join("golden-rank-0.jsonl"), read(0)).unwrap();
    std::fs::write(folder.path().join("golden-rank-1.jsonl"), change(read(1))).unwrap();
    folder
}

#[test]
fn a_step_takes_its_computing_and_what_that_does_not_hide() {
    // At 1 Gbit/s the buffer takes 32 ms. It crosses each link once on two ranks, and one and a half times on four.
    for (options, expected) in [("gigabit", 37.0), ("gigabit --ranks 4", 53.0), ("infiniband", 15.0)] {
        let summary = summary(VERSION_1, &format!("--network {options}"));
        let predicted = summary["predicted_ms"].as_f64().unwrap();
        assert!((expected..1.03 * expected).contains(&predicted), "{options}: {summary}");
        assert_eq!([&summary["recorded_ms"], &summary["parts"][0]["predicted_ms"]], [30.0, 15.0]);
        assert_eq!(
            summary["parts"][1]["name"],
            "waiting for all_reduce(avg, 1000000 × f32) at src/train.rs:31"
        );
    }
}

#[test]
fn every_call_of_a_real_job_is_recorded_and_replayed() {
    for op in "all_reduce reduce broadcast all_gather gather scatter reduce_scatter all_to_all scan send_recv"
        .split(' ')
    {
        let folder = tempfile::tempdir().unwrap();
        let mut job = Command::new(COLLECTIX);
        job.args(["bench", op, "-n", "2", "--sizes", "2M"]).env("COLLECTIX_RECORD", folder.path());
        assert!(job.output().unwrap().status.success(), "{op}");
        let summary = summary(&folder, "--network gigabit");
        let longest = summary["parts"][1]["name"].as_str().unwrap();
        assert!(
            summary["predicted_ms"].as_f64().unwrap() > 4.0 && !longest.contains("as recorded"),
            "{op}: {summary}"
        );
    }
}

#[test]
fn a_file_that_was_saved_again_or_cut_short_is_replayed() {
    let whole = summary(VERSION_1, "--network gigabit");
    let saved = changed(|text| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")));
    assert_eq!(summary(&saved, "--network gigabit"), whole);
    std::fs::write(saved.path().join("metrics.jsonl"), "{}").unwrap();
    assert_eq!(summary(&saved, "--network gigabit"), whole);
    let cut =
        summary(changed(|text| text[..text.rfind("\"action\"").unwrap()].to_owned()), "--network gigabit");
    let ratio = cut["predicted_ms"].as_f64().unwrap() / whole["predicted_ms"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 0.01, "{cut}");
}

/// Every call is a sum of this many bytes, made at one source line and waited for at once.
fn steps_among(lengths: impl Iterator<Item = usize>) -> u64 {
    let golden = std::fs::read_to_string(format!("{VERSION_1}/golden-rank-0.jsonl")).unwrap();
    let lines = Vec::from_iter(golden.lines());
    let mut text = format!("{}\n{}\n", lines[0].replace("\"world_size\":2", "\"world_size\":1"), lines[1]);
    for (number, bytes) in lengths.enumerate() {
        text += &lines[2].replace("4000000", &bytes.to_string()).replace("1000000", &(bytes / 4).to_string());
        for event in ["wait", "end"] {
            text += &format!("\n{{\"event\":\"{event}\",\"at_ns\":0,\"number\":{number}}}\n");
        }
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("golden-rank-0.jsonl"), text).unwrap();
    summary(&folder, "--network gigabit")["steps"].as_u64().unwrap()
}

/// The first step is left out, as a warm-up.
#[test]
fn steps_are_found_among_rare_calls_calls_of_one_line_and_lengths_that_vary() {
    let logging = (1..=35).flat_map(|step| [Some(4000), (step % 10 == 0).then_some(4)]).flatten();
    assert_eq!(steps_among(logging), 34);
    assert_eq!(steps_among([4000, 4].repeat(12).into_iter()), 11);
    assert_eq!(steps_among((1..=20).map(|step| 4 * step)), 19);
}

#[test]
fn a_bad_recording_is_named() {
    let lacking = changed(|text| text);
    std::fs::remove_file(lacking.path().join("golden-rank-1.jsonl")).unwrap();
    for (folder, complaint) in [
        (lacking, "rank 1"),
        (changed(|text| text.replace("\"version\":1", "\"version\":2")), "upgrade collectix"),
        (changed(|text| text.replacen("\"wait\"", "\"wait", 1)), "line 4 is damaged"),
        (changed(|text| text.replace("4000000", "4000004")), "1000001"),
        (tempfile::tempdir().unwrap(), "COLLECTIX_RECORD"),
    ] {
        let output = replay(&folder, "--network gigabit");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(complaint), "{complaint}: {message}");
    }
}
