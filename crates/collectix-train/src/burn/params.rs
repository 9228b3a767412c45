//! A model's parameters as a list. Their ids are random, so ranks know them by the order of the visit.

use std::collections::HashSet;
use std::ops::Range;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};

use crate::parameter::Spec;
use crate::{Error, Result};

pub struct ParamEntry {
    pub id: ParamId,
    pub spec: Spec,
    pub tensor: Box<dyn AnyTensor>,
}

/// Lists a model's parameters. One that the model holds twice is listed once.
pub fn list_params(model: &impl Module) -> Vec<ParamEntry> {
    let mut visitor = ParamVisitor::default();
    model.visit(&mut visitor);
    visitor.entries
}

/// A parameter's tensor, of any kind and number of dimensions, which its gradient's type depends on.
pub trait AnyTensor: Send + Sync {
    fn element_type(&self) -> DType;
    fn data(&self) -> Result<TensorData>;
    /// Some of the flattened elements, in `f32`.
    fn cut(&self, range: Range<usize>) -> Result<TensorData>;
    fn gradient(&self, grads: &GradientsParams, id: ParamId) -> Result<Option<TensorData>>;
    fn set_gradient(&self, grads: &mut GradientsParams, id: ParamId, gradient: TensorData);
    fn remove_gradient(&self, grads: &mut GradientsParams, id: ParamId);
}

impl<const D: usize, K: Basic + Send + Sync> AnyTensor for Tensor<D, K> {
    fn element_type(&self) -> DType {
        self.dtype()
    }

    fn data(&self) -> Result<TensorData> {
        self.try_to_data().map_err(Error::tensor)
    }

    fn cut(&self, range: Range<usize>) -> Result<TensorData> {
        let flat = self.clone().reshape([self.shape().num_elements()]);
        Ok(flat.narrow(0, range.start, range.len()).data()?.convert::<f32>())
    }

    fn gradient(&self, grads: &GradientsParams, id: ParamId) -> Result<Option<TensorData>> {
        grads.get::<D>(id).map(|gradient| gradient.data()).transpose()
    }

    fn set_gradient(&self, grads: &mut GradientsParams, id: ParamId, gradient: TensorData) {
        let device = self.device().without_autodiff();
        grads.register(id, Tensor::<D>::from_data(gradient, (&device, self.dtype())));
    }

    fn remove_gradient(&self, grads: &mut GradientsParams, id: ParamId) {
        grads.remove::<D>(id);
    }
}

#[derive(Default)]
struct ParamVisitor {
    path: Vec<String>,
    seen: HashSet<ParamId>,
    entries: Vec<ParamEntry>,
}

impl ParamVisitor {
    fn note<const D: usize, K>(&mut self, id: ParamId, tensor: Tensor<D, K>, is_trained: bool)
    where
        K: Basic + Send + Sync + 'static,
    {
        if self.seen.insert(id) {
            let (name, dtype) = (self.path.join("."), tensor.dtype().name().into());
            let spec = Spec { name, shape: tensor.dims().to_vec(), dtype, is_trained };
            self.entries.push(ParamEntry { id, spec, tensor: Box::new(tensor) });
        }
    }
}

impl ModuleVisitor for ParamVisitor {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.note(param.id, param.val().without_autodiff(), param.is_require_grad());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.note(param.id, param.val(), false);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.note(param.id, param.val(), false);
    }
}
