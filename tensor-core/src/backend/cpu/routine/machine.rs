//! Runs a chain of float arithmetic, comparisons and selections with its running value in registers.
//!
//! The value is a chunk of four lines, each of a few vectors, so that finding the next instruction takes less time than
//! the work does. The lines follow each other along a row, or else are the same columns of four rows, which wastes
//! less of a chunk on a row of middling length.

use super::registers::{OnRegisters, Register, compiled};
use super::tile_loops::Place;
use crate::backend::cpu::memory::prefetch;
use crate::backend::cpu::simd::Access;
use crate::dtype::level::Level;
use half::{bf16, f16};
use std::mem::transmute_copy;

pub const LINES: usize = 4;
/// The most elements in a line, and in a narrow chunk. A shorter run needs operands that are this long all the same.
pub const LANES: usize = 64;
/// The most bytes in a chunk.
pub const CHUNK: usize = LINES * LANES * 4;

macro_rules! ops {
    ($($op:ident $number:ident),*) => {
        /// What is done with the running value. The second of each pair takes one number for each row as its operand.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Op {
            $($op, $number,)*
            LoadBf16,
            LoadF16,
            Store,
            StoreBf16,
            StoreF16,
            Square,
            Negate,
            Abs,
            Sqrt,
            Round,
            Exp,
            /// Asks for its operand's memory, which a later step needs.
            Prefetch,
        }

        impl Op {
            pub fn with_number(self) -> Op {
                match self {
                    $(Op::$op => Op::$number,)*
                    other => other,
                }
            }
        }
    };
}
ops!(Load LoadNumber, Add AddNumber, Sub SubNumber, SubFrom SubFromNumber, Mul MulNumber, Div DivNumber,
    DivInto DivIntoNumber, Max MaxNumber, Min MinNumber, Then ThenNumber, Else ElseNumber,
    Lt LtNumber, Le LeNumber, Gt GtNumber, Ge GeNumber, Eq EqNumber, Ne NeNumber);

impl Op {
    pub fn on(self, operand: usize) -> Instruction {
        Instruction { op: self, operand, mask: operand }
    }

    /// Whether it writes a mask. It leaves the running value as it is.
    pub fn compares(self) -> bool {
        use Op::*;
        matches!(self.with_number(), LtNumber | LeNumber | GtNumber | GeNumber | EqNumber | NeNumber)
    }

    /// The op that gives the same with its two arguments exchanged.
    pub fn turned(self) -> Option<Op> {
        use Op::*;
        let pairs = [(Add, Add), (Mul, Mul), (Sub, SubFrom), (Div, DivInto), (Then, Else), (Eq, Eq), (Ne, Ne)];
        let all = pairs.into_iter().chain([(Lt, Gt), (Gt, Lt), (Le, Ge), (Ge, Le)]);
        all.into_iter().find(|&(own, _)| own == self).map(|(_, turned)| turned)
    }
}

/// Its operands are indices of views. One that the op does not use is any view.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub op: Op,
    pub operand: usize,
    /// The bools that a comparison writes, or that `Then` and `Else` choose by.
    pub mask: usize,
}

impl Instruction {
    /// The buffers that it reads, and the one that it writes.
    pub fn buffers(&self) -> ([Option<usize>; 2], Option<usize>) {
        use Op::*;
        let (operand, mask) = (Some(self.operand), Some(self.mask));
        match self.op {
            Square | Negate | Abs | Sqrt | Round | Exp => ([None; 2], None),
            Store | StoreBf16 | StoreF16 => ([None; 2], operand),
            Then | ThenNumber | Else | ElseNumber => ([operand, mask], None),
            op => ([operand, None], mask.filter(|_| op.compares())),
        }
    }
}

/// Where a buffer's elements are for the current tile.
#[derive(Clone, Copy)]
pub struct View {
    pub place: Place,
    /// The bytes to the next column.
    pub step: usize,
    /// A spill holds one chunk, so it has no steps but these bytes to its next line. Other buffers have 0.
    pub spilled: usize,
}

#[derive(Clone, Copy)]
pub struct Sweep {
    code: *const [Instruction],
    views: *const View,
    rows: usize,
    columns: usize,
}

/// The machine of one level and dtype.
#[derive(Clone, Copy)]
pub struct Machine(unsafe fn(Sweep));

impl Machine {
    pub fn new(level: Level, is_f64: bool) -> Machine {
        Machine(compiled::<Machine>(level, is_f64))
    }

    /// # Safety
    /// The CPU has the level. Each operand has `rows` of `columns` initialised elements, or of [`LANES`] if that is
    /// more. What is written overlaps no other operand, since the last chunk of a row overlaps the one before it.
    #[inline(always)]
    pub unsafe fn run(self, code: &[Instruction], views: &[View], [rows, columns]: [usize; 2]) {
        // SAFETY: the caller's.
        unsafe { self.0(Sweep { code, views: views.as_ptr(), rows, columns }) }
    }
}

impl OnRegisters for Machine {
    type Operands = Sweep;

    #[inline(always)]
    unsafe fn run<V: Register>(sweep: Sweep) {
        let (Sweep { rows, columns, .. }, line) = (sweep, V::PER_LINE * V::LANES);
        let mut row = 0;
        // SAFETY: the caller's, and a chunk is wider than the rows only if it has no more than `LANES` elements.
        unsafe {
            if const { V::PER_LINE > 1 } && columns >= LANES {
                let wasted = columns.next_multiple_of(LINES * line) - columns.next_multiple_of(line);
                let is_long = columns >= LINES * line;
                loop {
                    let across = rows - row >= LINES && (!is_long || wasted > columns / 8);
                    if !across && (row == rows || !is_long) {
                        break;
                    }
                    execute::<V, true>(sweep, row, across);
                    row += if across { LINES } else { 1 };
                }
            }
            while row < rows {
                execute::<V, false>(sweep, row, false);
                row += 1;
            }
        }
    }
}

/// Runs the code along a row, or `across` four from that one on. Unless it is `WIDE`, a line is one vector.
#[inline(always)]
unsafe fn execute<V: Register, const WIDE: bool>(Sweep { code, views, columns, .. }: Sweep, row: usize, across: bool) {
    let vectors = const { if WIDE { V::PER_LINE } else { 1 } };
    let line = vectors * V::LANES;
    let (width, rows_apart, columns_apart) = if across { (line, 1, 0) } else { (LINES * line, 0, line) };
    let (mut column, last) = (0, columns.saturating_sub(width));
    // SAFETY: the caller's. Only f32 is converted from and to half types, and `V::Single` is then `V`.
    unsafe {
        let mut value = [[V::zero(); 4]; LINES];
        loop {
            for &Instruction { op, operand, mask } in &*code {
                // The first line of an operand, and the bytes to the next.
                macro_rules! lines {
                    (run $view:expr) => {{
                        let View { place, step, spilled } = views.add($view).read();
                        let apart = place.row.wrapping_mul(rows_apart).wrapping_add(step.wrapping_mul(columns_apart));
                        Place {
                            start: place.at::<u8>(row).wrapping_add(step.wrapping_mul(column)),
                            row: apart | spilled,
                        }
                    }};
                    (number $view:expr) => {{
                        let place = views.add($view).read().place;
                        Place { start: place.at(row), row: place.row.wrapping_mul(rows_apart) }
                    }};
                }
                // The value stays in registers only if every loop is unrolled, so `long` bodies are written out.
                macro_rules! each {
                    (|$a:ident, $l:ident, $k:ident| $body:expr) => {{
                        let mut $l = 0;
                        while $l < LINES {
                            each!(line $a, $l, $k, $body);
                            $l = $l.wrapping_add(1);
                        }
                    }};
                    (long |$a:ident, $l:ident, $k:ident| $body:expr) => {{
                        { let $l = 0; each!(line $a, $l, $k, $body); }
                        { let $l = 1; each!(line $a, $l, $k, $body); }
                        { let $l = 2; each!(line $a, $l, $k, $body); }
                        { let $l = 3; each!(line $a, $l, $k, $body); }
                    }};
                    (line $a:ident, $l:ident, $k:ident, $body:expr) => {{
                        let mut $k = 0;
                        while $k < vectors {
                            let $a = &mut value[$l][$k];
                            $body;
                            $k = $k.wrapping_add(1);
                        }
                    }};
                }
                macro_rules! at {
                    ($lines:ident, $l:ident, $k:ident, $element:ty) => {
                        $lines.at::<$element>($l).wrapping_add($k.wrapping_mul(V::LANES))
                    };
                }
                macro_rules! dispatch {
                    (|$a:ident, $b:ident, $bools:ident| $($op:ident $number:ident: $body:expr;)* _ => $($other:tt)*) => {
                        match op {
                            $(Op::$op => {
                                let (from, masks) = (lines!(run operand), lines!(run mask));
                                each!(|$a, l, k| {
                                    let ($b, $bools) = (V::load(at!(from, l, k, V::Lane)), at!(masks, l, k, u8));
                                    $body
                                })
                            }
                            Op::$number => {
                                let (from, masks) = (lines!(number operand), lines!(run mask));
                                let numbers = [
                                    V::splat(from.at::<V::Lane>(0).read()),
                                    V::splat(from.at::<V::Lane>(1).read()),
                                    V::splat(from.at::<V::Lane>(2).read()),
                                    V::splat(from.at::<V::Lane>(3).read()),
                                ];
                                each!(|$a, l, k| {
                                    let ($b, $bools) = (numbers[l], at!(masks, l, k, u8));
                                    $body
                                })
                            })*
                            $($other)*
                        }
                    };
                }
                macro_rules! half {
                    (load $half:ty) => {
                        if const { size_of::<V::Lane>() == 4 } {
                            let from = lines!(run operand);
                            each!(long |a, l, k| *a = transmute_copy(&<V::Single as Access<$half>>::load(at!(from, l, k, $half))))
                        }
                    };
                    (store $half:ty) => {
                        if const { size_of::<V::Lane>() == 4 } {
                            let to = lines!(run operand);
                            each!(long |a, l, k| transmute_copy::<V, V::Single>(a).store(at!(to, l, k, $half)))
                        }
                    };
                }
                dispatch! { |a, b, _bools|
                    Load LoadNumber: *a = b;
                    Add AddNumber: *a = a.add(b);
                    Sub SubNumber: *a = a.sub(b);
                    SubFrom SubFromNumber: *a = b.sub(*a);
                    Mul MulNumber: *a = a.mul(b);
                    Div DivNumber: *a = a.div(b);
                    DivInto DivIntoNumber: *a = b.div(*a);
                    Max MaxNumber: *a = a.maximum(b);
                    Min MinNumber: *a = a.minimum(b);
                    Then ThenNumber: *a = V::select(V::read_mask(_bools), *a, b);
                    Else ElseNumber: *a = V::select(V::read_mask(_bools), b, *a);
                    Lt LtNumber: V::write_mask(a.is_less(b), _bools);
                    Le LeNumber: V::write_mask(a.is_at_most(b), _bools);
                    Gt GtNumber: V::write_mask(b.is_less(*a), _bools);
                    Ge GeNumber: V::write_mask(b.is_at_most(*a), _bools);
                    Eq EqNumber: V::write_mask(a.is_equal(b), _bools);
                    Ne NeNumber: V::write_mask(a.is_unequal(b), _bools);
                    _ =>
                    Op::LoadBf16 => half!(load bf16),
                    Op::LoadF16 => half!(load f16),
                    Op::StoreBf16 => half!(store bf16),
                    Op::StoreF16 => half!(store f16),
                    Op::Store => {
                        let to = lines!(run operand);
                        each!(|a, l, k| a.store(at!(to, l, k, V::Lane)))
                    }
                    Op::Square => each!(|a, l, k| *a = a.mul(*a)),
                    Op::Negate => each!(|a, l, k| *a = a.negate()),
                    Op::Abs => each!(|a, l, k| *a = a.magnitude()),
                    Op::Sqrt => each!(|a, l, k| *a = a.sqrt()),
                    Op::Round => each!(long |a, l, k| *a = a.round()),
                    Op::Exp => each!(long |a, l, k| *a = a.exp()),
                    Op::Prefetch => {
                        let (from, bytes) = (lines!(run operand), line.wrapping_mul(views.add(operand).read().step));
                        let mut offset = 0;
                        while offset < bytes {
                            (0..LINES).for_each(|l| prefetch(from.at::<u8>(l).wrapping_add(offset)));
                            offset = offset.wrapping_add(64);
                        }
                    }
                }
            }
            if column == last {
                break;
            }
            column = last.min(column.wrapping_add(width));
        }
    }
}
