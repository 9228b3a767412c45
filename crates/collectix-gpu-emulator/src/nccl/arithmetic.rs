//! Reductions as NCCL does them: in the elements' own type, rounding at every step.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use collectix_core::dtype::{bf16, f16};

#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub dtype: u32,
    pub op: u32,
}

const PRODUCT: u32 = 1;
const MAX: u32 = 2;
const MIN: u32 = 3;
const AVERAGE: u32 = 4;

pub fn size_of_type(dtype: u32) -> Option<usize> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(dtype as usize).copied()
}

impl Arithmetic {
    pub fn reduce(self, parts: &[Vec<u8>]) -> Vec<u8> {
        macro_rules! integers {
            ($type:ty) => {
                self.fold(parts, <$type>::wrapping_add, <$type>::wrapping_mul, |sum| {
                    sum / parts.len() as $type
                })
            };
        }
        macro_rules! floats {
            ($type:ty, $convert:expr) => {
                self.fold::<$type>(
                    parts,
                    |a, b| a + b,
                    |a, b| a * b,
                    |sum| sum / $convert(parts.len() as f32),
                )
            };
        }
        match self.dtype {
            0 => integers!(i8),
            1 => integers!(u8),
            2 => integers!(i32),
            3 => integers!(u32),
            4 => integers!(i64),
            5 => integers!(u64),
            6 => floats!(f16, f16::from_f32),
            7 => floats!(f32, f32::from),
            8 => floats!(f64, f64::from),
            _ => floats!(bf16, bf16::from_f32),
        }
    }

    fn fold<T: Pod + PartialOrd>(
        self,
        parts: &[Vec<u8>],
        add: fn(T, T) -> T,
        multiply: fn(T, T) -> T,
        average: impl Fn(T) -> T,
    ) -> Vec<u8> {
        let mut result: Vec<T> = pod_collect_to_vec(&parts[0]);
        for part in &parts[1..] {
            for (held, new) in result.iter_mut().zip(pod_collect_to_vec::<u8, T>(part)) {
                *held = match self.op {
                    PRODUCT => multiply(*held, new),
                    MAX if new > *held => new,
                    MIN if new < *held => new,
                    MAX | MIN => *held,
                    _ => add(*held, new),
                };
            }
        }
        if self.op == AVERAGE {
            result.iter_mut().for_each(|sum| *sum = average(*sum));
        }
        cast_slice(&result).to_vec()
    }
}
