//! Between an [`OptimizerState`] and burn's record of an optimiser.
//!
//! A record can be read only in its serialised form, burnpack. There each tensor and scalar is named `ID.FIELD`, after
//! its parameter's id. Ids are random in each process, so they are replaced by the parameters' places.

use std::collections::{BTreeSet, HashMap};

use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn_pack::{Bytes, DType, Reader, Scalar, Tensor, Writer};
use safetensors::Dtype;

use crate::error::refuse;
use crate::state::{Array, OptimizerState, stored_dtype};
use crate::{Error, Piece, Result};

/// The types of an optimiser's tensors.
const DTYPES: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

/// Which piece an optimiser's state for a parameter belongs to.
pub struct Placement {
    pub id: u64,
    pub path: String,
    pub piece: Piece,
    /// The shape in which the optimiser sees the piece, if it is sharded.
    pub shape: Option<Vec<usize>>,
}

/// Adds what the optimiser has for these pieces to `state`.
pub fn read(optimizer: &ModuleOptimizer, places: &[Placement], state: &mut OptimizerState) -> Result<()> {
    let pieces = HashMap::<_, _>::from_iter(places.iter().map(|place| (place.id.to_string(), &place.piece)));
    let locate =
        |key: &str| key.split_once('.').and_then(|(id, field)| Some((*pieces.get(id)?, field.to_owned())));
    let reader = open(optimizer)?;
    for (key, &scalar) in reader.scalars() {
        if let Some((piece, field)) = locate(key) {
            state.add_scalar(piece.parameter(), field, from_scalar(scalar));
        }
    }
    for tensor in reader.into_tensors().map_err(Error::tensor)? {
        let (key, dtype, shape, _, bytes) = tensor.into_parts().map_err(Error::tensor)?;
        if let Some((piece, field)) = locate(&key) {
            state.add(piece, &field, Array::new(stored_dtype(dtype.name())?, shape.to_vec(), bytes.to_vec()));
        }
    }
    Ok(())
}

/// Replaces the optimiser's state. There is at most one of `places` for each parameter.
pub fn load(
    optimizer: ModuleOptimizer,
    places: &[Placement],
    state: &OptimizerState,
) -> Result<ModuleOptimizer> {
    let (mut tensors, mut scalars) = (Vec::new(), Vec::new());
    // Each key, with its parameter's path and its field.
    let mut expected = Vec::new();
    for Placement { id, path, piece, shape } in places {
        let mut key = |field: &str| {
            expected.push((format!("{id}.{field}"), format!("{field:?} of {path:?}")));
            format!("{id}.{field}")
        };
        for run in state.runs.get(&piece.parameter()).into_iter().flatten() {
            let Array { dtype, shape: whole, bytes } = &run.array;
            let Some(dtype) = DTYPES.into_iter().find(|own| stored_dtype(own.name()).ok() == Some(*dtype))
            else {
                refuse!("the optimiser's {:?} of {path:?} is of {dtype}, and not of a float", run.name);
            };
            let (shape, bytes) =
                (shape.as_ref().unwrap_or(whole).clone(), Bytes::from_bytes_vec(bytes.to_vec()));
            tensors.push(Tensor::new(key(&run.name), dtype, shape, Some(*id), bytes));
        }
        for (field, scalar) in state.scalars.get(&piece.parameter()).into_iter().flatten() {
            scalars.push((key(field), to_scalar(scalar)?));
        }
    }
    let writer =
        scalars.iter().fold(Writer::new(tensors), |writer, (key, scalar)| writer.with_scalar(key, *scalar));
    let writer =
        places.iter().fold(writer, |writer, place| writer.with_metadata(&place.id.to_string(), &place.path));
    let record =
        OptimizerRecord::from_bytes(writer.into_bytes().map_err(Error::tensor)?).map_err(Error::tensor)?;
    let loaded = optimizer.load_record(record);

    // burn drops state that does not fit without a word, and would start that parameter afresh.
    let reader = open(&loaded)?;
    let kept = BTreeSet::from_iter(reader.scalars().keys().map(String::as_str).chain(reader.tensor_names()));
    match expected.iter().find(|(key, _)| !kept.contains(&**key)) {
        Some((_, what)) => {
            refuse!("the state is that of another kind of optimiser: this one does not take its {what}")
        }
        None => Ok(loaded),
    }
}

fn open(optimizer: &ModuleOptimizer) -> Result<Reader> {
    Reader::from_bytes(optimizer.into_bytes().map_err(Error::tensor)?).map_err(Error::tensor)
}

fn from_scalar(scalar: Scalar) -> Array {
    let (dtype, bytes) = match scalar {
        Scalar::Int(value) => (Dtype::I64, value.to_le_bytes().to_vec()),
        Scalar::UInt(value) => (Dtype::U64, value.to_le_bytes().to_vec()),
        Scalar::Float(value) => (Dtype::F64, value.to_le_bytes().to_vec()),
        Scalar::Bool(value) => (Dtype::BOOL, vec![value.into()]),
    };
    Array::new(dtype, Vec::new(), bytes)
}

fn to_scalar(array: &Array) -> Result<Scalar> {
    Ok(match (array.dtype, array.bytes[..].try_into(), &array.bytes[..]) {
        (Dtype::I64, Ok(bytes), _) => Scalar::Int(i64::from_le_bytes(bytes)),
        (Dtype::U64, Ok(bytes), _) => Scalar::UInt(u64::from_le_bytes(bytes)),
        (Dtype::F64, Ok(bytes), _) => Scalar::Float(f64::from_le_bytes(bytes)),
        (Dtype::BOOL, _, &[byte]) => Scalar::Bool(byte != 0),
        _ => refuse!("one of the optimiser's scalars is {:?} × {}", array.shape, array.dtype),
    })
}
