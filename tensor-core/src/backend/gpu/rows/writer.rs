//! Writes the kernel of a formula over rows: its frame, its loops along a row, and its results.
//!
//! In the text, `v7` is the value of instruction 7. Operand 2 is `p2`, with the strides `w2_0` and so on, and its row
//! starts at `at2`. The row has `n` elements, of which the group takes those from run `from` to element `stop`.

use super::super::formula::{append, expression, run_type};
use super::super::text::code;
use super::access::Access;
use super::passes::Passes;
use super::plan::{Batch, Cut};
use crate::backend::check::OF_DIVISOR;
use crate::backend::routine::schedule::{Class, Schedule};
use crate::dtype::DType;
use crate::formula::{Action, Instruction};
use std::collections::BTreeSet;
use std::fmt::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Row,
    PerRow,
    /// A row that is summed over rows.
    Columns,
}

/// All that a kernel's text depends on, besides its formula.
pub struct Form {
    /// A uniform one is a number.
    pub inputs: Vec<(DType, Class)>,
    pub results: Vec<(DType, Role)>,
    /// Of the inputs, and then of the results.
    pub accesses: Vec<Access>,
    pub rank: usize,
    pub batch: Batch,
    pub cut: Cut,
    /// The pass that the kernel ends with, if it does not write the results.
    pub stage: Option<usize>,
    /// Whether it reports bad data.
    pub checks: bool,
    pub has_f64: bool,
}

/// What a loop along a row does beside computing its elements.
#[derive(Default)]
pub struct Around {
    pub before_batch: String,
    pub before_run: String,
    /// It has the element's values, which is number `e` of run `u`.
    pub each: String,
    pub after_run: String,
    pub after_batch: String,
    /// Whether all of the group's threads must go through the same batches, and whether those start at the row's end.
    pub has_barriers: bool,
    pub is_reverse: bool,
}

pub struct Writer<'a> {
    pub form: &'a Form,
    pub passes: &'a Passes,
    pub schedule: &'a Schedule,
    /// The inputs whose one batch has been read.
    held: BTreeSet<usize>,
    /// The declarations of types with their functions, and of the memory that a group shares.
    pub types: BTreeSet<String>,
    pub shared: BTreeSet<String>,
    /// What goes before the loop over the rows, in it, and after it.
    pub prologue: String,
    pub text: String,
    pub epilogue: String,
}

impl Form {
    pub fn text(&self, passes: &Passes) -> String {
        let ([prologue, text, epilogue], schedule) = ([const { String::new() }; 3], &passes.schedule);
        let (held, types, shared) = Default::default();
        let mut writer = Writer { form: self, passes, schedule, held, types, shared, prologue, text, epilogue };
        writer.prefetch();
        (0..schedule.classes.len())
            .filter(|&at| schedule.classes[at] == Class::Uniform)
            .for_each(|at| writer.value(at));
        (0..self.stage.map_or(schedule.passes.len(), |last| last + 1)).for_each(|pass| writer.pass(pass));
        if self.stage.is_none() {
            writer.results();
        }
        writer.frame()
    }

    /// The dtype of each operand that the kernel takes, unless it is a number.
    fn arrays(&self) -> Vec<Option<DType>> {
        let inputs = self.inputs.iter().map(|&(dtype, class)| (class != Class::Uniform).then_some(dtype));
        inputs.chain(self.results.iter().filter(|_| self.stage.is_none()).map(|result| Some(result.0))).collect()
    }
}

/// Whether the hardware may convert this dtype to and from f32.
fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::Float16 | DType::BFloat16)
}

impl Writer<'_> {
    /// The kernel's parameters, and its loop over the rows with all that has been written.
    fn frame(self) -> String {
        let (&Form { rank, batch, cut, .. }, arrays) = (self.form, self.form.arrays());
        let mut head = String::from_iter(self.types.iter().map(String::as_str));
        for (k, dtype) in arrays.iter().enumerate().filter_map(|(k, dtype)| Some((k, (*dtype)?))) {
            head += &run_type("Run", k, dtype, batch.width);
            if let Access::Grouped { count, index: 0 } = self.form.accesses[k] {
                head += &run_type("Groups", k, dtype, count * batch.width);
            }
        }
        head += self.keyword();
        head += "(ix rows, ix len, ix last, ix last_len, ix lanes, ix apart, ix parts, ix sums";
        if cut != Cut::No {
            head += ",\n    GLOBAL u8* scratch, ix entries, ix stored, ix pieces";
        }
        if batch.keeps_scans() {
            head += ", GLOBAL u8* kept";
        }
        if cut != Cut::No || batch.keeps_scans() {
            head += ", ix batches";
        }
        (1..=rank).for_each(|axis| _ = write!(head, ", ix size{axis}"));
        for (k, array) in arrays.iter().enumerate() {
            _ = match array {
                _ if matches!(self.form.accesses[k], Access::Drawn { .. }) => write!(
                    head,
                    ",\n    u64 key{k}, u64 stream{k}, u64 position{k}, u64 setting{k}, ix count{k}, ix first{k}"
                ),
                Some(dtype) => write!(head, ",\n    GLOBAL {}* p{k}, ix first{k}", code(*dtype)),
                None => write!(head, ",\n    u64 low{k}, u64 high{k}"),
            };
            (0..=rank).filter(|_| array.is_some()).for_each(|axis| _ = write!(head, ", ix w{k}_{axis}"));
        }
        append!(head, "{}) {{", if self.text.contains("CLAIMS(") { ", GLOBAL u64* report, u64 site" } else { "" });
        self.shared.iter().for_each(|arrays| append!(head, "SHARED {arrays};"));
        head += "u32 per_group = 256 / (u32)lanes, lane = THREAD / (u32)apart % (u32)lanes;
u32 few = lanes > 32 ? 8 : lanes > 4 ? 4 : 1;
u32 own = apart == 1 ? THREAD / (u32)lanes : THREAD % per_group, leader = THREAD - lane * (u32)apart;\n";
        let (piece, group) = if cut == Cut::No { ("0", "GROUP") } else { ("GROUP % pieces", "GROUP / pieces") };
        append!(head, "ix piece = {piece}, part = {group}, set = 0;");
        if self.columns().next().is_some() {
            head += "set = part / parts, part %= parts;\n";
        }
        if self.text.contains("philox(") {
            head += "u32 words[4];\n";
        }
        head += &self.prologue;
        head += "for (ix first = part * per_group; first < rows; first += parts * per_group) {
b8 active = first + own < rows;
ix row = set * rows + LEAST(first + own, rows - 1), length = row < last ? len : last_len, n = active ? length : 0;
ix batch, i1 = row;\n";
        match (cut, format!("batches * {} * lanes", batch.loads)) {
            (Cut::No, _) => head += "ix from = 0, stop = n;\n",
            (_, runs) => append!(head, "ix from = piece * {runs}, stop = LEAST(n, (from + {runs}) * {});", batch.width),
        }
        for axis in 1..rank {
            let outer = axis + 1;
            append!(head, "ix i{outer} = i{axis} < size{axis} ? 0 : i{axis} / size{axis};");
            append!(head, "i{axis} -= i{outer} * size{axis};");
        }
        for k in (0..arrays.len()).filter(|&k| arrays[k].is_some()) {
            let steps = String::from_iter((1..=rank).map(|axis| format!(" + i{axis} * w{k}_{axis}")));
            append!(head, "ix at{k} = first{k}{steps};");
        }
        format!("{head}{}}}\n{}}}\n", self.text, self.epilogue)
    }

    /// The last pass, which writes the results.
    fn results(&mut self) {
        let (form, formula) = (self.form, &self.schedule.formula);
        let (width, mut around, mut goals, mut values) =
            (form.batch.width, Around::default(), Vec::new(), String::new());
        for (j, &(dtype, role)) in form.results.iter().enumerate() {
            let (k, at) = (form.inputs.len() + j, formula.results[j].expect("it is plain"));
            let (name, computed) = (code(dtype), formula.instructions[at].dtype);
            let rounded = format!("cast_{}_{name}(v{at})", code(computed));
            match role {
                Role::PerRow => append!(values, "p{k}[at{k}] = {rounded};"),
                Role::Columns => self.sum_columns(k, dtype, at, &mut around),
                Role::Row if width > 1 && is_half(dtype) && computed == DType::Float32 => {
                    append!(around.before_run, "Run{k} run{k};\nf32 wide{k}[{width}] = {{0}};");
                    append!(around.each, "wide{k}[e] = v{at};");
                    let pair = format!("store_pair_{name}(run{k}.lanes + 2 * e, wide{k}[2 * e], wide{k}[2 * e + 1])");
                    append!(
                        around.after_run,
                        "TIMES(e, {}) {pair};\n{}",
                        width / 2,
                        self.transfer(k, &format!("run{k}"), true)
                    );
                }
                Role::Row => {
                    append!(around.before_run, "Run{k} run{k};");
                    append!(around.each, "run{k}.lanes[e] = {rounded};");
                    append!(around.after_run, "{}", self.transfer(k, &format!("run{k}"), true));
                }
            }
            goals.extend((role != Role::PerRow).then_some(at));
        }
        // A result may take the place of an input of which the row's other threads read the same element.
        if !values.is_empty() || formula.instructions.iter().any(|step| matches!(step.action, Action::Pick)) {
            self.text += "#ifdef __OPENCL_VERSION__\nbarrier(CLK_GLOBAL_MEM_FENCE);\n#else\nSYNC();\n#endif\n";
        }
        if !goals.is_empty() {
            self.along(&goals, "stop", &around);
        }
        append!(self.text, "if (active && lane == 0 && piece == 0) {{\n{values}}}");
    }

    /// Goes before a statement for each element of a run.
    pub fn each_element(&self) -> String {
        let Batch { width, is_ragged, .. } = self.form.batch;
        format!("TIMES(e, {width}){}", if is_ragged { " if (start + e < n)" } else { "" })
    }

    /// Opens two blocks, for each run of the batch that starts before `end`.
    pub fn each_run(&self, end: &str) -> String {
        let Batch { width, loads, is_stretch, .. } = self.form.batch;
        let run = if is_stretch { "u" } else { "u * lanes" };
        format!("TIMES(u, {loads}) {{\nix start = (batch + {run}) * {width};\nif (start < {end}) {{")
    }

    /// The thread's first run among those of one batch of each of the row's threads.
    fn own_run(&self) -> String {
        if self.form.batch.is_stretch { format!("lane * {}", self.form.batch.loads) } else { "lane".into() }
    }

    /// Opens a block for each of the thread's batches from run `from` that starts before `end`.
    pub fn each_batch(&self, from: &str, end: &str) -> String {
        let (Batch { width, loads, .. }, own) = (self.form.batch, self.own_run());
        format!("for (batch = {from} + {own}; batch * {width} < {end}; batch += {loads} * lanes) {{")
    }

    /// Computes the `goals` at the thread's columns before `end`.
    pub fn along(&mut self, goals: &[usize], end: &str, around: &Around) {
        let (Batch { width, loads, is_all, .. }, own) = (self.form.batch, self.own_run());
        let (elements, close) = (self.schedule.elements(goals, &|_| false), if is_all { "" } else { "}" });
        if is_all {
            append!(self.text, "batch = {own};");
        } else if around.has_barriers {
            let turn = if around.is_reverse { "(batches - 1 - turn)" } else { "turn" };
            append!(self.text, "for (ix turn = 0; turn < batches; turn++) {{");
            append!(self.text, "batch = from + {turn} * {loads} * lanes + {own};");
        } else {
            append!(self.text, "{}", self.each_batch("from", end));
        }
        for &at in &elements {
            if let Action::Input(k) = self.schedule.formula.instructions[at].action
                && (!is_all || self.held.insert(k))
            {
                let (runs, run) = (self.each_run("stop"), self.transfer(k, &format!("read{k}[u]"), false));
                append!(self.text, "Run{k} read{k}[{loads}];\n{runs} {run} }} }}");
            }
            let scan = &self.schedule.formula.instructions[at];
            if scan.scans() && !is_all {
                let (name, count, kept) = (code(scan.dtype), loads * width, self.kept(at));
                append!(self.text, "{name} scan{at}[{count}];\nTIMES(i, {count}) scan{at}[i] = {kept};");
            }
        }
        let (Around { before_batch, before_run, each, after_run, after_batch, .. }, runs) =
            (around, self.each_run(end));
        append!(self.text, "{before_batch}{runs}\n{before_run}{} {{\nix j = start + e;", self.each_element());
        elements.into_iter().for_each(|at| self.value_in(at, true));
        append!(self.text, "{each}}}\n{after_run}}}\n}}\n{after_batch}{close}");
    }

    pub fn report(&mut self, is_bad: &str, position: usize, bits: &str) {
        if self.form.checks {
            append!(
                self.text,
                "if (active && {is_bad} && CLAIMS(report, site)) report[1] = {position}, report[2] = {bits};"
            );
        }
    }

    pub fn value(&mut self, at: usize) {
        self.value_in(at, false);
    }

    /// Declares a value. An element is that of column `j`, which may be `in_batch`.
    fn value_in(&mut self, at: usize, in_batch: bool) {
        let Instruction { action, dtype, .. } = self.schedule.formula.instructions[at];
        let (dtype, mut refusal) = (code(dtype), None);
        let value = match action {
            Action::Input(k) => {
                let (from, class) = self.form.inputs[k];
                let widen =
                    if is_half(from) { format!("load_{}", code(from)) } else { format!("cast_{}_{dtype}", code(from)) };
                match class {
                    Class::Uniform => format!("of_words_{dtype}(low{k}, high{k})"),
                    Class::Element if in_batch => format!("{widen}(read{k}[u].lanes[e])"),
                    _ => {
                        let (own, column) = (format!("element{at}"), if class == Class::PerRow { "0" } else { "j" });
                        append!(self.text, "{} {own};\n{}", code(from), self.read(k, &own, column, false));
                        format!("{widen}({own})")
                    }
                }
            }
            Action::Scan(_) => format!("scan{at}[u * {} + e]", self.form.batch.width),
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
}
