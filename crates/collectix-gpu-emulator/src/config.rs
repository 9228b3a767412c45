//! The `HIP_EMULATOR_*` variables, which the crate's page describes.

use std::env::VarError;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::error::broken;
use crate::nccl::NcclVersion;

pub struct Config {
    pub devices: Option<usize>,
    pub rate_to_host: f64,
    pub rate_to_device: f64,
    pub jitter: Duration,
    pub seed: u64,
    pub nccl: NcclVersion,
    pub hardware_queues: usize,
    pub aborts_on_fault: bool,
    pub trace: Option<PathBuf>,
}

impl Config {
    pub fn from_environment() -> Self {
        let rate = variable("RATE").unwrap_or(8e9);
        Self {
            devices: variable("DEVICES"),
            rate_to_host: variable("RATE_TO_HOST").unwrap_or(rate),
            rate_to_device: variable("RATE_TO_DEVICE").unwrap_or(rate),
            jitter: Duration::from_micros(variable("JITTER_US").unwrap_or(200)),
            seed: variable("SEED").unwrap_or(0),
            nccl: variable("NCCL").unwrap_or(NcclVersion::DEFAULT),
            hardware_queues: variable("HW_QUEUES").unwrap_or(4),
            aborts_on_fault: variable::<u8>("ABORT_ON_FAULT").is_some_and(|value| value != 0),
            trace: variable("TRACE"),
        }
    }
}

fn variable<T: FromStr>(suffix: &str) -> Option<T> {
    let name = format!("HIP_EMULATOR_{suffix}");
    let value = match std::env::var(&name) {
        Err(VarError::NotPresent) => return None,
        text => text.ok().and_then(|text| text.parse().ok()),
    };
    Some(value.unwrap_or_else(|| broken(&format!("the value of {name} is not valid"))))
}
