//! How gradients are exchanged.

/// How gradients are exchanged. All ranks must pass the same, which is checked at the start.
///
/// ```
/// use collectix_train::{Options, Wire};
///
/// let options = Options::new().clip_norm(1.0).wire(Wire::Bf16).survive(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) bucket_bytes: usize,
    pub(crate) wire: Wire,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) sharded: bool,
    pub(crate) survive: bool,
}

/// The type in which gradients travel. They are accumulated in `f32` either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wire {
    /// Full precision.
    #[default]
    F32,
    /// Half the bytes. Each rank's gradient is rounded to 8 significant bits, and so is the sum.
    Bf16,
}

impl Options {
    /// Buckets of 4 MiB in `f32`, and everything else off.
    pub fn new() -> Self {
        Self { bucket_bytes: 4 << 20, wire: Wire::F32, clip_norm: None, sharded: false, survive: false }
    }

    /// How many bytes of `f32` gradients share one collective. A larger parameter has a bucket to itself.
    /// Smaller buckets leave sooner, and larger ones pay the network's latency less often.
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// The type in which gradients travel.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire, ..self }
    }

    /// Scales the averaged gradient down, where need be, so that its Euclidean norm over all parameters is
    /// at most `limit`. An infinite limit only measures the [norm](crate::Step::norm).
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { clip_norm: Some(limit), ..self }
    }

    /// Whether each rank gets only its share of the averaged gradient, and so needs only that share of the
    /// optimiser's state. The ranks then [gather](crate::Synchronizer::gather) the updated weights.
    pub fn sharded(self, sharded: bool) -> Self {
        Self { sharded, ..self }
    }

    /// Whether to go on when ranks die or time out. The survivors shrink the group, and complete the step
    /// with their own samples. It costs an agreement in each step, and a second copy of the gradients.
    pub fn survive(self, survive: bool) -> Self {
        Self { survive, ..self }
    }

    /// Each option's name and value, as an error shows them.
    pub(crate) fn describe(&self) -> Vec<String> {
        let Self { bucket_bytes, wire, clip_norm, sharded, survive } = self;
        vec![
            format!("bucket_bytes({bucket_bytes})"),
            format!("wire({wire:?})"),
            clip_norm.map_or("no clip_norm".into(), |limit| format!("clip_norm({limit})")),
            format!("sharded({sharded})"),
            format!("survive({survive})"),
        ]
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
