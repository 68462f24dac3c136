//! Puts together the formula of a map that the back end needs for itself, from primitives and the formulas of ops.

use crate::dtype::{DType, Scalar};
use crate::formula::{Action, Instruction, Recorded, ScalarOp};

/// Each value is the number of its instruction.
#[derive(Default)]
pub struct Splice {
    instructions: Vec<Instruction>,
    inputs: usize,
}

impl Splice {
    fn push(&mut self, action: Action, args: &[usize], dtype: DType) -> usize {
        self.instructions.push(Instruction { action, args: args.into(), dtype });
        self.instructions.len() - 1
    }

    /// The map's next input.
    pub fn input(&mut self, dtype: DType) -> usize {
        self.inputs += 1;
        self.push(Action::Input(self.inputs - 1), &[], dtype)
    }

    pub fn inputs(&mut self, count: usize, dtype: DType) -> Vec<usize> {
        (0..count).map(|_| self.input(dtype)).collect()
    }

    pub fn zero(&mut self, dtype: DType) -> usize {
        self.push(Action::Constant(Scalar::Integer(0)), &[], dtype)
    }

    pub fn add(&mut self, a: usize, b: usize) -> usize {
        self.push(Action::Call(ScalarOp::Add), &[a, b], self.instructions[a].dtype)
    }

    pub fn at_least(&mut self, a: usize, b: usize) -> usize {
        self.push(Action::Call(ScalarOp::Ge), &[a, b], DType::Bool)
    }

    pub fn if_else(&mut self, mask: usize, then: usize, otherwise: usize) -> usize {
        self.push(Action::Call(ScalarOp::IfElse), &[mask, then, otherwise], self.instructions[then].dtype)
    }

    /// The results of a plain formula for these inputs. One that it leaves out is a zero of `dtype`.
    pub fn apply(&mut self, formula: &Recorded, inputs: &[usize], dtype: DType) -> Vec<usize> {
        let mut values: Vec<usize> = Vec::new();
        for instruction in &formula.instructions {
            let args = Vec::from_iter(instruction.args.iter().map(|&arg| values[arg]));
            values.push(match instruction.action {
                Action::Input(input) => inputs[input],
                _ => self.push(instruction.action, &args, instruction.dtype),
            });
        }
        formula.results.iter().map(|result| result.map_or_else(|| self.zero(dtype), |at| values[at])).collect()
    }

    pub fn finish(self, results: impl IntoIterator<Item = usize>) -> Recorded {
        Recorded { instructions: self.instructions, results: results.into_iter().map(Some).collect() }.pruned()
    }
}
