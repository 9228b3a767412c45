//! cudarc's own types in calls.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::{DeviceBuffer, Stream};
use collectix_device::cudarc::driver::{CudaContext, DevicePtr};

use crate::cluster::Link;
use crate::kernels::Kernels;
use crate::{device, is_cuda, skip};

#[test]
fn a_slice_comes_back_reduced_after_the_work_on_its_stream() {
    if !is_cuda() {
        return skip("it needs a CUDA device");
    }
    let (device, groups) = (device(), Link::Local.groups(2));
    let context = CudaContext::new(device.ordinal()).unwrap();
    let theirs = context.new_stream().unwrap();
    let (ours, mut slice) =
        (Stream::try_from(theirs.clone()).unwrap(), theirs.alloc_zeros::<u32>(8).unwrap());
    // SAFETY: only the kernel uses it, while the slice lives.
    #[allow(unsafe_code)]
    let alias = unsafe { DeviceBuffer::from_raw(&device, slice.device_ptr(&theirs).0 as *mut u32, 8, ()) };
    let kernels = Kernels::on(&ours);
    kernels.fill(&alias, 10, Duration::from_millis(100));
    let mut expected = 15;
    for group in [groups[0].after(&ours), groups[0].clone()] {
        let work = group.all_reduce(slice, Sum);
        assert_eq!(groups[1].all_reduce([5_u32; 8], Sum).wait().unwrap(), [expected; 8]);
        (slice, expected) = (work.wait().unwrap(), expected + 5);
    }
    assert!(Stream::try_from(context.per_thread_stream()).unwrap_err().to_string().contains("per-thread"));
}
