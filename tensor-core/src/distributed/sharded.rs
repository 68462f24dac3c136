//! An optimizer whose state is divided among the ranks, parameter by parameter.

use super::World;
use crate::backend::Array;
use crate::dtype::{DType, Kind};
use crate::error::{OrPanic, Result};
use crate::nn::{Module, visit};
use crate::optim::Optimizer;
use crate::sort::order_by;
use crate::tensor::{AnyTensor, Edge, Raw, Tensor, TensorMap};
use std::collections::HashMap;

/// An optimizer of which each rank keeps only a share of the state. [`World::shard`] makes it.
///
/// Each parameter has an owner, which steps it and sends the new values to the others. The results are those of the
/// plain optimizer, given gradients that are the same on all ranks.
///
/// Every rank must call `step`, `state_dict` and `master_weights`, as it must the methods of [`World`]. The last two gather
/// the whole on each rank's CPU. So the state dict is the plain optimizer's, and loads at any number of ranks, or with none.
/// A step that fails on one rank is an error on all, but the others have then stepped their parameters.
#[doc(alias = "ZeroRedundancyOptimizer", alias = "ZeRO")]
#[derive(Debug)]
pub struct Sharded<'a, O> {
    optimizer: O,
    shares: Shares<'a>,
}

/// It is the same on all ranks.
#[derive(Debug)]
struct Shares<'a> {
    world: &'a World,
    /// By a parameter's key, from its first gradient on.
    owners: HashMap<String, usize>,
    /// The elements that each rank owns.
    loads: Vec<usize>,
    /// Whether the optimizer may hold state that is another rank's.
    has_surplus: bool,
}

impl World {
    /// Divides an optimizer's state among the ranks. They must all give it the same settings and state.
    pub fn shard<O: Optimizer>(&self, optimizer: O) -> Sharded<'_, O> {
        let shares = Shares { world: self, owners: HashMap::new(), loads: vec![0; self.size()], has_surplus: false };
        Sharded { optimizer, shares }
    }

    /// The entries of all ranks, on the host.
    fn gather(&self, op: &str, own: &TensorMap) -> Result<TensorMap> {
        self.agree(op, [].into_iter())?;
        let mut all = TensorMap::new();
        for root in 0..self.size() {
            let mut given = own.iter().filter(|_| root == self.rank()).map(|(key, tensor)| (key, &tensor.raw.array));
            for _ in 0..self.broadcast_list(vec![own.len() as u64], root)[0] {
                let (key, array) = given.next().unzip();
                let key = self.broadcast_list(key.map_or(Vec::new(), |key| key.as_bytes().to_vec()), root);
                let form = self.broadcast_list(array.map_or(Vec::new(), form), root);
                let shape: Vec<_> = form[1..].iter().map(|&size| size as usize).collect();
                let array = self.broadcast_on_host(array, Kind::of(DType::ALL[form[0] as usize]), &shape, root);
                all.insert(
                    String::from_utf8_lossy(&key).into_owned(),
                    AnyTensor { raw: self.or_abort(op, array).into() },
                );
            }
        }
        Ok(all)
    }
}

/// The number of its dtype, then its shape.
fn form(array: &Array) -> Vec<u64> {
    let dtype = DType::ALL.iter().position(|&dtype| dtype == array.dtype());
    dtype.iter().chain(array.shape()).map(|&number| number as u64).collect()
}

/// Gradients that the optimizer must not see. They go back when this is dropped.
struct Hidden<'a>(Vec<(&'a Edge, Option<Array>)>);

impl Drop for Hidden<'_> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(leaf, gradient)| _ = leaf.replace_gradient(gradient));
    }
}

impl Shares<'_> {
    /// Gives each new parameter, from the largest down, to the rank that has least.
    fn assign(&mut self, parameters: &[(String, Raw)]) {
        let new: Vec<_> = parameters.iter().filter(|(key, _)| !self.owners.contains_key(key)).collect();
        for (key, raw) in order_by(&new, |(_, raw)| u64::MAX - raw.array.numel() as u64).map(|at| new[at]) {
            let owner = (0..self.loads.len()).min_by_key(|&rank| self.loads[rank]).expect("there is a rank");
            self.loads[owner] += raw.array.numel();
            self.owners.insert(key.clone(), owner);
            self.has_surplus = true;
        }
    }

    fn is_foreign(&self, key: &str) -> bool {
        self.owners.get(key).is_some_and(|&owner| owner != self.world.rank())
    }

    fn drop_surplus(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        if self.has_surplus {
            let state = optimizer.state_dict();
            let (len, parameter) =
                (state.len(), |key: &str| Some(key.strip_prefix("state.")?.rsplit_once('.')?.0.to_owned()));
            let is_own = |(key, _): &(String, AnyTensor)| !parameter(key).is_some_and(|key| self.is_foreign(&key));
            let own: TensorMap = state.into_iter().filter(is_own).collect();
            if own.len() < len {
                optimizer.load_state_dict(&own)?;
            }
            self.has_surplus = false;
        }
        Ok(())
    }

    #[track_caller]
    fn step(
        &mut self,
        optimizer: &mut dyn Optimizer,
        module: &mut dyn Module,
        skip: Option<&Tensor<bool>>,
    ) -> Result<()> {
        let (world, mut parameters) = (self.world, visit::parameters(visit::tensors(module)));
        parameters.retain(|(_, raw)| visit::leaf(raw).and_then(Edge::gradient).flatten().is_some());
        let advice = |error: crate::Error| error.noting("; a sharded step needs the gradients averaged first");
        world.agree("step", parameters.iter().map(|(key, raw)| (key.as_str(), &raw.array))).map_err(advice)?;
        self.assign(&parameters);
        let routes = world.routes(&parameters.iter().map(|(_, raw)| raw.device()).collect::<Vec<_>>());
        // The values are let go of, so that the step can write them where they are.
        let leaves: Vec<(String, Edge)> =
            parameters.into_iter().filter_map(|(key, raw)| Some((key, raw.origin?))).collect();
        let foreign = leaves.iter().filter(|(key, _)| self.is_foreign(key));
        let hidden = Hidden(foreign.map(|(_, leaf)| (leaf, leaf.replace_gradient(None))).collect());
        let mut outcome = self.drop_surplus(optimizer);
        if outcome.is_ok() {
            outcome = match skip {
                Some(skip) => optimizer.try_step_unless(module, skip),
                None => optimizer.try_step(module),
            };
        }
        drop(hidden);
        // The values go round even after a failure, so that the ranks stay alike.
        let routes: HashMap<_, _> = leaves.iter().map(|(key, _)| key).zip(routes).collect();
        for group in visit::tie("step", visit::tensors_mut(module)).unwrap_or_default() {
            let (key, field) = &group[0];
            let Some(&route) = routes.get(key) else { continue };
            let values = world.or_abort("step", world.broadcast_array(&field.array, self.owners[key], route));
            if self.is_foreign(key) {
                group.into_iter().for_each(|(_, field)| field.array = values.clone());
            }
        }
        world.on_all("step", outcome)
    }
}

impl<O> Sharded<'_, O> {
    /// The optimizer inside, with this rank's share of the state. A state that was loaded is whole until the next step.
    pub fn local(&self) -> &O {
        &self.optimizer
    }
}

impl<O: Optimizer> Optimizer for Sharded<'_, O> {
    fn try_step(&mut self, module: &mut dyn Module) -> Result<()> {
        self.shares.step(&mut self.optimizer, module, None)
    }

    fn try_step_unless(&mut self, module: &mut dyn Module, skip: &Tensor<bool>) -> Result<()> {
        self.shares.step(&mut self.optimizer, module, Some(skip))
    }

    fn steps(&self) -> usize {
        self.optimizer.steps()
    }

    fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.optimizer.set_learning_rate(rate);
    }

    fn setting(&self, name: &str) -> f64 {
        self.optimizer.setting(name)
    }

    fn set_setting(&mut self, name: &str, value: f64) {
        self.optimizer.set_setting(name, value);
    }

    fn master_weights(&self, module: &dyn Module) -> TensorMap {
        self.shares.world.gather("master_weights", &self.optimizer.master_weights(module)).or_panic()
    }

    fn state_dict(&self) -> TensorMap {
        self.shares.world.gather("state_dict", &self.optimizer.state_dict()).or_panic()
    }

    fn load_state_dict(&mut self, state: &TensorMap) -> Result<()> {
        self.optimizer.load_state_dict(state).map(|()| self.shares.has_surplus = true)
    }
}
