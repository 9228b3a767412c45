use collectix_device::{Device, DeviceBuffer, Direction, Pinned, Stream};
use serde_json::Value;

use crate::in_child;

const COPIES: usize = 2000;
const BYTES: usize = 1000;

/// Each direction takes one second, in sleeps so short that their overruns would add up.
fn copy_both_ways() {
    collectix_hip_emulator::install();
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
    let name = "timing::the_trace_shows_both_directions_at_their_rate_at_once";
    let Some(output) = in_child(name, &variables, copy_both_ways) else { return };
    assert!(output.status.success(), "{output:?}");
    let trace = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(&path).unwrap();

    let lines: Vec<Value> = trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .all(|line| line["device"] == 1 && line["bytes"] == BYTES && line["pinned_peak"] == 2 * BYTES)
    );
    for direction in ["to_host", "to_device"] {
        assert_eq!(lines.iter().filter(|line| line["direction"] == direction).count(), COPIES);
    }
    let times = |field| lines.iter().map(move |line| line[field].as_u64().unwrap());
    let seconds = (times("end").max().unwrap() - times("start").min().unwrap()) as f64 / 1e9;
    assert!((0.9..1.4).contains(&seconds), "took {seconds} s");
}

#[test]
fn a_setting_that_cannot_be_read_is_not_ignored() {
    let name = "timing::a_setting_that_cannot_be_read_is_not_ignored";
    let Some(output) = in_child(name, &[("HIP_EMULATOR_RATE", "fast")], copy_both_ways) else { return };
    assert!(String::from_utf8_lossy(&output.stderr).contains("HIP_EMULATOR_RATE is not valid"));
}
