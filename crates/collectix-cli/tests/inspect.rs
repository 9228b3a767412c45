//! `collectix inspect`, on the dumps of a job in which rank 3 was slow and rank 2 was killed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use collectix_core::dump::{CallRecord, CallState, Dump, FaultRecord, GroupRecord, PeerRecord};

const MS: u64 = 1_000_000;

fn dump(rank: usize) -> Dump {
    let step_ns = |seq| 1_790_000_000_000 * MS + u64::from(seq) * 50 * MS;
    let call = |seq| CallRecord {
        group: "0".into(),
        seq: Some(seq),
        call: "all_reduce(sum, 1000 × f32)".into(),
        algorithm: Some("ring".into()),
        peer: None,
        origin: "src/train.rs:88".into(),
        made_ns: step_ns(seq) + if rank == 3 { 12 * MS } else { 0 },
        ended_ns: Some(step_ns(seq) + 13 * MS),
        state: if seq == 41 { CallState::Failed } else { CallState::Done },
        waiting_for: if seq == 41 { vec![(rank + 3) % 4] } else { vec![] },
    };
    let message = "rank 2 died: its connection ended without a farewell".into();
    let fault = Some(FaultRecord { message, ranks: vec![2] });
    Dump {
        job: "7f3a".into(),
        rank,
        world_size: 4,
        written_ns: step_ns(42) + rank as u64 * MS,
        groups: vec![GroupRecord {
            id: "0".into(),
            name: "world".into(),
            members: None,
            calls_made: 41,
            fault,
        }],
        calls: (1..=41).map(call).collect(),
        peers: vec![PeerRecord { rank: 2, departure: Some("died".into()), ..PeerRecord::default() }],
    }
}

/// A directory to work in, with the survivors' files in `dumps`.
fn crash_site(name: &str) -> PathBuf {
    let site = Path::new(env!("CARGO_TARGET_TMPDIR")).join("inspect").join(name);
    let _ = fs::remove_dir_all(&site);
    fs::create_dir_all(site.join("dumps")).unwrap();
    for rank in [0, 1, 3] {
        fs::write(site.join(format!("dumps/rank-{rank}.json")), dump(rank).to_json()).unwrap();
    }
    site
}

/// The exit code, stdout and stderr.
fn inspect(site: &Path, args: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collectix"));
    let output = command.current_dir(site).arg("inspect").args(args.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
fn the_report_is_the_one_in_the_documentation() {
    let (code, report, warnings) = inspect(&crash_site("report"), "dumps");
    assert_eq!((code, &*warnings), (Some(0), ""));
    let page = fs::read_to_string("../../docs/flight-recorder.md").unwrap().replace('\r', "");
    assert!(page.contains(&format!("$ collectix inspect dumps\n{report}```")), "{report}");
}

#[test]
fn files_that_do_not_belong_are_named_and_change_nothing() {
    let site = crash_site("strays");
    let (_, clean, _) = inspect(&site, "dumps");
    let strays = [
        ("rank-2.json", Dump { job: "old".into(), written_ns: 1, ..dump(2) }.to_json(), "from job old"),
        (
            "early.json",
            Dump { written_ns: 1, calls: vec![], ..dump(0) }.to_json(),
            "the same rank has a later",
        ),
        (
            "wide.json",
            Dump { written_ns: 1, world_size: 9, ..dump(2) }.to_json(),
            "its world size is 9, not 4",
        ),
        ("rank-9.json", dump(9).to_json(), "it claims to be rank 9 in a world of 4"),
        ("cut.json", dump(2).to_json()[..99].to_vec(), "the file is cut short"),
        ("config.json", b"{}".to_vec(), "not a flight record"),
    ];
    for (name, bytes, _) in &strays {
        fs::write(site.join("dumps").join(name), bytes).unwrap();
    }
    let (code, report, warnings) = inspect(&site, "dumps absent.json");
    assert_eq!((code, report), (Some(0), clean));
    assert!(warnings.contains("skipped absent.json: "), "{warnings}");
    for (name, _, why) in strays {
        assert!(warnings.contains(&format!("{name}: {why}")), "{warnings}");
    }
}

#[test]
fn having_nothing_to_read_is_an_error() {
    let (code, _, errors) = inspect(&crash_site("nothing"), ".");
    assert_eq!(code, Some(1));
    assert!(errors.contains("holds no *.json file") && errors.contains("no flight record"), "{errors}");
}

#[test]
fn the_timeline_holds_every_call() {
    let site = crash_site("timeline");
    assert_eq!(inspect(&site, "dumps --timeline trace.json").0, Some(0));
    let trace: serde_json::Value =
        serde_json::from_slice(&fs::read(site.join("trace.json")).unwrap()).unwrap();
    assert_eq!(
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").count(),
        123
    );
}

#[test]
fn the_timeline_never_replaces_a_dump() {
    let site = crash_site("slip");
    assert_eq!(inspect(&site, "--timeline dumps/rank-0.json dumps/rank-1.json").0, Some(1));
    assert_eq!(fs::read(site.join("dumps/rank-0.json")).unwrap(), dump(0).to_json());
}

#[test]
fn escapes_in_a_dump_are_shown_and_not_obeyed() {
    let site = crash_site("escapes");
    let mut hostile = dump(0);
    hostile.groups[0].fault.as_mut().unwrap().message = "\u{1b}[2Jall\rwell\u{9b}\u{202e}".into();
    hostile.calls[40].origin = "\u{1b}]0;title\u{7}".into();
    fs::write(site.join("dumps/rank-0.json"), hostile.to_json()).unwrap();
    fs::write(
        site.join("dumps/old.json"),
        Dump { job: "\u{1b}c".into(), written_ns: 0, ..dump(0) }.to_json(),
    )
    .unwrap();
    let (code, report, errors) = inspect(&site, "dumps");
    assert_eq!(code, Some(0));
    assert!(
        report.contains(r"\u{1b}[2Jall\rwell\u{9b}\u{202e}") && report.contains(r"\u{1b}]0;title\u{7}"),
        "{report}"
    );
    assert!(errors.contains(r"from job \u{1b}c"), "{errors}");
    assert!((report + &errors).chars().all(|character| character == '\n' || !character.is_control()));
}
