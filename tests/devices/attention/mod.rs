//! Flash attention against f64. `layers.rs` has the tests of the portable form.
//!
//! Each new mix of dtype, head size and masks compiles six kernels, so most cases share a few mixes. `thorough` has the
//! others, which the short form of `scripts/test_devices.sh` leaves out.

mod cases;
mod decoding;
mod packed;
mod scores;
mod stand_in;
mod thorough;

use crate::support::{gpu, is_apart};
use cases::{Case, Placing, limit, relative_error};
use tensor_core::nn::{Masks, scaled_dot_product_attention as attend};
use tensor_core::prelude::*;

/// Runs the test with `wgmma` where the device has it, and on the stand-in also with `mma.sync`, in the other order of
/// threads and with blocks that end at guard pages. Cases without a NaN go without `mend`, which would cover up a stray one.
fn on_both_kernels(mends: bool, test: impl Fn()) {
    let mend = ("TENSOR_CORE_DEVICE_MEND", if mends { "1" } else { "0" });
    let other = [mend, ("STAND_IN_ARCHITECTURE", "80"), ("STAND_IN_REVERSED", "1"), ("TENSOR_CORE_DEVICE_CACHE", "0")];
    if is_apart(&[mend]) || std::env::var_os("STAND_IN").is_some() && is_apart(&other) {
        test();
    }
}

/// All that a kernel can have at once: a learned bias, masks, dropout, and values that are narrower than the keys.
fn loaded(queries: usize, keys: usize) -> Case {
    Case { columns: [128, 72], learned: true, dropout: 0.3, ..Case::new(queries, keys, 0) }
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn lengths_around_the_tiles() {
    on_both_kernels(false, || {
        let cached = |queries, keys| Case { cached: true, ..Case::new(queries, keys, 64).causal().heads(&[2], &[1]) };
        let cases = [
            Case::new(150, 203, 64),
            Case::new(257, 257, 64).causal().heads(&[1, 4], &[1, 2]),
            Case::new(70, 1, 64),
            // Some keys are seen by no query, and some queries see all keys.
            Case::new(65, 200, 64).causal(),
            Case::new(140, 30, 64).causal(),
            // One pair of a tile is hidden, and one is seen.
            cached(130, 192),
            cached(130, 131),
            Case { cached: true, ..Case::new(1, 130, 64).causal().heads(&[2, 6], &[2, 2]) },
            Case { scale: Some(0.75), ..Case::new(40, 200, 64) },
        ];
        cases.iter().for_each(Case::check::<bf16>);
        cases[2].check_repeats::<bf16>();
    });
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn leading_axes_broadcast_and_any_layout_serves() {
    on_both_kernels(false, || {
        let small = Case::new(9, 11, 64).causal();
        let leading: [[&[usize]; 3]; 7] = [
            [&[], &[], &[]],
            [&[3], &[3], &[3]],
            [&[2, 1], &[1, 3], &[3]],
            [&[2, 4], &[2, 4], &[2, 1]],
            [&[2, 4], &[2, 2], &[2, 1]],
            [&[2, 3, 2], &[2, 1, 1], &[1, 3, 1]],
            [&[], &[2, 2], &[]],
        ];
        leading.into_iter().for_each(|leading| Case { leading, ..small }.check::<bf16>());
        for placing in [Placing::Aligned, Placing::Misaligned, Placing::ByColumns] {
            Case { placing, ..small }.check::<bf16>();
            Case { placing, columns: [61, 57], ..small }.check::<bf16>();
        }
    });
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn masks_a_learned_bias_and_dropout() {
    on_both_kernels(false, || {
        let cases = [
            Case { bias: Some(&[2, 70, 135]), padding: Some(&[2, 135]), ..loaded(70, 135) },
            Case { bias: Some(&[133, 68]), hidden: Some(&[133, 68]), ..loaded(133, 68).causal() },
            Case { bias: Some(&[2, 1, 9, 10]), hidden: Some(&[9, 10]), dropout: 1.0, ..loaded(9, 10) },
            // A window's mask, which repeats along the images.
            Case { bias: Some(&[2, 5, 7]), hidden: Some(&[3, 1, 5, 7]), ..loaded(5, 7).heads(&[2, 3, 2], &[2, 3, 1]) },
            Case { bias: Some(&[5, 7]), hidden: Some(&[2, 1, 2, 1, 5, 7]), ..loaded(5, 7).heads(&[2, 2, 2, 1], &[1]) },
        ];
        cases.iter().for_each(Case::check::<f16>);
        cases[0].check_repeats::<f16>();
    });
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn a_hidden_nan_stays_hidden() {
    on_both_kernels(true, || {
        for spoilt in [&[1, 2][..], &[2], &[0, 3]] {
            // The last key is seen by one query or by none.
            Case { spoilt, ..Case::new(34, 34, 64).causal().heads(&[2], &[1]) }.check::<bf16>();
            Case { spoilt, ..Case::new(20, 24, 64).causal().heads(&[1], &[1]) }.check::<bf16>();
        }
        Case { spoilt: &[1, 2], bias: Some(&[18, 21]), padding: Some(&[2, 21]), ..loaded(18, 21) }.check::<f16>();
    });
}

/// All values share a large part, which changes no gradient of a query or a key, but makes the result's rounding coarse.
#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn with_few_keys_the_rounding_of_the_result_reaches_no_gradient() {
    fn run<T: Float>([query, key, value, seed]: [Tensor<T>; 4]) -> [Tensor<f64>; 2] {
        let (query, key) = (query.with_grad(), key.with_grad());
        attend(&query, &key, &value, &Masks::causal()).backward_with(&seed);
        [query, key].map(|x| x.grad().unwrap().cpu().cast())
    }
    on_both_kernels(false, || {
        manual_seed(5);
        for keys in [3, 64] {
            let draw = |(rows, shared): (usize, f32)| (Tensor::<f32>::randn([2, rows, 64]) + shared).cast::<bf16>();
            let inputs = [(70, 0.0), (keys, 0.0), (keys, 30.0), (70, 0.0)].map(draw);
            let wanted = run(inputs.each_ref().map(|x| x.cast::<f64>()));
            for (got, wanted) in run(inputs.map(|x| x.to(gpu()))).iter().zip(wanted) {
                assert!(relative_error(got, &wanted) < limit::<bf16>(), "{keys} keys");
            }
        }
    });
}

/// The second batch has scores of about 1e12, and the first has ordinary ones.
#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn huge_scores_give_all_the_weight_to_the_largest() {
    fn run<T: Float>([query, key, value]: [Tensor<T>; 3]) -> [Tensor<f64>; 2] {
        let value = value.with_grad();
        let result = attend(&query, &key, &value, &Masks::causal());
        result.backward_with(&value.detach());
        [result.detach(), value.grad().unwrap()].map(|x| x.cpu().cast())
    }
    on_both_kernels(true, || {
        manual_seed(7);
        let loudness = Tensor::<f32>::new([1.0, 1e6]).reshape([2, 1, 1]);
        let mut inputs = [(); 3].map(|()| Tensor::<f32>::randn([2, 20, 64]));
        // Two keys tie.
        let first = inputs[1].select(1, 0).contiguous();
        inputs[1].slice_assign((.., 1), &first);
        let inputs = [&inputs[0] * &loudness, &inputs[1] * &loudness, inputs[2].clone()].map(|x| x.cast::<bf16>());
        let wanted = run(inputs.each_ref().map(|x| x.cast::<f64>()));
        for (got, wanted) in run(inputs.map(|x| x.to(gpu()))).iter().zip(wanted) {
            assert!(relative_error(got, &wanted) < limit::<bf16>());
        }
    });
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn later_positions_change_no_bit_of_earlier_ones() {
    on_both_kernels(false, || {
        manual_seed(1);
        let x = Tensor::<f32>::randn([2, 200, 64]);
        let mut louder = x.clone();
        louder.slice_assign((.., 163..), &x.slice((.., 163..)) * 9.0);
        let earlier = |x: &Tensor<f32>| {
            let (query, key) = (x.cast::<bf16>().to(gpu()), x.flip(-1).cast::<bf16>().to(gpu()));
            attend(&query, &key, &key, &Masks::causal()).slice((.., ..163)).cpu()
        };
        assert!(earlier(&x).equal(&earlier(&louder)));
    });
}
