//! Writes the passes that scan a row.
//!
//! A thread's batch is a stretch of neighbours. It joins them to one item, learns from the row's other threads what comes
//! before it, and goes through them again. The running totals stay in its registers, or if a row has several batches, in
//! memory that is the thread's alone. Where rows are cut, one launch stores each piece's item, and the later ones go on
//! from those.

use super::super::formula::{append, constant};
use super::super::text::{code, widest};
use super::plan::Cut;
use super::writer::{Around, Writer};
use crate::dtype::{DType, Scalar};
use crate::formula::{Across, Action, Instruction, Recorded, Running, ScalarOp, Scan, Tape};
use std::fmt::Write;

/// No item is larger.
pub const ITEM_BYTES: usize = 48;
/// The threads whose items one of them joins.
const SEGMENT: usize = 16;

/// The formula with a reduction for each pick of a scan's element, which only one of the row's threads has.
pub fn without_picks_of_scans(formula: &Recorded, inputs: &[(DType, bool)]) -> Recorded {
    let (tape, all) = (Tape::new(inputs, false), &formula.instructions);
    let write = |&Instruction { action, args: ref own, dtype }: &Instruction, args: &[usize]| {
        let (Action::Pick, &[row, index, is_checked]) = (action, args) else { return None };
        let needed = formula.ancestors(&own[..1], &|at| all[at].reduces());
        (0..all.len()).find(|&at| needed[at] && all[at].scans())?;
        let positions = tape.push(Action::Positions, &[], DType::Int64);
        let place = tape.push(Action::Pick, &[positions, index, is_checked], DType::Int64);
        // A sum would lose the sign of a zero.
        let (across, neutral) = match dtype {
            DType::Bool => (Across::Any, Scalar::Integer(0)),
            _ if dtype.is_float() => (Across::Max, Scalar::Float(f64::NEG_INFINITY)),
            _ if dtype.is_integer() => (Across::Max, Scalar::Integer(dtype.integer_range().0)),
            _ => (Across::Sum, Scalar::Integer(0)),
        };
        let is_picked = tape.compare(ScalarOp::Eq, positions, place);
        let alone = tape.call(ScalarOp::IfElse, &[is_picked, row, tape.number(neutral, dtype)]);
        Some(tape.push(Action::Reduce(across), &[alone], dtype))
    };
    tape.inline(formula, &Vec::from_iter(0..inputs.len()), &write).into_iter().for_each(|at| tape.add_result(at));
    tape.finish()
}

/// What a stretch of elements does to a running total: it multiplies that by `link * 2^power`, and adds `value`. The
/// power is apart because a stretch's factors may leave the range where no running total does.
struct Item {
    running: Running,
    dtype: DType,
    name: String,
}

impl Item {
    /// Sums and products have as many digits as the tensors' own scans.
    fn new(running: Running, dtype: DType, has_f64: bool) -> Item {
        let dtype = if running == Running::Recurrence { dtype } else { widest(dtype, has_f64) };
        Item { running, dtype, name: format!("{running:?}_{}", code(dtype)) }
    }

    /// The type, the function that makes one of an element, and the function that joins two.
    fn declarations(&self) -> String {
        let (Item { running, name, .. }, t) = (self, code(self.dtype));
        let (mut fields, mut make, mut join) = (String::new(), String::new(), String::new());
        if *running != Running::Product {
            append!(fields, "{t} value;");
            append!(make, "item.value = value;");
            if *running == Running::Recurrence {
                append!(join, "early.value = times_power_{t}(mul_{t}(early.value, late.link), late.power);");
            }
            append!(join, "early.value = add_{t}(early.value, late.value);");
        }
        if *running != Running::Sum {
            append!(fields, "{t} link;\ni32 power;");
            append!(make, "item.link = link, item.power = 0;");
            append!(join, "early.power += late.power;");
            append!(join, "early.link = without_power_{t}(mul_{t}(early.link, late.link), &early.power);");
        }
        format!(
            "typedef struct {{\n{fields}}} {name};
FN {name} of_{name}({t} value, {t} link) {{\n{name} item;\n{make}return item;\n}}
FN {name} then_{name}({name} early, {name} late) {{\n{join}return early;\n}}\n"
        )
    }

    /// The running total that an item has reached from the row's start.
    fn total(&self, item: &str) -> String {
        match self.running {
            Running::Product => format!("times_power_{}({item}.link, {item}.power)", code(self.dtype)),
            _ => format!("{item}.value"),
        }
    }
}

impl Writer<'_> {
    /// A pass over scans of one direction. A `stage` only stores the items of the group's piece.
    pub fn scan(&mut self, scans: &[usize], is_stage: bool) {
        let (form, all, mut around) = (self.form, &self.schedule.formula.instructions, Around::default());
        let (width, count) = (form.batch.width, form.batch.width * form.batch.loads);
        let (mut goals, mut stores) = (Vec::new(), String::new());
        for &at in scans {
            let Instruction { action: Action::Scan(scan), ref args, dtype } = all[at] else { unreachable!("it scans") };
            let (Scan { running, reverse, .. }, t) = (scan, code(dtype));
            let item = Item::new(running, dtype, form.has_f64);
            let (name, [zero, one]) = (&item.name, [0, 1].map(|n| constant(Scalar::Integer(n), dtype)));
            self.types.insert(item.declarations());
            self.shared.insert(format!("{name} all_{name}[256]"));
            let [wide_zero, wide_one] = [0, 1].map(|n| constant(Scalar::Integer(n), item.dtype));
            append!(self.text, "{name} none{at} = of_{name}({wide_zero}, {wide_one}), carry{at} = none{at};");

            let stored = format!("((GLOBAL {name}*)(scratch + {} * entries))", self.passes.bytes_before(at));
            append!(stores, "if (active && lane == 0) {stored}[row * stored + piece] = carry{at};");
            if form.cut != Cut::No && !is_stage {
                let (before, place) = if reverse { ("stored - 1 - piece", "stored - 1 - k") } else { ("piece", "k") };
                append!(self.text, "_Pragma(\"unroll 4\")\nfor (ix k = 0; k < {before}; k++)");
                append!(self.text, "carry{at} = then_{name}(carry{at}, {stored}[row * stored + {place}]);");
            }

            // A place past the row's end changes no total.
            append!(around.before_batch, "{t} scan{at}[{count}], link{at}[{count}];");
            append!(around.before_batch, "TIMES(i, {count}) scan{at}[i] = {zero}, link{at}[i] = {one};");
            let (own, x) = (format!("{at}[u * {width} + e]"), args[0]);
            append!(around.each, "{}{own} = v{x};", if running == Running::Product { "link" } else { "scan" });
            if let Some(factor) = args.get(1) {
                append!(around.each, "link{own} = j == {} ? {zero} : v{factor};", if reverse { "n - 1" } else { "0" });
            }
            around.after_batch += &self.scanned_batch(at, scan, &item, is_stage);
            around.is_reverse = reverse;
            goals.extend(args);
        }
        around.has_barriers = true;
        self.along(&goals, "stop", &around);
        if is_stage {
            self.text += &stores;
        }
    }

    /// Turns the batch's elements into their running totals, and moves the carry past the batches of the row's threads.
    fn scanned_batch(&self, at: usize, scan: Scan, item: &Item, is_stage: bool) -> String {
        let (batch, name) = (self.form.batch, &item.name);
        let (count, own, wide) =
            (batch.width * batch.loads, code(self.schedule.formula.instructions[at].dtype), code(item.dtype));
        let (rank, i) =
            if scan.reverse { ("(u32)lanes - 1 - lane", format!("{} - i", count - 1)) } else { ("lane", "i".into()) };
        let element = format!("of_{name}(cast_{own}_{wide}(scan{at}[{i}]), cast_{own}_{wide}(link{at}[{i}]))");
        // The last thread of a segment puts the segment's item in the place of its own, which no other needs.
        let mut text = format!(
            "{{
u32 rank = {rank}, base = own * (u32)lanes, segment = LEAST((u32)lanes, {SEGMENT}u);
{name} total = none{at};
TIMES(i, {count}) total = then_{name}(total, {element});
SYNC();
all_{name}[base + rank] = total;
SYNC();
if (rank % segment == segment - 1) {{
total = none{at};
for (u32 k = rank + 1 - segment; k <= rank; k++) total = then_{name}(total, all_{name}[base + k]);
all_{name}[base + rank] = total;
}}
SYNC();
total = carry{at};
for (u32 k = segment - 1; k < {}; k += segment) {{
carry{at} = then_{name}(carry{at}, all_{name}[base + k]);
if (k < rank) total = carry{at};
}}\n",
            if batch.is_all { "rank" } else { "(u32)lanes" }
        );
        if !is_stage {
            append!(text, "for (u32 k = rank - rank % segment; k < rank; k++)");
            append!(text, "total = then_{name}(total, all_{name}[base + k]);");
            append!(text, "TIMES(i, {count}) {{\n{name} next = then_{name}(total, {element});");
            let reached = item.total(if scan.exclusive { "total" } else { "next" });
            append!(text, "scan{at}[{i}] = cast_{wide}_{own}({reached});\ntotal = next;\n}}");
            if !batch.is_all {
                append!(text, "TIMES(i, {count}) {} = scan{at}[i];", self.kept(at));
            }
        }
        text + "}\n"
    }

    /// Where a row of several batches keeps total `i` of the thread's batch.
    pub fn kept(&self, at: usize) -> String {
        let (batch, name) = (self.form.batch, code(self.schedule.formula.instructions[at].dtype));
        let (each, loads) = (batch.width * batch.loads * 256, batch.loads);
        let array = format!("(GLOBAL {name}*)(kept + GROUPS * batches * {each} * {})", self.passes.kept_bytes(at));
        format!("({array})[(GROUP * batches + (batch - from) / ({loads} * lanes)) * {each} + i * 256 + THREAD]")
    }
}
