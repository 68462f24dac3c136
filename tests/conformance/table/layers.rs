//! The functions of `nn` that resize, pool, normalise and compare, and attention with shared heads.

use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::{Call, rows};
use tensor_core::nn::{self, Interpolation, Reduction};
use tensor_core::prelude::*;

/// Sums of up to 50 terms near 1, in another order than PyTorch's.
const SUMS: Tolerance = ulps(16, 32).cancels();
const LOSSES: Tolerance = ulps(4, 4).cancels();

fn upsample(call: &Call) -> nn::Upsample {
    use Interpolation::*;
    let names = ["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"];
    let mode = [Nearest, NearestExact, Linear, Bilinear, Trilinear, Bicubic, Area][call.choice("mode", &names)];
    let layer = match &call.numbers("factor")[..] {
        [] => nn::Upsample::to_size(call.list("size"), mode),
        factors => nn::Upsample::by_factors(factors, mode),
    };
    layer.align_corners(call.flag("corners")).antialias(call.flag("antialias"))
}

fn options(call: &Call) -> nn::ConvOptions {
    let options = nn::ConvOptions::new().stride(call.list("stride")).padding(call.list("padding"));
    options.dilation(call.list("dilation")).output_padding(call.list("extra")).groups(call.get("groups"))
}

pub fn reduction(call: &Call) -> Reduction {
    [Reduction::Mean, Reduction::Sum, Reduction::None, Reduction::Mean]
        [call.choice("reduction", &["mean", "sum", "none", "batchmean"])]
}

pub fn weights() -> Tensor<f32> {
    Tensor::new([1.0, 2.0, 0.5])
}

rows! {
    "nn.interpolate": Float, SUMS, |x; c| upsample(c).forward(x);
    "nn.conv_transpose1d": Float, SUMS, |x, w, bias; c| nn::conv_transpose1d(x, w, Some(bias), &options(c));
    "nn.conv_transpose2d": Float, SUMS, |x, w, bias; c| nn::conv_transpose2d(x, w, Some(bias), &options(c));
    "nn.conv3d": Float, SUMS, |x, w, bias; c| nn::conv3d(x, w, Some(bias), &options(c));
    "nn.adaptive_avg_pool1d": Float, LOSSES, |x; c| nn::adaptive_avg_pool1d(x, c.list("size"));
    "nn.adaptive_avg_pool2d": Float, LOSSES, |x; c| nn::adaptive_avg_pool2d(x, c.list("size"));
    "nn.adaptive_avg_pool3d": Float, LOSSES, |x; c| nn::adaptive_avg_pool3d(x, c.list("size"));
    "nn.adaptive_max_pool1d": Float, EXACT.summed(), |x; c| nn::adaptive_max_pool1d(x, c.list("size"));
    "nn.adaptive_max_pool2d": Float, EXACT.summed(), |x; c| nn::adaptive_max_pool2d(x, c.list("size"));
    "nn.adaptive_max_pool3d": Float, EXACT.summed(), |x; c| nn::adaptive_max_pool3d(x, c.list("size"));
    "nn.group_norm": Float, SUMS, |x, w, bias; c| nn::group_norm(x, c.get("groups"), Some(w), Some(bias), 1e-5);
    "nn.instance_norm": Float, SUMS, |x, w, bias| nn::instance_norm(x, Some(w), Some(bias), 1e-5);
    "nn.pixel_shuffle": Element, EXACT, |x; c| nn::pixel_shuffle(x, c.get("n"));
    "nn.pixel_unshuffle": Element, EXACT, |x; c| nn::pixel_unshuffle(x, c.get("n"));
    "nn.normalize": Float, LOSSES, |x; c| nn::normalize(x, c.int("p"), c.int("axis"), 0.1);
    "nn.cosine_similarity": Float, ulps(4, 16).cancels(), |a, b; c| nn::cosine_similarity(a, b, c.int("axis"), 0.1);
    "nn.scaled_dot_product_attention/shared_heads": Float, SUMS, |q, k, v, bias, padding: bool; c| {
        let masks = if c.flag("causal") { nn::Masks::causal() } else { nn::Masks::none() };
        nn::scaled_dot_product_attention(q, k, v, &masks.bias(bias).padding(padding))
    };
    "nn.l1_loss": Float, LOSSES, |x, y; c| nn::L1Loss::new().reduction(reduction(c)).forward(x, y);
    "nn.smooth_l1_loss": Float, LOSSES, |x, y; c| {
        nn::SmoothL1Loss::new().beta(c.get("beta")).reduction(reduction(c)).forward(x, y)
    };
    "nn.kl_div": Float, LOSSES, |x, y; c| {
        let loss = nn::KlDivLoss::new().log_target(c.flag("log_target")).reduction(reduction(c));
        if c.text("reduction") == "batchmean" { loss.batch_mean() } else { loss }.forward(x, y)
    };
    "nn.kl_div/zeros": Float, LOSSES, |x; c| {
        nn::KlDivLoss::new().reduction(reduction(c)).forward(x, &to_tensor([0.0, 1.0, 0.5]))
    };
    "nn.binary_cross_entropy": Float, LOSSES, |x, y; c| nn::BceLoss::new().reduction(reduction(c)).forward(x, y);
    "nn.binary_cross_entropy/weight": Float, LOSSES, |x| {
        let target = to_tensor([[0.0, 1.0, 1.0], [1.0, 0.0, 0.25]]);
        nn::BceLoss::new().weight(&weights()).reduction(Reduction::None).forward(x, &target)
    };
    "nn.nll_loss": Float, LOSSES, |x, labels: i64; c| {
        let loss = nn::NllLoss::new().ignore_index(-7).reduction(reduction(c));
        if c.flag("weighs") { loss.weight(&weights()) } else { loss }.forward(x, labels)
    };
}
