//! Each path of each kernel, at the least size that reaches it, since these also run under Oclgrind.

use crate::support::{assert_close_on_both, assert_equal_on_both, channels_last, gpu, message, whole, with_gradients};
use tensor_core::{nn, prelude::*};

#[test]
fn maps_with_wide_loads_tails_and_broadcasts() {
    fn check<T: Real>() {
        assert_equal_on_both(|| {
            let (x, row, column) = (whole::<T>(&[66, 64]), whole::<T>(&[64]), whole::<T>(&[66, 1]));
            let flat = x.flatten(0, 1);
            let mut in_place = x.contiguous() + 1;
            in_place *= &row;
            let (tail, unaligned) = (flat.slice(..4099) * 2, flat.slice(1..4100) * flat.slice(..4099));
            vec![
                &x * &row,
                &x * &column,
                x.t() * column.t(),
                tail,
                unaligned,
                in_place,
                x.slice((.., 8..)).contiguous(),
            ]
        });
    }
    check::<f32>();
    check::<bf16>();
    check::<i8>();
}

#[test]
fn maps_over_many_axes() {
    assert_equal_on_both(|| {
        let x = whole::<i32>(&[2, 3, 2, 2, 3, 2, 2]);
        vec![x.permute([6, 4, 2, 0, 5, 3, 1]) - whole::<i32>(&[3, 1, 2, 1, 2, 1])]
    });
}

#[test]
fn folds_in_one_pass_and_in_several() {
    assert_equal_on_both(|| {
        let (long, wide, cube) = (whole::<f32>(&[8200]), whole::<f32>(&[260, 33]), whole::<f32>(&[3, 5, 7]));
        vec![
            long.sum(..),
            wide.sum(0),
            wide.t().sum(0),
            wide.max(1),
            cube.sum([0, 2]),
            cube.min(1),
            (cube.abs() + 1).prod(0),
        ]
    });
    assert_equal_on_both(|| {
        let (mut long, wide) = (whole::<f32>(&[8200]), whole::<i16>(&[260, 3]));
        let before = long.argmax(0);
        long.slice_assign(8195.., f32::NAN);
        vec![before, long.argmin(0), wide.argmax(0), wide.argmin(1), wide.argmax(..)]
    });
}

#[test]
fn scans_in_parts_and_backwards() {
    assert_equal_on_both(|| {
        let (x, signs) = (whole::<f32>(&[2, 520, 2]).with_grad(), whole::<f32>(&[300]).ge(0).if_else::<f32>(1.0, -1.0));
        let short = whole::<f32>(&[3, 6]).with_grad();
        [with_gradients(x.cumsum(1), &[&x]), with_gradients(short.cumprod(1), &[&short]), vec![signs.cumprod(0)]]
            .concat()
    });
}

#[test]
fn sorts_are_stable() {
    assert_equal_on_both(|| {
        let x = whole::<f32>(&[2, 75, 2]).masked_fill(&whole::<i8>(&[75, 1]).eq(3), f32::NAN);
        vec![x.sort(1).1, x.sort_descending(1).1, whole::<i64>(&[33]).topk(5, 0).1, whole::<u8>(&[17]).sort(0).1]
    });
    // More than a group holds, with keys of 32 bits and of 64.
    assert_equal_on_both(|| {
        let far = whole::<i64>(&[2050]) * (1i64 << 40) + whole::<i64>(&[2050]);
        let top = whole::<i32>(&[3, 5]).cast::<u32>();
        vec![whole::<i16>(&[4100]).sort_descending(0).1, far.sort(0).1, top.sort(1).1, top.sort_descending(0).1]
    });
}

#[test]
fn scatters_keep_the_order_of_the_index() {
    // Random floats give other bits in any other order.
    for len in [9, 70] {
        assert_equal_on_both(|| {
            let (base, source) = (Tensor::<f32>::rand([2, 5, 3]), Tensor::<f32>::rand([2, len, 3]));
            let (each, rows) = (Tensor::<i64>::randint(0, 5, [2, len, 3]), Tensor::<i64>::randint(0, 5, [len]));
            let reads = [base.gather(1, &each), base.index_select(1, &rows), base.flip([1])];
            [
                [
                    base.scatter(1, &each, &source),
                    base.scatter_add(1, &each, &source),
                    base.index_add(1, &rows, &source),
                ],
                reads,
            ]
            .concat()
        });
    }
}

#[test]
fn bad_data_touches_nothing_outside() {
    let (x, bad) = gpu().scope(|| (Tensor::<f32>::ones([3]), Tensor::<i64>::new([1, 3, -1, i64::MAX, i64::MIN])));
    let many = bad.repeat([14]);
    assert!(message(|| x.gather(0, &bad).to_vec()).contains("index 3 "));
    assert!(message(|| x.scatter(0, &bad, 2).to_vec()).contains("index 3 "));
    assert!(message(|| x.index_add(0, &many, 2).to_vec()).contains("index 3 "));
    assert!(message(|| x.long().index_add(0, &many, 2).to_vec()).contains("index 3 "));
    assert!(message(|| bad.floor_divide(bad.zeros_like()).to_vec()).contains("by zero"));
}

#[test]
fn selections_by_value() {
    assert_equal_on_both(|| {
        let x = whole::<i64>(&[3, 20, 5]);
        vec![x.nonzero(), x.masked_select(&x.gt(1)), x.masked_select(&x.gt(9)), x.select(0, 0).t().nonzero()]
    });
}

#[test]
fn uniform_numbers_have_the_cpus_bits() {
    assert_equal_on_both(|| {
        let floats = [Tensor::<f32>::rand([37]).double(), Tensor::<bf16>::rand([5]).double(), Tensor::rand([11])];
        let kept = nn::dropout(&Tensor::<f64>::ones([50]), 0.3, true);
        [&floats[..], &[kept, floats[2].bernoulli(), floats[0].multinomial(4, false).double(), Tensor::randperm(9)]]
            .concat()
    });
    assert_equal_on_both(|| {
        vec![Tensor::<i64>::randint(-5, i64::MAX, [9]), Tensor::randint(i64::MIN, 1i128 << 63, [9])]
    });
    assert_close_on_both(1e-6, || vec![Tensor::<f32>::randn([41])]);
    assert_close_on_both(1e-14, || vec![Tensor::<f64>::randn([41])]);
}

#[test]
fn positions_of_floats_with_ties_and_nans() {
    assert_equal_on_both(|| {
        let corners =
            [[-0.0, 0.0, -0.0], [1.0, -f32::NAN, f32::NAN], [f32::NEG_INFINITY; 3], [-2.0, -1.0, f32::INFINITY]];
        let (corners, mut long) = (Tensor::new(corners), whole::<bf16>(&[2, 9000]));
        long.slice_assign((1, 8500..8502), 9);
        vec![corners.argmax(1), corners.argmin(1), corners.argmax(0), long.argmax(1), (-&long).argmin(1)]
    });
}

#[test]
fn products_in_tiles_and_thin() {
    fn check<T: Number>() {
        assert_equal_on_both(|| {
            let (a, b, heads) =
                (whole::<T>(&[66, 18]), whole::<T>(&[18, 35]), whole::<T>(&[2, 4, 3, 5]).transpose(1, 2));
            let (long, turned) = (whole::<T>(&[300]), whole::<T>(&[17, 20]));
            let three = whole::<T>(&[2, 1, 2, 2, 3]).matmul(whole::<T>(&[3, 1, 3, 2]));
            let none = whole::<T>(&[2, 0]).matmul(whole::<T>(&[0, 3]));
            vec![
                a.matmul(&b),
                turned.t().matmul(&turned),
                long.dot(&long),
                heads.matmul(heads.transpose(2, 3)),
                three,
                none,
            ]
        });
    }
    check::<f32>();
    check::<i64>();
    assert_equal_on_both(|| {
        let layer = nn::Linear::<bf16>::from_weights(whole(&[20, 270]), Some(whole(&[20])));
        vec![layer.forward(&whole(&[2, 10, 270])), layer.forward(&whole(&[270]))]
    });
}

#[test]
fn copies_that_transpose() {
    // Neither side fills its tiles, and each starts within its memory.
    let x = Tensor::<i64>::randint(0, 30000, [2, 101, 331]).cast::<i16>();
    let mut last = Tensor::<i16>::zeros([2, 331, 102]).to(gpu()).transpose(1, 2);
    last.slice_assign((.., 2..), x.to(gpu()).slice((.., 1..)));
    let first = last.contiguous().cpu();
    assert!(first.equal(&Tensor::cat(&[Tensor::zeros([2, 2, 331]), x.slice((.., 1..))], 1)));
}

#[test]
fn windows() {
    assert_equal_on_both(|| {
        let x = whole::<f32>(&[2, 4, 7, 6]).with_grad();
        let mut conv =
            nn::Conv2d::<f32>::builder(4, 6, [3, 2]).stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(2).build();
        conv.load_state_dict(&TensorMap::from([("weight", &whole::<f32>(&[6, 2, 3, 2])), ("bias", &whole(&[6]))]))
            .unwrap();
        let results = with_gradients(conv.forward(&x), &[&x]);
        results.into_iter().chain(conv.gradients().iter().map(|(_, gradient)| gradient.cast())).collect()
    });
    assert_equal_on_both(|| {
        let [x, weight, bias] = [&[2, 3, 23, 13][..], &[3, 1, 3, 2], &[3]].map(|shape| whole::<f32>(shape).with_grad());
        let each = nn::ConvOptions::new().stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(3);
        with_gradients(nn::conv2d(&x, &weight, Some(&bias), &each), &[&x, &weight, &bias])
    });
    assert_close_on_both(1e-12, || {
        let x = channels_last(&whole::<f64>(&[1, 8, 23, 23])).with_grad();
        with_gradients(nn::max_pool2d(&x, 2) + nn::adaptive_avg_pool2d(&x, 11), &[&x])
    });
    assert_close_on_both(1e-12, || {
        let x = whole::<f64>(&[1, 2, 7, 6]).with_grad();
        let most = nn::MaxPool2d::new([3, 2]).stride([2, 1]).padding(1).dilation([1, 2]).ceil_mode(true).forward(&x);
        let mean = nn::AvgPool2d::new(3).stride(2).padding(1).ceil_mode(true).count_include_pad(false).forward(&x);
        let slope = tensor_core::autograd::grad(&(most.square().sum(..) + mean.square().sum(..)), &x);
        [vec![most, mean], with_gradients(slope, &[&x])].concat()
    });
}

#[test]
fn clipping_sums_squares() {
    assert_close_on_both(1e-6, || {
        let leaves = [whole::<f32>(&[9000]).with_grad(), whole::<f32>(&[3]).with_grad()];
        leaves.iter().for_each(|leaf| leaf.set_grad(Some(&(leaf.detach() * 1e25))));
        let norm = tensor_core::optim::clip_grad_norm(&leaves, 2.0);
        vec![Tensor::new(norm as f32), leaves[0].grad().unwrap(), leaves[1].grad().unwrap()]
    });
}

#[test]
fn rows_with_their_summed_gradients() {
    define_ops! {
        fn mix<T: Float>(x: [T], weight: [T], at: i64, scale: T) -> [T] { (x - x.max()) * weight + x[at] * scale * x.sum() }
        fn centre(x: &mut [f32], least: &mut f32) { *least += x.min(); *x -= *least; }
    }
    assert_equal_on_both(|| {
        let mut all = Vec::new();
        // Few elements; rows that stay in registers, with wide loads and without; and rows too long for that.
        let shapes = [[131, 3], [2, 1100], [6, 700], [131, 33], [1, 4100], [1, 4101]];
        for x in shapes.map(|shape| whole::<f32>(&shape)).into_iter().chain([whole(&[9, 5]).t()]) {
            // With no ties, all is exact.
            let [rows, len] = x.dims();
            let x = (x + Tensor::<f32>::arange(0, len, 1).eq(1).float() * 9).with_grad();
            let (weight, scale) = (whole::<f32>(&[len]).with_grad(), whole::<f32>(&[1]).with_grad());
            all.extend(with_gradients(
                mix(&x, &weight, Tensor::<i64>::randint(0, len, [rows]), &scale),
                &[&x, &weight, &scale],
            ));
            let (mut own, mut least) = (x.detach() + 1, whole::<f32>(&[rows]));
            centre(&mut own, &mut least);
            all.extend([own, least, x.detach().t().contiguous().softmax(0).argmax(0).float()]);
        }
        all
    });
    let x = Tensor::<f32>::ones([2, 3]).to(gpu());
    assert!(message(|| mix(&x, 1, Tensor::<i64>::new([0, i64::MAX]), 1).to_vec()).contains("out of range"));
}

#[test]
fn attention_takes_nothing_from_hidden_pairs() {
    assert_close_on_both(1e-5, || {
        let spoilt = |at: usize, by: f32| {
            let mut x = Tensor::<f32>::rand([1, 2, 6, 3]);
            x.slice_assign((.., 0, at, 1), by);
            x.with_grad()
        };
        let third = Tensor::<i64>::arange(0, 6, 1).eq(2).unsqueeze(0);
        let both = [(4, nn::Masks::causal()), (2, nn::Masks::none().padding(&third))].map(|(at, masks)| {
            let [query, key, value] = [spoilt(0, 0.5), spoilt(at, f32::NAN), spoilt(at, f32::INFINITY)];
            let result = nn::scaled_dot_product_attention(&query, &key, &value, &masks);
            with_gradients(result, &[&query, &key, &value])
        });
        both.concat().iter().map(|x| x.nan_to_num(100, 200, 300)).collect()
    });
}

#[test]
fn norms_in_either_layout() {
    use crate::norms::{Layout, Norm, check};
    check::<bf16>(Norm::Batch, &[50, 24, 30], Layout::Last, [true; 2]);
    check::<f32>(Norm::Groups(2), &[2, 4, 12], Layout::First, [true; 2]);
    check::<f32>(Norm::Given, &[2, 4, 12], Layout::First, [true, false]);
    assert_close_on_both(1e-5, || {
        let layer = nn::BatchNorm::<f32>::new(4);
        let (each, x) = (nn::InstanceNorm::<f32>::builder(4).track_running_stats(true).build(), whole(&[2, 4, 12]));
        vec![layer.forward(&x), each.forward(&x), layer.running_var.unwrap().get(), each.running_var.unwrap().get()]
    });
}

#[test]
fn rows_that_are_cut_or_padded() {
    crate::sums::padded_logits(4999);
    assert_close_on_both(1e-5, || {
        // In batches, and in pieces.
        vec![whole::<f32>(&[1, 33_000]).logsumexp(1), whole::<f32>(&[4200, 17]).logsumexp(0)]
    });
}
