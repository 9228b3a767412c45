//! Between candle's tensors and slices of `f32`.

use candle_core::{CpuStorage, DType, Storage, Tensor};

use crate::{Piece, Result};

/// Shows `reader` the elements in row-major order, in place if they lie so on the host.
pub fn read<T>(tensor: &Tensor, reader: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    if let (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) =
        (&*storage, layout.contiguous_offsets())
    {
        return reader(&values[start..end]);
    }
    drop(storage);
    reader(&tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

/// A tensor of `values` with the shape, type and device of `model`.
pub fn like(model: &Tensor, values: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_slice(values, model.shape(), model.device())?.to_dtype(model.dtype())?)
}

/// A view of one piece of a parameter.
pub fn cut(parameter: &Tensor, piece: &Piece) -> Result<Tensor> {
    Ok(parameter.detach().flatten_all()?.narrow(0, piece.range().start, piece.range().len())?)
}
