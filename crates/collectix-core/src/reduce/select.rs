//! Which kernel serves each pair of type and operator, and why some pairs have none.

use bytemuck::Pod;
use num_traits::{WrappingAdd, WrappingMul};

use super::float::{Float, Native};
use super::fold::{self, Fold, Scale};
use super::mean::{Halves, Mean};
use super::narrow::Narrow;
use super::widened::Widening;
use super::{OpKind, ReduceOp};
use crate::dtype::{DType, F8E4M3, F8E5M2, bf16, f16};

/// An operator that is not defined on a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot reduce {dtype} with {op}: {reason}")]
pub struct Unsupported {
    dtype: DType,
    op: OpKind,
    reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Reason {
    #[error("bitwise operators need integers or bool")]
    NotBits,
    #[error("complex numbers have no order")]
    Unordered,
    #[error("only floats and complex numbers can be multiplied by a factor")]
    NotScalable,
    #[error("the average of bools is not a bool")]
    NoAverage,
    #[error("the function {0:?} takes {1}")]
    OtherType(&'static str, DType),
}

/// How an operator is computed.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    /// Accumulates in the element type.
    Direct(Fold),
    /// Sums in the element type, and divides the finished sum.
    Average { sum: Fold, divide: Scale },
    /// Multiplies each contribution, and sums in the element type.
    Weighted { sum: Fold, multiply: Scale },
    /// Accumulates in a wider type.
    Widened { widening: &'static Widening, fold: Fold },
    /// Leaves the work to the user's function.
    Custom,
}

/// Up to this many 16-bit integers have a sum that fits 32 bits.
const FEW_RANKS: usize = 1 << 16;

type Table = [[Result<Kernel, Reason>; OpKind::ALL.len()]; DType::ALL.len()];

// Every call chooses a kernel, so the choices are made at compile time.
static FOR_FEW_RANKS: Table = table(true);
static FOR_MANY_RANKS: Table = table(false);

#[inline]
pub fn kernel(dtype: DType, op: &ReduceOp, ranks: usize) -> Result<&'static Kernel, Unsupported> {
    let table = if ranks <= FEW_RANKS { &FOR_FEW_RANKS } else { &FOR_MANY_RANKS };
    let reason = match (op, &table[dtype as usize][op.kind() as usize]) {
        (ReduceOp::Custom(custom), _) if custom.dtype != dtype => {
            Reason::OtherType(custom.name, custom.dtype)
        }
        (_, Err(reason)) => *reason,
        (_, Ok(kernel)) => return Ok(kernel),
    };
    Err(Unsupported { dtype, op: op.kind(), reason })
}

const fn table(few: bool) -> Table {
    let mut table: Table = [[Ok(Kernel::Custom); _]; _];
    let mut entry = 0;
    while entry < DType::ALL.len() * OpKind::ALL.len() {
        let (dtype, op) = (entry / OpKind::ALL.len(), entry % OpKind::ALL.len());
        if op != OpKind::Custom as usize {
            table[dtype][op] = built_in(DType::ALL[dtype], OpKind::ALL[op], few);
        }
        entry += 1;
    }
    table
}

const fn built_in(dtype: DType, op: OpKind, few: bool) -> Result<Kernel, Reason> {
    match dtype {
        DType::Bool => boolean(op),
        DType::I8 if few => integer::<i8, u8, i32, u32>(op),
        DType::U8 if few => integer::<u8, u8, u32, u32>(op),
        DType::I16 if few => integer::<i16, u16, i32, u32>(op),
        DType::U16 if few => integer::<u16, u16, u32, u32>(op),
        DType::I8 => integer::<i8, u8, i64, u64>(op),
        DType::U8 => integer::<u8, u8, u64, u64>(op),
        DType::I16 => integer::<i16, u16, i64, u64>(op),
        DType::U16 => integer::<u16, u16, u64, u64>(op),
        DType::I32 => integer::<i32, u32, i64, u64>(op),
        DType::U32 => integer::<u32, u32, u64, u64>(op),
        DType::I64 => integer::<i64, u64, i128, u128>(op),
        DType::U64 => integer::<u64, u64, u128, u128>(op),
        DType::I128 => integer::<i128, u128, Halves, u128>(op),
        DType::U128 => integer::<u128, u128, Halves, u128>(op),
        DType::F8E4M3 => narrow::<F8E4M3>(op),
        DType::F8E5M2 => narrow::<F8E5M2>(op),
        DType::F16 => narrow::<f16>(op),
        DType::BF16 => narrow::<bf16>(op),
        DType::F32 => native::<f32>(op),
        DType::F64 => native::<f64>(op),
        DType::ComplexF32 => complex::<f32>(op),
        DType::ComplexF64 => complex::<f64>(op),
    }
}

const fn boolean(op: OpKind) -> Result<Kernel, Reason> {
    match op {
        OpKind::Sum | OpKind::Max | OpKind::BitOr => Ok(Kernel::Direct(fold::any)),
        OpKind::Product | OpKind::Min | OpKind::BitAnd => Ok(Kernel::Direct(fold::all)),
        OpKind::BitXor => Ok(Kernel::Direct(fold::parity)),
        OpKind::Avg => Err(Reason::NoAverage),
        _ => Err(Reason::NotScalable),
    }
}

/// `T` wraps as `Unsigned` does. Its average is kept in `Sum`, which adds as one or more `SumLane`s.
const fn integer<T, Unsigned, Sum, SumLane>(op: OpKind) -> Result<Kernel, Reason>
where
    T: Mean<Sum> + Ord,
    Unsigned: Pod + WrappingAdd + WrappingMul,
    Sum: Pod,
    SumLane: Pod + WrappingAdd,
{
    Ok(match op {
        OpKind::Sum => Kernel::Direct(fold::wrapping_sum::<Unsigned>),
        OpKind::Product => Kernel::Direct(fold::wrapping_product::<Unsigned>),
        OpKind::Min => Kernel::Direct(fold::min::<T>),
        OpKind::Max => Kernel::Direct(fold::max::<T>),
        OpKind::BitAnd => Kernel::Direct(fold::bit_and),
        OpKind::BitOr => Kernel::Direct(fold::bit_or),
        OpKind::BitXor => Kernel::Direct(fold::bit_xor),
        OpKind::Avg => Kernel::Widened {
            widening: &const { Widening::integer::<T, Sum>() },
            fold: fold::wrapping_sum::<SumLane>,
        },
        _ => return Err(Reason::NotScalable),
    })
}

const fn narrow<T: Float + Narrow>(op: OpKind) -> Result<Kernel, Reason> {
    let widening = &const { Widening::float::<T>() };
    Ok(match op {
        OpKind::Sum | OpKind::Avg | OpKind::PreMulSum => {
            Kernel::Widened { widening, fold: fold::float_sum::<f32> }
        }
        OpKind::Product => Kernel::Widened { widening, fold: fold::float_product::<f32> },
        // These never round, so widening would only send more bytes.
        OpKind::Min => Kernel::Direct(fold::float_min::<T>),
        OpKind::Max => Kernel::Direct(fold::float_max::<T>),
        _ => return Err(Reason::NotBits),
    })
}

const fn native<T: Native>(op: OpKind) -> Result<Kernel, Reason> {
    Ok(match op {
        OpKind::Sum => Kernel::Direct(fold::float_sum::<T>),
        OpKind::Avg => Kernel::Average { sum: fold::float_sum::<T>, divide: fold::divide::<T> },
        OpKind::PreMulSum => Kernel::Weighted { sum: fold::float_sum::<T>, multiply: fold::multiply::<T> },
        OpKind::Product => Kernel::Direct(fold::float_product::<T>),
        OpKind::Min => Kernel::Direct(fold::float_min::<T>),
        OpKind::Max => Kernel::Direct(fold::float_max::<T>),
        _ => return Err(Reason::NotBits),
    })
}

const fn complex<T: Native>(op: OpKind) -> Result<Kernel, Reason> {
    match op {
        OpKind::Product => Ok(Kernel::Direct(fold::complex_product::<T>)),
        OpKind::Min | OpKind::Max => Err(Reason::Unordered),
        // The rest treat the real and imaginary parts alike.
        _ => native::<T>(op),
    }
}
