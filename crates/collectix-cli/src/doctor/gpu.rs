//! Each vendor's runtime, devices and collective library, or the reason why there are none.

use std::io;

use collectix::device::ccl::CclKind;
use collectix::device::{Device, DeviceBuffer, RuntimeInfo, Unavailable, cuda, hip};

use super::report::Report;
use crate::Outcome;

type Open = fn(usize) -> Result<Device, Unavailable>;

pub fn examine(report: &mut Report) -> io::Result<()> {
    report.section("HIP")?;
    examine_vendor(report, hip::probe(), Device::hip, CclKind::Rccl)?;
    report.section("CUDA")?;
    examine_vendor(report, cuda::probe(), Device::cuda, CclKind::Nccl)
}

fn examine_vendor(
    report: &mut Report,
    runtime: Result<RuntimeInfo, Unavailable>,
    open: Open,
    kind: CclKind,
) -> io::Result<()> {
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(why) => return report.fact("devices", format_args!("none. {why}")),
    };
    report.fact("library", runtime.library.display())?;
    report.fact("version", runtime.version)?;
    report.fact("devices", runtime.devices.len())?;
    for (about, device) in runtime.devices.iter().zip((0..).map_while(|ordinal| open(ordinal).ok())) {
        let about = format!("{}, {:.1} GiB", about.name, about.memory as f64 / f64::from(1 << 30));
        let outcome = match round_trip(&device) {
            Ok(()) => Ok(format!("{about}; a round trip through its memory works")),
            Err(why) => Err(format!("{about}; {why}").into()),
        };
        report.check(&device.to_string(), outcome)?;
    }
    let finding = match kind.library() {
        Ok(library) => format!(
            "{library}\nunless COLLECTIX_VENDOR is off, it runs the device collectives of a group in which every\n\
             rank has it, and a device of its own; so of at most {} of this machine's ranks",
            runtime.devices.len()
        ),
        Err(why) => format!("staged through host memory. {why}"),
    };
    report.fact("collectives", finding)
}

fn round_trip(device: &Device) -> Outcome {
    let sent: Vec<i32> = (0..1 << 16).collect();
    let returned = DeviceBuffer::from_slice(device, &sent)?.to_vec()?;
    if returned == sent { Ok(()) } else { Err("its memory gave back other bytes than it was given".into()) }
}
