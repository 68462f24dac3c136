//! Where ONNX differs from us, and what the table of all ops does not cover.

use crate::any;
use crate::harness::{Saved, agree};
use tensor_core::{jit, prelude::*};

const REAL: [DType; 13] = {
    use DType::*;
    [Bool, UInt8, UInt16, UInt32, UInt64, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64]
};

macro_rules! for_dtypes {
    ($check:ident: $($type:ty),*) => { $($check::<$type>();)* };
}

/// Ties, the ends of every dtype's range, and what is next to them.
fn edge_floats() -> Tensor<f64> {
    let mut values = vec![0.0, 0.9, 7.9, 260.5, 1026.5, 1027.5, 65510.0, 65519.999, 65520.0, 65520.003, 2.5e9, 1e300];
    values.extend([f64::NAN, f64::INFINITY, 1e-310, 3.3961775292304e38]);
    for exponent in [-134, -133, -25, -24, 0, 7, 8, 15, 16, 31, 32, 63, 64] {
        for tie in [0.0, 2f64.powi(-11), 3.0 * 2f64.powi(-11), 2f64.powi(-8), 3.0 * 2f64.powi(-8)] {
            values.extend([0.0, 1e-12, -1e-12, 1e-7, -1e-7].map(|off| (1.0 + tie + off) * 2f64.powi(exponent)));
        }
    }
    let values = Tensor::new(values);
    Tensor::cat(&[-&values, values], 0)
}

fn edge_integers() -> Tensor<i64> {
    let mut values = vec![0, i64::MAX, i64::MIN, 16_842_753];
    for shift in [7, 8, 11, 15, 16, 24, 30, 31, 32, 53, 60, 62] {
        for tie in [0, 1 << shift >> 8, 3 << (shift - 7) >> 1] {
            values.extend([-1, 0, 1].into_iter().flat_map(|off| [(1 << shift) + tie + off, -(1 << shift) - tie - off]));
        }
    }
    Tensor::new(values)
}

#[test]
fn casts_follow_our_rules() {
    fn check<T: Element>() {
        let cases = [edge_floats().cast::<T>(), edge_integers().cast::<T>()];
        agree(&format!("cast-{}", T::DTYPE), &[0], &cases, &|x| {
            REAL.map(|dtype| AnyTensor::from(x).to_dtype(dtype)).into()
        });
    }
    for_dtypes!(check: bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
}

#[test]
fn float8_casts_follow_our_rules() {
    fn check<T: Element>() {
        // Every tie of either float8 has four bits after the point at most.
        let ties = Tensor::<i32>::arange(0, 1 << 16, 1 << 6).uint16().bitcast::<f16>().double();
        let near = Tensor::cat(&[1.0, 1.0 + 1e-12, 1.0 - 1e-12, 1.0 + 1e-7, 1.0 - 1e-7].map(|scale| &ties * scale), 0);
        let cases = [near.cast::<T>(), edge_floats().cast(), edge_integers().cast()];
        agree(&format!("cast-float8-{}", T::DTYPE), &[0], &cases, &|x| {
            any![x.float8_e4m3fn(), x.float8_e5m2(), x.double(), x.int(), x.half(), x.bool()]
        });
    }
    for_dtypes!(check: bool, u8, i32, u64, f16, bf16, f32, f64, f8e4m3, f8e5m2);
}

#[test]
fn float8_moves_compares_and_sums() {
    fn check<T: tensor_core::Ordered>() {
        let weight = Tensor::<f32>::arange(-40, 40, 1).reshape([2, 40]).cast::<T>();
        agree(&format!("moved-{}", T::DTYPE), &[0], &[to_tensor::<T>([[1.5, -2.0], [0.25, 384.0]])], &|x| {
            let (joined, rows) = (Tensor::cat(&[x.flip([0]), weight.t()], 0), x.argmax(1));
            let mut all = any![joined, joined.sum(0), joined.sort(0).0, x.max(1), x.ones_like(), x.maximum(x.min(0))];
            all.extend(any![x.index_add(1, &Tensor::new([0, 0]), x), weight.index_select(0, &rows), x.cumsum(0)]);
            all.extend(any![x.float().matmul(weight.float()), x.unsqueeze(0).expand([2, -1, -1]), x.lt(x.max(0))]);
            all
        });
    }
    for_dtypes!(check: f8e4m3, f8e5m2);
}

#[test]
fn a_chain_of_casts_keeps_each_step() {
    type Chain = fn(&Tensor<f64>) -> Vec<AnyTensor>;
    let chains: [Chain; 6] = [
        |x| any![x.float().half().double()],
        |x| any![x.int().float()],
        |x| any![x.long().char().int()],
        |x| any![x.long().uint32().long()],
        |x| any![x.bool().short()],
        |x| any![(x.float() * 1).uint16()],
    ];
    // One output each: a runtime merges casts only where nothing else uses them.
    chains.iter().enumerate().for_each(|(i, chain)| agree(&format!("cast-chain{i}"), &[0], &[edge_floats()], chain));
}

#[test]
fn sizes_that_are_always_zero() {
    agree("always-empty", &[], &[Tensor::<f32>::ones([1, 0])], &|x| {
        let row = x.sum(Keep(1));
        any![row.expand([1, 0]), row.expand_as(x), x.sort(1).1, row.topk(0, 1).1, decode(&row.char(), &row, x).0]
    });
}

#[test]
fn byte_of_negative_floats_wraps() -> tensor_core::Result<()> {
    let program = jit::trace(jit::Input::new(&Tensor::<f32>::ones([3])), |x| x.byte())?;
    let case = any![Tensor::new([-7.9f32, -1.0, 260.5])];
    Saved::new("byte", program).unwrap().check(&case, &any![Tensor::new([249u8, 255, 4])]).unwrap();
    Ok(())
}

#[test]
fn integers_wrap_and_keep_every_bit() {
    fn check<T: Integer>() {
        let ends =
            Tensor::new([i64::MIN, i64::MAX, -(1 << 31), (1 << 31) - 1, -32768, 32767, -128, 127, (1 << 53) + 1]);
        let cases =
            [Tensor::cat(&[ends, Tensor::new([-7, -2, -1, 0, 1, 2, 5, 8, 31, 64])], 0).cast::<T>(), Tensor::ones([0])];
        agree(&format!("integers-{}", T::DTYPE), &[0], &cases, &|x| {
            let (a, b) = (x.unsqueeze(1), x.masked_fill(&x.eq(0), 3));
            let table = &a * x;
            let mut all = any![&a + x, &a - x, -x, x.abs(), x.sign(), a.floor_divide(&b), a.remainder(&b), a.pow(x)];
            all.extend(any![a.shift_left(x), a.shift_right(x), a.maximum(x), a.lt(x), table.sum(1), b.prod(0)]);
            all.extend(any![x.cumsum(0), b.cumprod(0), x.sort(0).1, table.matmul(&table), table.pad([1, 0], 1).max(1)]);
            all.extend(any![
                table.pad([0, 1], 1).argmin(1),
                x.cast_saturating::<i8>(),
                x.index_add(0, &x.arange_along(0), x)
            ]);
            all
        });
    }
    for_dtypes!(check: u8, u16, u32, u64, i8, i16, i32, i64);
}

/// One output for each magnitude, so that small results are checked to their own precision.
#[test]
fn real_functions_at_every_scale() {
    fn check<T: Float>() {
        let unit = Tensor::<f64>::new([-0.99, -0.3, 0.11, 0.5, 0.77]);
        let mut cases =
            [1e-20, 1e-7, 1e-3, 1.0, 5.0, 30.0, 716.0, 1e12].map(|scale| (&unit * scale).cast::<T>()).to_vec();
        cases.push(Tensor::new([f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0]).cast());
        let function = |x: &Tensor<T>| {
            let mut all =
                any![x.expm1(), x.log1p(), x.log2(), x.log10(), x.tan(), x.asin(), x.acos(), x.atan(), x.erf()];
            all.extend(any![x.sinh(), x.cosh(), x.asinh(), x.acosh(), x.atanh(), x.trunc(), x.sign(), x.angle()]);
            let y = x.unsqueeze(1);
            all.extend(any![
                y.atan2(x),
                y.remainder(x),
                y.floor_divide(x),
                y.pow(x),
                y.maximum(x),
                x.cast_saturating::<i32>()
            ]);
            all
        };
        let program = jit::trace(jit::Input::new(&cases[0]).free(0), function).unwrap();
        let mut saved = Saved::new(&format!("functions-{}", T::DTYPE), program).unwrap();
        cases.iter().for_each(|case| saved.check(&any![case], &function(case)).unwrap());
    }
    for_dtypes!(check: f16, bf16, f32, f64);
}

#[test]
fn nan_wins_reductions_and_sorts_last() {
    fn check<T: Float>() {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let rows = Tensor::new([[1.0, nan, inf, nan, 1.0], [-inf, -inf, -inf, -inf, -inf], [2.0, -0.0, 2.0, 0.0, inf]]);
        agree(&format!("nan-{}", T::DTYPE), &[0, 1], &[rows.cast::<T>(), rows.t().cast()], &|x| {
            let ((values, positions), top) = (x.sort(1), x.topk(2, 1).1);
            any![x.max(1), x.min(..), x.argmax(1), x.argmin(..), x.logsumexp(1), x.softmax(1), values, positions, top]
        });
    }
    for_dtypes!(check: f16, bf16, f32, f64);
}

#[test]
fn full_like_follows_the_shape() {
    let cases = [[2, 3], [0, 3], [5, 1]].map(Tensor::<f32>::ones);
    agree("full-like", &[0, 1], &cases, &|x| {
        any![
            x.full_like(2.5),
            x.zeros_like(),
            x.full_like_as::<i64>((1i64 << 53) + 1),
            x.full_like_as::<bf16>(1e6),
            x.full_like_as::<bool>(1)
        ]
    });
}

#[test]
fn unstack_of_an_empty_tensor_on_each_axis() {
    for (axis, free) in [(0, [1, 2]), (1, [0, 2]), (2, [0, 1])] {
        let mut other = [3, 2, 4];
        other[axis] = [0, 11, 22][axis];
        let cases = [Tensor::<f64>::zeros([0, 11, 22]), Tensor::randn(other)];
        // Axis 0 has no parts, and a program needs an output.
        agree(&format!("unstack-{axis}"), &free, &cases, &|x| {
            x.unstack(axis).iter().chain([x]).map(AnyTensor::from).collect()
        });
    }
}

#[test]
fn shapes_are_worked_out_at_run_time() {
    let cases = [[2, 4, 6], [5, 3, 6], [0, 7, 6], [1, 2, 6]].map(Tensor::<f32>::randn);
    agree("shapes", &[0, 1], &cases, &|x| {
        let mut written = x.clone();
        written.slice_assign((.., -1, Step(1.., 2)), x.sum(1).narrow(1, 0, 3));
        let mut all =
            any![x.flatten(0, 1), x.flatten(1, 2).unflatten(1, [-1, 3]), x.reshape([-1, 2]), x.narrow(1, -2, 2)];
        all.extend(any![
            x.diagonal(-1, 1, 0),
            x.roll(5, 1),
            x.triu(1),
            x.pad([1, -2, -1, 3], 0.5),
            x.repeat([2, 1, 3]),
            written
        ]);
        all.extend(any![x.mean([0, 1]), x.var(1), x.size_tensor(0), x.gt(0).nonzero(), x.flip([0, 2]), x.cumprod(0)]);
        all
    });
}

define_ops! {
    fn decode<T: Float>(code: i8, scale: T, unused: T) -> (T, i32) {
        let value = code.cast::<T>() * scale;
        (if value > 0.0 { value.sqrt() } else { value * value.softplus().tanh() }, code.cast::<i32>())
    }

    fn safe_quotient<T: Integer>(a: T, b: T) -> T {
        if b == 0 { a } else { a.floor_divide(b) }
    }

    /// Not the built-in op of this name.
    fn relu<T: Float>(x: T) -> T {
        x + 1
    }
}

#[test]
fn users_ops_are_kept_by_their_formulas() {
    let cases = [Tensor::new([2i8, -6, 0]), Tensor::new([100, -1, 0, 3, 9])];
    agree("user-ops", &[0], &cases, &|code| {
        let (half, seven) = decode(code, to_tensor::<f16>(0.3), Tensor::zeros([2, 1]));
        any![half, seven, decode(code, 0.1, code.double()).0, safe_quotient(&code.flip(0), code), relu(&code.float())]
    });
}

#[test]
fn outputs_may_be_inputs_constants_or_repeated() {
    agree("plain-outputs", &[0], &[Tensor::new([1u8]), Tensor::new([2, 3])], &|x| {
        any![x, Tensor::new([[1.5f32]]), x, x + 1]
    });
}
