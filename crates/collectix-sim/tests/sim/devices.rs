//! The simulated GPU, under the real staging code.

use collectix::ReduceOp::Sum;
use collectix::device::{DeviceBuffer, Stream};
use collectix_sim::{Fault, Simulation, compute_on, device, now};

use super::*;

#[test]
fn copies_overlap_the_network() {
    let network = plain_network(1, "[device]\nto_host = '1 GByte/s'\nto_device = '1 GByte/s'");
    let report = Simulation::new(2).network(network).run(async |group| {
        let buffer = DeviceBuffer::from_slice(&device(), &vec![1_u8; 64 * MEGABYTE]).unwrap();
        let uploaded = now();
        let buffer = group.all_reduce(buffer, Sum).await.unwrap();
        let took = now() - uploaded;
        assert!(buffer.to_vec().unwrap() == vec![2; 64 * MEGABYTE]);
        (uploaded, took)
    });
    let (uploaded, took) = report.unwrap().results()[0].unwrap();
    assert_near(uploaded, 64 * MILLISECOND);
    // One after another, the three stages would take 192 ms.
    assert!((64 * MILLISECOND..80 * MILLISECOND).contains(&took), "{took:?}");
}

#[test]
fn a_call_follows_its_stream_and_a_stream_its_call() {
    let report = Simulation::new(3).run(async |group| {
        let (stream, buffer) =
            (Stream::new(&device()).unwrap(), DeviceBuffer::from_slice(&device(), &[1; 9]));
        compute_on(&stream, group.rank() as u32 * SECOND);
        let work = group.after(&stream).all_reduce(buffer.unwrap(), Sum);
        work.wait_on(&stream).unwrap();
        compute_on(&stream, SECOND);
        stream.synchronize().unwrap();
        (now().as_secs(), work.await.unwrap().to_vec().unwrap())
    });
    assert_eq!(report.unwrap().into_results(), vec![Some((3, vec![3; 9])); 3]);
}

#[test]
fn a_hung_kernel_is_named() {
    let report = Simulation::new(2).timeout(5 * SECOND).run(async |group| {
        let buffer = DeviceBuffer::from_slice(&device(), &[1; 9]).unwrap();
        compute_on(&Stream::default_of(&device()), group.rank() as u32 * 3600 * SECOND);
        group.all_reduce(buffer, Sum).await.unwrap_err().to_string()
    });
    assert!(report.unwrap().survivors().all(|(_, error)| error.contains("rank 1 is waiting for its device")));
}

#[test]
fn a_rank_may_crash_with_copies_under_way() {
    for seed in 0..20 {
        let crash = Fault::crash(1).within(Duration::ZERO..MILLISECOND);
        let report = Simulation::new(2).seed(seed).fault(crash).run(async |group| {
            let mut buffer = DeviceBuffer::from_slice(&device(), &vec![0_u8; 2 * MEGABYTE]).unwrap();
            loop {
                let work = group.all_reduce(buffer, Sum);
                match work.wait_on(&Stream::default_of(&device())).and_then(|()| work.wait()) {
                    Ok(sum) => buffer = sum,
                    Err(error) => return error.ranks().to_vec(),
                }
            }
        });
        assert_eq!(report.unwrap().results(), [Some(vec![1]), None]);
    }
}

#[test]
fn a_symmetric_buffer_can_be_on_a_simulated_device() {
    let program = async |group: collectix::Group| {
        let (device, peer) = (collectix_sim::device(), 1 - group.rank());
        let buffer = group.symmetric_on::<u32>(&device, "test", 2).await.unwrap();
        let sent = DeviceBuffer::from_slice(&device, &[group.rank() as u32 + 1]).unwrap();
        buffer.put(sent, peer, 1).await.unwrap();
        let seen = buffer.get(DeviceBuffer::zeroed(&device, 2).unwrap(), peer, 0).await.unwrap();
        group.barrier().await.unwrap();
        seen.to_vec().unwrap()
    };
    let seen = Simulation::new(2).run(program).unwrap().into_results();
    assert_eq!(seen, [Some(vec![0, 1]), Some(vec![0, 2])]);
}
