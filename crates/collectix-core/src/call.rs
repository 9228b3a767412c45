//! A collective call, as the engine takes it.

use std::panic::Location;
use std::time::Duration;

use crate::algorithm::{Algorithm, Collective};
use crate::dtype::DType;
use crate::layout::Layout;
use crate::reduce::{OpKind, ReduceOp};
use crate::signature::{Method, Signature, stable_hash};

/// What to compute. The memory to compute it on travels beside it.
#[derive(Clone)]
pub struct Call {
    pub(crate) collective: Collective,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    /// The operator, if the signature's code for it does not say all.
    pub(crate) parameterised_op: Option<Box<ReduceOp>>,
    pub(crate) signature: Signature,
}

impl Call {
    /// A call with no operator or root.
    #[inline]
    pub fn new(collective: Collective, dtype: DType, layout: Layout) -> Self {
        let mut signature = Signature::new(Method::of(collective), dtype, 0);
        match &layout {
            Layout::Flat(count) | Layout::Even(count) => signature.count = *count as u64,
            // Its ranks share no length. Each frame carries that of its own pair of ranks instead.
            Layout::Uneven(_) if collective == Collective::AllToAll => {}
            Layout::Uneven(parts) => signature.count = parts.total() as u64,
        }
        let call = Self { collective, dtype, layout, parameterised_op: None, signature };
        match &call.layout {
            Layout::Uneven(parts) if collective != Collective::AllToAll => {
                let digest = stable_hash(parts.lengths().map(|length| length as u64));
                call.agreeing_on(digest)
            }
            _ => call,
        }
    }

    /// Reduces with `op`. Whether that suits the type is checked when the call is planned.
    #[inline]
    pub fn reducing(mut self, op: ReduceOp) -> Self {
        self.signature.op = op.kind() as u8;
        if !matches!(op, ReduceOp::PreMulSum(_) | ReduceOp::Custom(_)) {
            return self;
        }
        self.parameterised_op = Some(Box::new(op));
        match op.custom_name() {
            Some(name) => self.agreeing_on(stable_hash(name.bytes().map(u64::from))),
            None => self,
        }
    }

    /// Sets the root, a rank of the group.
    #[inline]
    pub fn rooted(mut self, root: usize) -> Self {
        self.signature.root = u32::try_from(root).expect("ranks are numbered in 32 bits");
        self
    }

    /// Names the method that the user called, where that is not the plain collective.
    #[inline]
    pub fn named(mut self, method: Method) -> Self {
        self.signature.method = method as u8;
        self
    }

    /// Sets the count that errors report, where that is not the layout's.
    #[inline]
    pub fn counting(mut self, count: usize) -> Self {
        self.signature.count = count as u64;
        self
    }

    /// Has ranks compare, and errors report, the data of a later stage in place of this one's.
    pub fn describing(mut self, dtype: DType, op: ReduceOp, count: usize) -> Self {
        (self.signature.dtype, self.signature.op) = (dtype as u8, op.kind() as u8);
        self.counting(count)
    }

    /// Adds a hash of something that all ranks must agree on.
    pub fn agreeing_on(mut self, hash: u64) -> Self {
        let both = stable_hash([u64::from(self.signature.digest), hash]);
        self.signature.digest = (both ^ (both >> 32)) as u32;
        self
    }

    /// What all ranks must agree on.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.signature
    }

    pub(crate) fn op(&self) -> Option<ReduceOp> {
        let plain = || OpKind::from_code(self.signature.op)?.plain();
        self.parameterised_op.as_deref().copied().or_else(plain).filter(|_| self.collective.reduces())
    }

    pub(crate) fn root(&self) -> usize {
        if self.signature.root == Signature::NO_ROOT { 0 } else { self.signature.root as usize }
    }

    /// Whether only the two ends of each message know its length.
    pub(crate) fn has_private_lengths(&self) -> bool {
        self.collective == Collective::AllToAll && matches!(self.layout, Layout::Uneven(_))
    }
}

/// How to run a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// How long the call may make no progress.
    pub timeout: Duration,
    /// Overrides the cost model.
    pub algorithm: Option<Algorithm>,
    /// Restricts reductions to one order, whatever the length and the links.
    pub reproducible: bool,
}

/// The line of the user's program that made a call.
pub type Origin = &'static Location<'static>;
