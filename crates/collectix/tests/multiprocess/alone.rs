//! What a single rank can show, and so any machine with a GPU and the library.

use std::ptr::null_mut;

use collectix::ErrorKind;
use collectix::ReduceOp::Sum;
use collectix::device::Stream;
use collectix_device::cudarc::driver::{CudaContext, sys};

use crate::rank::{self, Path};
use crate::rig::{self, pattern};

#[test]
fn the_library_runs_the_calls_of_one_rank() {
    rank::run(1, Path::Library, |rank| {
        for group in [rank.group.clone(), rank.group.split(0, 0).wait().unwrap()] {
            let (part, whole) = (rank.upload(&pattern(0, 999)), rank.upload(&[0; 999]));
            let (_, whole) = rank.through_library(|| group.all_gather_into(part, whole).wait().unwrap());
            assert!(whole.to_vec().unwrap() == pattern(0, 999));
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_call_on_a_capturing_stream_is_refused_and_the_capture_survives() {
    if !rig::is_cuda() || !rig::driver_has("cuStreamBeginCapture_v2") {
        return rig::skip("it needs a CUDA driver that captures streams");
    }
    rank::run(1, Path::Library, |rank| {
        let (stream, buffer) = (Stream::new(&rank.device).unwrap(), rank.upload(&[1; 4]));
        let context = CudaContext::new(rank.device.ordinal()).unwrap();
        context.bind_to_thread().unwrap();
        let (raw, mode) = (stream.as_raw().cast(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        // SAFETY: the stream is alive, and its context is current.
        unsafe { sys::cuStreamBeginCapture_v2(raw, mode) }.result().unwrap();
        // The error holds the buffer, which must not be freed during the capture.
        let error = rank.group.after(&stream).all_reduce(buffer, Sum).wait().unwrap_err();
        let mut graph = null_mut();
        // SAFETY: as above, and the output points to a local.
        let capture = unsafe { sys::cuStreamEndCapture(raw, &mut graph) };
        assert_eq!(capture, sys::CUresult::CUDA_SUCCESS);
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    });
}
