//! Elementwise ops in a program: a kernel, and its formula for wherever the kernel is not at hand.

use super::text::{Parsed, Text, Words, stored, unknown_op, variants};
use crate::dtype::{DType, Scalar, Table};
use crate::error::{Result, bail};
use crate::formula;
use crate::kernel::cast::CASTS;
use crate::kernel::fused::Input;
use crate::kernel::{Array, Bits, Kernel, Kind};
use crate::layout;
use crate::ops::elementwise as ops;

/// Each primitive, and the built-in ops that a loaded program should run fused. Any other op runs step by step.
macro_rules! tables {
    ($($name:ident)*) => {
        fn table(name: &str) -> Option<&'static Table<Kernel>> {
            match name {
                $(stringify!($name) => Some(ops::$name::kernels()),)*
                _ => None,
            }
        }
    };
}
tables! {
    add sub mul div neg abs sign pow floor_divide remainder floor ceil trunc round eq ne lt le gt ge is_nan is_inf
    maximum minimum conj imag complex bitwise_and bitwise_or bitwise_xor bitwise_not shift_left shift_right if_else
    sqrt exp log expm1 log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2 erf
    relu leaky_relu elu sigmoid silu softplus gelu gelu_tanh reciprocal square cube rsqrt lerp nan_to_num is_finite
    clamp clamp_min clamp_max angle polar
}

fn built_in(name: &str, inputs: &[DType]) -> Option<&'static Kernel> {
    let table = table(name)?;
    inputs.iter().filter_map(|&dtype| table.get(dtype)).find(|kernel| dtypes(kernel.info.inputs) == inputs)
}

fn dtypes(kinds: &[&Kind]) -> Vec<DType> {
    kinds.iter().map(|kind| kind.dtype).collect()
}

/// A kernel that a file can name.
#[derive(Clone, Copy)]
pub(super) struct Named(pub &'static Kernel);

impl Text for Named {
    fn write(&self, out: &mut String) {
        (self.0.info.name.to_owned(), dtypes(self.0.info.inputs)).write(out);
    }

    fn read(words: &mut Words) -> Parsed<Self> {
        let (name, inputs): (String, Vec<DType>) = words.read()?;
        built_in(&name, &inputs).map(Named).ok_or_else(|| unknown_op(&name))
    }
}

/// One value of a formula, from those before it.
#[derive(Clone)]
pub(super) enum Step {
    /// In its compute dtype.
    Input {
        index: usize,
    },
    Constant {
        value: Scalar,
        dtype: DType,
    },
    Convert {
        step: usize,
        to: DType,
    },
    Call {
        primitive: Named,
        steps: Vec<usize>,
    },
}

variants!(Step { Input { index }, Constant { value, dtype }, Convert { step, to }, Call { primitive, steps } });

stored! {
    #[derive(Clone)]
    pub(super) struct Formula {
        pub name: String,
        pub inputs: Vec<DType>,
        pub steps: Vec<Step>,
        pub results: Vec<(usize, DType)>,
    }
}

/// An elementwise op. A plain number is an input with no axes, in the compute dtype.
#[derive(Clone)]
pub(super) struct Map {
    pub formula: Formula,
    /// A loaded program has none for a user's op.
    kernel: Option<&'static Kernel>,
}

impl Text for Map {
    fn write(&self, out: &mut String) {
        self.formula.write(out);
    }

    fn read(words: &mut Words) -> Parsed<Self> {
        let formula: Formula = words.read()?;
        // A user's op may have the name of one of ours.
        let same = |kernel: &&'static Kernel| Map::new(kernel).formula.to_text() == formula.to_text();
        Ok(Map { kernel: built_in(&formula.name, &formula.inputs).filter(same), formula })
    }
}

impl Map {
    pub fn new(kernel: &'static Kernel) -> Map {
        let (recorded, info) = (kernel.formula(), kernel.info);
        let (mut steps, mut kept) = (Vec::new(), Vec::new());
        for (step, needed) in recorded.steps.iter().zip(recorded.last_uses()) {
            kept.push(if let formula::Step::Gate { value, .. } = step { kept[*value] } else { steps.len() });
            steps.extend(needed.and(match *step {
                formula::Step::Input(index) => Some(Step::Input { index }),
                formula::Step::Constant(value, dtype) => Some(Step::Constant { value, dtype }),
                formula::Step::Cast(step, to) => Some(Step::Convert { step: kept[step], to }),
                formula::Step::Call(primitive, ref args) => {
                    Some(Step::Call { primitive: Named(primitive), steps: args.iter().map(|&arg| kept[arg]).collect() })
                }
                formula::Step::Gate { .. } => None,
                formula::Step::Whole(..) => unreachable!("only a gradient's formula keeps ops whole"),
            }));
        }
        let results = recorded.results.iter().flatten().map(|&result| kept[result]).zip(dtypes(info.results)).collect();
        Map {
            formula: Formula { name: info.name.into(), inputs: dtypes(info.inputs), steps, results },
            kernel: Some(kernel),
        }
    }

    pub fn run(&self, inputs: Vec<Array>) -> Result<Vec<Array>> {
        if let Some(kernel) = self.kernel {
            return call(kernel, inputs);
        }
        let shape = layout::broadcast(inputs.iter().map(Array::shape))?;
        let mut values: Vec<Array> = Vec::new();
        for step in &self.formula.steps {
            values.push(match step {
                Step::Input { index } => cast(&inputs[*index], inputs[*index].dtype().compute())?,
                Step::Constant { value, dtype } => {
                    Array::full(Kind::of(*dtype), &[], (Kind::of(*dtype).encode)(*value).0)?
                }
                Step::Convert { step, to } => cast(&values[*step], *to)?,
                Step::Call { primitive, steps } => {
                    call(primitive.0, steps.iter().map(|&step| values[step].clone()).collect())?.remove(0)
                }
            });
        }
        self.formula
            .results
            .iter()
            .map(|&(step, dtype)| cast(&values[step], dtype)?.broadcast_to(&shape)?.contiguous())
            .collect()
    }
}

pub(super) fn cast(array: &Array, to: DType) -> Result<Array> {
    if array.dtype() == to { Ok(array.clone()) } else { CASTS.at(array.dtype()).at(to).run(array) }
}

fn call(kernel: &'static Kernel, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
    let shape = layout::broadcast(arrays.iter().map(Array::shape))?;
    let mut inputs = Vec::new();
    for (array, kind) in arrays.iter_mut().zip(kernel.info.inputs) {
        inputs.push(match array.dtype() {
            dtype if dtype == kind.dtype => Input::Owned(array),
            DType::Float32 if kind.dtype.compute() == DType::Float32 && array.shape().is_empty() => {
                Input::Number(Bits::of(array.data::<f32>()[0]))
            }
            dtype => bail!(DType, "it got {dtype} in place of {}", kind.dtype),
        });
    }
    let (results, zero_divisor) = kernel.forward(&shape, &mut inputs, false)?;
    if zero_divisor {
        bail!(Value, "integer division by zero");
    }
    Ok(results.into_vec())
}

/// The value of an array that has one.
pub(super) fn scalar_of(array: &Array) -> Scalar {
    let read = || -> Result<Scalar> {
        Ok(match array.dtype() {
            DType::UInt64 => Scalar::Integer(array.data::<u64>()[0].into()),
            dtype if dtype.is_float() => Scalar::Float(cast(array, DType::Float64)?.data()[0]),
            dtype if dtype.is_complex() => {
                let z: crate::Complex<f64> = cast(array, DType::Complex128)?.data()[0];
                Scalar::Complex(z.re, z.im)
            }
            _ => Scalar::Integer(cast(array, DType::Int64)?.data::<i64>()[0].into()),
        })
    };
    read().expect("there is memory for one element")
}
