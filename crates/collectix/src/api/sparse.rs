//! All-reduce of a few rows of a large table.

use collectix_core::algorithm::Collective::AllGather;
use collectix_core::reduce::{Form, Operand, Own, Reducer, Target};
use collectix_core::signature::Method;

use super::Group;
use crate::error::{Error, ErrorKind, Result};
use crate::{BufferMut, DType, Element, ReduceOp, Work};

const METHOD: Method = Method::AllReduceSparse;
const INDEX_BYTES: usize = size_of::<u64>();

/// Some rows of a table whose other rows are zero.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sparse<T> {
    /// Which rows these are, in ascending order and without repeats.
    pub indices: Vec<u64>,
    /// The rows, end to end.
    pub values: Vec<T>,
}

/// # Sparse data
impl Group {
    /// Sums or averages tables of which each rank has a few rows, such as an embedding's gradient.
    ///
    /// `values` has a row of `width` elements for each of `indices`, which may repeat and come in any
    /// order. Both are copied. All ranks together may give up to 4 GiB. Rows are added in the order of
    /// their ranks, so the result is reproducible, and an average divides by the size of the group.
    ///
    /// ```
    /// use collectix::ReduceOp::Sum;
    ///
    /// let groups = collectix::local(2)?;
    /// let first = groups[0].all_reduce_sparse(&[70, 5], &[1, 2, 3, 4], 2, Sum);
    /// let second = groups[1].all_reduce_sparse(&[70], &[10, 20], 2, Sum);
    /// let sum = first.wait()?;
    /// assert_eq!((&sum.indices[..], &sum.values[..]), (&[5, 70][..], &[3, 4, 11, 22][..]));
    /// assert_eq!(second.wait()?, sum);
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_sparse<T: Element>(
        &self,
        indices: &[u64],
        values: &[T],
        width: usize,
        op: ReduceOp,
    ) -> Work<Sparse<T>> {
        self.pool_rows(T::DTYPE, indices, values, &[], width, op, |rows| rows)
    }

    /// `values` holds elements of `dtype`, as themselves or as bytes. The ranks also compare `shape`.
    #[track_caller]
    #[expect(clippy::too_many_arguments, reason = "those of the public call, and what an untyped one adds")]
    pub(super) fn pool_rows<T: Element, R: 'static>(
        &self,
        dtype: DType,
        indices: &[u64],
        values: &[T],
        shape: &[u64],
        width: usize,
        op: ReduceOp,
        conclude: fn(Sparse<T>) -> R,
    ) -> Work<R> {
        let reducer = match check(dtype, indices.len(), size_of_val(values) / dtype.size(), width, op) {
            Ok(reducer) => reducer,
            Err(error) => return Work::ready(Err(error)),
        };
        let lengths = self
            .lengths(METHOD, AllGather, None)
            .map(|call| call.describing(dtype, Some(op), width).agreeing_on(shape.iter().copied()));
        let (own, size) =
            ([bytemuck::cast_slice::<_, u8>(indices), bytemuck::cast_slice(values)].concat(), self.size());
        self.pool(lengths, AllGather, Ok(own), move |parts| {
            merge(&parts, dtype, width, size, &reducer).map(conclude)
        })
    }
}

fn check(dtype: DType, rows: usize, values: usize, width: usize, op: ReduceOp) -> Result<Reducer> {
    if !matches!(op, ReduceOp::Sum | ReduceOp::Avg) {
        return Err(Error::invalid(METHOD, "missing rows count as zero, which suits only sum and avg"));
    }
    if width == 0 || width > isize::MAX as usize / 64 || rows.checked_mul(width) != Some(values) {
        let why = format!("{values} values are not {rows} rows of width {width}");
        return Err(Error::invalid(METHOD, why));
    }
    // An index may repeat, so more rows than ranks may meet in one accumulator.
    Reducer::new(dtype, op, 1 << 16).map_err(|why| Error::invalid(METHOD, why))
}

pub(super) fn merge<T: Element>(
    parts: &[&[u8]],
    dtype: DType,
    width: usize,
    size: usize,
    reducer: &Reducer,
) -> Result<Sparse<T>> {
    let row_bytes = width * dtype.size();
    let mut rows: Vec<(u64, &[u8])> = Vec::new();
    for part in parts {
        if !part.len().is_multiple_of(INDEX_BYTES + row_bytes) {
            return Err(Error::new(ErrorKind::InvalidData, format!("{METHOD}: a rank sent a broken row")));
        }
        let (indices, values) = part.split_at(part.len() / (INDEX_BYTES + row_bytes) * INDEX_BYTES);
        rows.extend(
            indices
                .as_chunks()
                .0
                .iter()
                .map(|&index| u64::from_le_bytes(index))
                .zip(values.chunks(row_bytes)),
        );
    }
    rows.sort_by_key(|&(index, _)| index);

    let alike = || rows.chunk_by(|a, b| a.0 == b.0);
    let indices: Vec<u64> = alike().map(|rows| rows[0].0).collect();
    let mut values = vec![T::default(); indices.len() * row_bytes / size_of::<T>()];
    let mut sum = vec![0; indices.len().min(1) * width * reducer.partial_size()];
    for (rows, bytes) in alike().zip(values.elements_mut().host_bytes().chunks_mut(row_bytes)) {
        let element = |bytes| Operand { bytes, form: Form::Element };
        reducer.convert(Target::Partial(&mut sum), Own::At(element(rows[0].1)));
        for (_, row) in &rows[1..] {
            let added = reducer.combine(Target::Partial(&mut sum), Own::InTarget, element(row), false);
            assert!(added.is_ok(), "only a user's operator can panic");
        }
        let target = Target::Finished { bytes, contributions: size as u32 };
        reducer.convert(target, Own::At(Operand { bytes: &sum, form: Form::Partial }));
    }
    Ok(Sparse { indices, values })
}
