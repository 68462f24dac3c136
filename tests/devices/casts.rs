//! The cast matrix has the CPU's bits, which `suite/casts.rs` holds to exact arithmetic.

use crate::support::gpu;
use tensor_core::prelude::*;

/// Powers of two, the ties of each precision beside them, their neighbours, and random bits.
fn patterns() -> Tensor<u64> {
    let near = |bits: u64| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)];
    let ties = (0..64).flat_map(|top| [0, 3, 4, 8, 11, 24, 53].map(|digits| 1u64 << top | 1u64 << top >> digits));
    let listed: Vec<u64> = ties.flat_map(near).flat_map(|bits| [bits, bits.wrapping_neg()]).collect();
    Tensor::cat(&[Tensor::new(listed), Tensor::randint(0, 1u128 << 64, [500])], 0)
}

fn samples(dtype: DType) -> AnyTensor {
    let bits = patterns();
    let special = Tensor::new([-0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 65519.999, 65520.0, -0.9, 260.5]);
    let scaled = [1.0, 0.5f64.powi(40), 0.5f64.powi(160)].map(|scale| bits.long().double() * scale);
    let doubles = Tensor::cat(&[&[bits.bitcast(), bits.double(), special], &scaled[..]].concat(), 0);
    let floats = Tensor::cat(&[doubles.float(), bits.uint32().bitcast()], 0);
    let halves = Tensor::<i32>::arange(0, 1 << 16, 1).uint16();
    match dtype {
        DType::Float8E4M3 => halves.byte().bitcast::<f8e4m3>().into(),
        DType::Float8E5M2 => halves.byte().bitcast::<f8e5m2>().into(),
        DType::Float16 => halves.bitcast::<f16>().into(),
        DType::BFloat16 => halves.bitcast::<bf16>().into(),
        DType::Float32 => floats.into(),
        DType::Float64 => doubles.into(),
        DType::Complex64 => floats.complex(floats.flip([0])).into(),
        DType::Complex128 => doubles.complex(doubles.flip([0])).into(),
        // Enough for the wide loads, and a tail.
        _ => AnyTensor::from(bits.repeat([2]).slice(1..).contiguous()).to_dtype(dtype),
    }
}

/// Of each part. A NaN's payload is no part of the rules.
fn bits(x: &AnyTensor) -> Vec<u64> {
    let x = x.to(Device::Cpu);
    if !x.dtype().is_differentiable() {
        return x.cast::<u64>().into_vec();
    }
    let parts = x.cast::<Complex<f64>>().into_vec().into_iter().flat_map(|z| [z.re, z.im]);
    parts.map(|part| if part.is_nan() { 1 } else { part.to_bits() }).collect()
}

#[test]
fn all_289_have_the_cpus_bits() {
    manual_seed(0);
    for &from in DType::ALL {
        let here = samples(from);
        let there = here.to(gpu());
        for &to in DType::ALL {
            let (got, wanted) = (bits(&there.to_dtype(to)), bits(&here.to_dtype(to)));
            let wrong = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted);
            assert_eq!((got.len(), wrong.map(|at| (at, got[at], wanted[at]))), (wanted.len(), None), "{from} to {to}");
        }
    }
}

/// Every tie of either float8 is an f16, and so are its neighbours.
#[test]
fn float8_rounds_moves_and_sums_as_on_the_cpu() {
    fn check<T: tensor_core::Ordered<Sum = f32>>() {
        let here = samples(DType::Float16).cast::<T>();
        assert_eq!(bits(&samples(DType::Float16).to(gpu()).cast::<T>().into()), bits(&here.into()));
        crate::support::assert_equal_on_both(|| {
            let x = crate::support::whole::<f32>(&[5, 70]).with_grad();
            let (codes, rows) = (x.cast::<T>(), Tensor::new([4, 0, 4]));
            let added = codes.index_add(0, &rows, codes.index_select(0, &rows));
            let all = [added.float(), codes.sum(0), codes.max(1).float(), codes.sort(1).0.float()];
            (all[0].sum(..) + all[1].sum(..)).backward();
            all.into_iter().chain(x.grad()).collect()
        });
    }
    check::<f8e4m3>();
    check::<f8e5m2>();
}
