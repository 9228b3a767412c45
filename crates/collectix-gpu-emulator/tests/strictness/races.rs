//! The happens-before check: what orders two accesses, and what only seems to.

use std::sync::atomic::Ordering::SeqCst;

use collectix_gpu_emulator::install;

use crate::alone;
use crate::raw::*;

aborts! {
    a_read_races_a_write_that_has_long_ended: "nothing orders the write by a fill on stream" => |kit| {
        kit.set(1);
        until(|| kit.first_word() == 0x0101_0101);
        kit.with_stream(0).download();
    };
    a_write_races_any_of_several_reads: "nothing orders the read by a copy to the host" => |kit| {
        let other = Kit { memory: kit.memory, ..Kit::on(0) };
        kit.download();
        other.download();
        other.add(1);
    };
    pinned_memory_is_checked_too: "and the read by a copy to the device" => |kit| {
        let other = Kit::on(0);
        kit.download();
        copy(other.memory, kit.host, LEN, TO_DEVICE, other.stream);
    };
    only_the_common_bytes_are_named: "a race on 8 bytes" => |kit| {
        ok!(hipMemsetAsync(kit.memory, 0, 40usize, kit.stream));
        ok!(hipMemsetAsync(kit.memory + 32, 0, 32usize, kit.with_stream(0).stream));
    };
    an_event_orders_only_what_came_before_it: "the write by an add" => |kit| {
        let other = kit.with_stream(0);
        ok!(hipEventRecord(kit.event, kit.stream));
        kit.add(1);
        ok!(hipStreamWaitEvent(other.stream, kit.event, 0u32));
        other.download();
    };
    the_wait_inside_a_free_orders_nothing: "a race" => |kit| {
        kit.add(1);
        ok!(hipHostFree(kit.host));
        kit.with_stream(0).add(1);
    };
    a_shared_hardware_queue_orders_nothing ["HIP_EMULATOR_HW_QUEUES" = "1"]: "a race" => |kit| {
        kit.add(1);
        kit.with_stream(0).add(1);
    };
    a_flag_that_is_raised_before_the_copy_is_seen_to_end: "a race" => |kit| {
        let (flag, copies) = (kit.hold(), kit.with_stream(-1));
        kit.add(1);
        copy(kit.memory, kit.host, LEN, TO_DEVICE, copies.stream);
        flag.store(1, SeqCst);
        copies.synchronize();
        kit.synchronize();
    };
}

#[test]
fn a_chain_of_events_and_each_wait_of_the_host_give_order() {
    alone(&[], |kit| {
        let [relay, other] = [0, 0].map(|priority| kit.with_stream(priority));
        let orders: [&dyn Fn(); 5] = [
            &|| {
                let second = Kit::on(0).event;
                ok!(hipStreamWaitEvent(relay.stream, kit.event, 0u32));
                ok!(hipEventRecord(second, relay.stream));
                ok!(hipStreamWaitEvent(other.stream, second, 0u32));
            },
            &|| kit.synchronize(),
            &|| ok!(hipDeviceSynchronize()),
            &|| ok!(hipEventSynchronize(kit.event)),
            &|| std::thread::spawn(move || until(|| status!(hipEventQuery(kit.event)) == 0)).join().unwrap(),
        ];
        kit.set(0);
        for order in orders {
            kit.add(1);
            ok!(hipEventRecord(kit.event, kit.stream));
            order();
            other.add(10);
            other.synchronize();
        }
        assert_eq!(kit.first_word(), 55);
    });
}

#[test]
fn a_flag_puts_a_later_copy_before_the_work_that_it_holds() {
    alone(&[], |kit| {
        let (flag, copies) = (kit.hold(), kit.with_stream(-1));
        kit.add(1);
        copies.set(0);
        copies.synchronize();
        flag.store(1, SeqCst);
        kit.synchronize();
        assert_eq!(kit.first_word(), 1);
    });
}

#[test]
fn a_race_can_be_recorded_instead() {
    alone(&[], |kit| {
        let (control, device, other) = (install(), kit.device(), kit.with_stream(0));
        control.record_races(&device);
        kit.add(1);
        other.download();
        let expected = format!(
            "a race on 64 bytes at {:#x}: nothing orders the write by an add on stream {:#x} of device 0 \
             and the read by a copy to the host on stream {:#x} of device 0",
            kit.memory, kit.stream, other.stream
        );
        assert_eq!(control.take_races(&device), [expected]);
        assert!(control.take_races(&device).is_empty());
    });
}
