//! Writes the kernel of a formula.

use super::Feed;
use super::text::{self, code};
use crate::backend::Kernel;
use crate::dtype::{DType, Kind};
use crate::formula::{Action, Instruction, Recorded, ScalarOp};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::fmt::{self, Write};

/// What a map computes.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// Its input, in the result's dtype.
    Cast,
    /// Its two inputs, which have one dtype.
    Pair,
    /// The sum of two inputs.
    Sum,
    Forward(&'static Kernel),
    /// The gradients in this mask, from the inputs, the results and the results' gradients.
    Backward(&'static Kernel, u128),
    Formula(&'a str, &'a Recorded),
}

impl<'a> Source<'a> {
    /// Writes the name of its kernel, whose first input and first result have these dtypes.
    pub(super) fn name(self, f: &mut fmt::Formatter, input: Option<&Feed>, result: DType) -> fmt::Result {
        match (self, input) {
            (Source::Cast, Some(Feed::Array(from))) if from.dtype() != result => {
                write!(f, "cast_{}_to_{}", code(from.dtype()), code(result))
            }
            (Source::Cast, Some(Feed::Array(_))) => f.write_str("copy"),
            (Source::Cast, _) => f.write_str("fill"),
            (Source::Pair, _) => f.write_str("copy_pair"),
            (Source::Sum, _) => f.write_str("add"),
            (Source::Forward(kernel), _) => f.write_str(kernel.info.name),
            (Source::Backward(kernel, _), _) => write!(f, "{}_backward", kernel.info.name),
            (Source::Formula(name, _), _) => f.write_str(name),
        }
    }

    /// Appends words that tell it from any other.
    pub(super) fn identify(self, key: &mut SmallVec<[u64; 16]>) {
        let address = |kernel: &Kernel| std::ptr::from_ref(kernel).addr() as u64;
        match self {
            Source::Cast => key.push(0),
            Source::Sum => key.push(1),
            Source::Pair => key.push(5),
            Source::Forward(kernel) => key.extend([2, address(kernel)]),
            Source::Backward(kernel, wanted) => key.extend([3, address(kernel), wanted as u64, (wanted >> 64) as u64]),
            Source::Formula(_, formula) => {
                key.extend([4, formula.instructions.len() as u64]);
                for Instruction { action, args, dtype } in &formula.instructions {
                    match *action {
                        Action::Input(input) => key.extend([0, input as u64]),
                        Action::Constant(value) => key.extend([1].into_iter().chain(words(value, *dtype))),
                        Action::Call(op) => key.extend([2, op as u64]),
                        Action::Cast => key.push(3),
                        Action::Bitcast => key.push(4),
                        _ => unreachable!("the formula is plain and elementwise"),
                    }
                    key.extend(
                        [*dtype as u64, args.len() as u64].into_iter().chain(args.iter().map(|&arg| arg as u64)),
                    );
                }
                key.extend(formula.results.iter().map(|result| result.map_or(u64::MAX, |at| at as u64)));
            }
        }
    }

    /// A plain formula with one result for each array that is written.
    pub(super) fn formula(self, first: DType) -> Cow<'a, Recorded> {
        let input = |i, dtype| Instruction { action: Action::Input(i), args: SmallVec::new(), dtype };
        Cow::Owned(match self {
            Source::Cast => Recorded { instructions: vec![input(0, first)], results: vec![Some(0)] },
            Source::Pair => {
                Recorded { instructions: vec![input(0, first), input(1, first)], results: vec![Some(0), Some(1)] }
            }
            Source::Sum => {
                let dtype = first.compute();
                let sum = Instruction { action: Action::Call(ScalarOp::Add), args: [0, 1][..].into(), dtype };
                Recorded { instructions: vec![input(0, dtype), input(1, dtype), sum], results: vec![Some(2)] }
            }
            Source::Forward(kernel) => kernel.formula(false),
            Source::Backward(kernel, wanted) => {
                let mut formula = kernel.gradient_formula(u32::MAX, false);
                let mut inputs = 0..;
                formula.results.retain(|_| inputs.next().is_some_and(|i| wanted >> i & 1 == 1));
                formula.pruned()
            }
            Source::Formula(_, formula) => return Cow::Borrowed(formula),
        })
    }
}

fn words(value: crate::dtype::Scalar, dtype: DType) -> [u64; 2] {
    (Kind::of(dtype).encode)(value).0.words()
}

pub(super) fn constant(value: crate::dtype::Scalar, dtype: DType) -> String {
    let [low, high] = words(value, dtype);
    format!("of_words_{}({low:#x}u, {high:#x}u)", code(dtype))
}

/// A constant, a cast or a call, of the earlier values `v0`, `v1` and so on, and the test for data that it refuses.
pub(super) fn expression(formula: &Recorded, at: usize) -> (String, Option<String>) {
    let (Instruction { action, args, dtype }, dtype_of) =
        (&formula.instructions[at], |at: usize| code(formula.instructions[at].dtype));
    let list = args.iter().map(|arg| format!("v{arg}")).collect::<Vec<_>>().join(", ");
    match *action {
        Action::Constant(value) => (constant(value, *dtype), None),
        Action::Cast => (format!("cast_{}_{}({list})", dtype_of(args[0]), code(*dtype)), None),
        Action::Bitcast => (format!("bitcast_{}_{}({list})", dtype_of(args[0]), code(*dtype)), None),
        Action::Call(op) => (
            format!("{}_{}({list})", op.name(), dtype_of(args[args.len() - 1])),
            (op.divides() && dtype.is_integer()).then(|| format!("v{} == 0", args[1])),
        ),
        _ => unreachable!("the formula is plain"),
    }
}

/// How a kernel reads an input.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// By any strides, or as a number if its bit in `numbers` is set. So one kernel serves most small calls.
    Either,
    Number,
    /// One element for all of a job's lanes.
    Repeated,
    /// A job's lanes with one wide load.
    Run,
}

/// All that a map's text depends on, besides its source.
pub struct Form {
    pub inputs: SmallVec<[(DType, Access); 6]>,
    pub results: SmallVec<[DType; 2]>,
    pub rank: usize,
    /// The elements along the innermost axis that make a job, and the jobs of a thread, which reads for all at once.
    pub lanes: usize,
    pub jobs: usize,
}

/// Appends a line.
macro_rules! append {
    ($text:expr, $($format:tt)*) => { _ = writeln!($text, $($format)*) };
}
pub(super) use append;

/// Declares a type such as `Run0`, which is read or written with one access if the device has one that wide.
pub(super) fn run_type(name: &str, k: usize, dtype: DType, lanes: usize) -> String {
    format!(
        "typedef struct ALIGNED({}) {{ {} lanes[{lanes}]; }} {name}{k};\n",
        (lanes * dtype.size()).min(16),
        code(dtype)
    )
}

impl Form {
    /// The words of an input that may be a number, after its pointer: its offset and strides, or the number's two.
    pub fn slots(&self) -> usize {
        1 + self.rank
    }

    /// The kernel takes `count, numbers, sizes..`, and then for each input and result a pointer and its slots.
    pub fn text(&self, source: Source) -> String {
        let formula = source.formula(self.inputs.first().map_or(DType::Bool, |input| input.0));
        let (mut text, checks) = self.element(&formula, !matches!(source, Source::Backward(..)));
        let all: Vec<DType> = self.inputs.iter().map(|input| input.0).chain(self.results.iter().copied()).collect();
        let is_run = |k: usize| self.lanes > 1 && self.inputs.get(k).is_none_or(|input| input.1 == Access::Run);
        let (&Form { lanes, jobs, rank, .. }, first) = (self, self.inputs.len());
        let is_read = |&k: &usize| matches!(self.inputs[k].1, Access::Run | Access::Repeated);
        for (k, &dtype) in all.iter().enumerate() {
            text += &run_type("Run", k, dtype, if is_run(k) { lanes } else { 1 });
        }
        text += "KERNEL(ix count, u64 numbers";
        (0..rank).for_each(|axis| _ = write!(text, ", ix size{axis}"));
        for (k, dtype) in all.iter().enumerate() {
            _ = write!(text, ",\n    GLOBAL {}* p{k}", code(*dtype));
            (0..self.slots()).for_each(|slot| _ = write!(text, ", u64 w{k}_{slot}"));
        }
        append!(text, "{}) {{", if checks { ", GLOBAL u64* report, u64 site" } else { "" });

        // Opens a block for a job that starts at element `i0`.
        let mut job = String::new();
        for axis in 1..rank {
            let inner = axis - 1;
            append!(
                job,
                "ix i{axis} = i{inner} < size{inner} ? 0 : i{inner} / size{inner};\ni{inner} -= i{axis} * size{inner};"
            );
        }
        for k in 0..all.len() {
            let step = |axis| {
                if axis == 0 && is_run(k) { " + i0".into() } else { format!(" + i{axis} * (ix)w{k}_{}", axis + 1) }
            };
            append!(job, "ix at{k} = (ix)w{k}_0{};", String::from_iter((0..rank).map(step)));
        }
        let each = format!(
            "TIMES(u, {jobs}) if (first + u * 256 < count / {lanes}) {{\nix i0 = (first + u * 256) * {lanes};\n{job}"
        );
        append!(text, "b8 bad = 0;\nEACH_FEW(first, count / {lanes}, {jobs}) {{");
        (0..first).filter(is_read).for_each(|k| append!(text, "Run{k} run{k}[{jobs}];"));
        text += &each;
        (0..first).filter(is_read).for_each(|k| append!(text, "run{k}[u] = *(GLOBAL Run{k}*)(p{k} + at{k});"));
        append!(text, "}}\n{each}");
        (first..all.len()).for_each(|k| append!(text, "Run{k} run{k};"));
        append!(text, "TIMES(lane, {lanes})");
        text += &self.call(&formula, &|k| match self.inputs.get(k) {
            None => format!("run{k}.lanes[lane]"),
            Some((_, Access::Run)) => format!("run{k}[u].lanes[lane]"),
            Some((_, Access::Repeated)) => format!("run{k}[u].lanes[0]"),
            Some(_) => format!("p{k}[at{k}]"),
        });
        (first..all.len()).for_each(|k| append!(text, "*(GLOBAL Run{k}*)(p{k} + at{k}) = run{k};"));
        text += "}\n}\n";
        if lanes > 1 && rank == 1 {
            append!(text, "if (GROUP == 0 && THREAD < count % {lanes}) {{\nix i0 = count - 1 - THREAD;\n{job}");
            append!(text, "{}}}", self.call(&formula, &|k| format!("p{k}[at{k}]")));
        }
        text + if checks { "if (bad && CLAIMS(report, site)) report[1] = 0;\n}\n" } else { "}\n" }
    }

    /// The inputs that the formula reads, each with the dtype that it takes.
    fn read(formula: &Recorded) -> impl Iterator<Item = (usize, usize, DType)> {
        formula.instructions.iter().enumerate().filter_map(|(i, instruction)| match instruction.action {
            Action::Input(input) => Some((i, input, instruction.dtype)),
            _ => None,
        })
    }

    /// A block that computes one element, whose operands are at `place`.
    pub(super) fn call(&self, formula: &Recorded, place: &dyn Fn(usize) -> String) -> String {
        let (mut text, mut arguments, first) = (String::from("{\n"), String::from("&bad"), self.inputs.len());
        for (_, k, taken) in Form::read(formula) {
            let ((dtype, access), taken) = (self.inputs[k], code(taken));
            let number = format!("of_words_{taken}(w{k}_0, w{k}_1)");
            let element = format!("cast_{}_{taken}({})", code(dtype), place(k));
            _ = match access {
                // A cast takes a narrow float as it is, and is given no number of one.
                Access::Either if text::definition(&format!("of_words_{taken}"), true).is_some() => {
                    write!(arguments, ", numbers >> {k} & 1 ? {number} : {element}")
                }
                Access::Number => write!(arguments, ", {number}"),
                _ => write!(arguments, ", {element}"),
            };
        }
        for (j, &dtype) in self.results.iter().enumerate() {
            append!(text, "{} r{j};", code(dtype));
            _ = write!(arguments, ", &r{j}");
        }
        append!(text, "element({arguments});");
        (0..self.results.len()).for_each(|j| append!(text, "{} = r{j};", place(first + j)));
        text + "}\n"
    }

    /// The formula as a function, and whether it may find its data bad.
    pub(super) fn element(&self, formula: &Recorded, refuses: bool) -> (String, bool) {
        let (mut text, mut checks) = (String::from("FN void element(b8* bad"), false);
        Form::read(formula).for_each(|(i, _, dtype)| _ = write!(text, ", {} v{i}", code(dtype)));
        self.results.iter().enumerate().for_each(|(j, &dtype)| _ = write!(text, ", {}* r{j}", code(dtype)));
        text += ") {\n";
        let dtype_of = |at: usize| code(formula.instructions[at].dtype);
        for i in
            (0..formula.instructions.len()).filter(|&i| !matches!(formula.instructions[i].action, Action::Input(_)))
        {
            let (value, refusal) = expression(formula, i);
            if let Some(refusal) = refusal.filter(|_| refuses) {
                append!(text, "*bad |= {refusal};");
                checks = true;
            }
            append!(text, "{} v{i} = {value};", dtype_of(i));
        }
        for (j, (result, &dtype)) in formula.results.iter().zip(&self.results).enumerate() {
            let (from, value) = result.map_or(("i32", "0".into()), |at| (dtype_of(at), format!("v{at}")));
            append!(text, "*r{j} = cast_{from}_{}({value});", code(dtype));
        }
        (text + "}\n", checks)
    }
}
