//! `collectix bench`, which checks the results of what it times and fails if they are wrong.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use serde_json::Value;

/// With the share of the buffer that nccl-tests counts as crossing the bus, on three ranks.
const OPERATIONS: [(&str, f64); 12] = [
    ("all_reduce", 4.0 / 3.0),
    ("reduce", 1.0),
    ("broadcast", 1.0),
    ("all_gather", 2.0 / 3.0),
    ("gather", 2.0 / 3.0),
    ("scatter", 2.0 / 3.0),
    ("reduce_scatter", 2.0 / 3.0),
    ("all_to_all", 2.0 / 3.0),
    ("scan", 1.0),
    ("exclusive_scan", 1.0),
    ("barrier", 1.0),
    ("send_recv", 1.0),
];

fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collectix"));
    command.arg("bench").args(arguments.split(' ')).env("COLLECTIX_TIMEOUT", "30");
    command.env("COLLECTIX_HIP_LIBRARY", collectix_gpu_emulator::library_path());
    command
}

fn bench(arguments: &str) -> Output {
    command(arguments).output().unwrap()
}

fn printed(arguments: &str) -> String {
    let output = bench(arguments);
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn rows(arguments: &str) -> Vec<Value> {
    printed(&format!("{arguments} --json")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `apis` are used in turn.
fn run_every_operation(transport: &str, device: &str, apis: [&str; 2]) {
    for ((op, bus_share), api) in OPERATIONS.into_iter().zip(apis.into_iter().cycle()) {
        let arguments =
            format!("{op} -n 3 --transport {transport} --device {device} --api {api} --sizes 96K");
        let [row] = &rows(&arguments)[..] else {
            panic!("{op} did not print one row");
        };
        let number = |field: &str| row[field].as_f64().unwrap();
        let bytes = if op == "barrier" { 0.0 } else { 96.0 * 1024.0 };
        assert_eq!([&row["op"], &row["api"], &row["device"], &row["dtype"]], [op, api, device, "f32"]);
        assert_eq!((number("ranks"), number("bytes")), (3.0, bytes));
        assert!(number("time_us") > 0.0);
        let bandwidth = bytes / number("time_us") / 1e3;
        assert!((number("algbw_gbs") - bandwidth).abs() < 1e-9, "{row}");
        assert!((number("busbw_gbs") - bandwidth * bus_share).abs() < 1e-9, "{row}");
    }
}

#[test]
fn every_operation_runs_on_threads() {
    run_every_operation("local", "cpu", ["blocking", "async"]);
}

#[test]
fn every_operation_runs_over_shared_memory() {
    run_every_operation(
        if cfg!(any(target_os = "linux", windows)) { "shm" } else { "auto" },
        "cpu",
        ["async", "blocking"],
    );
}

#[test]
fn every_operation_runs_over_tcp() {
    run_every_operation("tcp", "cpu", ["blocking", "async"]);
}

#[test]
fn every_operation_runs_on_devices() {
    run_every_operation("auto", "hip", ["blocking", "async"]);
    run_every_operation("local", "hip", ["async", "blocking"]);
}

#[test]
fn the_ranks_take_the_devices_in_turn() {
    let trace = format!("{}/copies-{}.jsonl", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut command = command("all_reduce -n 3 --device hip --sizes 0,1K");
    let output = command.env("HIP_EMULATOR_DEVICES", "2").env("HIP_EMULATOR_TRACE", &trace).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let copies = std::fs::read_to_string(&trace).unwrap();
    std::fs::remove_file(&trace).unwrap();
    let copies = copies.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let users: BTreeSet<_> =
        copies.map(|copy| ["device", "pid"].map(|key| copy[key].as_u64().unwrap())).collect();
    assert_eq!(users.iter().map(|[device, _]| *device).collect::<Vec<_>>(), [0, 0, 1]);
}

#[test]
fn a_missing_gpu_is_reported_once() {
    let output = command("all_reduce -n 3 --device hip").env("HIP_EMULATOR_DEVICES", "0").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty());
    assert_eq!(errors.matches("found no device").count(), 1, "{errors}");
}

#[test]
fn there_is_a_row_for_each_size_even_one_that_the_ranks_do_not_divide() {
    let rows = rows("reduce_scatter -n 3 --dtype bf16 --sizes 0,2,1K");
    assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [0, 2, 1024]);
}

#[test]
fn the_table_has_a_heading_and_readable_sizes() {
    let table = printed("all_reduce -n 2 --sizes 1K --algorithm ring");
    let lines: Vec<_> = table.lines().map(str::trim).collect();
    assert_eq!(lines.len(), 3, "{table}");
    assert!(lines[0].starts_with("all_reduce of f32 on 2 ranks"), "{table}");
    assert!(lines[1].contains("busbw") && lines[2].starts_with("1 KiB"), "{table}");
}

#[test]
fn a_forced_algorithm_applies_to_the_timed_call_alone() {
    assert_eq!(rows("barrier -n 3 --algorithm dissemination").len(), 1);
    assert_eq!(rows("all_to_all -n 3 --algorithm pairwise --sizes 1K").len(), 1);
}

#[test]
fn every_operation_runs_on_shared_buffers() {
    for ((op, _), api) in OPERATIONS.into_iter().zip(["blocking", "async"].into_iter().cycle()) {
        assert_eq!(rows(&format!("{op} -n 2 --memory shared --api {api} --sizes 96K")).len(), 1);
    }
}

#[test]
fn bad_arguments_fail_with_the_reason() {
    for (arguments, reason) in [
        ("allreduce -n 2", "all_reduce"),
        ("all_reduce", "-n 2"),
        ("all_reduce -n 0", "rank"),
        ("all_reduce -n 0 --transport local", "rank"),
        ("all_reduce -n 2 --transport udp", "tcp"),
        ("all_reduce -n 2 --sizes 1.5M", "whole number of bytes"),
        ("all_reduce -n 2 --algorithm rign", "ring"),
        ("all_reduce -n 2 --algorithm pairwise", "those that can are"),
        ("all_reduce -n 2 --algorithm pairwise --transport local", "those that can are"),
    ] {
        let output = bench(arguments);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}");
        assert!(errors.contains(reason) && !errors.contains("panicked"), "{arguments}: {errors}");
    }
}

#[test]
fn accesses_to_symmetric_memory_are_timed_and_checked() {
    for (transport, api) in [("auto", "blocking"), ("tcp", "async")] {
        for op in ["put", "get", "signal"] {
            let rows = rows(&format!("{op} -n 2 --transport {transport} --api {api} --sizes 1001"));
            assert!(rows.len() == 1 && rows[0]["op"] == op && rows[0]["time_us"].as_f64().unwrap() > 0.0);
        }
    }
    assert!(String::from_utf8_lossy(&bench("put -n 1").stderr).contains("needs two ranks"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_size_beyond_the_memory_is_refused() {
    for call in ["all_reduce -n 2", "all_gather -n 2 --transport local", "send_recv -n 2", "put -n 2"] {
        let script = format!("ulimit -v 8000000 && exec \"$0\" bench {call} --sizes 1000G");
        let output =
            Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_collectix")]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && errors.contains("no memory for"), "{call}: {errors}");
    }
}

#[test]
fn the_link_and_the_algorithm_that_were_measured_are_named() {
    let route = |arguments| {
        Vec::from_iter(rows(arguments).iter().map(|row| format!("{} {}", row["link"], row["algorithm"])))
    };
    assert_eq!(route("all_reduce -n 3 --transport tcp --algorithm bruck --sizes 1K"), [r#""tcp" "bruck""#]);
    assert_eq!(route("send_recv -n 2 --transport local --sizes 1K"), [r#""local" null"#]);
    let table = printed("all_reduce -n 2 --transport local --sizes 16,1M");
    let [heading, _, short, long] = Vec::from_iter(table.lines())[..] else { panic!("{table}") };
    assert!(
        heading.contains("over local")
            && short.ends_with("recursive_doubling")
            && long.ends_with("halving_doubling")
    );
}

#[test]
fn a_codec_is_used_named_and_refused_where_it_does_not_apply() {
    for (op, codec) in [("all_reduce", "int8"), ("all_reduce", "bf16"), ("reduce_scatter", "int4")] {
        let row: Value =
            serde_json::from_str(&printed(&format!("{op} -n 3 --sizes 3K --compress {codec} --json")))
                .unwrap();
        assert_eq!([&row["compress"], &row["algorithm"]], [codec, "direct"]);
    }
    for arguments in ["broadcast -n 2 --compress int8", "all_reduce -n 2 --dtype i32 --compress int8"] {
        let output = bench(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains("compress"), "{arguments}: {message}");
    }
}
