//! Reads from a tensor its type, its device and where its bytes are.

use std::ops::Range;

use collectix::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::backend_error;

pub type Tensor<'py> = Bound<'py, PyAny>;

/// The addresses of some bytes.
pub type Extent = Range<usize>;

/// Bytes that are a tensor's values in order, and the storage that keeps them allocated.
pub struct Span {
    pub owner: Py<PyAny>,
    pub extent: Extent,
}

/// PyTorch's names for the types that can be reduced, the most common first.
const DTYPES: [(&str, DType); 17] = [
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("int32", DType::I32),
    ("float64", DType::F64),
    ("bool", DType::Bool),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e5m2", DType::F8E5M2),
    ("complex64", DType::ComplexF32),
    ("complex128", DType::ComplexF64),
];

/// Our type for one of PyTorch's. One that we cannot reduce is moved as an integer of its width.
pub fn element_type(dtype: &Bound<PyAny>, is_reduced: bool) -> PyResult<DType> {
    static KNOWN: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let py = dtype.py();
    let known = KNOWN.get_or_try_init(py, || {
        let torch = py.import("torch")?;
        DTYPES.iter().map(|(name, _)| torch.getattr(name).map(Bound::unbind)).collect()
    })?;
    match known.iter().position(|known| dtype.is(known)) {
        Some(index) => Ok(DTYPES[index].1),
        None if is_reduced => {
            Err(backend_error(format_args!("collectix can move tensors of {dtype}, but cannot reduce them")))
        }
        None => {
            format!("u{}", 8 * dtype.getattr("itemsize")?.extract::<usize>()?).parse().map_err(backend_error)
        }
    }
}

/// The one type of all these tensors. No tensors count as bytes.
pub fn common_type<'a, 'py: 'a>(
    tensors: impl Iterator<Item = &'a Tensor<'py>>,
    is_reduced: bool,
) -> PyResult<DType> {
    let mut dtypes = tensors.map(|tensor| tensor.getattr(intern!(tensor.py(), "dtype")));
    let Some(first) = dtypes.next().transpose()? else { return Ok(DType::U8) };
    for other in dtypes {
        let other = other?;
        if !other.is(&first) {
            let why =
                format!("the tensors of one call must have one dtype, and these have {first} and {other}");
            return Err(backend_error(why));
        }
    }
    element_type(&first, is_reduced)
}

pub fn is_on_host(tensor: &Tensor) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "is_cpu"))?.is_truthy()
}

/// The tensor's own bytes, if they are its values in order.
pub fn span(tensor: &Tensor, dtype: DType) -> PyResult<Option<Span>> {
    let py = tensor.py();
    let holds = |method| tensor.call_method0(method)?.is_truthy();
    let number = |method| tensor.call_method0(method)?.extract::<usize>();
    if tensor.getattr(intern!(py, "is_nested"))?.is_truthy()? {
        return Err(backend_error("this call takes dense tensors, not a nested tensor"));
    } else if !is_strided(tensor)? {
        return Err(backend_error(format_args!(
            "this call takes dense tensors, not {}",
            tensor.getattr("layout")?
        )));
    }
    // `complex32` is moved as `u32`.
    let may_be_complex = matches!(dtype, DType::ComplexF32 | DType::ComplexF64 | DType::U32);
    if !holds(intern!(py, "is_contiguous"))?
        || holds(intern!(py, "is_neg"))?
        || may_be_complex && holds(intern!(py, "is_conj"))?
    {
        return Ok(None);
    }
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
    let offset = number(intern!(py, "storage_offset"))? * dtype.size();
    if len > 0 && offset + len > storage.call_method0(intern!(py, "nbytes"))?.extract()? {
        return Err(backend_error("the tensor reaches beyond its storage, which has been shrunk or freed"));
    }
    let start = number(intern!(py, "data_ptr"))?;
    // A subclass that wraps other tensors has no bytes of its own.
    Ok((start != 0 || len == 0).then(|| Span { owner: storage.unbind(), extent: start..start + len }))
}

/// The whole storage of each dense tensor.
pub fn storage_extents<'a, 'py: 'a>(
    tensors: impl IntoIterator<Item = &'a Tensor<'py>>,
) -> PyResult<Vec<Extent>> {
    let mut extents = Vec::new();
    for tensor in tensors {
        if is_strided(tensor)? {
            let storage = tensor.call_method0("untyped_storage")?;
            let start: usize = storage.call_method0("data_ptr")?.extract()?;
            extents.push(start..start + storage.call_method0("nbytes")?.extract::<usize>()?);
        }
    }
    Ok(extents)
}

fn is_strided(tensor: &Tensor) -> PyResult<bool> {
    static STRIDED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    Ok(tensor.getattr(intern!(py, "layout"))?.is(STRIDED.import(py, "torch", "strided")?))
}
