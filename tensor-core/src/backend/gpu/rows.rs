//! Writes and launches the kernel of a formula over rows.
//!
//! Some threads of a group share a row. Each pass computes the elements that it needs again, and each of the threads
//! computes the row's own values.

use super::call::Key;
use super::driver::GROUP;
use super::formula::{append, constant, expression};
use super::text::code;
use super::{Feed, Gpu};
use crate::backend::check::OF_DIVISOR;
use crate::backend::routine::schedule::{Class, Pass, Schedule};
use crate::backend::routine::space::Space;
use crate::backend::{Array, Routine, Site};
use crate::dtype::{DType, Scalar};
use crate::error::{Result, bail};
use crate::formula::{Across, Action, Instruction};
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::fmt::Write;

/// The terms that a thread adds up before it adds those sums.
const RUN: usize = 16;
/// The reductions that share their barriers.
const TOGETHER: usize = 2;

impl Gpu {
    /// The operands of `space` are the inputs that the routine reads, and then its results. `id` tells it from others.
    pub(super) fn rows(
        &'static self,
        (routine, id): (&Routine, u64),
        space: &Space,
        inputs: &[Feed],
        results: &[&Array],
        site: Option<Site>,
    ) -> Result<()> {
        let (len, rows, rank) = (space.len(), space.rows(), (space.sizes.len() - 1).next_multiple_of(2));
        let (operands, most) = (inputs.len() + results.len(), self.traits.arguments);
        if 6 + rank + operands * (3 + rank) > most {
            bail!(
                Device,
                "{operands} operands of {} axes need more than the {most} arguments that a kernel on {} takes",
                rank + 1,
                self.device
            );
        }
        let mut key = SmallVec::from_slice(&[id, rank as u64, (len == 0).into(), site.is_some().into()]);
        key.extend(inputs.iter().map(|input| u64::from(input.array().is_none())));
        let compiled = self.compiled(Key::Rows(key), &routine.map.name, || {
            let class = |(input, &i): (&Feed, &usize)| match input {
                Feed::Number(dtype, _) => (*dtype, Class::Uniform),
                Feed::Array(array) => (array.dtype(), if routine.map.rows[i] { Class::Element } else { Class::PerRow }),
            };
            let ports = Vec::from_iter(inputs.iter().zip(&routine.used).map(class));
            let dtypes = Vec::from_iter(results.iter().map(|result| (result.dtype(), false)));
            let schedule = &Schedule::new(&routine.formula, &ports, &dtypes, len == 0, routine.lookup);
            let writer = Writer {
                schedule,
                inputs: &ports,
                has_f64: self.traits.has_f64,
                checks: site.is_some(),
                shared: BTreeSet::new(),
                text: String::new(),
            };
            writer.kernel(
                rank,
                &Vec::from_iter(
                    dtypes
                        .iter()
                        .map(|result| result.0)
                        .zip(routine.map.rows[routine.map.inputs.len()..].iter().copied()),
                ),
            )
        })?;

        // Neighbours in a group read neighbours in memory.
        let abreast = (0..operands).any(|k| space.stride(0, k) > 1 && space.stride(1, k) == 1);
        let lanes = len.div_ceil(4).next_power_of_two().min(if abreast {
            GROUP / space.sizes[1].next_power_of_two().min(32)
        } else {
            GROUP
        });
        let strides =
            |k: usize| (0..=rank).map(move |axis| if axis < space.sizes.len() { space.stride(axis, k) } else { 0 });
        let mut call = self.call();
        call.sizes([rows, len, lanes, if abreast { GROUP / lanes } else { 1 }]);
        call.sizes((1..=rank).map(|axis| space.sizes.get(axis).copied().unwrap_or(1)));
        for (k, input) in inputs.iter().enumerate() {
            match input {
                Feed::Array(array) => call.input(*array).sizes(strides(k)),
                Feed::Number(_, bits) => call.words(bits.words()),
            };
        }
        for (j, &result) in results.iter().enumerate() {
            call.out(result).sizes([result.layout().offset()]).sizes(strides(inputs.len() + j));
        }
        call.launch(compiled, rows * lanes, site)
    }
}

struct Writer<'a> {
    schedule: &'a Schedule,
    /// A uniform one is a number.
    inputs: &'a [(DType, Class)],
    has_f64: bool,
    checks: bool,
    /// The declarations of the memory that a group shares.
    shared: BTreeSet<String>,
    text: String,
}

impl Writer<'_> {
    /// Each result has its dtype, and whether it is a row.
    fn kernel(mut self, rank: usize, results: &[(DType, bool)]) -> String {
        let Schedule { formula, classes, passes, .. } = self.schedule;
        let arrays = self.inputs.iter().map(|&(dtype, class)| (class != Class::Uniform).then_some(dtype));
        let arrays: Vec<Option<DType>> = arrays.chain(results.iter().map(|result| Some(result.0))).collect();
        (0..classes.len()).filter(|&i| classes[i] == Class::Uniform).for_each(|i| self.value(i));
        passes.iter().for_each(|pass| self.pass(pass));
        let written = |rows: bool| {
            (0..results.len())
                .filter(move |&j| results[j].1 == rows)
                .map(|j| (j, formula.results[j].expect("it is plain")))
        };
        let store = |this: &mut Self, (j, at): (usize, usize), column: &str| {
            let (k, from, to) = (this.inputs.len() + j, code(formula.instructions[at].dtype), code(results[j].0));
            append!(this.text, "p{k}[at{k} + {column} * w{k}_0] = cast_{from}_{to}(v{at});");
        };
        // A result may take the place of an input that the row's other threads read.
        self.text += "#ifdef __OPENCL_VERSION__\nbarrier(CLK_GLOBAL_MEM_FENCE);\n#else\nSYNC();\n#endif\n";
        self.text += "for (u64 j = lane; j < n; j += lanes) {\n";
        self.elements(&Vec::from_iter(written(true).map(|(_, at)| at)));
        written(true).for_each(|result| store(&mut self, result, "j"));
        self.text += "}\nif (active && lane == 0) {\n";
        written(false).for_each(|result| store(&mut self, result, "0"));

        let mut head = String::from("KERNEL(u64 rows, u64 len, u64 lanes, u64 apart");
        (1..=rank).for_each(|axis| _ = write!(head, ", u64 size{axis}"));
        for (k, array) in arrays.iter().enumerate() {
            _ = match array {
                Some(dtype) => write!(head, ",\n    GLOBAL {}* p{k}, u64 first{k}", code(*dtype)),
                None => write!(head, ",\n    u64 low{k}, u64 high{k}"),
            };
            (0..=rank).filter(|_| array.is_some()).for_each(|axis| _ = write!(head, ", u64 w{k}_{axis}"));
        }
        append!(head, "{}) {{", if self.text.contains("CLAIMS(") { ", GLOBAL u64* report, u64 site" } else { "" });
        self.shared.iter().for_each(|arrays| append!(head, "SHARED {arrays};"));
        head += "u32 per_group = 256 / (u32)lanes, lane = THREAD / (u32)apart % (u32)lanes;
u32 own = apart == 1 ? THREAD / (u32)lanes : THREAD % per_group, leader = THREAD - lane * (u32)apart;
for (u64 first = GROUP * per_group; first < rows; first += GROUPS * per_group) {
b8 active = first + own < rows;
u64 i1 = LEAST(first + own, rows - 1), n = active ? len : 0;\n";
        for axis in 1..rank {
            append!(
                head,
                "u64 i{0} = i{axis} < size{axis} ? 0 : i{axis} / size{axis};\ni{axis} -= i{0} * size{axis};",
                axis + 1
            );
        }
        for k in (0..arrays.len()).filter(|&k| arrays[k].is_some()) {
            append!(
                head,
                "u64 at{k} = first{k}{};",
                String::from_iter((1..=rank).map(|axis| format!(" + i{axis} * w{k}_{axis}")))
            );
        }
        head + &self.text + "}\n}\n}\n"
    }

    fn report(&mut self, is_bad: &str, position: usize, bits: &str) {
        if self.checks {
            append!(
                self.text,
                "if (active && {is_bad} && CLAIMS(report, site)) report[1] = {position}, report[2] = {bits};"
            );
        }
    }

    /// Declares a value. An element is that of column `j`.
    fn value(&mut self, at: usize) {
        let Instruction { action, dtype, .. } = self.schedule.formula.instructions[at];
        let (dtype, mut refusal) = (code(dtype), None);
        let value = match action {
            Action::Input(k) => match self.inputs[k] {
                (_, Class::Uniform) => format!("of_words_{dtype}(low{k}, high{k})"),
                (from, Class::PerRow) => format!("cast_{}_{dtype}(p{k}[at{k}])", code(from)),
                (from, Class::Element) => format!("cast_{}_{dtype}(p{k}[at{k} + j * w{k}_0])", code(from)),
            },
            Action::Len => format!("cast_u64_{dtype}(len)"),
            Action::Positions => "(i64)j".into(),
            _ => {
                let value;
                (value, refusal) = expression(&self.schedule.formula, at, self.has_f64);
                value
            }
        };
        refusal.inspect(|refusal| self.report(refusal, OF_DIVISOR, "0"));
        append!(self.text, "{dtype} v{at} = {value};");
    }

    fn elements(&mut self, goals: &[usize]) {
        self.schedule.elements(goals, &|_| false).into_iter().for_each(|at| self.value(at));
    }

    fn pass(&mut self, pass: &Pass) {
        let all = &self.schedule.formula.instructions;
        pass.values.iter().for_each(|&at| self.value(at));
        let mut folds = Vec::new();
        for &at in &pass.reductions {
            let Instruction { action, ref args, dtype } = all[at];
            let (join, start) =
                if let Action::Reduce(across) = action { fold(across, dtype) } else { ("", Scalar::Integer(0)) };
            let (row, name, start) = (args[0], code(dtype), constant(start, dtype));
            append!(self.text, "{name} v{at} = {start};");
            if !join.is_empty() {
                folds.push((at, row, name, format!("{join}_{name}"), start));
                continue;
            }
            self.report(
                &format!("v{} && (u64)v{} >= len", args[2], args[1]),
                OF_DIVISOR + 1,
                &format!("(u64)v{}", args[1]),
            );
            append!(self.text, "if ((u64)v{0} < n) {{\nu64 j = (u64)v{0};", args[1]);
            self.elements(&[row]);
            append!(self.text, "v{at} = v{row};\n}}");
        }
        if folds.is_empty() {
            return;
        }
        let is_compensated =
            |at: usize| all[at].dtype.is_differentiable() && matches!(all[at].action, Action::Reduce(Across::Sum));
        folds
            .iter()
            .filter(|fold| is_compensated(fold.0))
            .for_each(|(at, _, name, _, zero)| append!(self.text, "{name} lost{at} = {zero};"));
        let end = pass.guard.map_or("n".into(), |(at, wanted)| format!("(v{at} == {} ? n : 0)", u8::from(wanted)));
        append!(self.text, "for (u64 run = lane; run < {end}; run += lanes * {RUN}) {{");
        folds.iter().for_each(|(at, _, name, _, start)| append!(self.text, "{name} part{at} = {start};"));
        append!(self.text, "for (u64 j = run; j < LEAST(n, run + lanes * {RUN}); j += lanes) {{");
        self.elements(&Vec::from_iter(folds.iter().map(|fold| fold.1)));
        folds.iter().for_each(|(at, row, _, join, _)| append!(self.text, "part{at} = {join}(part{at}, v{row});"));
        self.text += "}\n";
        for (at, _, name, join, zero) in &folds {
            if !is_compensated(*at) {
                append!(self.text, "v{at} = {join}(v{at}, part{at});");
                continue;
            }
            // Kahan's sum. What is lost means nothing once the total is not finite.
            append!(self.text, "{name} term{at} = sub_{name}(part{at}, lost{at}), next{at} = {join}(v{at}, term{at});");
            append!(self.text, "lost{at} = sub_{name}(sub_{name}(next{at}, v{at}), term{at});\nv{at} = next{at};");
            append!(self.text, "if (is_nan_{name}(sub_{name}(lost{at}, lost{at}))) lost{at} = {zero};");
        }
        self.text += "}\n";
        // The threads' results meet in two steps. PoCL takes minutes to compile many barriers in loops.
        for together in folds.chunks(TOGETHER) {
            let each = |this: &mut Self, write: &dyn Fn(usize, &str, &str) -> String| {
                for (slot, (at, _, name, join, _)) in together.iter().enumerate() {
                    this.shared.insert(format!("{name} all{slot}_{name}[256], some{slot}_{name}[256]"));
                    append!(this.text, "{}", write(*at, &format!("{slot}_{name}"), join));
                }
            };
            each(self, &|at, array, _| format!("all{array}[THREAD] = v{at};"));
            self.text += "SYNC();\nif (lane < 16) {\nfor (u32 k = 16; lane + k < lanes; k += 16) {\n";
            each(self, &|at, array, join| format!("v{at} = {join}(v{at}, all{array}[THREAD + k * (u32)apart]);"));
            self.text += "}\n";
            each(self, &|at, array, _| format!("some{array}[THREAD] = v{at};"));
            self.text += "}\nSYNC();\n";
            each(self, &|at, array, _| format!("v{at} = some{array}[leader];"));
            self.text += "for (u32 k = 1; k < LEAST(16, lanes); k++) {\n";
            each(self, &|at, array, join| format!("v{at} = {join}(v{at}, some{array}[leader + k * (u32)apart]);"));
            self.text += "}\n";
        }
    }
}

/// The primitive that joins two results, and what changes nothing when it is joined.
fn fold(across: Across, dtype: DType) -> (&'static str, Scalar) {
    let (least, most) = match dtype {
        DType::Bool => (Scalar::Integer(0), Scalar::Integer(1)),
        _ if dtype.is_integer() => (Scalar::Integer(dtype.integer_range().0), Scalar::Integer(dtype.integer_range().1)),
        _ => (Scalar::Float(f64::NEG_INFINITY), Scalar::Float(f64::INFINITY)),
    };
    match across {
        Across::Sum | Across::Mean => ("add", Scalar::Integer(0)),
        Across::Max | Across::Any | Across::Peak => ("maximum", least),
        Across::Min | Across::All => ("minimum", most),
    }
}
