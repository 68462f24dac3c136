//! Splices attention's documents and formula into a CUDA kernel. It is C++, and defines these:
//!
//! | Name | Is |
//! |---|---|
//! | `DOCUMENTS`, `FORMULA` | 1 if there are any, else 0 |
//! | `Terms` | The kernel's argument that has their tensors, if there are any |
//! | `query_document`, `key_document` | Of `(terms, batch, head, q, k)`: the two ids |
//! | `new_score`, `new_score_slope` | Of `(terms, batch, head, q, k, s)`: what a scaled product becomes, and its derivative |

use super::call::Call;
use super::formula::{append, expression};
use super::text::code;
use crate::backend::layers::Job;
use crate::backend::{Array, Routine};
use crate::dtype::{Bits, DType};
use crate::error::Result;
use crate::formula::{Action, Instruction, ScalarOp};
use crate::ir::ScoreFormula;
use crate::layout::Dims;
use std::fmt::Write;

/// Each has four bits of a [`Splice`].
const MOST_TERMS: usize = 32;

/// The documents' ids and then the formula's operands. Each is a number on the CPU, or as [`in_batches`] gives it.
#[derive(Clone, Default)]
pub struct Terms {
    pub documents: bool,
    pub formula: Option<ScoreFormula>,
    pub arrays: Vec<Array>,
}

/// All that decides the text.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Splice {
    pub documents: bool,
    pub formula: Option<ScoreFormula>,
    /// For each term, whether it [varies](Self::varies) by batch, by query and by key, and whether it is a number.
    axes: u128,
}

/// Whether the kernels can take the job's terms. They have no way to report a zero divisor, and no gradient for an operand.
pub fn are_supported(job: &Job) -> bool {
    let settings = job.attention().0;
    settings.formula.is_none_or(|formula| !formula.routine().may_fail)
        && settings.operands().end - 3 <= MOST_TERMS
        && !job.wanted[settings.operands()].contains(&true)
}

/// What broadcasts to the scores, as `[outer batches, inner batches, heads, queries, keys]`, with all the inner batches.
/// Two axes of batches serve for a term that repeats along some of them, as a window's mask does along the images.
pub fn in_batches(term: &Array, batch: &[usize]) -> Result<Array> {
    let own = [2, 1, 0].map(|back| term.shape().iter().nth_back(back).copied().unwrap_or(1));
    let whole = term.broadcast_to(&[batch, &own].concat())?;
    let split = |at: usize| [&[&batch[..at], &batch[at..]].map(|sizes| sizes.iter().product())[..], &own].concat();
    for at in 0..batch.len() {
        if let Some(layout) = whole.layout().reshape(&split(at))? {
            return Ok(whole.view(layout));
        }
    }
    whole.reshape(&split(0))
}

impl Terms {
    /// `batch` is the leading axes of the scores that are not the heads.
    pub fn of(job: &Job, batch: &[usize]) -> Result<Terms> {
        let settings = job.attention().0;
        let arrays = job.inputs[3..settings.operands().end].iter().map(|term| match term.gpu() {
            Some(_) => in_batches(&term.unbroadcast()?, batch),
            None => term.cast(term.dtype().compute()),
        });
        Ok(Terms { documents: settings.documents, formula: settings.formula, arrays: arrays.collect::<Result<_>>()? })
    }

    pub fn splice(&self) -> Splice {
        let axes = self.arrays.iter().rfold(0, |all, term| {
            let varies = |back: usize| u128::from(term.layout().stride_from_end(back) != 0);
            all << 4 | if term.gpu().is_none() { 8 } else { varies(4) | varies(3) | varies(1) << 1 | varies(0) << 2 }
        });
        Splice { documents: self.documents, formula: self.formula, axes }
    }

    /// Adds the fields of `Terms` to a struct.
    pub fn pass<'a>(&'a self, call: &mut Call<'a>) {
        for term in &self.arrays {
            match term.bytes() {
                Some(number) => call.words([0]).words(Bits::from_bytes(number).words()).words([0; 4]),
                None => (call.pointer(Some(term)).at_start(term))
                    .words([4, 3, 2, 1, 0].map(|back| term.layout().stride_from_end(back) as u64))
                    .words([term.shape()[1] as u64]),
            };
        }
        // C has no array of no elements.
        if self.arrays.is_empty() && self.formula.is_some() {
            call.words([0; 7]);
        }
    }
}

impl Splice {
    pub fn dtypes(self) -> impl Iterator<Item = DType> {
        let operands = self.formula.iter().flat_map(|formula| &formula.map.inputs[1..]).copied();
        Vec::from_iter([DType::Int64; 2].into_iter().filter(|_| self.documents).chain(operands)).into_iter()
    }

    /// Whether a term varies by batch, by query and by key, or `None` if it is a number.
    pub fn varies(self, term: usize) -> Option<[bool; 3]> {
        let bit = |at: usize| self.axes >> (4 * term + at) & 1 == 1;
        (!bit(3)).then(|| [0, 1, 2].map(bit))
    }

    pub fn words(self) -> [u64; 4] {
        let address = self.formula.map_or(0, |formula| std::ptr::from_ref(formula.map).addr());
        [self.documents.into(), address as u64, self.axes as u64, (self.axes >> 64) as u64]
    }

    /// It must follow `ptx/warp.c`.
    pub fn text(self) -> String {
        let (dtypes, [documents, formula]) = (Vec::from_iter(self.dtypes()), [self.documents, self.formula.is_some()]);
        let mut text = format!("#define DOCUMENTS {}\n#define FORMULA {}\n", u8::from(documents), u8::from(formula));
        if dtypes.is_empty() && !formula {
            return text;
        }
        text += "struct Term { const void* start; i64 outer, inner, head, row, column, period; };\n";
        append!(text, "#define TERMS {0}\nstruct Terms {{ Term at[{0}]; }};", dtypes.len().max(1));
        let head = |result: &str, name: &str, more: &str| {
            format!("template <class I> FN {result} {name}(const Terms& terms, I batch, I head, I q, I k{more}) {{\n")
        };
        if documents {
            for (term, name) in ["query_document", "key_document"].into_iter().enumerate() {
                append!(text, "{}return {};\n}}", head("i64", name, ""), self.element(term, DType::Int64));
            }
        }
        if let Some(formula) = self.formula {
            for (name, routine) in
                [("new_score", formula.of_products(false)), ("new_score_slope", formula.of_products(true))]
            {
                let (values, results) = (self.values(routine, &dtypes), &routine.map.formula.results);
                let result = match results[..] {
                    [_] if name != "new_score" => "1".into(),
                    _ => format!("v{}", results[0].expect("a routine has all its results")),
                };
                append!(text, "{}{values}return {result};\n}}", head("f32", name, ", f32 s"));
            }
        }
        text
    }

    /// A term's element for the pair, in its compute dtype.
    fn element(self, term: usize, dtype: DType) -> String {
        let (x, stored, computed) = (format!("terms.at[{term}]"), code(dtype), code(dtype.compute()));
        let Some(varies) = self.varies(term) else { return format!("of_words_{computed}({x}.outer, {x}.inner)") };
        let steps = [
            format!(" + batch / (I){x}.period * {x}.outer + batch % (I){x}.period * {x}.inner"),
            format!(" + q * {x}.row"),
            format!(" + k * {x}.column"),
        ];
        let place = String::from_iter(steps.into_iter().zip(varies).filter(|step| step.1).map(|step| step.0));
        format!("cast_{stored}_{computed}(((const {stored}*){x}.start)[head * {x}.head{place}])")
    }

    /// The statements that compute a routine's values, `v0` and so on, for a scale of 1.
    fn values(self, routine: &Routine, dtypes: &[DType]) -> String {
        let (formula, skipped) = (&routine.map.formula, if self.documents { 2 } else { 0 });
        let (mut text, mut is_of_score) = (String::new(), Dims::new());
        for (i, Instruction { action, args, dtype }) in formula.instructions.iter().enumerate() {
            let value = match *action {
                Action::Input(0) => "s".into(),
                Action::Input(input) => match dtypes.get(skipped + input - 1) {
                    Some(&dtype) => self.element(skipped + input - 1, dtype),
                    None => "1".into(),
                },
                // A score is not exact anyway, and all pairs share the reciprocal of a number.
                Action::Call(ScalarOp::Div) if *dtype == DType::Float32 && is_of_score.contains(&args[0]) => {
                    format!("v{} * fast_reciprocal(v{})", args[0], args[1])
                }
                _ => expression(formula, i).0,
            };
            if matches!(action, Action::Input(0)) || args.iter().any(|arg| is_of_score.contains(arg)) {
                is_of_score.push(i);
            }
            append!(text, "{} v{i} = {value};", code(*dtype));
        }
        text
    }
}
