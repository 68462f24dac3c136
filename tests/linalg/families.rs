//! Families of awkward matrices.

use tensor_core::prelude::*;

pub type Exact = Tensor<Complex<f64>>;

pub const FAMILIES: [&str; 16] = [
    "random",
    "zero",
    "constant",
    "rank one",
    "half rank",
    "zero columns",
    "zero rows",
    "repeated rows",
    "one-hot",
    "identity",
    "graded rows",
    "graded columns",
    "graded band",
    "tiny",
    "subnormal",
    "huge",
];

/// The exponent of two at which the dtype overflows.
pub fn max_exponent<T: Differentiable>() -> i32 {
    match <T::Part as Element>::DTYPE {
        DType::Float64 => 1024,
        DType::Float16 => 16,
        _ => 128,
    }
}

pub fn random<T: Differentiable>(shape: [usize; 2]) -> Exact {
    let real = Tensor::<f64>::randn(shape);
    if T::DTYPE.is_complex() { real.complex(Tensor::randn(shape)) } else { real.cast() }
}

/// A member of moderate size, and the power of two that makes it a member of its family.
pub fn member<T: Differentiable>(family: &str, shape @ [m, n]: [usize; 2]) -> (Exact, f64) {
    let (any, range) = (random::<T>(shape), max_exponent::<T>());
    let [rows, columns] = [m, n].map(|len| Tensor::<f64>::arange(0, len as i64, 1));
    let (rows, product) = (rows.unsqueeze(1), |rank| random::<T>([m, rank]).matmul(random::<T>([rank, n])));
    // From 1 down to the end of the range.
    let graded = |at: &Tensor<f64>, len: usize| (at * (-0.65 * f64::from(range) / len as f64)).exp().cast();
    let matrix: Exact = match family {
        "zero" => any.zeros_like(),
        "constant" => random::<T>([1, 1]).expand(shape),
        "rank one" => product(1),
        "half rank" => product(m.min(n).div_ceil(2)),
        "zero columns" => Tensor::<f32>::rand([n]).lt(0.5).if_else(any, 0),
        "zero rows" => Tensor::<f32>::rand([m, 1]).lt(0.5).if_else(any, 0),
        "repeated rows" => any.index_select(0, &(rows.squeeze(1) / 3).long()),
        "one-hot" => (Tensor::<f64>::rand([m, 1]) * n as f64).floor().eq(columns).cast(),
        "identity" => rows.eq(columns).cast(),
        "graded rows" => any * graded(&rows, m),
        "graded columns" => any * graded(&columns, n),
        "graded band" => (&rows - &columns).abs().le(1).if_else(any * graded(&rows.maximum(columns), m.max(n)), 0),
        _ => any,
    };
    let power = match family {
        "tiny" => 12 - range,
        "subnormal" => -range - 2,
        "huge" => range - 9,
        _ => 0,
    };
    (matrix, 2f64.powi(power / 2) * 2f64.powi(power - power / 2))
}
