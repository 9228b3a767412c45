//! The two ways in which a call goes wrong: an error that it returns, and a broken rule that ends the process.

use std::ffi::CStr;

/// The errors that the emulator returns or can be made to. HIP and CUDA give them the same numbers, but only CUDA
/// has 714 to 718 and 721.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum HipError {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    EccNotCorrectable = 214,
    IllegalState = 401,
    NotReady = 600,
    IllegalAddress = 700,
    LaunchTimeOut = 702,
    PeerAccessAlreadyEnabled = 704,
    Assert = 710,
    HardwareStackError = 714,
    IllegalInstruction = 715,
    MisalignedAddress = 716,
    InvalidAddressSpace = 717,
    InvalidPc = 718,
    LaunchFailure = 719,
    TensorMemoryLeak = 721,
    NotSupported = 801,
    StreamCaptureUnsupported = 900,
    StreamCaptureInvalidated = 901,
    StreamCaptureMerge = 902,
    StreamCaptureUnmatched = 903,
    StreamCaptureIsolation = 905,
    StreamCaptureImplicit = 906,
    CapturedEvent = 907,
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
            Self::IllegalState => c"hipErrorIllegalState",
            Self::LaunchTimeOut => c"hipErrorLaunchTimeOut",
            Self::Assert => c"hipErrorAssert",
            Self::StreamCaptureUnsupported => c"hipErrorStreamCaptureUnsupported",
            Self::StreamCaptureInvalidated => c"hipErrorStreamCaptureInvalidated",
            Self::StreamCaptureMerge => c"hipErrorStreamCaptureMerge",
            Self::StreamCaptureUnmatched => c"hipErrorStreamCaptureUnmatched",
            Self::StreamCaptureIsolation => c"hipErrorStreamCaptureIsolation",
            Self::StreamCaptureImplicit => c"hipErrorStreamCaptureImplicit",
            Self::CapturedEvent => c"hipErrorCapturedEvent",
            Self::HardwareStackError
            | Self::IllegalInstruction
            | Self::MisalignedAddress
            | Self::InvalidAddressSpace
            | Self::InvalidPc
            | Self::TensorMemoryLeak
            | Self::Unknown => c"hipErrorUnknown",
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
