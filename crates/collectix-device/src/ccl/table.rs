//! The part of NCCL's C interface that we call, which RCCL shares. `scripts/check-declarations` compares it
//! with both vendors' own.
#![allow(unsafe_code, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Status = c_uint;
pub type DataType = c_uint;
pub type RedOp = c_uint;
pub type Comm = *mut c_void;
type Stream = *mut c_void;

pub const ncclSuccess: Status = 0;
pub const ncclUnhandledCudaError: Status = 1;
pub const ncclSystemError: Status = 2;
pub const ncclInternalError: Status = 3;
pub const ncclInvalidArgument: Status = 4;
pub const ncclInvalidUsage: Status = 5;
pub const ncclRemoteError: Status = 6;
pub const ncclInProgress: Status = 7;

pub const ncclSum: RedOp = 0;
pub const ncclProd: RedOp = 1;
pub const ncclMax: RedOp = 2;
pub const ncclMin: RedOp = 3;
pub const ncclAvg: RedOp = 4;

pub const ncclInt8: DataType = 0;
pub const ncclUint8: DataType = 1;
pub const ncclInt32: DataType = 2;
pub const ncclUint32: DataType = 3;
pub const ncclInt64: DataType = 4;
pub const ncclUint64: DataType = 5;
pub const ncclFloat16: DataType = 6;
pub const ncclFloat32: DataType = 7;
pub const ncclFloat64: DataType = 8;
pub const ncclBfloat16: DataType = 9;

/// 2.18, whose layout of `Config` we use.
pub const OLDEST: c_uint = 21800;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// As the oldest version has it, and one field more, which 2.26 reads from what was padding. Later versions
/// give the fields that they add their defaults.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cgaClusterSize: c_int,
    minCTAs: c_int,
    maxCTAs: c_int,
    netName: *const c_char,
    splitShare: c_int,
    trafficClass: c_int,
}

const _: () = assert!(std::mem::offset_of!(Config, trafficClass) + size_of::<c_int>() == size_of::<Config>());

impl Config {
    pub fn non_blocking() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: std::ptr::null(),
            splitShare: UNSET,
            trafficClass: UNSET,
        }
    }
}

crate::library::table! {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;

    ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
    ncclCommGetAsyncError(Comm, *mut Status) -> Status;
    ncclCommFinalize(Comm) -> Status;
    ncclCommDestroy(Comm) -> Status;
    ncclCommAbort(Comm) -> Status;

    ncclAllReduce(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, Stream) -> Status;
    ncclReduce(*const c_void, *mut c_void, usize, DataType, RedOp, c_int, Comm, Stream) -> Status;
    ncclReduceScatter(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, Stream) -> Status;
    ncclBroadcast(*const c_void, *mut c_void, usize, DataType, c_int, Comm, Stream) -> Status;
    ncclAllGather(*const c_void, *mut c_void, usize, DataType, Comm, Stream) -> Status;

    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclSend(*const c_void, usize, DataType, c_int, Comm, Stream) -> Status;
    ncclRecv(*mut c_void, usize, DataType, c_int, Comm, Stream) -> Status;
}
