//! Reduction operators, and the kernels that apply them to bytes.
//!
//! - Slices may be unaligned. Those of one call hold the same number of elements, which may be none.
//! - No bit pattern causes a panic, because operands come from peers.
//! - A built-in operator gives the same bits for either order of its operands and at every SIMD level, so
//!   two ranks that exchange their halves agree on the result.

mod bfloat;
mod custom;
mod f16c;
mod float;
mod fold;
mod mean;
mod narrow;
mod op;
mod operand;
mod reducer;
mod select;
pub(crate) mod simd;
#[cfg(test)]
mod tests;
mod widened;

pub use custom::{CustomOp, OperatorPanic};
pub use op::{OpKind, ReduceOp};
pub use operand::{Form, Operand, Own, Target};
pub use reducer::Reducer;
pub use select::Unsupported;
