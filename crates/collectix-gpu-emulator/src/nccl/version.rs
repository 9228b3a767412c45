//! The release of NCCL that is emulated, and what differs between releases.

use std::str::FromStr;

/// As `ncclGetVersion` reports it: 22703 is 2.27.3.
#[derive(Clone, Copy)]
pub struct NcclVersion(pub u32);

impl NcclVersion {
    pub const DEFAULT: Self = Self(22703);

    /// Whether an abort stops the calling thread's job, whichever communicator that is for (`ncclGroupJobAbort`).
    pub fn aborts_the_threads_job(self) -> bool {
        self.0 < 21900
    }

    /// Whether the members connect at their first collective, and not when they are created (`NCCL_RUNTIME_CONNECT`).
    pub fn connects_at_first_collective(self) -> bool {
        self.0 >= 22200
    }

    /// Whether every launch is a job. Before, only one that must connect a send or a receive is (`group.cc`).
    pub fn launches_in_background(self) -> bool {
        self.0 >= 22300
    }

    /// Whether a job's state is kept in the storage of the thread that started it (`ncclGroupJobMain`).
    pub fn has_one_job_a_thread(self) -> bool {
        self.0 < 22700
    }
}

impl FromStr for NcclVersion {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let parts = text.split('.').map(str::parse::<u8>).collect::<Result<Vec<_>, _>>().map_err(drop)?;
        match parts[..] {
            [major, minor @ ..100, patch @ ..100] => {
                Ok(Self(u32::from(major) * 10_000 + u32::from(minor) * 100 + u32::from(patch)))
            }
            _ => Err(()),
        }
    }
}
