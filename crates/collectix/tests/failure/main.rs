//! What ranks see when others die, stall, disagree or leave, with real processes and signals.
//!
//! `-- --nocapture` shows how long each kind of news took, and `TEST_STRICT_TIMING=1` holds that to the
//! promised second. `scripts/test-netns` runs the ignored tests.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "the stage serves more tests on Linux"))]

mod check;
mod stage;

mod aborts;
mod agreement;
#[cfg(target_os = "linux")]
mod chaos;
#[cfg(unix)]
mod deadlines;
mod deaths;
#[cfg(unix)]
mod forks;
#[cfg(target_os = "linux")]
mod healing;
mod leaving;
mod mismatches;
#[cfg(target_os = "linux")]
mod networks;
#[cfg(target_os = "linux")]
mod rails;
#[cfg(unix)]
mod services;
#[cfg(unix)]
mod shrinking;
#[cfg(unix)]
mod soak;
mod symmetric;
mod telemetry;
mod vendor;
