//! The steps of a reduction, as the engine asks for them.

use super::fold::{self, Fold, Scale};
use super::narrow::power_of_two;
use super::select::{self, Kernel};
use super::widened::{Widened, Widening};
use super::{CustomOp, OpKind, Operand, OperatorPanic, Own, ReduceOp, Target, Unsupported, bfloat};
use crate::dtype::DType;

/// How many bytes an average sums before it divides them, so that they are still in L1.
const AVERAGE_BLOCK: usize = 4096;

/// An operator bound to an element type.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    kernel: &'static Kernel,
    custom: Option<CustomOp>,
    dtype: DType,
    op: OpKind,
    /// What this rank premultiplies by.
    factor: f64,
    /// See [`Widened::scale`].
    scale: f32,
}

impl Reducer {
    /// Chooses the kernel for up to `ranks` contributions. Allocates nothing.
    ///
    /// The form of a partial depends on `ranks`, so all who exchange partials must pass the same number.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp, ranks: usize) -> Result<Self, Unsupported> {
        Ok(Self {
            kernel: select::kernel(dtype, &op, ranks)?,
            custom: if let ReduceOp::Custom(custom) = op { Some(custom) } else { None },
            dtype,
            op: op.kind(),
            factor: if let ReduceOp::PreMulSum(factor) = op { factor } else { 1.0 },
            // Only bf16 reaches the top of its accumulator's range.
            scale: if let (DType::BF16, ReduceOp::Avg) = (dtype, op) { headroom(ranks) } else { 1.0 },
        })
    }

    /// Whether partials are of a wider type than elements.
    #[inline]
    pub fn is_widened(&self) -> bool {
        matches!(self.kernel, Kernel::Widened { .. })
    }

    /// The size of one partial in bytes: a power of two, at most 32.
    #[inline]
    pub fn partial_size(&self) -> usize {
        match self.kernel {
            Kernel::Widened { widening, .. } => widening.partial_size,
            _ => self.dtype.size(),
        }
    }

    /// Whether each rank must [`premultiply`](Self::premultiply) its contribution first.
    #[inline]
    pub fn premultiplies(&self) -> bool {
        self.op == OpKind::PreMulSum
    }

    /// `target = own ⊕ incoming`, or `incoming ⊕ own` if `incoming_first`. Only a custom operator can tell
    /// the two apart, and only a custom operator can fail.
    #[inline]
    pub fn combine(
        &self,
        target: Target,
        own: Own,
        incoming: Operand,
        incoming_first: bool,
    ) -> Result<(), OperatorPanic> {
        // The common case is kept small enough to inline, which matters when the operands are a few bytes.
        if let Kernel::Direct(fold) = self.kernel {
            let (Target::Partial(bytes) | Target::Finished { bytes, .. }) = target;
            fold(bytes, own.bytes(), incoming.bytes);
            return Ok(());
        }
        let (bytes, divisor) = self.open(target);
        self.combine_any(bytes, divisor, own, incoming, incoming_first)
    }

    fn combine_any(
        &self,
        bytes: &mut [u8],
        divisor: Option<u32>,
        own: Own,
        incoming: Operand,
        incoming_first: bool,
    ) -> Result<(), OperatorPanic> {
        match (*self.kernel, divisor) {
            (Kernel::Average { sum, divide }, Some(divisor)) => {
                average(sum, divide, bytes, own.bytes(), incoming.bytes, divisor);
            }
            (
                Kernel::Direct(fold) | Kernel::Average { sum: fold, .. } | Kernel::Weighted { sum: fold, .. },
                _,
            ) => {
                fold(bytes, own.bytes(), incoming.bytes);
            }
            (Kernel::Widened { .. }, _) if self.dtype == DType::BF16 && self.op != OpKind::Product => {
                bfloat::sum(bytes, divisor, own.operand(), incoming, self.scale);
            }
            (Kernel::Widened { widening, fold }, _) => {
                self.widened(widening, fold).reduce(bytes, divisor, own.operand(), Some(incoming));
            }
            (Kernel::Custom, _) => {
                let custom = self.custom.as_ref().expect("only a custom operator selects the custom kernel");
                custom.combine(bytes, own.bytes(), incoming.bytes, incoming_first)?;
            }
        }
        Ok(())
    }

    /// `target = source`, widened or finished as their forms require.
    #[inline]
    pub fn convert(&self, target: Target, source: Own) {
        let (bytes, divisor) = self.open(target);
        match (*self.kernel, divisor, source) {
            _ if self.dtype == DType::Bool => fold::truth(bytes, source.bytes()),
            (_, None | Some(1), Own::InTarget) => {}
            (Kernel::Widened { widening, fold }, ..) => {
                self.widened(widening, fold).reduce(bytes, divisor, source.operand(), None);
            }
            (Kernel::Average { divide, .. }, Some(divisor), _) => {
                divide(bytes, source.bytes(), divisor.into())
            }
            (.., Own::At(source)) => bytes.copy_from_slice(source.bytes),
            (.., Own::InTarget) => {}
        }
    }

    /// `partial = factor × source`, where `source` holds this rank's elements. With no `source` it works in
    /// place. Once every rank has done this, the rest is a plain sum of partials.
    ///
    /// # Panics
    ///
    /// If the reducer does not [premultiply](Self::premultiplies), or if it is widened and there is no `source`.
    pub fn premultiply(&self, partial: &mut [u8], source: Option<&[u8]>) {
        match (self.kernel, source) {
            (Kernel::Weighted { multiply, .. }, _) => multiply(partial, source, self.factor),
            (Kernel::Widened { widening, .. }, Some(source)) if self.premultiplies() => {
                (widening.widen)(partial, source, self.factor as f32);
            }
            _ => panic!("cannot premultiply {} for {}, or not in place", self.dtype, self.op),
        }
    }

    /// The target's bytes and, if it is finished, what to divide by: one unless averaging, and never zero.
    #[inline]
    fn open<'a>(&self, target: Target<'a>) -> (&'a mut [u8], Option<u32>) {
        match target {
            Target::Partial(bytes) => (bytes, None),
            Target::Finished { bytes, contributions } => {
                (bytes, Some(if self.op == OpKind::Avg { contributions.max(1) } else { 1 }))
            }
        }
    }

    #[inline]
    fn widened(&self, widening: &'static Widening, fold: Fold) -> Widened {
        Widened { widening, fold, scale: self.scale }
    }
}

fn average(sum: Fold, divide: Scale, target: &mut [u8], own: Option<&[u8]>, incoming: &[u8], divisor: u32) {
    for (index, block) in target.chunks_mut(AVERAGE_BLOCK).enumerate() {
        let span = index * AVERAGE_BLOCK..index * AVERAGE_BLOCK + block.len();
        sum(block, own.map(|own| &own[span.clone()]), &incoming[span]);
        divide(block, None, divisor.into());
    }
}

/// The greatest power of two not above `1 / ranks`.
///
/// `f32` has 16 more mantissa bits than `bf16`, so even subnormals scale exactly for up to 2¹⁶ ranks.
#[inline]
fn headroom(ranks: usize) -> f32 {
    let bits = usize::BITS - ranks.saturating_sub(1).leading_zeros();
    power_of_two(-(bits as i32))
}
