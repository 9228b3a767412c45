//! All-reduce and reduce-scatter through a codec.

use collectix_core::call::Options;
use collectix_core::operation::Buffers;

use super::Group;
use super::descriptor::Descriptor;
use super::memory::{Pair, Sink};
use crate::buffer::len;
use crate::progress::OwnedBuffers;
use crate::{BufferMut, Codec, DType, Work};

impl Group {
    /// A clone whose all-reduces and reduce-scatters round what they send, so that a slow link carries a half, a quarter
    /// or an eighth of the bytes of `f32`. All ranks must use the same [`Codec`] for a call. `None` turns compression off.
    ///
    /// Those calls must sum or average `f16`, `bf16`, `f32` or `f64`, and are refused otherwise. All other calls stay
    /// exact, as do sparse reductions and those of symmetric memory.
    ///
    /// # The error bound
    ///
    /// A value is rounded at most twice, whatever the number of ranks, and every rank gets the same bits. Let `ε` be the
    /// codec's error, and `M` the sum over the ranks of the greatest finite magnitude that each has in an element's
    /// block of 64. The element's sum is then within `(2ε + ε²) M` of the exact one, and within `ε M` in a
    /// reduce-scatter. An average has that error divided by the number of ranks. A NaN or an infinity gives what it gives
    /// with no codec. `docs/compression.md` has the limits at the ends of `f32`'s range.
    ///
    /// ```
    /// use collectix::{Codec, ReduceOp};
    ///
    /// let mut works = Vec::new();
    /// for group in collectix::local(4)? {
    ///     let gradient = vec![0.3_f32, -1.0, f32::NAN];
    ///     works.push(group.compressed(Codec::Int8).all_reduce(gradient, ReduceOp::Avg));
    /// }
    /// for work in works {
    ///     let mean = work.wait()?;
    ///     assert!((mean[0] - 0.3).abs() < 0.009 && mean[2].is_nan());
    /// }
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[must_use]
    pub fn compressed(&self, codec: impl Into<Option<Codec>>) -> Self {
        self.with(Options { codec: codec.into(), ..self.options })
    }

    /// Starts a compressed sum on host memory, and has it report its [rounding errors](Buffers::rounding_errors). The
    /// buffers are the input, the output and the errors. This is for the error feedback of `collectix-train`.
    #[doc(hidden)]
    #[track_caller]
    pub fn start_with_errors<B>(&self, descriptor: Descriptor, buffers: [B; 3]) -> Work<[B; 3]>
    where
        B: BufferMut<Element = f32> + 'static,
    {
        let [input, output, errors] = buffers;
        let call = self.admit(descriptor.check(self, DType::F32, len(&input), len(&output)));
        self.start(call, WithErrors(Pair(input, output), errors), |buffers, result| {
            let WithErrors(Pair(input, output), errors) = buffers;
            super::hand_back([input, output, errors], result)
        })
    }
}

struct WithErrors<B>(Pair<B, B>, B);

impl<B: BufferMut> Buffers for WithErrors<B> {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.0.view(input_at, output_at)
    }

    fn rounding_errors(&mut self) -> Option<&mut [u8]> {
        Some(self.1.write_from(0))
    }
}

impl<B: BufferMut + 'static> OwnedBuffers for WithErrors<B> {}
