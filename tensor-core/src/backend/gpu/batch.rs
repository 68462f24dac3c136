//! An elementwise op that has not been launched yet, and the launch of many such as one multi-tensor kernel.

use super::foreach::{Body, Foreach, Role, Task};
use super::formula::{Access, Form};
use super::{Feed, Gpu, Source};
use crate::backend::{Array, Kernel};
use crate::dtype::{Bits, DType};
use crate::error::{ErrorKind, Result};
use crate::formula::{Action, Instruction, Recorded, ScalarOp};
use indexmap::IndexMap;
use smallvec::SmallVec;

/// A [`Feed`] that owns its array.
pub enum Operand {
    Array(Array),
    Number(DType, Bits),
}

impl Operand {
    pub fn of(feed: Feed) -> Operand {
        match feed {
            Feed::Array(array) => Operand::Array(array.clone()),
            Feed::Number(dtype, bits) => Operand::Number(dtype, bits),
            Feed::Draw(_) => unreachable!("an op that draws runs over rows"),
        }
    }

    pub fn feed(&self) -> Feed<'_> {
        match self {
            Operand::Array(array) => Feed::Array(array),
            &Operand::Number(dtype, bits) => Feed::Number(dtype, bits),
        }
    }
}

/// The arguments of a [`Gpu::map`] that is not empty and checks no data.
pub struct Job {
    /// `None` for a cast.
    pub kernel: Option<&'static Kernel>,
    pub inputs: Vec<Operand>,
    /// Each with the number of the op's result that is cast to it. One may go to several.
    pub results: Vec<(usize, Array)>,
    /// Whether there is one more input, a bool. Where that is true, the op's `&mut` inputs keep their values.
    pub is_guarded: bool,
}

/// Where a job's inputs and results are among the arrays of its task. An input that is written in place is there once.
#[derive(PartialEq, Eq, Hash)]
struct Signature {
    key: SmallVec<[u64; 16]>,
    arrays: SmallVec<[(DType, Role); 8]>,
    /// Of each input and then each result. `None` for a number.
    places: SmallVec<[Option<usize>; 16]>,
}

impl Job {
    pub fn reads(&self) -> impl Iterator<Item = &Array> {
        self.inputs.iter().filter_map(|input| input.feed().array())
    }

    fn source(&self) -> Source<'static> {
        self.kernel.map_or(Source::Cast, Source::Forward)
    }

    fn name(&self) -> &'static str {
        self.kernel.map_or("cast", |kernel| kernel.info.name)
    }

    fn is_plain(&self) -> bool {
        !self.is_guarded && self.results.iter().enumerate().all(|(j, result)| result.0 == j)
    }

    fn formula(&self) -> Recorded {
        let mut formula = self.source().formula(self.inputs[0].feed().dtype()).into_owned();
        let mut push = |action, args: &[usize], dtype| {
            formula.instructions.push(Instruction { action, args: args.into(), dtype });
            formula.instructions.len() - 1
        };
        if let Some(info) = self.kernel.filter(|_| self.is_guarded).map(|kernel| kernel.info) {
            let skips = push(Action::Input(self.inputs.len() - 1), &[], DType::Bool);
            let written = (0..info.inputs.len()).rev().filter(|i| info.signature.written >> i & 1 == 1);
            for (i, result) in written.zip(formula.results.iter_mut().rev().flatten()) {
                let dtype = info.inputs[i].dtype.compute();
                let old = push(Action::Input(i), &[], dtype);
                *result = push(Action::Call(ScalarOp::IfElse), &[skips, old, *result], dtype);
            }
        }
        formula.results = self.results.iter().map(|&(j, _)| formula.results[j]).collect();
        formula
    }

    fn task(&self) -> (Signature, Task<'_>) {
        let mut task = Task { arrays: SmallVec::new(), numbers: SmallVec::new() };
        let mut signature = Signature { key: SmallVec::new(), arrays: SmallVec::new(), places: SmallVec::new() };
        let has_axes = !self.results[0].1.shape().is_empty();
        let result_at = |array: &Array| self.results.iter().position(|result| result.1.is_same_view(array));
        // The results come last, in reverse, so that the first decides the order of the walk.
        let place_of_result = {
            let read_only = self.reads().filter(|array| result_at(array).is_none()).count();
            move |j: usize| read_only + self.results.len() - 1 - j
        };
        for input in &self.inputs {
            signature.places.push(match input {
                Operand::Array(array) => Some(result_at(array).map(place_of_result).unwrap_or_else(|| {
                    let role = if has_axes && array.shape().is_empty() { Role::Scalar } else { Role::Read };
                    signature.arrays.push((array.dtype(), role));
                    task.arrays.push(array);
                    task.arrays.len() - 1
                })),
                Operand::Number(dtype, bits) => {
                    task.numbers.extend(bits.words().into_iter().take(dtype.size().div_ceil(8)));
                    None
                }
            });
        }
        for (j, (_, array)) in self.results.iter().enumerate().rev() {
            let is_read = signature.places.contains(&Some(place_of_result(j)));
            signature.arrays.push((array.dtype(), if is_read { Role::Updated } else { Role::Written }));
            task.arrays.push(array);
        }
        signature.places.extend((0..self.results.len()).map(|j| Some(place_of_result(j))));
        self.source().identify(&mut signature.key);
        signature.key.extend([self.is_guarded.into(), self.results.len() as u64]);
        signature.key.extend(self.results.iter().map(|result| result.0 as u64));
        signature.key.extend(signature.places.iter().map(|place| place.map_or(u64::MAX, |place| place as u64)));
        (signature, task)
    }

    fn body(&self, places: &[Option<usize>]) -> Body {
        let access = |feed: Feed| (feed.dtype(), if feed.array().is_some() { Access::Run } else { Access::Number });
        let inputs = self.inputs.iter().map(|input| access(input.feed())).collect();
        let results = self.results.iter().map(|result| result.1.dtype()).collect();
        let (form, formula) = (Form { inputs, results, rank: 1, lanes: 1, jobs: 1 }, self.formula());
        let (mut before, mut word) = (String::from("b8 bad = 0;\n"), 0);
        for (k, input) in self.inputs.iter().enumerate() {
            let Operand::Number(dtype, _) = input else { continue };
            let last = word + dtype.size().div_ceil(8) - 1;
            before += &format!("u64 w{k}_0 = words[{word}], w{k}_1 = words[{last}];\n");
            word = last + 1;
        }
        let element = form.call(&formula, &|k| format!("@{}@", places[k].unwrap_or(0)));
        Body { functions: form.element(&formula, false).0, before, element, after: String::new() }
    }

    /// It takes no memory.
    fn launch_alone(&self, gpu: &'static Gpu) -> Result<()> {
        let inputs: SmallVec<[Feed; 12]> = self.inputs.iter().map(Operand::feed).collect();
        let results: SmallVec<[&Array; 4]> = self.results.iter().map(|result| &result.1).collect();
        match self.is_plain() {
            true => gpu.map(self.source(), &inputs, &results, None),
            false => gpu.map(Source::Formula(self.name(), &self.formula()), &inputs, &results, None),
        }
    }
}

impl Gpu {
    /// Launches jobs of which none reads what another writes.
    pub(super) fn launch_together(&'static self, jobs: &[Job]) -> Result<()> {
        needs_driver!();
        let mut kinds = IndexMap::<Signature, (Vec<&Job>, Vec<Task>)>::new();
        for job in jobs {
            let (signature, task) = job.task();
            let (jobs, tasks) = kinds.entry(signature).or_default();
            jobs.push(job);
            tasks.push(task);
        }
        for (Signature { key, arrays, places }, (jobs, tasks)) in kinds {
            let (first, capacity) = (jobs[0], self.foreach_capacity(arrays.len()));
            let work = Foreach { name: first.name(), key, arrays: &arrays, body: &|| first.body(&places) };
            for (jobs, tasks) in jobs.chunks(capacity.max(1)).zip(tasks.chunks(capacity.max(1))) {
                if capacity > 0 && (jobs.len() > 1 || !first.is_plain()) {
                    match self.foreach(&work, tasks, None) {
                        // A step must not stop halfway for want of room for a table.
                        Err(error) if error.kind() == ErrorKind::Memory => {}
                        outcome => {
                            outcome?;
                            continue;
                        }
                    }
                }
                jobs.iter().try_for_each(|job| job.launch_alone(self))?;
            }
        }
        Ok(())
    }
}
