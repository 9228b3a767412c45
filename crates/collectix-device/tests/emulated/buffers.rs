use std::sync::Arc;

use collectix_device::{DeviceBuffer, Pinned};

use crate::setup;

#[test]
fn elements_come_back_as_they_went() {
    let (control, device) = setup();
    for len in [0, 1, 3, 100_003] {
        let elements: Vec<i64> = (0..len).map(|i| i * i - 7).collect();
        let mut buffer = DeviceBuffer::<i64>::zeroed(&device, elements.len()).unwrap();
        assert_eq!(control.peek(&buffer), vec![0; elements.len()]);
        buffer.copy_from_slice(&elements).unwrap();
        assert_eq!(control.peek(&buffer), elements);
        assert_eq!(DeviceBuffer::from_slice(&device, &elements).unwrap().to_vec().unwrap(), elements);
        assert_eq!((buffer.len(), buffer.is_empty(), buffer.device()), (elements.len(), len == 0, &device));
    }
    device.wait_for_releases();
    assert_eq!(control.calls(&device, "hipMalloc"), control.calls(&device, "hipFree"));
}

#[test]
fn any_byte_but_zero_reads_as_true() {
    let bytes = DeviceBuffer::from_slice(&setup().1, &[0u8, 1, 2, 255]).unwrap();
    // SAFETY: `bytes` outlives the view.
    let view = unsafe { DeviceBuffer::<bool>::from_raw(bytes.device(), bytes.as_ptr().cast(), 4, ()) };
    assert_eq!(view.to_vec().unwrap().into_iter().map(u8::from).collect::<Vec<_>>(), [0, 1, 1, 1]);
}

#[test]
fn foreign_memory_is_left_to_its_owner() {
    let (_, device) = setup();
    let whole = Arc::new(DeviceBuffer::from_slice(&device, &[1, 2, 3, 4]).unwrap());
    // SAFETY: the range is inside `whole`, which the view keeps alive.
    let view = unsafe { DeviceBuffer::from_raw(&device, whole.as_ptr().wrapping_add(1), 2, whole.clone()) };
    assert_eq!((view.to_vec().unwrap(), Arc::strong_count(&whole)), (vec![2, 3], 2));
    drop(view);
    assert_eq!((whole.to_vec().unwrap(), Arc::strong_count(&whole)), (vec![1, 2, 3, 4], 1));
}

#[test]
fn a_size_that_overflows_is_an_error() {
    let error = DeviceBuffer::<f32>::zeroed(&setup().1, usize::MAX / 4 + 2).unwrap_err();
    assert!(error.to_string().contains("exceeds the address space"), "{error}");
}

#[test]
#[should_panic = "differ in length"]
fn a_slice_of_another_length_is_refused() {
    let _ = DeviceBuffer::zeroed(&setup().1, 2).unwrap().copy_from_slice(&[1, 2, 3]);
}

#[test]
fn pinned_memory_starts_as_zeros_and_is_given_back() {
    let (control, device) = setup();
    assert!(Pinned::new(&device, 0).unwrap().as_mut_slice().is_empty());
    device.wait_for_releases();
    assert_eq!(Pinned::new(&device, 1000).unwrap().as_mut_slice(), [0; 1000]);
    device.wait_for_releases();
    let usage = control.usage(&device);
    assert_eq!((usage.pinned, usage.pinned_peak, usage.device_waits), (0, 1000, 2));
}
