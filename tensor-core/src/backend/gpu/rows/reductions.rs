//! Writes the passes that reduce a row.
//!
//! A thread reduces each batch to a `part`, and merges its parts in order. Then the row's threads join their results.
//! Where rows are cut, one launch stores the parts, and the later ones merge those.

use super::super::formula::{append, constant};
use super::super::text::code;
use super::passes::{Online, Passes};
use super::plan::Cut;
use super::writer::{Around, Writer};
use crate::backend::check::OF_DIVISOR;
use crate::dtype::{DType, Scalar};
use crate::formula::{Across, Action, Instruction, ScalarOp};
use std::fmt::Write;

/// The reductions that share their barriers.
const TOGETHER: usize = 2;

/// A reduction that is being written.
struct Fold {
    at: usize,
    /// The instruction whose elements it reduces.
    row: usize,
    dtype: DType,
    /// The C names of its dtype and of the function that joins two results, and the value that changes no result.
    name: &'static str,
    join: String,
    start: String,
    /// Whether it is a sum that rounds.
    rounds: bool,
    /// Whether it is a maximum that takes the sum of the `powers` along.
    has_powers: bool,
}

impl Fold {
    /// What a maximum's powers are taken about. It is finite, so that infinite elements make no NaN.
    fn base(&self, of: &str) -> String {
        let (name, most) = (self.name, if self.dtype == DType::Float64 { f64::MAX } else { f32::MAX.into() });
        let [least, most] = [-most, most].map(|bound| constant(Scalar::Float(bound), self.dtype));
        format!("minimum_{name}(maximum_{name}({of}, {least}), {most})")
    }

    /// Kahan's addition. What is lost means nothing once the total is not finite.
    fn compensated(&self, total: &str, term: &str) -> String {
        let (name, lost, zero) = (self.name, format!("lost{}", self.at), constant(Scalar::Integer(0), self.dtype));
        format!(
            "{{\n{name} term = sub_{name}({term}, {lost}), next = add_{name}({total}, term);
{lost} = sub_{name}(sub_{name}(next, {total}), term);\n{total} = next;
if (is_nan_{name}(sub_{name}({lost}, {lost}))) {lost} = {zero};\n}}\n"
        )
    }

    /// Merges a part into the thread's result.
    fn merge(&self) -> String {
        let Fold { at, name, join, .. } = self;
        let (total, part) = (format!("v{at}"), format!("part{at}"));
        match (self.rounds, self.has_powers) {
            (true, _) => self.compensated(&total, &part),
            (_, false) => format!("{total} = {join}({total}, {part});\n"),
            (_, true) => format!(
                "{{\n{name} old = {base};\n{total} = {join}({total}, {part});\n{name} base = {base};
{name} shrink = exp_{name}(old - base);\npowers{at} *= shrink, lost{at} *= shrink;\n{}}}\n",
                self.compensated(
                    &format!("powers{at}"),
                    &format!("part_powers{at} * exp_{name}({} - base)", self.base(&part))
                ),
                base = self.base(&total),
            ),
        }
    }

    /// The variables of a part, each with that of the thread's result, and the array that stores it between launches.
    fn variables(&self, passes: &Passes) -> impl Iterator<Item = [String; 3]> {
        let (at, name, first) = (self.at, self.name, passes.bytes_before(self.at));
        let both = [("part", "v", first), ("part_powers", "powers", first + self.dtype.size())];
        both.into_iter().take(1 + usize::from(self.has_powers)).map(move |(part, total, bytes)| {
            [format!("{part}{at}"), format!("{total}{at}"), format!("((GLOBAL {name}*)(scratch + {bytes} * entries))")]
        })
    }
}

impl Writer<'_> {
    pub fn pass(&mut self, index: usize) {
        let (passes, is_all) = (self.passes, self.form.batch.is_all);
        let pass = &passes.schedule.passes[index];
        let is_stage = self.form.stage == Some(index);
        if !pass.scans.is_empty() {
            return self.scan(&pass.scans, is_stage);
        }
        pass.values.iter().for_each(|&at| self.value(at));
        let (mut folds, mut corrected) = (Vec::new(), Vec::new());
        for &at in &pass.reductions {
            let Some(fold) = self.fold(at) else {
                self.pick(at);
                continue;
            };
            let name = fold.name;
            match passes.online.iter().find(|online| online.sum == at && !is_all) {
                Some(Online { peak, shift, .. }) => {
                    append!(self.text, "{name} v{at} = powers{peak} * exp_{name}(top{peak} - v{shift});");
                    corrected.push(fold);
                }
                None => {
                    append!(self.text, "{name} v{at} = {};", fold.start);
                    folds.push(fold);
                }
            }
        }
        let holds = pass.guard.map_or("1".into(), |(at, wanted)| format!("v{at} == {}", u8::from(wanted)));
        if !folds.is_empty() {
            self.reduce(&folds, &holds, is_stage);
        }
        if is_stage && self.form.cut == Cut::Batches {
            return;
        }
        for Fold { at, name, .. } in folds.iter().filter(|fold| fold.has_powers) {
            append!(self.text, "{name} top{at} = v{at};");
        }
        let joined = folds.iter().chain(&corrected).map(|fold| (format!("v{}", fold.at), fold.name, fold.join.clone()));
        self.join(&Vec::from_iter(joined), &holds);
        if is_stage {
            self.store_piece(&folds, &holds);
        }
    }

    fn fold(&self, at: usize) -> Option<Fold> {
        let Instruction { action: Action::Reduce(across), ref args, dtype } = self.schedule.formula.instructions[at]
        else {
            return None;
        };
        let (least, most) = match dtype {
            DType::Bool => (Scalar::Integer(0), Scalar::Integer(1)),
            _ if dtype.is_integer() => {
                (Scalar::Integer(dtype.integer_range().0), Scalar::Integer(dtype.integer_range().1))
            }
            _ => (Scalar::Float(f64::NEG_INFINITY), Scalar::Float(f64::INFINITY)),
        };
        let (join, start) = match across {
            Across::Sum | Across::Mean => (ScalarOp::Add, Scalar::Integer(0)),
            Across::Max | Across::Any | Across::Peak => (ScalarOp::Maximum, least),
            Across::Min | Across::All => (ScalarOp::Minimum, most),
        };
        Some(Fold {
            at,
            row: args[0],
            dtype,
            name: code(dtype),
            join: format!("{}_{}", join.name(), code(dtype)),
            start: constant(start, dtype),
            rounds: join == ScalarOp::Add && dtype.is_differentiable(),
            has_powers: !self.form.batch.is_all && self.passes.has_powers(at),
        })
    }

    /// Each of the row's threads computes the element for itself.
    fn pick(&mut self, at: usize) {
        let Instruction { ref args, dtype, .. } = self.schedule.formula.instructions[at];
        let &[row, index, is_checked] = &args[..] else { unreachable!("the formula is sound") };
        append!(self.text, "{} v{at} = {};", code(dtype), constant(Scalar::Integer(0), dtype));
        self.report(&format!("v{is_checked} && (u64)v{index} >= len"), OF_DIVISOR + 1, &format!("(u64)v{index}"));
        append!(self.text, "if ((u64)v{index} < n) {{\nix j = (ix)v{index};");
        self.schedule.elements(&[row], &|_| false).into_iter().for_each(|at| self.value(at));
        append!(self.text, "v{at} = v{row};\n}}");
    }

    /// Leaves the thread's own result in each of the `folds`, for the rows where the guard `holds`.
    fn reduce(&mut self, folds: &[Fold], holds: &str, is_stage: bool) {
        let (batch, cut, mut around) = (self.form.batch, self.form.cut, Around::default());
        let (rows, end) = (Vec::from_iter(folds.iter().map(|fold| fold.row)), format!("({holds} ? stop : 0)"));
        if batch.is_all {
            folds.iter().for_each(|Fold { at, row, join, .. }| append!(around.each, "v{at} = {join}(v{at}, v{row});"));
            return self.along(&rows, &end, &around);
        }
        let (mut loads, mut stores, merges) =
            (String::new(), String::new(), String::from_iter(folds.iter().map(Fold::merge)));
        let place = match cut {
            Cut::Pieces => "row * stored + batch".into(),
            _ => format!("row * stored + (batch - lane) / {} + lane", batch.loads),
        };
        for fold @ Fold { at, row, name, join, start, .. } in folds {
            let zero = constant(Scalar::Integer(0), fold.dtype);
            append!(self.text, "{name} lost{at} = {zero}, powers{at} = {zero};");
            append!(around.before_batch, "{name} part{at} = {start};");
            append!(around.each, "part{at} = {join}(part{at}, v{row});");
            if fold.has_powers {
                let (held, base) = (format!("held{at}[u * {} + e]", batch.width), fold.base(&format!("part{at}")));
                append!(around.before_batch, "{name} held{at}[{}];", batch.loads * batch.width);
                append!(around.each, "{held} = v{row};");
                append!(
                    around.after_batch,
                    "{name} part_powers{at} = {zero}, base{at} = {base};\n{}",
                    self.each_run(&end)
                );
                append!(
                    around.after_batch,
                    "{} part_powers{at} += exp_{name}({held} - base{at});\n}}\n}}",
                    self.each_element()
                );
            }
            for [part, _, array] in fold.variables(self.passes) {
                append!(loads, "{name} {part} = {array}[{place}];");
                append!(stores, "{array}[{place}] = {part};");
            }
        }
        if cut == Cut::No || is_stage {
            around.after_batch += if cut == Cut::Batches { &stores } else { &merges };
            return self.along(&rows, &end, &around);
        }
        let open = match cut {
            Cut::Pieces => format!("for (batch = lane; batch < (active && {holds} ? stored : 0); batch += lanes) {{"),
            _ => self.each_batch("0", &format!("({holds} ? n : 0)")),
        };
        append!(self.text, "_Pragma(\"unroll 4\")\n{open}\n{loads}{merges}}}");
    }

    /// Stores the joined results of the group's piece of the row.
    fn store_piece(&mut self, folds: &[Fold], holds: &str) {
        let mut powers = Vec::new();
        for fold @ Fold { at, name, .. } in folds.iter().filter(|fold| fold.has_powers) {
            let [own, all] = ["top", "v"].map(|maximum| fold.base(&format!("{maximum}{at}")));
            append!(self.text, "powers{at} *= exp_{name}({own} - {all});");
            powers.push((format!("powers{at}"), *name, format!("add_{name}")));
        }
        self.join(&powers, holds);
        for [_, total, array] in folds.iter().flat_map(|fold| fold.variables(self.passes)) {
            append!(self.text, "if (active && lane == 0) {array}[row * stored + piece] = {total};");
        }
    }

    /// Gives all of a row's threads the joined value of each variable, which comes with the C names of its dtype and of
    /// its function. They meet in two steps, since PoCL takes minutes to compile many barriers in loops.
    fn join(&mut self, variables: &[(String, &str, String)], holds: &str) {
        for together in variables.chunks(TOGETHER) {
            let [mut give, mut gather, mut pass_on, mut take, mut finish] = [const { String::new() }; 5];
            for (slot, (value, name, join)) in together.iter().enumerate() {
                let (all, some) = (format!("all{slot}_{name}"), format!("some{slot}_{name}"));
                self.shared.insert(format!("{name} {all}[256], {some}[256]"));
                append!(give, "{all}[THREAD] = {value};");
                append!(gather, "{value} = {join}({value}, {all}[THREAD + k * (u32)apart]);");
                append!(pass_on, "{some}[THREAD] = {value};");
                append!(take, "{value} = {some}[leader];");
                append!(finish, "{value} = {join}({value}, {some}[leader + k * (u32)apart]);");
            }
            append!(self.text, "{give}SYNC();\nif (lane < few && {holds}) {{");
            append!(self.text, "for (u32 k = few; k < lanes; k += few) {{\n{gather}}}\n{pass_on}}}\nSYNC();");
            append!(self.text, "if ({holds}) {{\n{take}for (u32 k = 1; k < few; k++) {{\n{finish}}}\n}}");
        }
    }
}
