//! Where a reduction step reads and writes, and what the bytes there mean.

/// What a slice of bytes holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// As wide as a word, so that structs around it have no padding.
#[repr(usize)]
pub enum Form {
    /// The caller's type.
    Element,
    /// The accumulator type: the same bytes, unless the reducer [is widened](super::Reducer::is_widened).
    Partial,
}

/// An input of a step.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// The values, at any alignment.
    pub bytes: &'a [u8],
    /// Their type.
    pub form: Form,
}

/// The output of a step.
#[derive(Debug)]
pub enum Target<'a> {
    /// Accumulators, with more contributions to come.
    Partial(&'a mut [u8]),
    /// The complete result: averaged if the operator asks for it, and rounded once to the element type.
    Finished {
        /// Room for the elements.
        bytes: &'a mut [u8],
        /// What an average divides by.
        contributions: u32,
    },
}

/// Where this rank's operand is.
#[derive(Clone, Copy, Debug)]
pub enum Own<'a> {
    /// In the target's bytes: as partials in [`Target::Partial`], as elements in [`Target::Finished`].
    InTarget,
    /// Somewhere else.
    At(Operand<'a>),
}

impl<'a> Own<'a> {
    /// The operand, unless it is in the target.
    #[inline]
    pub(super) fn operand(self) -> Option<Operand<'a>> {
        match self {
            Self::InTarget => None,
            Self::At(operand) => Some(operand),
        }
    }

    #[inline]
    pub(super) fn bytes(self) -> Option<&'a [u8]> {
        self.operand().map(|operand| operand.bytes)
    }
}
