//! All-reduce of a few rows of a large table.

use collectix_core::algorithm::Collective::AllGather;
use collectix_core::dtype::{NoMemory, try_zeroed};
use collectix_core::reduce::{Form, Operand, Own, Reducer, Target};
use collectix_core::signature::Method;

use super::Group;
use super::gathering::{EncodeError, Encoded, Gathering, Pattern};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::job::Job;
use crate::runtime::worker::LARGE_BYTES;
use crate::{BufferMut, DType, Element, ReduceOp, Work};

const METHOD: Method = Method::AllReduceSparse;
const PATTERN: Pattern = Pattern { method: METHOD, collective: AllGather, root: None };
/// Merging this much takes about one time slice of a future, so more is left to the worker.
const INLINE_MERGE_BYTES: usize = 8 << 10;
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

/// What all ranks must agree on in a sparse reduction.
pub(super) struct SparseFormat<'a> {
    /// The type of the values, which an untyped caller passes as bytes.
    pub dtype: DType,
    pub shape: &'a [u64],
    pub width: usize,
    pub op: ReduceOp,
}

/// # Sparse data
impl Group {
    /// Sums or averages tables of which each rank has a few rows, such as an embedding's gradient.
    ///
    /// `values` has a row of `width` elements for each of `indices`, which may repeat and come in any
    /// order. All ranks together may give up to 4 GiB. Rows are added in the order of
    /// their ranks, so the result is reproducible, and an average divides by the size of the group.
    ///
    /// Both slices are **copied on the calling thread**. For large ones, use
    /// [`all_reduce_sparse_owned`](Self::all_reduce_sparse_owned).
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
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_reduce_sparse<T: Element>(
        &self,
        indices: &[u64],
        values: &[T],
        width: usize,
        op: ReduceOp,
    ) -> Work<Sparse<T>> {
        self.reduce_borrowed_rows(
            SparseFormat { dtype: T::DTYPE, shape: &[], width, op },
            indices,
            values,
            |rows| rows,
        )
    }

    /// [`all_reduce_sparse`](Self::all_reduce_sparse) that copies nothing large on the calling thread. The two forms
    /// match each other across ranks. If the call is refused, the error holds `(indices, values)`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_reduce_sparse_owned<T: Element>(
        &self,
        indices: Vec<u64>,
        values: Vec<T>,
        width: usize,
        op: ReduceOp,
    ) -> Work<Sparse<T>> {
        let (format, rank) = (SparseFormat { dtype: T::DTYPE, shape: &[], width, op }, &self.member.rank);
        let reducer = match self.admit(rank.check_process().and(check(&format, indices.len(), values.len())))
        {
            Ok(reducer) => reducer,
            Err(error) => return Work::ready(Err(error.returning((indices, values)))),
        };
        let is_large = size_of_val(&indices[..]) + size_of_val(&values[..]) >= LARGE_BYTES;
        let pack = move || pack(&indices, &values);
        let own = if is_large { Job::spawn(rank.runtime(), pack) } else { Job::ready(pack()) };
        self.reduce_rows(format, reducer, own, |rows| rows)
    }

    #[track_caller]
    pub(super) fn reduce_borrowed_rows<T: Element, R: Send + 'static>(
        &self,
        format: SparseFormat,
        indices: &[u64],
        values: &[T],
        conclude: fn(Sparse<T>) -> R,
    ) -> Work<R> {
        match self.admit(check(&format, indices.len(), size_of_val(values) / format.dtype.size())) {
            Ok(reducer) => self.reduce_rows(format, reducer, Job::ready(pack(indices, values)), conclude),
            Err(error) => Work::ready(Err(error)),
        }
    }

    #[track_caller]
    fn reduce_rows<T: Element, R: Send + 'static>(
        &self,
        SparseFormat { dtype, shape, width, op }: SparseFormat,
        reducer: Reducer,
        own: Job<Encoded>,
        conclude: fn(Sparse<T>) -> R,
    ) -> Work<R> {
        let lengths = PATTERN.lengths_call(self).expect("only a root can be refused");
        let (lengths, size) =
            (lengths.describing(dtype, Some(op), width).agreeing_on(shape.iter().copied()), self.size());
        let on_no_memory = self.on_no_memory();
        let merge = move |gathering: Gathering| {
            let parts: Vec<&[u8]> = gathering.parts().map(|(_, part)| part).collect();
            check_rows(&parts, width * dtype.size())?;
            merge(&parts, dtype, width, size, &reducer).map(conclude).map_err(on_no_memory)
        };
        let is_heavy = |gathering: &Gathering| gathering.len() > INLINE_MERGE_BYTES;
        self.gather_bytes(PATTERN, lengths, own, Ok).finishing_with(&self.member.rank, is_heavy, merge)
    }
}

/// A rank's rows as they travel: all the indices, and then all the values.
fn pack<T: Element>(indices: &[u64], values: &[T]) -> Encoded {
    let pieces = [bytemuck::cast_slice::<_, u8>(indices), bytemuck::cast_slice(values)];
    let mut bytes = with_room(pieces[0].len() + pieces[1].len()).map_err(EncodeError::NoMemory)?;
    pieces.into_iter().for_each(|piece| bytes.extend_from_slice(piece));
    Ok(bytes)
}

fn with_room<T>(len: usize) -> Result<Vec<T>, NoMemory> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| NoMemory(len * size_of::<T>()))?;
    Ok(vector)
}

fn check(
    &SparseFormat { dtype, width, op, .. }: &SparseFormat,
    rows: usize,
    values: usize,
) -> Result<Reducer> {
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

/// Checks that every rank has sent whole rows.
pub(super) fn check_rows(parts: &[&[u8]], row_bytes: usize) -> Result<()> {
    match parts.iter().all(|part| part.len().is_multiple_of(INDEX_BYTES + row_bytes)) {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::InvalidData, format!("{METHOD}: a rank sent a broken row"))),
    }
}

/// The parts must have passed [`check_rows`].
pub(super) fn merge<T: Element>(
    parts: &[&[u8]],
    dtype: DType,
    width: usize,
    size: usize,
    reducer: &Reducer,
) -> Result<Sparse<T>, NoMemory> {
    let row_bytes = width * dtype.size();
    let mut rows: Vec<(u64, &[u8])> =
        with_room(parts.iter().map(|part| part.len() / (INDEX_BYTES + row_bytes)).sum())?;
    for part in parts {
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
    let mut indices = with_room(alike().count())?;
    indices.extend(alike().map(|rows| rows[0].0));
    let mut values = try_zeroed::<T>(indices.len() * row_bytes / size_of::<T>())?;
    let mut sum = try_zeroed(indices.len().min(1) * width * reducer.partial_size())?;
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
