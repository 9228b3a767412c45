//! The HIP runtime and its devices, or the reason why there are none.

use std::io;

use collectix::device::{Device, DeviceBuffer, hip};

use super::report::Report;
use crate::Outcome;

pub fn examine(report: &mut Report) -> io::Result<()> {
    let runtime = match hip::probe() {
        Ok(runtime) => runtime,
        Err(why) => return report.fact("devices", format_args!("none. {why}")),
    };
    report.fact("library", runtime.library.display())?;
    report.fact("version", runtime.version)?;
    report.fact("devices", runtime.devices.len())?;
    for (ordinal, device) in runtime.devices.iter().enumerate() {
        let about = format!("{}, {:.1} GiB", device.name, device.memory as f64 / f64::from(1 << 30));
        let outcome = match round_trip(ordinal) {
            Ok(()) => Ok(format!("{about}; a round trip through its memory works")),
            Err(why) => Err(format!("{about}; {why}").into()),
        };
        report.check(&format!("hip:{ordinal}"), outcome)?;
    }
    Ok(())
}

fn round_trip(ordinal: usize) -> Outcome {
    let sent: Vec<i32> = (0..1 << 16).collect();
    let returned = DeviceBuffer::from_slice(&Device::hip(ordinal)?, &sent)?.to_vec()?;
    if returned == sent { Ok(()) } else { Err("its memory gave back other bytes than it was given".into()) }
}
