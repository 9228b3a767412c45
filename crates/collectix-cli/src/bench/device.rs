//! Which GPU a rank uses.

use std::env;

use collectix::device::{Device, Unavailable, cuda, hip};

use super::{Args, Medium, Place};
use crate::Outcome;

/// Nothing, if the buffers are to be on the host.
pub fn choose(args: &Args, rank: usize) -> Outcome<Option<Device>> {
    if args.device == Place::Cpu {
        return Ok(None);
    }
    // Threads would all see the same variable.
    let local_rank = if args.transport == Some(Medium::Local) { None } else { local_rank()? };
    let ordinal = local_rank.unwrap_or(rank) % count(args.device)?;
    Ok(Some(if args.device == Place::Hip { Device::hip(ordinal) } else { Device::cuda(ordinal) }?))
}

pub fn count(place: Place) -> Result<usize, Unavailable> {
    Ok(match place {
        Place::Cpu => 0,
        Place::Hip => hip::probe()?.devices.len(),
        Place::Cuda => cuda::probe()?.devices.len(),
    })
}

fn local_rank() -> Outcome<Option<usize>> {
    match env::var_os("LOCAL_RANK").unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(None),
        text => Ok(Some(text.parse().map_err(|_| format!("LOCAL_RANK={text} is not a whole number"))?)),
    }
}
