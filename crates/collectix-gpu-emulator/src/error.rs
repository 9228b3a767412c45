//! The two ways in which a call goes wrong: an error that it returns, and a broken rule that ends the process.

use std::ffi::CStr;

/// Those of HIP's errors that the emulator returns or can be made to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum HipError {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    EccNotCorrectable = 214,
    NotReady = 600,
    IllegalAddress = 700,
    PeerAccessAlreadyEnabled = 704,
    LaunchFailure = 719,
    NotSupported = 801,
    Unknown = 999,
}

impl HipError {
    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::InvalidValue => c"hipErrorInvalidValue",
            Self::OutOfMemory => c"hipErrorOutOfMemory",
            Self::NoDevice => c"hipErrorNoDevice",
            Self::InvalidDevice => c"hipErrorInvalidDevice",
            Self::EccNotCorrectable => c"hipErrorECCNotCorrectable",
            Self::NotReady => c"hipErrorNotReady",
            Self::IllegalAddress => c"hipErrorIllegalAddress",
            Self::PeerAccessAlreadyEnabled => c"hipErrorPeerAccessAlreadyEnabled",
            Self::LaunchFailure => c"hipErrorLaunchFailure",
            Self::NotSupported => c"hipErrorNotSupported",
            Self::Unknown => c"hipErrorUnknown",
        }
    }
}

pub(crate) type HipResult<T = ()> = Result<T, HipError>;

/// Aborts, since an error could be ignored and a panic cannot cross the C interface.
pub(crate) fn broken(rule: &str) -> ! {
    eprintln!("HIP emulator: {rule}\n{}", std::backtrace::Backtrace::force_capture());
    std::process::abort()
}

pub(crate) fn require(holds: bool, rule: &str) {
    if !holds {
        broken(rule);
    }
}
