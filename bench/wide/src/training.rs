//! Products in eight bits and by groups, losses, sampling of images, first weights and distributions.

use crate::harness::{Bench, data, floats, ids, op, plain};
use tensor_core::nn::{self, BagMode, BagOptions, ConvOptions, GridOptions, GridPadding, Interpolation, init};
use tensor_core::{f8e4m3, prelude::*};

pub fn products(b: &Bench) {
    b.case("products/scaled_float8", || {
        let [x, weight] = [[512, 1024], [1024, 1024]].map(|shape| floats(&shape).cast::<f8e4m3>());
        let scale = Tensor::new(0.5);
        plain(move || x.scaled_matmul::<_, bf16>(&weight.t(), &scale, &scale))
    });
    for (name, rows, inner) in [("512x1024", 512, 1024), ("512x4096", 512, 4096), ("32x4096", 32, 4096)] {
        b.case(&format!("products/scaled_i8_{name}"), || {
            let [x, weight] = [[rows, inner], [1024, inner]].map(|shape| (floats(&shape) * 63).cast::<i8>());
            let (of_rows, of_columns) = (floats(&[rows, 1]), floats(&[1, 1024]));
            plain(move || x.scaled_matmul::<_, f32>(&weight.t(), &of_rows, &of_columns))
        });
    }
    b.case("products/float8_linear_fwdbwd", || {
        op::<bf16, 2>([data(&[512, 768]), data(&[768, 768])], |[x, weight]| {
            nn::Float8Linear::from(nn::Linear::from_weights(weight.clone(), None)).forward(x)
        })
    });
    grouped::<f32>(b, "f32");
    grouped::<bf16>(b, "bf16");
    projected::<f32>(b, "f32");
    projected::<bf16>(b, "bf16");
}

fn grouped<T: Float>(b: &Bench, dtype: &str) {
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("products/grouped_{dtype}_{pass}"), || {
            let sizes = Tensor::<i64>::new([400, 112, 0, 256, 304, 208, 512, 256]);
            op::<T, 2>([data(&[2048, 256]), data(&[8, 256, 512])], move |[x, w]| x.grouped_matmul(w, &sizes))
        });
    }
}

/// PyTorch's side of both is the two ops apart.
fn projected<T: Float>(b: &Bench, dtype: &str) {
    type Loss<T> = fn(&Tensor<T>, &Tensor<T>, &Tensor<i64>) -> Tensor<T>;
    let apart: Loss<T> = |x, weight, labels| nn::cross_entropy(&x.matmul(weight.t()), labels);
    for (name, loss) in [("linear_cross_entropy", nn::linear_cross_entropy as Loss<T>), ("two_ops_apart", apart)] {
        b.case(&format!("products/{name}_{dtype}_fwdbwd"), || {
            let labels = ids(16384, &[2048]);
            op([data(&[2048, 128]), data::<T>(&[16384, 128]) * 0.0625], move |[x, weight]| loss(x, weight, &labels))
        });
    }
}

pub fn warps(b: &Bench) {
    let options = GridOptions::new();
    for (name, channels, options) in [
        ("rgb_fwd", 3, options),
        ("rgb_fwdbwd", 3, options),
        ("features_fwd", 32, options),
        ("features_fwdbwd", 32, options),
        ("nearest_fwd", 3, options.mode(Interpolation::Nearest).padding_mode(GridPadding::Border)),
        ("bicubic_fwd", 3, options.mode(Interpolation::Bicubic).padding_mode(GridPadding::Reflection)),
    ] {
        b.case(&format!("warps/grid_sample_{name}"), || {
            let side = if channels == 3 { 128 } else { 64 };
            let inputs = [floats(&[8, channels, side, side]), floats(&[8, side, side, 2]) * 0.55];
            op(inputs, move |[x, grid]| nn::grid_sample(x, grid, &options))
        });
    }
    for pass in ["fwd", "fwdbwd"] {
        let padded = || ConvOptions::new().padding(1);
        b.case(&format!("warps/affine_grid_{pass}"), || {
            op([floats(&[8, 2, 3])], |[theta]| nn::affine_grid(theta, [8, 3, 128, 128], false))
        });
        b.case(&format!("warps/unfold_{pass}"), || {
            op([floats(&[8, 32, 32, 32])], move |[x]| nn::unfold(x, 3, &padded()))
        });
        b.case(&format!("warps/fold_{pass}"), || {
            op([floats(&[8, 288, 1024])], move |[x]| nn::fold(x, [32, 32], 3, &padded()))
        });
    }
    b.case("warps/unfold_patches", || {
        op([floats(&[8, 3, 224, 224])], |[x]| nn::unfold(x, 16, &ConvOptions::new().stride(16)))
    });
}

pub fn sequences(b: &Bench) {
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("sequences/ctc_loss_{pass}"), || {
            let (targets, steps, lengths) = (ids(31, &[16, 50]) + 1, ids(50, &[16]) + 150, ids(20, &[16]) + 30);
            op([floats(&[200, 16, 32])], move |[x]| nn::ctc_loss(&x.log_softmax(-1), &targets, &steps, &lengths))
        });
        for (name, mode) in [("sum", BagMode::Sum), ("mean", BagMode::Mean), ("max", BagMode::Max)] {
            b.case(&format!("sequences/embedding_bag_{name}_{pass}"), || {
                let (words, offsets) = (ids(20_000, &[40_960]), Tensor::<i64>::arange(0, 40_960, 20));
                let options = BagOptions::new().mode(mode).offsets(&offsets);
                op([floats(&[20_000, 64])], move |[weight]| nn::embedding_bag(&words, weight, &options))
            });
        }
    }
}

pub fn distributions(b: &Bench) {
    const SHAPE: [usize; 2] = [1024, 768];
    let first = |name: &str, draw: fn() -> Tensor<f32>| b.case(&format!("random/init_{name}"), || plain(draw));
    first("xavier_uniform", || init::xavier_uniform(SHAPE, 1.0));
    first("kaiming_normal", || init::kaiming_normal(SHAPE, init::Fan::In, init::Nonlinearity::Relu));
    first("trunc_normal", || init::trunc_normal(SHAPE, 0.0, 0.02, -0.04, 0.04));
    first("trunc_normal_wide", || init::trunc_normal(SHAPE, 0.0, 0.02, -2.0, 2.0));
    first("orthogonal", || init::orthogonal([512, 512], 1.0));

    let sampler = |name: &str, scale: f64, draw: fn(&[Tensor<f32>; 1]) -> Tensor<f32>| {
        b.case(&format!("random/{name}"), || op([(floats(&[512, 512]) + 2.5) * scale], draw));
    };
    sampler("exponential", 1.0, |[x]| x.exponential());
    sampler("poisson_small", 1.0, |[x]| x.poisson());
    sampler("poisson_large", 40.0, |[x]| x.poisson());
    sampler("gamma", 1.0, |[x]| x.standard_gamma());
    sampler("gamma_fwdbwd", 1.0, |[x]| x.standard_gamma());
    sampler("beta", 1.0, |[x]| x.beta(x));
    sampler("dirichlet", 1.0, |[x]| x.dirichlet());
}
