//! The operators that a caller chooses from.

use super::CustomOp;
use crate::dtype::Element;

/// How the ranks' elements are combined.
///
/// | | `bool` | integers | floats | complex |
/// | --- | --- | --- | --- | --- |
/// | `Sum`, `Product` | or, and | wrap | yes | yes |
/// | `Avg` | | exact, truncated toward zero | yes | yes |
/// | `Min`, `Max` | and, or | yes | yes | |
/// | `BitAnd`, `BitOr`, `BitXor` | and, or, xor | yes | | |
/// | `PreMulSum` | | | yes | yes |
///
/// A pair left blank is refused before anything is sent.
///
/// # Floats
///
/// - `f16`, `bf16` and the 8-bit floats accumulate in `f32` and are rounded once, to nearest with ties to
///   even. A result too large for its type becomes an infinity, or NaN for `F8E4M3`, which has none. Nothing
///   saturates, so a loss scaler sees the overflow.
/// - NaN wins `Min` and `Max`, and `-0.0` is less than `+0.0`.
/// - Whatever NaNs are combined, the result is one and the same positive quiet NaN.
#[non_exhaustive]
#[derive(Clone, Copy, Debug)]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum divided by the number of ranks.
    ///
    /// For integers and for floats narrower than `f32`, the sum cannot overflow on the way. The other types
    /// are summed in their own range.
    Avg,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The bits that every rank has set.
    BitAnd,
    /// The bits that any rank has set.
    BitOr,
    /// The bits that an odd number of ranks have set.
    BitXor,
    /// The sum, after each rank has multiplied its elements by this factor, which may differ by rank.
    ///
    /// The factor is rounded to `f32` unless the elements are made of `f64`.
    PreMulSum(f64),
    /// A function of the caller's, from [`ReduceOp::custom`].
    Custom(CustomOp),
}

impl ReduceOp {
    /// An operator that combines two elements with `f`, which must be associative, commutative and deterministic.
    ///
    /// Every rank passes the same `name` and an equivalent function. `f` works on the element type itself,
    /// with no wider accumulator, and is inlined into the loop. If it panics, the collective fails.
    ///
    /// ```
    /// # use collectix_core::reduce::ReduceOp;
    /// let op = ReduceOp::custom("saturating_sum", &u8::saturating_add);
    /// let op = ReduceOp::custom("largest_magnitude", &|a: f32, b: f32| a.abs().max(b.abs()));
    /// ```
    pub fn custom<T: Element, F: Fn(T, T) -> T + Send + Sync>(name: &'static str, f: &'static F) -> Self {
        Self::Custom(CustomOp::new(name, f))
    }

    #[doc(hidden)]
    #[inline]
    pub fn kind(&self) -> OpKind {
        match self {
            Self::Sum => OpKind::Sum,
            Self::Avg => OpKind::Avg,
            Self::Product => OpKind::Product,
            Self::Min => OpKind::Min,
            Self::Max => OpKind::Max,
            Self::BitAnd => OpKind::BitAnd,
            Self::BitOr => OpKind::BitOr,
            Self::BitXor => OpKind::BitXor,
            Self::PreMulSum(_) => OpKind::PreMulSum,
            Self::Custom(_) => OpKind::Custom,
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn custom_name(&self) -> Option<&'static str> {
        match self {
            Self::Custom(custom) => Some(custom.name),
            _ => None,
        }
    }
}

/// A [`ReduceOp`] without its factor or function: the part that ranks compare.
// The discriminants travel in frames, so new operators go at the end.
#[repr(u8)]
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "each variant is the `ReduceOp` of its name")]
pub enum OpKind {
    Sum,
    Avg,
    Product,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
    PreMulSum,
    Custom,
}

impl OpKind {
    pub(crate) const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// The operator of this kind, unless that takes a parameter.
    #[inline]
    pub fn plain(self) -> Option<ReduceOp> {
        use ReduceOp::*;
        [Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor].into_iter().find(|op| op.kind() == self)
    }

    /// The inverse of `kind as u8`.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}
