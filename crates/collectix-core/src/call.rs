//! A collective call, as the engine takes it.

use std::fmt;
use std::panic::Location;
use std::str::FromStr;
use std::time::Duration;

use crate::algorithm::{Algorithm, Collective};
use crate::codec::Codec;
use crate::dtype::DType;
use crate::hash::stable_hash;
use crate::layout::Layout;
use crate::name::{self, UnknownName};
use crate::reduce::ReduceOp;
use crate::signature::{Method, Signature};

/// What to compute. The memory to compute it on travels beside it.
#[derive(Clone)]
pub struct Call {
    pub(crate) collective: Collective,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    /// The operator, if the signature's code for it does not say all.
    pub(crate) parameterised_op: Option<Box<ReduceOp>>,
    pub(crate) signature: Signature,
    pub(crate) has_stages: bool,
    pub(crate) is_part_in_place: bool,
    pub(crate) replicas: u16,
}

impl Call {
    /// A call with no operator or root.
    #[inline(always)]
    pub fn new(collective: Collective, dtype: DType, layout: Layout) -> Self {
        let (count, digest) = match &layout {
            Layout::Flat(count) | Layout::Even(count) => (*count, 0),
            // Its ranks share no length. Each frame carries that of its own pair of ranks instead.
            Layout::Uneven(_) if collective == Collective::AllToAll => (0, 0),
            Layout::Uneven(parts) => (parts.total(), digest(0, parts.lengths().map(|length| length as u64))),
        };
        let signature = Signature { digest, ..Signature::new(Method::of(collective), dtype, count) };
        Self {
            collective,
            dtype,
            layout,
            parameterised_op: None,
            signature,
            has_stages: false,
            is_part_in_place: false,
            replicas: 1,
        }
    }

    /// Reduces with `op`. Whether that suits the type is checked when the call is planned.
    #[inline(always)]
    pub fn reducing(mut self, op: ReduceOp) -> Self {
        self.signature.op = op.kind() as u8;
        if matches!(op, ReduceOp::PreMulSum(_) | ReduceOp::Custom(_)) {
            self.parameterised_op = Some(Box::new(op));
        }
        if let Some(name) = op.custom_name() {
            self.signature.digest = digest(self.signature.digest, name.bytes().map(u64::from));
        }
        self
    }

    /// Has an all-reduce or a reduce-scatter round what it sends. Whether that suits the type and the operator is checked
    /// when the call is planned.
    pub fn compressed(self, codec: Codec) -> Self {
        Self { signature: self.signature.with_codec(codec), ..self }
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

    /// Says that this is the first collective of a call with several [stages](crate::operation::Stages).
    pub fn with_stages(self) -> Self {
        Self { has_stages: true, ..self }
    }

    /// Has an all-gather find this rank's part in its place in the output. The call then has no input.
    pub fn with_part_in_place(self) -> Self {
        Self { is_part_in_place: true, ..self }
    }

    /// Makes an in-place reduction on staged memory take so many contributions from each rank, which lie
    /// end to end and all get the result.
    pub fn replicated(self, replicas: u16) -> Self {
        Self { replicas, ..self }.agreeing_on(std::iter::once(replicas.into()))
    }

    /// Sets the count that errors report, where that is not the layout's.
    #[inline]
    pub fn counting(mut self, count: usize) -> Self {
        self.signature.count = count as u64;
        self
    }

    /// Has ranks compare, and errors report, the data of a later stage in place of this one's.
    pub fn describing(mut self, dtype: DType, op: Option<ReduceOp>, count: usize) -> Self {
        (self.signature.dtype, self.signature.op) =
            (dtype as u8, op.map_or(Signature::NONE, |op| op.kind() as u8));
        self.counting(count)
    }

    /// Adds more that all ranks must agree on.
    pub fn agreeing_on(mut self, words: impl Iterator<Item = u64>) -> Self {
        self.signature.digest = digest(self.signature.digest, words);
        self
    }

    /// What all ranks must agree on.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// The size of the whole buffer in a group of so many ranks. For a call of several stages, that is the size that
    /// its signature describes.
    pub fn bytes(&self, ranks: usize) -> usize {
        self.layout.elements(ranks).saturating_mul(self.dtype.size()).max(self.signature.bytes())
    }

    /// Whether this is the first collective of a call with several stages.
    pub fn has_stages(&self) -> bool {
        self.has_stages
    }

    pub(crate) fn op(&self) -> Option<ReduceOp> {
        let plain = || self.signature.op_kind()?.plain();
        self.parameterised_op.as_deref().copied().or_else(plain).filter(|_| self.collective.reduces())
    }

    /// The barrier of a vote on offloading has the signature of a compressed call, and yet has no codec.
    pub(crate) fn codec(&self) -> Option<Codec> {
        self.signature.codec().filter(|_| self.collective.reduces())
    }

    pub(crate) fn root(&self) -> usize {
        if self.signature.root == Signature::NO_ROOT { 0 } else { self.signature.root as usize }
    }

    /// Whether only the two ends of each message know its length.
    pub(crate) fn has_private_lengths(&self) -> bool {
        self.collective == Collective::AllToAll && matches!(self.layout, Layout::Uneven(_))
    }
}

#[inline(never)]
fn digest(so_far: u32, words: impl Iterator<Item = u64>) -> u32 {
    let hash = stable_hash(words.chain([u64::from(so_far)]));
    (hash ^ (hash >> 32)) as u32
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
    /// What an all-reduce or a reduce-scatter rounds its messages with.
    pub codec: Option<Codec>,
    /// Whether the vendor's library may run it.
    pub vendor: Vendor,
    /// Whether calls must also come from the same source line. A group takes this when it opens.
    pub strict: bool,
    /// Whether a call that is staged through the host is queued on its device when it is made.
    pub stream_wait: bool,
    /// Whether the call's buffers may overlap those of another pending call, as PyTorch's tensors may. It then starts
    /// only when the calls before it have ended.
    pub may_alias: bool,
    /// Whether the call waits for a peer for as long as that peer answers. The timeout then bounds only a peer's silence.
    pub is_patient: bool,
    /// Whether a send or a receive that loses its peer, or expires, fails alone and leaves its group healthy.
    pub is_isolated: bool,
}

impl Options {
    /// With nothing restricted or forced.
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            algorithm: None,
            reproducible: false,
            codec: None,
            vendor: Vendor::Auto,
            strict: false,
            stream_wait: false,
            may_alias: false,
            is_patient: false,
            is_isolated: false,
        }
    }
}

/// Whether collectives on device buffers go to the GPU vendor's library, which is RCCL or NCCL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Vendor {
    /// If every member has the library, and a device of its own.
    #[default]
    Auto,
    /// Never.
    Off,
    /// From the first call on. It is an error if the library is missing, or if members share a device.
    Required,
}

impl FromStr for Vendor {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        name::parse("vendor setting", &[Self::Auto, Self::Off, Self::Required], text)
    }
}

/// The line of the user's program that made a call.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// In Rust.
    Native(&'static Location<'static>),
    /// In a language that has a binding.
    Foreign(&'static SourceLine),
}

/// A file and a line in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLine(pub String, pub u32);

impl Origin {
    /// The nearest caller that does not track its own.
    #[track_caller]
    #[inline]
    pub fn caller() -> Self {
        Self::Native(Location::caller())
    }

    /// The file, and the line in it.
    pub fn line(self) -> (&'static str, u32) {
        match self {
            Self::Native(location) => (location.file(), location.line()),
            Self::Foreign(SourceLine(file, line)) => (file, *line),
        }
    }
}

/// As errors and flight records show it: `src/train.rs:88`.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (file, line) = self.line();
        write!(f, "{file}:{line}")
    }
}
