//! Weights and gradients in GPU memory, on the emulator.

use collectix::bf16;
use collectix::device::DeviceBuffer;
use collectix_train::{Options, Parameter, Synchronizer, Values};

use crate::on_ranks;

#[test]
fn ranks_on_devices_train_beside_one_on_the_host() {
    for sharded in [false, true] {
        on_ranks(3, async |group| {
            let device = (group.rank() > 0).then(|| collectix_gpu_emulator::install_with(8).claim());
            let place = |values: [f32; 4]| -> Box<dyn Values> {
                let values = values.map(bf16::from_f32);
                match &device {
                    Some(device) => Box::new(DeviceBuffer::from_slice(device, &values).unwrap()),
                    None => Box::new(values.to_vec()),
                }
            };
            let rank = group.rank() as f32;
            let mut weights = place([10.0 + rank; 4]);
            let parameters = [Parameter::new("w", &[2, 2], &mut weights)];
            let mut sync =
                Synchronizer::new(&group, parameters, Options::new().sharded(sharded)).await.unwrap();

            sync.begin(1).unwrap();
            sync.push(0, &place([0.0, rank, 2.0 * rank, 3.0 * rank])).unwrap();
            sync.finish().await.unwrap();
            let mut updated = weights.to_f32().unwrap().into_owned();
            for (piece, gradient) in sync.gradients() {
                updated[piece.range()]
                    .iter_mut()
                    .zip(gradient)
                    .for_each(|(weight, gradient)| *weight -= gradient);
            }
            weights.copy_from_f32(&updated).unwrap();
            sync.gather([&mut weights]).await.unwrap();
            assert_eq!(*weights.to_f32().unwrap(), [10.0, 9.0, 8.0, 7.0]);
        });
    }
}
