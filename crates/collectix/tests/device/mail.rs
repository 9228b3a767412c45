use collectix::Transfer;

use crate::cluster::{Link, finish};
use crate::{device, pattern, upload};

const LENGTHS: [usize; 5] = [0, 3, 4096, 262_144, 1_300_001];

#[test]
fn messages_pass_between_host_and_device_memory_in_any_order() {
    let device = device();
    for link in [Link::Local, Link::Tcp] {
        let groups = link.groups(2);
        let tagged = || LENGTHS.into_iter().zip(0..5);
        let from_host: Vec<_> = tagged().map(|(len, tag)| groups[0].send(pattern(0, len), 1, tag)).collect();
        let from_device: Vec<_> =
            tagged().map(|(len, tag)| groups[1].send(upload(&device, &pattern(1, len)), 0, tag)).collect();
        for (len, tag) in tagged().rev() {
            let (received, sender) = groups[1].recv_any(upload(&device, &vec![0; len]), tag).wait().unwrap();
            assert!(sender == 0 && received.to_vec().unwrap() == pattern(0, len), "{len} to the device");
            assert!(
                groups[0].recv(vec![0_u32; len], 1, tag).wait().unwrap() == pattern(1, len),
                "{len} from the device"
            );
        }
        finish(from_host);
        finish(from_device);
    }
}

#[test]
fn a_full_exchange_of_device_buffers_in_one_batch_ends() {
    let (device, len) = (device(), 300_001);
    Link::Shm.run(3, |group| {
        let pairs = || (0..3).flat_map(|peer| (0..4).map(move |tag| (peer, tag)));
        let message = |from: usize, tag: u32| pattern(4 * from + tag as usize, len);
        let receives =
            pairs().map(|(from, tag)| Transfer::Recv { buffer: upload(&device, &vec![0; len]), from, tag });
        let sends = pairs().rev().map(|(to, tag)| Transfer::Send {
            buffer: upload(&device, &message(group.rank(), tag)),
            to,
            tag,
        });
        let buffers = group.batch(receives.chain(sends)).wait().unwrap();
        assert!(
            pairs().zip(buffers).all(|((from, tag), buffer)| buffer.to_vec().unwrap() == message(from, tag))
        );
    });
}
