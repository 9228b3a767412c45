//! What staging costs in pinned memory and in driver calls that stall a device.

use collectix::ReduceOp::Sum;
use collectix::device::DeviceBuffer;

use crate::cluster::{Link, finish};
use crate::emulator;

#[test]
fn pinned_memory_is_bounded_and_reused_whatever_the_size() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (crate::device(), Link::Tcp.groups(2));
    let zeros = |len| DeviceBuffer::<f32>::zeroed(&device, len).unwrap();
    let mut kept = Vec::new();
    for len in [1 << 10, 1 << 15, 1 << 17, 1 << 20, 3 << 22] {
        let (reduced, peer) =
            (groups[0].all_reduce(zeros(2 * len), Sum), groups[1].all_reduce(vec![0.0_f32; 2 * len], Sum));
        let (whole, _) = (reduced.wait().unwrap(), peer.wait().unwrap());
        let (gathered, peer) =
            (groups[0].all_gather_into(zeros(len), whole), groups[1].all_gather(vec![0.0_f32; len]));
        // Freeing a device buffer would be a device-wide wait of the test's own.
        kept.push(gathered.wait().unwrap());
        finish([peer]);
    }
    let usage = control.usage(&device);
    println!("{} MiB pinned at most", usage.pinned_peak >> 20);
    assert!(usage.pinned_peak < 64 << 20);
    assert!(control.calls(&device, "hipHostMalloc") <= 16, "for some sixty tiles");
    assert_eq!((control.calls(&device, "hipHostFree"), usage.device_waits), (0, 0));
}

#[test]
fn many_receives_into_a_slow_device_pin_little() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let buffers: Vec<_> = (0..100).map(|_| DeviceBuffer::<u8>::zeroed(&device, 1 << 20).unwrap()).collect();
    control.set_rates(&device, 0.0, 2e8);
    let message: std::sync::Arc<[u8]> = vec![1; 1 << 20].into();
    let sends: Vec<_> = buffers.iter().map(|_| groups[0].send(message.clone(), 1, 0)).collect();
    let _received = finish(buffers.into_iter().map(|buffer| groups[1].recv(buffer, 0, 0)));
    finish(sends);
    assert!(control.usage(&device).pinned_peak <= 8 << 20);
}
