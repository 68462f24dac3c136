//! An imported model as the body of a [`Program`].

use super::Model;
use super::runner::Runner;
use crate::backend::{Array, Device};
use crate::error::Result;
use crate::jit::Program;
use crate::jit::program::{Body, PerDevice};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

/// A model with one set of weights: the file's, or fine-tuned ones.
pub struct Imported {
    pub model: Arc<Model>,
    /// One for each of the model's [`weights`](Model::weights).
    pub weights: Vec<Array>,
    runners: PerDevice<Runner>,
}

impl Model {
    pub fn into_program(self) -> Program {
        let (inputs, outputs) = (self.inputs[..].into(), self.outputs[..].into());
        let weights = self.weights.iter().map(|weight| weight.array.clone()).collect();
        Program { body: Imported::body(Arc::new(self), weights), inputs, outputs }
    }
}

impl Imported {
    pub(in crate::jit) fn body(model: Arc<Model>, weights: Vec<Array>) -> Body {
        Body::Imported(Arc::new(Imported { model, weights, runners: PerDevice::default() }))
    }

    pub fn run(&self, device: Device, inputs: &[Array]) -> Result<Vec<Array>> {
        self.runners.get(device, || Runner::new(self.model.clone(), &self.weights, device))?.run(inputs)
    }
}

/// The lines of a listing between the inputs and the outputs. A graph has thousands of nodes, so it only counts them.
impl fmt::Display for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut weights, mut operators) = (BTreeMap::<_, [usize; 2]>::new(), BTreeMap::<_, usize>::new());
        for weight in &self.weights {
            let [count, elements] = weights.entry(weight.dtype().to_string()).or_default();
            (*count, *elements) = (*count + 1, *elements + weight.numel());
        }
        self.model.main.walk(&mut |node| *operators.entry(node.operator.name()).or_default() += 1);
        for (dtype, [count, elements]) in weights {
            writeln!(f, "    {count:6} weights of {dtype}, with {elements} elements")?;
        }
        operators.iter().try_for_each(|(name, count)| writeln!(f, "    {count:6} {name}"))
    }
}
