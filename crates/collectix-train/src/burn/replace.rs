//! Putting new values into a model's parameters.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor, TensorData};

/// A copy of `model` with these values. Each parameter keeps its id, type, device and need for a gradient.
pub fn replace<M: Module>(model: &M, values: HashMap<ParamId, TensorData>) -> M {
    model.clone().map(&mut Replacer { values, made: HashMap::new() })
}

struct Replacer {
    values: HashMap<ParamId, TensorData>,
    /// A parameter that the model holds twice must stay one tensor, or its gradients would not add up.
    made: HashMap<ParamId, Box<dyn Any>>,
}

impl Replacer {
    fn renew<const D: usize, K: Basic + 'static>(
        &mut self,
        id: ParamId,
        old: Tensor<D, K>,
        finish: impl FnOnce(Tensor<D, K>) -> Tensor<D, K>,
    ) -> Tensor<D, K> {
        if let Some(data) = self.values.remove(&id) {
            self.made.insert(id, Box::new(finish(Tensor::from_data(data, (&old.device(), old.dtype())))));
        }
        self.made.get(&id).and_then(|made| made.downcast_ref()).cloned().unwrap_or(old)
    }
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, is_trained) = (param.id, param.is_require_grad());
        param.map(|old| self.renew(id, old, |new| if is_trained { new.require_grad() } else { new }))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let id = param.id;
        param.map(|old| self.renew(id, old, |new| new))
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        let id = param.id;
        param.map(|old| self.renew(id, old, |new| new))
    }
}
