//! A payload is written straight into the right pages, and into none once its call has ended.

use collectix_core::link::{Link, Placement};

use super::super::cache::page_size;
use super::{Rig, SEGMENT, header, payload, shared_buffer};

const UNTOUCHED: u8 = 0xAB;

/// These run no task, so a deferred payload is never pushed unasked.
impl Rig {
    /// Sends a long frame, and offers its target once its header has arrived.
    fn offer(&mut self, number: usize, target: &mut [u8]) -> Option<Placement> {
        while self.links[0].flush() > 0 || self.links[0].room(SEGMENT).is_none() {
            self.carry();
        }
        self.links[0].send(&header(number, SEGMENT), payload(number, SEGMENT));
        while self.links[1].peek().unwrap().is_none() {
            self.carry();
        }
        self.links[1].offer_target(target)
    }

    fn land(&mut self, target: &mut [u8]) {
        while self.links[1].land(target, 1) == 0 {
            self.links[0].flush();
            self.carry();
        }
        self.links[1].flush();
    }

    /// Sends and checks frames until one is granted. Returns that one's number and placement.
    fn grant(&mut self, target: &mut [u8]) -> (usize, Placement) {
        for number in fastrand::usize(..4000).. {
            if let Some(placement) = self.offer(number, target) {
                return (number, placement);
            }
            self.land(target);
            assert!(target == payload(number, SEGMENT));
        }
        unreachable!()
    }

    fn place(&mut self, target: &mut [u8]) {
        let (number, _placement) = self.grant(target);
        self.land(target);
        assert!(target == payload(number, SEGMENT), "the payload has gone to other pages");
    }
}

fn map_again(mut rig: Rig) {
    let mut reuses = 0;
    // Another thread's mapping may take the address first.
    while reuses < 3 {
        let mut first = shared_buffer(SEGMENT);
        rig.place(&mut first);
        let address = first.as_ptr();
        drop(first);
        let mut second = shared_buffer(SEGMENT);
        rig.place(&mut second);
        if second.as_ptr() != address {
            continue;
        }
        drop(second);

        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced.
        let third = unsafe { libc::mmap(address.cast_mut().cast(), SEGMENT, access, flags, -1, 0) };
        assert_ne!(third, libc::MAP_FAILED);
        // SAFETY: the mapping is this long, and is not used once it has been unmapped.
        let target = unsafe { std::slice::from_raw_parts_mut(third.cast::<u8>(), SEGMENT) };
        assert!(rig.offer(7, target).is_none());
        rig.land(target);
        assert!(target == payload(7, SEGMENT));
        reuses += usize::from(target.as_ptr() == address);
        // SAFETY: as above.
        assert_eq!(unsafe { libc::munmap(third, SEGMENT) }, 0);
    }
}

#[tokio::test]
async fn memory_that_is_unmapped_and_mapped_at_the_same_address_gets_its_payload() {
    map_again(Rig::fake(0));
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_memory_that_is_unmapped_and_mapped_at_the_same_address_gets_its_payload() {
    map_again(Rig::on_device());
}

/// The sender acts on the grant only after the call has ended, and its buffer has been put to other use.
fn write_late(rig: &mut Rig, buffer: &mut [u8], before_the_end: impl FnOnce(&Rig, &[u8])) {
    let (_, placement) = rig.grant(&mut buffer[100..][..SEGMENT]);
    before_the_end(rig, buffer);
    drop(placement);
    buffer.fill(UNTOUCHED);
    while rig.links[1].payload().is_empty() {
        rig.links[0].flush();
        rig.carry();
    }
    assert!(
        buffer.iter().all(|&byte| byte == UNTOUCHED),
        "the adapter has written a buffer that was returned"
    );
    rig.links[1].consume(SEGMENT);
    rig.links[1].flush();
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_a_late_write_misses_the_buffer_and_the_link_goes_on() {
    let (mut rig, mut buffer) = (Rig::on_device(), shared_buffer(2 * SEGMENT));
    for _ in 0..3 {
        write_late(&mut rig, &mut buffer, |_, _| ());
        rig.place(&mut buffer[100..][..SEGMENT]);
    }
    assert_eq!(rig.links.each_ref().map(Link::kind), [Some("rdma"); 2]);
}

#[tokio::test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
async fn on_a_device_a_late_write_misses_a_buffer_whose_pages_are_locked() {
    let (mut rig, mut buffer) = (Rig::on_device(), shared_buffer(2 * SEGMENT));
    write_late(&mut rig, &mut buffer, |rig, buffer| {
        let address = rig.links[1].cache.find(buffer).unwrap().registration.memory.address;
        // SAFETY: it changes no byte.
        assert_eq!(unsafe { libc::mlock(address as _, buffer.len()) }, 0);
    });
    assert_eq!(rig.links.each_ref().map(Link::kind), [Some("tcp"); 2]);
}

#[tokio::test]
async fn ending_a_placement_replaces_only_the_whole_pages_of_its_target() {
    let (mut rig, mut buffer, page) = (Rig::fake(0), shared_buffer(2 * SEGMENT), page_size());
    let (_, placement) = rig.grant(&mut buffer[100..][..SEGMENT]);
    buffer.fill(UNTOUCHED);
    drop(placement);
    assert!(buffer[..page].iter().chain(&buffer[SEGMENT..]).all(|&byte| byte == UNTOUCHED));
    assert!(buffer[page..SEGMENT].iter().all(|&byte| byte == 0));
}

#[tokio::test]
async fn a_placed_payload_can_still_land_elsewhere() {
    let (mut rig, mut granted, mut other) = (Rig::fake(0), shared_buffer(2 * SEGMENT), vec![0; SEGMENT]);
    let (number, _placement) = rig.grant(&mut granted[100..][..SEGMENT]);
    rig.land(&mut other);
    assert!(other == payload(number, SEGMENT));
}

#[tokio::test]
async fn a_receiver_that_is_late_does_not_hold_up_a_deferred_frame() {
    let (mut rig, mut buffer) = (Rig::fake(0), shared_buffer(SEGMENT));
    rig.place(&mut buffer);
    rig.links[0].send(&header(9, SEGMENT), payload(9, SEGMENT));
    assert!(rig.links[0].outbound.with_sender(|sender| sender.oldest_deferred()).unwrap().is_some());
    while rig.links[0].flush() > 0 {
        rig.step().await;
    }
    assert!(rig.links[1].peek().unwrap().is_some() && rig.links[1].payload() == payload(9, SEGMENT));
}
