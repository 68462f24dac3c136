//! Runs a graph on our kernels.

use super::op::UNNAMED;
use crate::backend::{Array, Device, QUEUED, settle};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::ir::{Block, Id, Node, Primitive};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(super) struct Machine {
    /// Those that are alive.
    values: Vec<Option<Array>>,
    /// Where an op runs if none of its inputs is on a GPU.
    device: Device,
    /// Whether it waits for the checks of each node, so that an error in the data names its node.
    waits: bool,
    /// The last GPU that it has used, or else the CPU.
    last_gpu: Device,
}

impl Machine {
    pub fn new(device: Device, len: usize, known: impl Iterator<Item = (Id, Array)>) -> Machine {
        let mut values = vec![None; len];
        known.for_each(|(id, array)| values[id] = Some(array));
        Machine { values, device, waits: true, last_gpu: Device::Cpu }
    }

    /// Runs a program's main block, and waits for a GPU's checks once, at the end.
    ///
    /// An error that comes so late no longer knows its node. A program has no side effects, so it is then run again, and
    /// waits after each node.
    pub fn run(
        device: Device,
        len: usize,
        known: &[(Id, Array)],
        main: &Block,
        inputs: &[Array],
    ) -> Result<Vec<Array>> {
        let fresh = || Machine::new(device, len, known.iter().cloned());
        let mut machine = Machine { waits: false, ..fresh() };
        let (outputs, last_gpu) = (machine.block(main, inputs.to_vec()), machine.last_gpu);
        if settle(last_gpu).is_ok() && outputs.is_ok() || last_gpu == Device::Cpu {
            return outputs;
        }
        drop((machine, outputs));
        fresh().block(main, inputs.to_vec())
    }

    pub fn take(&mut self, id: Id) -> Option<Array> {
        self.values[id].take()
    }

    fn get(&self, ids: &[Id]) -> Result<Vec<Array>> {
        let missing = || Error::new(ErrorKind::Format, "it uses a value that does not exist");
        ids.iter().map(|&id| self.values[id].clone().ok_or_else(missing)).collect()
    }

    fn set(&mut self, ids: &[Id], arrays: Vec<Array>) -> Result<()> {
        if ids.len() != arrays.len() {
            bail!(Format, "{} values stand where {} belong", arrays.len(), ids.len());
        }
        ids.iter().zip(arrays).for_each(|(&id, array)| self.values[id] = Some(array));
        Ok(())
    }

    fn free(&mut self, ids: impl IntoIterator<Item = Id>) {
        ids.into_iter().for_each(|id| self.values[id] = None);
    }

    fn block(&mut self, block: &Block, inputs: Vec<Array>) -> Result<Vec<Array>> {
        self.set(&block.inputs, inputs)?;
        block.nodes.iter().try_for_each(|node| self.node(node))?;
        let outputs = self.get(&block.outputs);
        self.free(block.defined());
        outputs
    }

    /// Brings an op's inputs to one device. The numbers of an elementwise op stay where they are.
    fn gather(&self, op: &Primitive, inputs: &mut [Array]) -> Result<Device> {
        let device = inputs.iter().map(Array::device).find(|&device| device != Device::Cpu).unwrap_or(self.device);
        let is_number = |input: &Array| {
            matches!(op, Primitive::Map(_)) && input.device() == Device::Cpu && input.shape().is_empty()
        };
        for input in inputs.iter_mut().filter(|input| input.device() != device && !is_number(input)) {
            *input = input.to(device)?;
        }
        Ok(device)
    }

    pub fn node(&mut self, node: &Node) -> Result<()> {
        let here = |error: Error| {
            let message = error.to_string();
            let cause = [&node.name, UNNAMED].iter().find_map(|name| message.strip_prefix(name)?.strip_prefix(": "));
            // The node knows the user's line, and a late error only this file's.
            let cause = cause.unwrap_or(&message).split(QUEUED).next().unwrap_or_default();
            Error::new(error.kind(), cause).within(node.label())
        };
        let mut inputs = self.get(&node.inputs).map_err(here)?;
        let outputs = match &node.op {
            Primitive::If { then, otherwise } => {
                self.block(if holds(inputs.first()).map_err(here)? { then } else { otherwise }, vec![])?
            }
            Primitive::Loop { body } => loop {
                inputs = self.block(body, inputs)?;
                let goes_on = holds(inputs.first()).map_err(here)?;
                inputs.remove(0);
                if !goes_on {
                    break inputs;
                }
            },
            op => {
                // The op may then reuse the buffer of an input that nothing else needs.
                self.free(node.last_uses.iter().copied());
                let device = self.gather(op, &mut inputs).map_err(here)?;
                if device != Device::Cpu {
                    self.last_gpu = device;
                }
                // Ops return their errors. This is for a file whose ops were put together wrongly.
                let outputs = catch_unwind(AssertUnwindSafe(|| op.run(inputs)));
                outputs
                    .unwrap_or_else(|panic| bail!(Format, "{}", panic_message(&*panic)))
                    .and_then(|outputs| if self.waits { settle(device).map(|()| outputs) } else { Ok(outputs) })
                    .map_err(here)?
            }
        };
        self.set(&node.outputs, outputs).map_err(here)?;
        self.free(node.last_uses.iter().copied());
        Ok(())
    }
}

fn holds(condition: Option<&Array>) -> Result<bool> {
    match condition {
        Some(array) if array.dtype() == DType::Bool && array.numel() == 1 => Ok(array.host()?.data::<bool>()[0]),
        _ => bail!(Format, "its condition is not one bool"),
    }
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
