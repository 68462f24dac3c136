//! Runs a chain of float arithmetic with its running value in registers.
//!
//! Each instruction works on twelve vectors, and the commonest go in pairs, so that finding the next one takes less time
//! than the work does.

use crate::dtype::Float;
use crate::dtype::arithmetic::{Arithmetic, Order};
use crate::dtype::convert::convert;
use crate::dtype::level::{Baseline, Level};
use crate::dtype::math::Analytic;

/// The bytes that an instruction works on.
pub const CHUNK: usize = 32 * VECTORS;
pub const VECTORS: usize = 12;
/// The most elements in a chunk. A shorter run needs operands that are this long all the same.
pub const LANES: usize = CHUNK / 4;

macro_rules! ops {
    ($($op:ident $splat:ident),*) => {
        /// What is done to the running value. The second of each pair takes one number as its operand, not a run.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Op {
            $($op, $splat,)*
            Store,
            Square,
            Negate,
            Abs,
            Sqrt,
            /// Names the bools for the `Then` or `Else` that follows.
            Mask,
        }

        impl Op {
            const ALL: &[Op] = &[$(Op::$op, Op::$splat,)* Op::Store, Op::Square, Op::Negate, Op::Abs, Op::Sqrt, Op::Mask];

            pub fn takes_number(self) -> bool {
                matches!(self, $(Op::$splat)|*)
            }

            pub fn with_number(self) -> Op {
                match self {
                    $(Op::$op => Op::$splat,)*
                    other => other,
                }
            }
        }
    };
}
ops!(Load LoadNumber, Add AddNumber, Sub SubNumber, SubFrom SubFromNumber, Mul MulNumber, Div DivNumber,
    DivInto DivIntoNumber, Max MaxNumber, Min MinNumber, Then ThenNumber, Else ElseNumber);

/// An operand at `start + row * self.row + column * self.step`.
#[derive(Clone, Copy)]
pub struct Operand {
    pub start: *mut u8,
    pub row: usize,
    pub step: usize,
}

/// The ops that may be the first and the second of a pair.
pub const FIRSTS: [Op; 7] = [Op::Load, Op::Add, Op::AddNumber, Op::Sub, Op::SubNumber, Op::Mul, Op::MulNumber];
pub const SECONDS: [Op; 7] = [Op::Store, Op::Add, Op::AddNumber, Op::Sub, Op::SubNumber, Op::Mul, Op::MulNumber];
/// The code of the first pair. Those below are single ops.
pub const PAIRS: u8 = Op::Mask as u8 + 1;

/// One op or a pair, each with its operand. A `Then` or an `Else` has its mask as the second.
#[derive(Clone, Copy)]
pub struct Instruction<T> {
    pub(super) code: u8,
    pub operands: [T; 2],
}

impl<T: Copy> Instruction<T> {
    pub fn assemble(mut ops: &[(Op, T)]) -> Vec<Instruction<T>> {
        let mut all = Vec::new();
        while let &[(op, operand), ref rest @ ..] = ops {
            let place = |op: Op, among: [Op; 7]| among.iter().position(|&own| own == op).map(|place| place as u8);
            let pair = rest.first().and_then(|&(next, its)| match op {
                Op::Mask => Some(Instruction { code: next as u8, operands: [its, operand] }),
                _ => Some(Instruction {
                    code: PAIRS + place(op, FIRSTS)? * 7 + place(next, SECONDS)?,
                    operands: [operand, its],
                }),
            });
            ops = &rest[usize::from(pair.is_some())..];
            all.push(pair.unwrap_or(Instruction { code: op as u8, operands: [operand; 2] }));
        }
        all
    }

    #[inline(always)]
    pub fn with<U>(&self, operands: [U; 2]) -> Instruction<U> {
        Instruction { code: self.code, operands }
    }
}

pub type Bound = Instruction<Operand>;

/// Without AVX2, each op is a plain loop over a chunk in memory, which is quick to compile.
unsafe fn portable<T: Float + Arithmetic + Order + Analytic>(code: &[Bound], rows: usize, columns: usize) {
    let (lanes, mut value) = (CHUNK / size_of::<T>(), [T::default(); LANES]);
    let (value, last) = (&mut value[..lanes], columns.saturating_sub(lanes));
    for (row, column) in
        (0..rows).flat_map(|row| (0..last).step_by(lanes).chain([last]).map(move |column| (row, column)))
    {
        for Instruction { code, operands } in code {
            let [a, b] = operands.map(|operand| operand.start.wrapping_add(row * operand.row + column * operand.step));
            for (op, at) in [(op_of(*code, false), a), (op_of(*code, true), b)] {
                let (op, mut repeated) = (Op::ALL[usize::from(op)], [T::default(); LANES]);
                // SAFETY: the caller's.
                unsafe {
                    let other = match op {
                        Op::Mask => continue,
                        Op::Store => {
                            at.cast::<T>().copy_from_nonoverlapping(value.as_ptr(), lanes);
                            continue;
                        }
                        _ if op.takes_number() => {
                            repeated.fill(at.cast::<T>().read());
                            &repeated[..lanes]
                        }
                        Op::Square | Op::Negate | Op::Abs | Op::Sqrt => &repeated[..lanes],
                        _ => std::slice::from_raw_parts(at.cast::<T>(), lanes),
                    };
                    macro_rules! each {
                        (|$a:pat_param, $b:pat_param, $l:pat_param| $new:expr) => {
                            for (l, (value, &other)) in value.iter_mut().zip(other).enumerate() {
                                let ($a, $b, $l) = (*value, other, l);
                                *value = $new;
                            }
                        };
                    }
                    match op.with_number() {
                        Op::LoadNumber => each!(|_, y, _| y),
                        Op::AddNumber => each!(|x, y, _| x + y),
                        Op::SubNumber => each!(|x, y, _| x - y),
                        Op::SubFromNumber => each!(|x, y, _| y - x),
                        Op::MulNumber => each!(|x, y, _| x * y),
                        Op::DivNumber => each!(|x, y, _| x / y),
                        Op::DivIntoNumber => each!(|x, y, _| y / x),
                        Op::MaxNumber => each!(|x, y, _| x.larger(y)),
                        Op::MinNumber => each!(|x, y, _| x.smaller(y)),
                        Op::ThenNumber => each!(|x, y, l| if b.add(l).read() != 0 { x } else { y }),
                        Op::ElseNumber => each!(|x, y, l| if b.add(l).read() != 0 { y } else { x }),
                        Op::Square => each!(|x, _, _| x * x),
                        Op::Negate => each!(|x, _, _| -x),
                        Op::Abs => each!(|x, _, _| convert(x.magnitude::<Baseline>())),
                        _ => each!(|x, _, _| x.sqrt::<Baseline>()),
                    }
                }
            }
        }
    }
}

/// # Safety
/// Each operand has `rows` of `columns` initialised elements, or of [`LANES`] if that is more. What is stored overlaps
/// no other operand.
pub unsafe fn run(is_f64: bool, code: &mut [Bound], rows: usize, columns: usize) {
    // SAFETY: the caller's, and the current level is one that the CPU has.
    unsafe {
        match Level::current() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => super::avx2::run(is_f64, code, rows, columns),
            _ if is_f64 => portable::<f64>(code, rows, columns),
            _ => portable::<f32>(code, rows, columns),
        }
    }
}

/// The first or the second op of an instruction, or `Mask`, which does nothing, if it has none.
pub const fn op_of(code: u8, second: bool) -> u8 {
    (match code.checked_sub(PAIRS) {
        None if second => Op::Mask,
        None => Op::ALL[code as usize],
        Some(pair) if second => SECONDS[pair as usize % 7],
        Some(pair) => FIRSTS[pair as usize / 7],
    }) as u8
}
