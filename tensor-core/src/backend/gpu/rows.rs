//! Writes and launches the kernel of a formula over rows.
//!
//! Some threads of a group share a row, and each reads a batch of its elements at a time. Each pass computes the elements
//! that it needs again, and each of the threads computes the row's own values.

use super::call::Key;
use super::driver::GROUP;
use super::formula::{append, constant, expression, run_type};
use super::text::code;
use super::{Feed, Gpu};
use crate::backend::check::OF_DIVISOR;
use crate::backend::routine::schedule::{Class, Pass, Schedule};
use crate::backend::{Array, Routine, Site};
use crate::dtype::{DType, Scalar};
use crate::error::Result;
use crate::formula::{Across, Action, Instruction, ScalarOp};
use crate::layout::Space;
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::fmt::Write;

/// The elements of a thread's batch, and the least of a row that has batches. The order of a row's sums follows from
/// these, and so not from the count of rows.
const BATCH: usize = 16;
const LONG: usize = 256;
/// The reductions that share their barriers.
const TOGETHER: usize = 2;

/// How a thread reads its row.
#[derive(Clone, Copy)]
struct Batch {
    /// The neighbours that one load gives, and the loads of a batch.
    width: usize,
    loads: usize,
    /// Whether one batch is all. It then stays in registers through the passes.
    is_all: bool,
}

impl Gpu {
    /// The operands of `space` are the inputs that the routine reads, and then its results. `id` tells it from others.
    /// The rows at the end of the outermost axis have only `last_len` elements.
    pub(super) fn rows(
        &'static self,
        (routine, id): (&Routine, u64),
        (space, last_len): (&Space, usize),
        inputs: &[Feed],
        results: &[&Array],
        site: Option<Site>,
    ) -> Result<()> {
        let (len, rows, rank) = (space.len(), space.rows(), (space.sizes.len() - 1).next_multiple_of(2));
        let operands = inputs.len() + results.len();
        // Neighbours in a group read neighbours in memory.
        let abreast = (0..operands).any(|k| space.stride(0, k) > 1 && space.stride(1, k) == 1);
        let large = len >= LONG;
        let most = if abreast { GROUP / space.sizes[1].next_power_of_two().min(32) } else { GROUP };
        let lanes = len.div_ceil(if large { BATCH } else { 4 }).next_power_of_two().min(most);
        let is_row = |k: usize| {
            routine.map.rows[routine.used.get(k).map_or_else(|| routine.map.inputs.len() + k - inputs.len(), |&i| i)]
        };
        let arrays = inputs.iter().map(Feed::array).chain(results.iter().copied().map(Some)).enumerate();
        let mut runs = arrays.filter_map(|(k, array)| Some((k, array.filter(|_| is_row(k))?)));
        let width = (16 / runs.clone().map(|(_, array)| array.kind().size).max().unwrap_or(1)).clamp(2, 8);
        let is_run = |(k, array): (usize, &Array)| {
            let starts = (1..space.sizes.len()).map(|axis| space.stride(axis, k));
            space.stride(0, k) == 1 && starts.chain([array.layout().offset(), len, last_len]).all(|at| at % width == 0)
        };
        let width = if large && runs.all(is_run) { width } else { 1 };
        let is_all = large && len <= lanes * BATCH;
        let batch = Batch { width, loads: if large { BATCH / width } else { 1 }, is_all };

        let checks = site.is_some();
        let facts = [rank, (len == 0).into(), checks.into(), width, batch.loads, batch.is_all.into()];
        let mut key = SmallVec::from_iter([id].into_iter().chain(facts.map(|fact| fact as u64)));
        key.extend(inputs.iter().map(|input| u64::from(input.array().is_none())));
        let write = || {
            let class = |(input, &i): (&Feed, &usize)| match input {
                Feed::Number(dtype, _) => (*dtype, Class::Uniform),
                Feed::Array(array) => (array.dtype(), if routine.map.rows[i] { Class::Element } else { Class::PerRow }),
            };
            let ports = Vec::from_iter(inputs.iter().zip(&routine.used).map(class));
            let dtypes = Vec::from_iter(results.iter().map(|result| (result.dtype(), false)));
            let schedule = &Schedule::new(&routine.formula, &ports, &dtypes, len == 0);
            let writer = Writer {
                schedule,
                inputs: &ports,
                batch,
                held: BTreeSet::new(),
                checks,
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
        };
        let strides =
            |k: usize| (0..=rank).map(move |axis| if axis < space.sizes.len() { space.stride(axis, k) } else { 0 });
        let mut call = self.call();
        let last = rows - rows / space.sizes[space.sizes.len() - 1];
        call.sizes([rows, len, last, last_len, lanes, if abreast { GROUP / lanes } else { 1 }]);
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
        call.launch(Key::Rows(key), &routine.map.name, &write, rows * lanes, site)
    }
}

struct Writer<'a> {
    schedule: &'a Schedule,
    /// A uniform one is a number.
    inputs: &'a [(DType, Class)],
    batch: Batch,
    /// The inputs whose one batch has been read.
    held: BTreeSet<usize>,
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
        let first = self.inputs.len();
        let rounded = |(j, at): (usize, usize)| {
            (first + j, format!("cast_{}_{}(v{at})", code(formula.instructions[at].dtype), code(results[j].0)))
        };
        // A result may take the place of an input that the row's other threads read.
        self.text += "#ifdef __OPENCL_VERSION__\nbarrier(CLK_GLOBAL_MEM_FENCE);\n#else\nSYNC();\n#endif\n";
        let [mut before, mut each, mut after] = [const { String::new() }; 3];
        for (k, value) in written(true).map(rounded) {
            append!(before, "Run{k} run{k};");
            append!(each, "run{k}.lanes[e] = {value};");
            append!(after, "{} = run{k};", self.run_at(k));
        }
        if !each.is_empty() {
            self.along(&Vec::from_iter(written(true).map(|(_, at)| at)), "n", ["", &before, &each, &after, ""]);
        }
        self.text += "if (active && lane == 0) {\n";
        written(false).map(rounded).for_each(|(k, value)| _ = writeln!(self.text, "p{k}[at{k}] = {value};"));

        let run = |(k, dtype): (usize, &Option<DType>)| Some(run_type(k, (*dtype)?, self.batch.width));
        let mut head = String::from_iter(arrays.iter().enumerate().filter_map(run));
        head += "KERNEL(ix rows, ix len, ix last, ix last_len, ix lanes, ix apart";
        (1..=rank).for_each(|axis| _ = write!(head, ", ix size{axis}"));
        for (k, array) in arrays.iter().enumerate() {
            _ = match array {
                Some(dtype) => write!(head, ",\n    GLOBAL {}* p{k}, ix first{k}", code(*dtype)),
                None => write!(head, ",\n    u64 low{k}, u64 high{k}"),
            };
            (0..=rank).filter(|_| array.is_some()).for_each(|axis| _ = write!(head, ", ix w{k}_{axis}"));
        }
        append!(head, "{}) {{", if self.text.contains("CLAIMS(") { ", GLOBAL u64* report, u64 site" } else { "" });
        self.shared.iter().for_each(|arrays| append!(head, "SHARED {arrays};"));
        head += "u32 per_group = 256 / (u32)lanes, lane = THREAD / (u32)apart % (u32)lanes;
u32 few = lanes > 32 ? 8 : lanes > 4 ? 4 : 1;
u32 own = apart == 1 ? THREAD / (u32)lanes : THREAD % per_group, leader = THREAD - lane * (u32)apart;
for (ix first = GROUP * per_group; first < rows; first += GROUPS * per_group) {
b8 active = first + own < rows;
ix batch;
ix i1 = LEAST(first + own, rows - 1), n = !active ? 0 : i1 < last ? len : last_len;\n";
        for axis in 1..rank {
            append!(
                head,
                "ix i{0} = i{axis} < size{axis} ? 0 : i{axis} / size{axis};\ni{axis} -= i{0} * size{axis};",
                axis + 1
            );
        }
        for k in (0..arrays.len()).filter(|&k| arrays[k].is_some()) {
            append!(
                head,
                "ix at{k} = first{k}{};",
                String::from_iter((1..=rank).map(|axis| format!(" + i{axis} * w{k}_{axis}")))
            );
        }
        head + &self.text + "}\n}\n}\n"
    }

    /// The run of an operand at column `start`.
    fn run_at(&self, k: usize) -> String {
        format!(
            "*(GLOBAL Run{k}*)(p{k} + (at{k} + start{}))",
            if self.batch.width > 1 { String::new() } else { format!(" * w{k}_0") }
        )
    }

    /// Computes the `goals` at the thread's columns before `end`. The texts go before a batch, before a run, after an
    /// element, after a run and after a batch.
    fn along(&mut self, goals: &[usize], end: &str, around: [&str; 5]) {
        let (Batch { width, loads, is_all }, elements) = (self.batch, self.schedule.elements(goals, &|_| false));
        let runs = |end: &str| {
            format!("TIMES(u, {loads}) {{\nix start = (batch + u * lanes) * {width};\nif (start < {end}) {{")
        };
        match is_all {
            true => _ = writeln!(self.text, "batch = lane;"),
            false => {
                _ = writeln!(self.text, "for (batch = lane; batch * {width} < {end}; batch += {loads} * lanes) {{")
            }
        }
        for &at in &elements {
            if let Action::Input(k) = self.schedule.formula.instructions[at].action
                && (!is_all || self.held.insert(k))
            {
                append!(self.text, "Run{k} read{k}[{loads}];\n{} read{k}[u] = {}; }} }}", runs("n"), self.run_at(k));
            }
        }
        append!(self.text, "{}{}\n{}TIMES(e, {width}) {{\nix j = start + e;", around[0], runs(end), around[1]);
        elements.into_iter().for_each(|at| self.value_in(at, true));
        append!(self.text, "{}}}\n{}}}\n}}\n{}{}", around[2], around[3], around[4], if is_all { "" } else { "}" });
    }

    fn report(&mut self, is_bad: &str, position: usize, bits: &str) {
        if self.checks {
            append!(
                self.text,
                "if (active && {is_bad} && CLAIMS(report, site)) report[1] = {position}, report[2] = {bits};"
            );
        }
    }

    fn value(&mut self, at: usize) {
        self.value_in(at, false);
    }

    /// Declares a value. An element is that of column `j`, which may be `in_batch`.
    fn value_in(&mut self, at: usize, in_batch: bool) {
        let Instruction { action, dtype, .. } = self.schedule.formula.instructions[at];
        let (dtype, mut refusal) = (code(dtype), None);
        let value = match action {
            Action::Input(k) => match self.inputs[k] {
                (_, Class::Uniform) => format!("of_words_{dtype}(low{k}, high{k})"),
                (from, Class::PerRow) => format!("cast_{}_{dtype}(p{k}[at{k}])", code(from)),
                (from, Class::Element) if in_batch => format!("cast_{}_{dtype}(read{k}[u].lanes[e])", code(from)),
                (from, Class::Element) => format!("cast_{}_{dtype}(p{k}[at{k} + j * w{k}_0])", code(from)),
            },
            Action::Len => format!("cast_u64_{dtype}(len)"),
            Action::Positions => "(i64)j".into(),
            _ => {
                let value;
                (value, refusal) = expression(&self.schedule.formula, at);
                value
            }
        };
        refusal.inspect(|refusal| self.report(refusal, OF_DIVISOR, "0"));
        append!(self.text, "{dtype} v{at} = {value};");
    }

    fn pass(&mut self, pass: &Pass) {
        let all = &self.schedule.formula.instructions;
        pass.values.iter().for_each(|&at| self.value(at));
        let mut folds = Vec::new();
        for &at in &pass.reductions {
            let Instruction { action, ref args, dtype } = all[at];
            let fold = if let Action::Reduce(across) = action { Some(fold(across, dtype)) } else { None };
            let start = fold.map_or(Scalar::Integer(0), |(_, start)| start);
            let (row, name, start) = (args[0], code(dtype), constant(start, dtype));
            append!(self.text, "{name} v{at} = {start};");
            if let Some((join, _)) = fold {
                folds.push((at, row, name, format!("{}_{name}", join.name()), start));
                continue;
            }
            self.report(
                &format!("v{} && (u64)v{} >= len", args[2], args[1]),
                OF_DIVISOR + 1,
                &format!("(u64)v{}", args[1]),
            );
            append!(self.text, "if ((u64)v{0} < n) {{\nix j = (ix)v{0};", args[1]);
            self.schedule.elements(&[row], &|_| false).into_iter().for_each(|at| self.value(at));
            append!(self.text, "v{at} = v{row};\n}}");
        }
        if folds.is_empty() {
            return;
        }
        let [mut before, mut each, mut after] = [const { String::new() }; 3];
        for (at, row, name, join, zero) in &folds {
            let is_sum = all[*at].dtype.is_differentiable() && matches!(all[*at].action, Action::Reduce(Across::Sum));
            if self.batch.is_all || !is_sum {
                append!(each, "v{at} = {join}(v{at}, v{row});");
                continue;
            }
            // Kahan's sum of the batches. What is lost means nothing once the total is not finite.
            append!(self.text, "{name} lost{at} = {zero};");
            append!(before, "{name} part{at} = {zero};");
            append!(each, "part{at} = {join}(part{at}, v{row});");
            append!(after, "{name} term{at} = sub_{name}(part{at}, lost{at}), next{at} = {join}(v{at}, term{at});");
            append!(after, "lost{at} = sub_{name}(sub_{name}(next{at}, v{at}), term{at});\nv{at} = next{at};");
            append!(after, "if (is_nan_{name}(sub_{name}(lost{at}, lost{at}))) lost{at} = {zero};");
        }
        let holds = pass.guard.map_or("1".into(), |(at, wanted)| format!("v{at} == {}", u8::from(wanted)));
        let rows = Vec::from_iter(folds.iter().map(|fold| fold.1));
        self.along(&rows, &format!("({holds} ? n : 0)"), [&before, "", &each, "", &after]);
        // The threads' results meet in two steps. PoCL takes minutes to compile many barriers in loops.
        for together in folds.chunks(TOGETHER) {
            let each = |this: &mut Self, write: &dyn Fn(usize, &str, &str) -> String| {
                for (slot, (at, _, name, join, _)) in together.iter().enumerate() {
                    this.shared.insert(format!("{name} all{slot}_{name}[256], some{slot}_{name}[256]"));
                    append!(this.text, "{}", write(*at, &format!("{slot}_{name}"), join));
                }
            };
            each(self, &|at, array, _| format!("all{array}[THREAD] = v{at};"));
            append!(self.text, "SYNC();\nif (lane < few && {holds}) {{\nfor (u32 k = few; k < lanes; k += few) {{");
            each(self, &|at, array, join| format!("v{at} = {join}(v{at}, all{array}[THREAD + k * (u32)apart]);"));
            self.text += "}\n";
            each(self, &|at, array, _| format!("some{array}[THREAD] = v{at};"));
            append!(self.text, "}}\nSYNC();\nif ({holds}) {{");
            each(self, &|at, array, _| format!("v{at} = some{array}[leader];"));
            self.text += "for (u32 k = 1; k < few; k++) {\n";
            each(self, &|at, array, join| format!("v{at} = {join}(v{at}, some{array}[leader + k * (u32)apart]);"));
            self.text += "}\n}\n";
        }
    }
}

/// The primitive that joins two results, and what changes nothing when it is joined.
fn fold(across: Across, dtype: DType) -> (ScalarOp, Scalar) {
    let (least, most) = match dtype {
        DType::Bool => (Scalar::Integer(0), Scalar::Integer(1)),
        _ if dtype.is_integer() => (Scalar::Integer(dtype.integer_range().0), Scalar::Integer(dtype.integer_range().1)),
        _ => (Scalar::Float(f64::NEG_INFINITY), Scalar::Float(f64::INFINITY)),
    };
    match across {
        Across::Sum | Across::Mean => (ScalarOp::Add, Scalar::Integer(0)),
        Across::Max | Across::Any | Across::Peak => (ScalarOp::Maximum, least),
        Across::Min | Across::All => (ScalarOp::Minimum, most),
    }
}
