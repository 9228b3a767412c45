//! The calls that invalidate a stream capture, and those that do not.

use std::thread;

use collectix_gpu_emulator::{HipError, install};

use crate::alone;
use crate::raw::*;

const RELAXED: u32 = 2;

/// Makes a call on another thread, in `mode`, during a global capture. Gives its status, and whether the capture survived.
fn during_capture(kit: Kit, mut mode: u32, call: impl FnOnce() -> u32 + Send + 'static) -> (u32, bool) {
    install().begin_capture(&kit.safe_stream());
    let status = thread::spawn(move || {
        ok!(hipThreadExchangeStreamCaptureMode(&raw mut mode));
        assert_eq!(mode, 0, "a thread starts in global mode");
        call()
    });
    (status.join().unwrap(), install().end_capture(&kit.safe_stream()))
}

fn spoiled_by(error: HipError) -> (u32, bool) {
    (error as u32, false)
}

#[test]
fn captured_work_does_not_run_and_a_waiting_stream_joins_the_capture() {
    alone(&[], |kit| {
        let other = kit.with_stream(0);
        let states = || {
            [kit, other].map(|kit| {
                let mut state = 9u32;
                ok!(hipStreamIsCapturing(kit.stream, &raw mut state));
                state
            })
        };
        kit.set(0);
        ok!(hipStreamBeginCapture(kit.stream, 0u32));
        kit.add(1);
        assert_eq!(states(), [1, 0]);
        ok!(hipEventRecord(kit.event, kit.stream));
        ok!(hipStreamWaitEvent(other.stream, kit.event, 0u32));
        assert_eq!(states(), [1, 1]);
        ok!(hipStreamEndCapture(kit.stream, &mut 0usize));
        kit.synchronize();
        assert_eq!((states(), kit.first_word()), ([0, 0], 0));
    });
}

#[test]
fn only_a_relaxed_thread_may_allocate_or_query() {
    alone(&[], |kit| {
        let calls: [fn(Kit) -> u32; 2] =
            [|_| status!(hipMalloc(&mut 0usize, LEN)), |kit| status!(hipEventQuery(kit.event))];
        for call in calls {
            assert_eq!(
                during_capture(kit, 0, move || call(kit)),
                spoiled_by(HipError::StreamCaptureUnsupported)
            );
            assert_eq!(during_capture(kit, RELAXED, move || call(kit)), (0, true));
        }
    });
}

#[test]
fn no_thread_may_query_a_captured_event() {
    alone(&[], |kit| {
        let outcome = during_capture(kit, RELAXED, move || {
            ok!(hipEventRecord(kit.event, kit.stream));
            status!(hipEventQuery(kit.event))
        });
        assert_eq!(outcome, spoiled_by(HipError::CapturedEvent));
    });
}

#[test]
fn only_hip_refuses_an_earlier_event_of_a_stream_that_now_captures() {
    alone(&[], |kit| {
        let other = kit.with_stream(0);
        ok!(hipEventRecord(kit.event, kit.stream));
        let outcome = during_capture(kit, RELAXED, move || status!(hipEventQuery(kit.event)));
        assert_eq!(outcome, spoiled_by(HipError::CapturedEvent));
        let outcome =
            during_capture(kit, RELAXED, move || status!(hipStreamWaitEvent(other.stream, kit.event, 0u32)));
        assert_eq!(outcome, (HipError::StreamCaptureIsolation as u32, true));

        let (stream, event) = cuda_stream_and_event();
        ok!(cuEventRecord(event, stream));
        ok!(cuStreamSynchronize(stream));
        ok!(cuStreamBeginCapture_v2(stream, RELAXED));
        ok!(cuEventQuery(event));
        ok!(cuStreamEndCapture(stream, &mut 0usize));
    });
}

#[test]
fn no_hip_thread_may_copy_synchronously_or_wait_for_the_device() {
    alone(&[], |kit| {
        let outcome =
            during_capture(kit, RELAXED, move || status!(hipMemcpy(kit.host, kit.memory, LEN, TO_HOST)));
        assert_eq!(outcome, spoiled_by(HipError::StreamCaptureImplicit));
        let outcome = during_capture(kit, RELAXED, || status!(hipDeviceSynchronize()));
        assert_eq!(outcome, spoiled_by(HipError::StreamCaptureUnsupported));
    });
}
