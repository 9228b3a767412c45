//! One rank's buffers, and the timing of one run. Every run starts from fresh input and has its result checked.

use std::time::{Duration, Instant};

use collectix::device::{Device, DeviceBuffer, Stream};
use collectix::{Group, ReduceOp};
use collectix_device::Direction;
use collectix_gpu_emulator::Control;

use crate::Outcome;
use crate::baseline::Baseline;

pub const BYTES: usize = 64 << 20;
const LEN: usize = BYTES / size_of::<f32>();
/// A prime, so that a tile in the wrong place shows, and small enough for sums to be exact.
const PERIOD: usize = 1_000_003;

#[derive(Clone, Copy)]
pub enum Subject {
    ToHost,
    Network,
    ToDevice,
    Sequence,
    Pipelined,
}

impl Subject {
    pub fn name(self) -> &'static str {
        match self {
            Self::ToHost => "device to host",
            Self::Network => "network and reduction",
            Self::ToDevice => "host to device",
            Self::Sequence => "the three in sequence",
            Self::Pipelined => "pipelined",
        }
    }
}

pub struct Rig {
    group: Group,
    emulator: &'static Control,
    /// The pipeline's, and then the baseline's. With one each, their pinned memory is counted apart.
    devices: [Device; 2],
    baseline: Baseline,
    input: Vec<f32>,
    sum: Vec<f32>,
}

impl Rig {
    pub fn new(group: Group) -> Outcome<Self> {
        let emulator = collectix_gpu_emulator::install_with(2);
        let devices = [Device::hip(0)?, Device::hip(1)?];
        let baseline = Baseline::new(&devices[1], LEN)?;
        let multiples =
            |factor: usize| (0..LEN).map(|index| (factor * (index % PERIOD + 1)) as f32).collect();
        let (input, sum) = (multiples(group.rank() + 1), multiples(1 + 2));
        Ok(Self { group, emulator, devices, baseline, input, sum })
    }

    pub fn set_copy_rate(&self, bytes_a_second: f64) {
        for device in &self.devices {
            self.emulator.set_rates(device, bytes_a_second, bytes_a_second);
        }
    }

    /// The most bytes that the pipeline has had pinned.
    pub fn pinned_peak(&self) -> usize {
        self.emulator.usage(&self.devices[0]).pinned_peak
    }

    /// The slower rank's milliseconds for one run.
    pub fn time(&mut self, subject: Subject) -> Outcome<f64> {
        let Self { group, emulator, baseline, input, sum, .. } = self;
        // Through the emulator's back door, which is not held to the copy rate.
        let fill = |buffer: &DeviceBuffer<f32>, pattern: &[f32]| {
            let stream = Stream::default_of(buffer.device());
            emulator.fill(&stream, buffer, pattern, Duration::ZERO);
            stream.synchronize()
        };
        let reduce = |elements: &mut [f32]| group.blocking().all_reduce(elements, ReduceOp::Sum);
        let (time, is_right) = match subject {
            Subject::ToHost => {
                fill(baseline.on_device(), input)?;
                baseline.on_host().fill(0.0);
                let (time, ()) = clock(group, || Ok(baseline.copy(Direction::ToHost)?))?;
                (time, same(baseline.on_host(), input))
            }
            Subject::Network => {
                baseline.on_host().copy_from_slice(input);
                let (time, ()) = clock(group, || Ok(reduce(baseline.on_host())?))?;
                (time, same(baseline.on_host(), sum))
            }
            Subject::ToDevice => {
                fill(baseline.on_device(), &[0.0])?;
                baseline.on_host().copy_from_slice(input);
                let (time, ()) = clock(group, || Ok(baseline.copy(Direction::ToDevice)?))?;
                (time, same(&emulator.peek(baseline.on_device()), input))
            }
            Subject::Sequence => {
                fill(baseline.on_device(), input)?;
                let (time, ()) = clock(group, || {
                    baseline.copy(Direction::ToHost)?;
                    reduce(baseline.on_host())?;
                    Ok(baseline.copy(Direction::ToDevice)?)
                })?;
                (time, same(&emulator.peek(baseline.on_device()), sum))
            }
            Subject::Pipelined => {
                let buffer = DeviceBuffer::zeroed(&self.devices[0], LEN)?;
                fill(&buffer, input)?;
                let (time, buffer) = clock(group, || Ok(group.all_reduce(buffer, ReduceOp::Sum).wait()?))?;
                (time, same(&emulator.peek(&buffer), sum))
            }
        };
        if !is_right {
            return Err(format!("{}: wrong result on rank {}", subject.name(), group.rank()).into());
        }
        // No time counts unless every rank's check has passed.
        group.blocking().barrier()?;
        Ok(time)
    }
}

/// Starts the ranks together, and returns the slower one's milliseconds.
fn clock<T>(group: &Group, run: impl FnOnce() -> Outcome<T>) -> Outcome<(f64, T)> {
    group.blocking().barrier()?;
    let start = Instant::now();
    let result = run()?;
    let mut time = [start.elapsed().as_secs_f64() * 1e3];
    group.blocking().all_reduce(&mut time, ReduceOp::Max)?;
    Ok((time[0], result))
}

fn same(found: &[f32], expected: &[f32]) -> bool {
    bytemuck::cast_slice::<_, u8>(found) == bytemuck::cast_slice::<_, u8>(expected)
}
