//! The kinds of memory that a call takes.

use std::sync::Arc;

use collectix::ForeignBuffer;
use collectix::ReduceOp::{Max, Sum};

use crate::cluster::on_every_link;
use crate::reference::message;

#[test]
fn arrays_boxes_and_shared_slices_are_buffers() {
    on_every_link(2, |group| {
        let me = group.rank() as u32;
        assert_eq!(group.all_reduce([me, 5], Sum).wait().unwrap(), [1, 10]);
        assert_eq!(*group.all_reduce(Box::<[u32]>::from([me, 5]), Sum).wait().unwrap(), [1, 10]);
        assert_eq!(group.all_gather(Arc::<[u32]>::from([me, 5])).wait().unwrap(), [0, 5, 1, 5]);
    });
}

#[test]
fn a_call_on_part_of_a_slice_touches_nothing_around_it() {
    on_every_link(3, |group| {
        let (start, mut bytes) = (1 + group.rank(), vec![1_u8; 70_010]);
        group.blocking().all_reduce(&mut bytes[start..][..70_001], Sum).unwrap();
        assert!(bytes == [vec![1; start], vec![3; 70_001], vec![1; 9 - start]].concat());
    });
}

#[test]
#[expect(unsafe_code, reason = "foreign memory has no safe way in")]
fn foreign_memory_is_reduced_in_place_and_its_owner_dropped_with_it() {
    on_every_link(2, |group| {
        let (mut memory, alive) = (message(group.rank(), 50_000), Arc::new(()));
        let start = memory.as_mut_ptr();
        // SAFETY: the owner keeps the vector, which nothing else uses.
        let buffer = unsafe { ForeignBuffer::new(start, memory.len(), (memory, Arc::clone(&alive))) };
        let buffer = group.all_reduce(buffer, Max).wait().unwrap();
        assert!(buffer[..] == message(1, 50_000));
        assert_eq!((buffer.as_ptr(), Arc::strong_count(&alive)), (start.cast_const(), 2));
        drop(buffer);
        assert_eq!(Arc::strong_count(&alive), 1);

        // SAFETY: there are no elements.
        let empty = unsafe { ForeignBuffer::<u32>::new(std::ptr::null_mut(), 0, ()) };
        assert!(group.all_reduce(empty, Max).wait().unwrap().is_empty());
    });
}
