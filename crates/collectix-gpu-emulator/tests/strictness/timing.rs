use std::time::SystemTime;

use collectix_device::{Device, DeviceBuffer, Direction, Pinned, Stream};
use serde_json::Value;

use crate::in_child;

const COPIES: usize = 20;
const BYTES: usize = 100_000;

/// Each direction takes one second at the rate that the test sets.
fn copy_both_ways() {
    collectix_gpu_emulator::install();
    let device = Device::hip(1).unwrap();
    let (buffer, host) =
        (DeviceBuffer::<u8>::zeroed(&device, 2 * BYTES).unwrap(), Pinned::new(&device, 2 * BYTES).unwrap());
    let (out, back) = (Stream::new(&device).unwrap(), Stream::new(&device).unwrap());
    let (there, here) = (buffer.as_ptr(), host.as_mut_ptr());
    for _ in 0..COPIES {
        // SAFETY: each stream has its own half of each side, and both sides outlive the wait below.
        unsafe {
            out.copy(here, there, BYTES, Direction::ToHost).unwrap();
            back.copy(there.wrapping_add(BYTES), here.add(BYTES), BYTES, Direction::ToDevice).unwrap();
        }
    }
    out.synchronize().and(back.synchronize()).unwrap();
}

#[test]
fn the_trace_shows_both_directions_at_their_rate_at_once() {
    let path = format!("{}/trace-{}.jsonl", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let variables =
        [("HIP_EMULATOR_RATE", "2e6"), ("HIP_EMULATOR_JITTER_US", "0"), ("HIP_EMULATOR_TRACE", &path)];
    let began = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let Some(output) = in_child(&variables, copy_both_ways) else { return };
    assert!(output.status.success(), "{output:?}");
    let trace = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(&path).unwrap();

    let lines: Vec<Value> = trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .all(|line| line["device"] == 1 && line["bytes"] == BYTES && line["pinned_peak"] == 2 * BYTES)
    );
    let [out, back] = ["to_host", "to_device"].map(|direction| {
        let copies = lines.iter().filter(|line| line["direction"] == direction);
        copies.map(|line| ["start", "end"].map(|field| line[field].as_u64().unwrap())).collect::<Vec<_>>()
    });
    for copies in [&out, &back] {
        assert_eq!(copies.len(), COPIES);
        let seconds = (copies[COPIES - 1][1] - began) as f64 / 1e9;
        assert!(seconds > 0.99, "took {seconds} s");
    }
    let overlap = |[start, end]: &[u64; 2]| back.iter().any(|other| other[0] < *end && *start < other[1]);
    assert!(out.iter().any(overlap), "the directions took turns");
}

#[test]
fn a_setting_that_cannot_be_read_is_not_ignored() {
    let Some(output) = in_child(&[("HIP_EMULATOR_RATE", "fast")], copy_both_ways) else { return };
    assert!(String::from_utf8_lossy(&output.stderr).contains("HIP_EMULATOR_RATE is not valid"));
}
