//! How a kernel reaches the elements of each operand, and how many it takes at once.

use super::super::Feed;
use super::super::text::code;
use super::writer::{Role, Writer};
use super::{Rows, Target};
use crate::backend::Array;
use crate::backend::routine::schedule::Class;

#[derive(Clone, Copy)]
pub enum Access {
    Memory,
    /// It is at `index` in groups of `count` neighbours. The others are the operands beside it, and all move together.
    Grouped {
        count: usize,
        index: usize,
    },
    /// It is computed by the library's `draw_{variant}`. If it `is_run`, each run starts at a multiple of its width.
    Drawn {
        variant: &'static str,
        per_block: usize,
        is_run: bool,
    },
}

impl Access {
    /// With the operand's dtype, this tells it from any other.
    pub fn fact(self) -> usize {
        match self {
            Access::Memory => 0,
            Access::Grouped { count, index } => 1 | count << 8 | index << 16,
            Access::Drawn { variant, is_run, .. } => {
                2 | usize::from(variant.as_bytes()[0]) << 8 | usize::from(is_run) << 16
            }
        }
    }
}

impl Rows<'_> {
    /// The array of an operand that is read or written along its row.
    fn row(&self, k: usize) -> Option<&Array> {
        let Some(j) = k.checked_sub(self.inputs.len()) else {
            return self.inputs[k].array().filter(|_| self.class(k) == Class::Element);
        };
        match self.results.get(j)? {
            Target::Array(array) if self.role(j) == Role::Row => Some(array),
            _ => None,
        }
    }

    /// Whether each row of an operand starts at a multiple of `width`.
    fn is_aligned(&self, k: usize, offset: usize, width: usize) -> bool {
        (1..self.space.sizes.len()).map(|axis| self.space.stride(axis, k)).chain([offset]).all(|at| at % width == 0)
    }

    /// How the row of an array is moved in runs of `width`, if it can be.
    fn in_runs(&self, k: usize, width: usize) -> Option<Access> {
        let (array, space) = (self.row(k)?, &self.space);
        let (count, offset) = (space.stride(0, k), array.layout().offset());
        if count == 1 {
            return self.is_aligned(k, offset, width).then_some(Access::Memory);
        }
        let index = matches!(count, 2 | 4).then(|| offset % count)?;
        let first = k.checked_sub(index)?;
        let is_member = |i: usize| {
            self.row(first + i).is_some_and(|other| {
                (other.buffer_id(), other.layout().offset() + index) == (array.buffer_id(), offset + i)
                    && (first + i < self.inputs.len()) == (k < self.inputs.len())
                    && space.strides_of(first + i) == space.strides_of(k)
            })
        };
        ((0..count).all(is_member) && self.is_aligned(k, offset - index, count * width))
            .then_some(Access::Grouped { count, index })
    }

    /// The elements that one load of each row can take.
    pub(super) fn width(&self) -> usize {
        let space = &self.space;
        let mut rows = (0..space.operands()).filter_map(|k| Some((k, self.row(k)?)));
        let width = (16 / rows.clone().map(|(_, array)| array.kind().size).max().unwrap_or(1)).clamp(2, 8);
        // A product pads its rows. Without that, a row of an odd length is read alone as it is among others.
        let is_padded = rows.clone().any(|(k, _)| space.stride(1, k) > space.len());
        let fits =
            space.len().is_multiple_of(width) || is_padded && self.summed_axes == 0 && self.last_len == space.len();
        if fits && rows.all(|(k, _)| self.in_runs(k, width).is_some()) { width } else { 1 }
    }

    pub(super) fn access(&self, k: usize, width: usize) -> Access {
        if let Some(Feed::Draw(drawn)) = self.inputs.get(k) {
            let is_run = self.space.stride(0, k) == 1 && self.is_aligned(k, 0, width);
            return Access::Drawn { variant: drawn.draw.spelling().0, per_block: drawn.draw.per_block(), is_run };
        }
        self.in_runs(k, width).filter(|_| width > 1).unwrap_or(Access::Memory)
    }
}

impl Writer<'_> {
    /// The run of an operand at column `start`, after `more` is added to its position.
    pub fn run_at(&self, k: usize, more: &str) -> String {
        let stride = if self.form.batch.width > 1 { String::new() } else { format!(" * w{k}_0") };
        format!("*(GLOBAL Run{k}*)(p{k} + (at{k}{more} + start{stride}))")
    }

    /// Reads the run of an operand at column `start` into a variable, or `writes` it from there.
    pub fn transfer(&self, k: usize, variable: &str, writes: bool) -> String {
        let assign = |own: &str, far: &str| if writes { format!("{far} = {own};") } else { format!("{own} = {far};") };
        let (width, lane) = (self.form.batch.width, format!("{variable}.lanes[e]"));
        let whole = match self.form.accesses[k] {
            Access::Memory => assign(variable, &self.run_at(k, "")),
            Access::Drawn { .. } => return format!("TIMES(e, {width}) {}", self.read(k, &lane, "(start + e)", true)),
            Access::Grouped { count, index } => {
                let first = k - index;
                let far = format!("*(GLOBAL Groups{first}*)(p{first} + (at{first} + start * {count}))");
                let member = |i: usize| format!("groups.lanes[e * {count} + {i}]");
                let gather = (0..count).map(|i| format!("{} = run{}.lanes[e];", member(i), first + i));
                match writes {
                    false => {
                        format!("{{ Groups{first} groups = {far};\nTIMES(e, {width}) {lane} = {}; }}", member(index))
                    }
                    true if index + 1 < count => "{}".into(),
                    true => format!(
                        "{{ Groups{first} groups;\nTIMES(e, {width}) {{ {} }}\n{far} = groups; }}",
                        String::from_iter(gather)
                    ),
                }
            }
        };
        if !self.form.batch.is_ragged {
            return whole;
        }
        let one = assign(&lane, &format!("p{k}[at{k} + (start + e) * w{k}_0]"));
        format!("if (start + {width} <= n) {whole}\nelse {{ {} {one} }}", self.each_element())
    }

    /// Reads one element of an input into a variable. It may be number `e` `in_run`.
    pub fn read(&self, k: usize, variable: &str, column: &str, in_run: bool) -> String {
        let place = format!("(at{k} + {column} * w{k}_0)");
        let Access::Drawn { variant, per_block, is_run } = self.form.accesses[k] else {
            return format!("{variable} = p{k}[{place}];");
        };
        let is_run = is_run && in_run;
        let is_new = if is_run { format!("e % {per_block} == 0") } else { "1".into() };
        let lane = if is_run && self.form.batch.width >= per_block { "e" } else { &place };
        format!(
            "{{\nif ({is_new}) philox(words, key{k}, stream{k}, position{k} + {place} / {per_block});
{variable} = draw_{variant}_{}(words, (u32)({lane} % {per_block}), setting{k}, 0);\n}}",
            code(self.form.inputs[k].0)
        )
    }
}
