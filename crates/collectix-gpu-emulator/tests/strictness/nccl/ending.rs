//! What finalize, destroy and abort wait for.

use std::ffi::CStr;
use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;

use collectix_gpu_emulator::{Effect, install};

use super::*;
use crate::{alone, rerun};

impl Member {
    fn finalize(self) {
        assert_eq!(status!(ncclCommFinalize(self.enter())), IN_PROGRESS);
        self.settle();
    }

    fn destroy(self) -> JoinHandle<()> {
        thread::spawn(move || ok!(ncclCommDestroy(self.enter())))
    }
}

#[track_caller]
fn assert_waits_for(call: JoinHandle<()>, remedy: impl FnOnce()) {
    pause();
    assert!(!call.is_finished());
    remedy();
    call.join().unwrap();
}

#[test]
fn finalize_is_local_and_destroy_waits_for_the_peer() {
    alone(OLD, |_| {
        let [first, second] = connected_pair();
        first.finalize();
        assert_waits_for(first.destroy(), || second.finalize());
        second.destroy().join().unwrap();
    });
}

#[test]
fn an_abort_ends_the_kernel_at_once_but_waits_for_the_peer() {
    alone(&[], |_| {
        let [first, second] = connected_pair();
        first.sum();
        assert_waits_for(first.abort(), || {
            until(|| !first.kit.is_busy());
            abort_all([second]);
        });
    });
}

#[test]
fn destroy_and_abort_wait_for_the_whole_device() {
    alone(&[], |kit| {
        for end in [Member::destroy, Member::abort] {
            let [first, second] = connected_pair();
            first.enter();
            let flag = kit.hold();
            let ending = end(first);
            end(second).join().unwrap();
            assert_waits_for(ending, || flag.store(1, SeqCst));
        }
    });
}

#[test]
fn an_abort_ends_no_hang_but_its_own() {
    alone(&[], |kit| {
        let (control, device, [first, second]) = (install(), kit.device(), connected_pair());
        control.inject_call(&device, "ncclKernel", 1, Effect::Hang);
        control.inject_call(&device, "kernel", 1, Effect::Hang);
        first.sum();
        kit.add(1);
        until(|| control.usage(&device).hanging == 2);
        let abort = first.abort();
        abort_all([second]);
        assert_waits_for(abort, || {
            assert_eq!((first.kit.is_busy(), control.usage(&device).hanging), (false, 1));
            control.release(&device);
        });
    });
}

#[test]
fn a_member_with_another_host_id_may_share_the_device_and_its_exit_ends_the_wait() {
    alone(&[], |_| {
        if let Ok(name) = std::env::var("PEER_OF") {
            let mut id = Id([0; 128]);
            id.0[..name.len()].copy_from_slice(name.as_bytes());
            Member::join(id, 1, 0).settle();
            std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
            return;
        }
        let id = Id::new();
        let name = CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap();
        let mut peer =
            rerun(&[("PEER_OF", name), ("NCCL_HOSTID", "elsewhere")]).stdin(Stdio::piped()).spawn().unwrap();
        assert_waits_for(Member::join(id, 0, 0).settle().destroy(), || drop(peer.stdin.take()));
        assert!(peer.wait().unwrap().success());
    });
}
