//! How much of its communication a loop shaped like FSDP's hides, on the emulator's GPUs and its NCCL.
//!
//! Two ranks each run the forward and the backward pass of a sharded model. A layer's parameters are gathered while the
//! layer before it computes, into one of two buffers, and its gradients are reduce-scattered while the next computes. The
//! host only queues work. The same step is timed with no communication, and with each collective awaited in line.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use collectix::device::{Device, DeviceBuffer, Stream};
use collectix::{Builder, Group, ReduceOp, Vendor, Work};
use collectix_gpu_emulator::Control;

const LAYERS: usize = 24;
const SHARD_LEN: usize = 1024;
const FORWARD: Duration = Duration::from_millis(10);
const BACKWARD: Duration = Duration::from_millis(20);
const COLLECTIVE: Duration = Duration::from_millis(8);
const RUNS: usize = 5;
const LEAST_HIDDEN: f64 = 0.9;

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;
type Buffer = DeviceBuffer<u32>;

#[derive(Clone, Copy, PartialEq)]
enum Schedule {
    ComputeOnly,
    InLine,
    Prefetched,
}

struct Rank {
    emulator: &'static Control,
    /// Its calls follow `stream`.
    group: Group,
    stream: Stream,
}

impl Rank {
    /// Runs one step, checks it, and returns its seconds.
    #[allow(unsafe_code)]
    fn step(&self, schedule: Schedule) -> Outcome<f64> {
        let Self { emulator, group, stream } = self;
        let filled = |value, len| DeviceBuffer::from_slice(stream.device(), &vec![value; len]);
        let shards: Vec<_> =
            (0..LAYERS).map(|layer| filled(layer as u32, SHARD_LEN)).collect::<Result<_, _>>()?;
        let gradients: Vec<_> = (0..LAYERS).map(|_| filled(0, SHARD_LEN)).collect::<Result<_, _>>()?;
        let wholes = [filled(0, 2 * SHARD_LEN)?, filled(0, 2 * SHARD_LEN)?];
        // SAFETY: the buffers outlive the calls, and the emulator checks that all work on them is ordered.
        let alias =
            |buffer: &Buffer| unsafe { Buffer::from_raw(buffer.device(), buffer.as_ptr(), buffer.len(), ()) };
        let layers = Vec::from_iter((0..LAYERS).chain((0..LAYERS).rev()));
        let gather =
            |turn: usize| group.all_gather_into(alias(&shards[layers[turn]]), alias(&wholes[turn % 2]));

        group.barrier().wait()?;
        let (started, mut gathers, mut scatters) = (Instant::now(), Vec::new(), Vec::new());
        for (turn, &layer) in layers.iter().enumerate() {
            if schedule != Schedule::ComputeOnly {
                let last = (turn + usize::from(schedule == Schedule::Prefetched)).min(layers.len() - 1);
                gathers.extend((gathers.len()..=last).map(gather));
                gathers[turn].wait_on(stream)?;
            }
            let (whole, is_backward) = (&wholes[turn % 2], turn >= LAYERS);
            emulator.add(
                stream,
                whole.as_ptr(),
                whole.len(),
                1,
                if is_backward { BACKWARD } else { FORWARD },
            );
            if is_backward && schedule != Schedule::ComputeOnly {
                let scatter =
                    group.reduce_scatter_into(alias(whole), alias(&gradients[layer]), ReduceOp::Sum);
                if schedule == Schedule::InLine || layer == 0 {
                    scatter.wait_on(stream)?;
                }
                scatters.push(scatter);
            }
        }
        stream.synchronize()?;
        let seconds = started.elapsed().as_secs_f64();

        gathers.into_iter().chain(scatters).try_for_each(|work| Work::wait(work).map(drop))?;
        for (layer, gradient) in (1..).zip(&gradients).filter(|_| schedule != Schedule::ComputeOnly) {
            if gradient.to_vec()? != [2 * layer; SHARD_LEN] {
                return Err(format!("the gradient of layer {layer} is wrong").into());
            }
        }
        Ok(seconds)
    }

    /// The median seconds of a step under each schedule.
    fn measure(&self) -> Outcome<[f64; 3]> {
        self.step(Schedule::Prefetched)?;
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..RUNS {
            for (times, schedule) in
                times.iter_mut().zip([Schedule::ComputeOnly, Schedule::InLine, Schedule::Prefetched])
            {
                times.push(self.step(schedule)?);
            }
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok(times.map(|times| times[RUNS / 2]))
    }
}

fn main() -> Outcome<ExitCode> {
    let emulator = collectix_gpu_emulator::install_with(2);
    collectix_gpu_emulator::install_collectives();
    let mut threads = Vec::new();
    for group in Builder::new().vendor(Vendor::Required).dump_dir(None).local(2)? {
        let stream = Stream::new(&Device::hip(group.rank())?)?;
        emulator.set_collective_time(stream.device(), COLLECTIVE);
        let rank = Rank { emulator, group: group.after(&stream), stream };
        threads.push(std::thread::spawn(move || rank.measure()));
    }
    let mut slowest = [0.0_f64; 3];
    for thread in threads {
        let times = thread.join().expect("a rank does not panic")?;
        slowest = std::array::from_fn(|index| slowest[index].max(times[index]));
    }
    let [compute, in_line, prefetched] = slowest.map(|seconds| seconds * 1e3);
    // Measured against the collectives' own time, so that our overhead in line does not count as hidden.
    let communication = 3.0 * LAYERS as f64 * COLLECTIVE.as_secs_f64() * 1e3;
    let hidden = 1.0 - (prefetched - compute) / communication;
    println!("compute alone {compute:.0} ms, collectives alone {communication:.0} ms (emulated)");
    println!("in line {in_line:.0} ms, prefetched {prefetched:.0} ms: {:.1}% is hidden", 100.0 * hidden);
    Ok(if hidden >= LEAST_HIDDEN { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
