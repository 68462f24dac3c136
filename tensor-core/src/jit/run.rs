//! Runs a graph on our kernels.

use super::op::UNNAMED;
use crate::backend::Array;
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::ir::{Block, Id, Node, Primitive};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The values that are alive.
pub(super) struct Machine(Vec<Option<Array>>);

impl Machine {
    pub fn new(len: usize, known: impl Iterator<Item = (Id, Array)>) -> Machine {
        let mut values = vec![None; len];
        known.for_each(|(id, array)| values[id] = Some(array));
        Machine(values)
    }

    pub fn take(&mut self, id: Id) -> Option<Array> {
        self.0[id].take()
    }

    fn get(&self, ids: &[Id]) -> Result<Vec<Array>> {
        let missing = || Error::new(ErrorKind::Format, "it uses a value that does not exist");
        ids.iter().map(|&id| self.0[id].clone().ok_or_else(missing)).collect()
    }

    fn set(&mut self, ids: &[Id], arrays: Vec<Array>) -> Result<()> {
        if ids.len() != arrays.len() {
            bail!(Format, "{} values stand where {} belong", arrays.len(), ids.len());
        }
        ids.iter().zip(arrays).for_each(|(&id, array)| self.0[id] = Some(array));
        Ok(())
    }

    fn free(&mut self, ids: impl IntoIterator<Item = Id>) {
        ids.into_iter().for_each(|id| self.0[id] = None);
    }

    pub fn block(&mut self, block: &Block, inputs: Vec<Array>) -> Result<Vec<Array>> {
        self.set(&block.inputs, inputs)?;
        block.nodes.iter().try_for_each(|node| self.node(node))?;
        let outputs = self.get(&block.outputs);
        self.free(block.defined());
        outputs
    }

    pub fn node(&mut self, node: &Node) -> Result<()> {
        let here = |error: Error| {
            let message = error.to_string();
            let cause = [&node.name, UNNAMED].iter().find_map(|name| message.strip_prefix(name)?.strip_prefix(": "));
            Error::new(error.kind(), cause.unwrap_or(&message)).within(node.label())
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
                // Ops return their errors. This is for a file whose ops were put together wrongly.
                let outputs = catch_unwind(AssertUnwindSafe(|| op.run(inputs)));
                outputs.unwrap_or_else(|panic| bail!(Format, "{}", panic_message(&*panic))).map_err(here)?
            }
        };
        self.set(&node.outputs, outputs).map_err(here)?;
        self.free(node.last_uses.iter().copied());
        Ok(())
    }
}

fn holds(condition: Option<&Array>) -> Result<bool> {
    match condition {
        Some(array) if array.dtype() == DType::Bool && array.numel() == 1 => Ok(array.data::<bool>()[0]),
        _ => bail!(Format, "its condition is not one bool"),
    }
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
