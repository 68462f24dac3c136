//! Fused and special losses, scaled and grouped products, patches, bags and sampling on a grid.

use super::layers::{reduction, weights};
use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::{Call, rows};
use tensor_core::nn::{self, BagMode, GridPadding, Interpolation};
use tensor_core::prelude::*;

/// Sums of up to 50 terms near 1, in another order than PyTorch's.
const SUMS: Tolerance = ulps(16, 32).cancels();

fn windows(call: &Call) -> nn::ConvOptions {
    nn::ConvOptions::new().stride(call.list("stride")).padding(call.list("padding")).dilation(call.list("dilation"))
}

fn bags(call: &Call) -> nn::BagOptions {
    let mode = [BagMode::Mean, BagMode::Sum, BagMode::Max][call.choice("mode", &["mean", "sum", "max"])];
    let mut options = nn::BagOptions::new().mode(mode).include_last_offset(call.flag("last"));
    if !call.list("offsets").is_empty() {
        options = options.offsets(&integers(call, "offsets"));
    }
    call.list("padding").into_iter().fold(options, nn::BagOptions::padding_idx)
}

fn sampling(call: &Call) -> nn::GridOptions {
    let modes = [Interpolation::Bilinear, Interpolation::Nearest, Interpolation::Bicubic];
    let paddings = [GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection];
    nn::GridOptions::new()
        .mode(modes[call.choice("mode", &["bilinear", "nearest", "bicubic"])])
        .padding_mode(paddings[call.choice("padding_mode", &["zeros", "border", "reflection"])])
        .align_corners(call.flag("align_corners"))
}

fn integers(call: &Call, key: &str) -> Tensor<i64> {
    Tensor::new(call.list(key))
}

rows! {
    "nn.linear_cross_entropy": Float, SUMS, |x, w, bias, labels: i64; c| {
        let loss = nn::CrossEntropyLoss::new().ignore_index(-7).label_smoothing(c.get("smoothing"));
        let loss = if c.flag("weighs") { loss.weight(&weights()) } else { loss };
        loss.reduction(reduction(c)).forward_linear(x, &w.t(), Some(bias), labels)
    };
    "scaled_matmul": Float, ulps(1, 0).cancels(), |a, b, scale, other; c| {
        let (a, b, scale, other) = (a.detach(), b.detach(), &scale.detach().float(), &other.detach().float());
        match c.text("kind") {
            "int8" => (a * 32).int8().scaled_matmul::<_, T>(&(b * 32).int8(), scale, other),
            "e5m2" => a.float8_e5m2().scaled_matmul(&b.float8_e4m3fn(), scale, other),
            _ => a.float8_e4m3fn().scaled_matmul(&b.float8_e4m3fn(), scale, other),
        }
    };
    "grouped_matmul": Float, SUMS, |x, matrices, sizes: i64| x.grouped_matmul(matrices, sizes);
    "nn.unfold": Float, EXACT.summed(), |x; c| nn::unfold(x, c.list("kernel_size"), &windows(c));
    "nn.fold": Float, SUMS, |x; c| nn::fold(x, c.list("output_size"), c.list("kernel_size"), &windows(c));
    "nn.embedding_bag": Float, SUMS, |weight, ids: i64; c| nn::embedding_bag(ids, weight, &bags(c));
    "nn.embedding_bag/weighted": Float, SUMS, |weight, ids: i64, each| {
        nn::embedding_bag(ids, weight, &nn::BagOptions::new().mode(BagMode::Sum).per_sample_weights(each))
    };
    "nn.grid_sample": Float, SUMS, |x, grid; c| nn::grid_sample(x, grid, &sampling(c));
    "nn.affine_grid": Float, SUMS, |theta; c| nn::affine_grid(theta, c.list("size"), c.flag("align_corners"));
    "nn.ctc_loss": Float, SUMS, |x, targets: i64; c| {
        let loss = nn::CtcLoss::new().blank(c.get("blank")).zero_infinity(c.flag("zero_infinity"));
        let (steps, lengths) = (integers(c, "steps"), integers(c, "lengths"));
        loss.reduction(reduction(c)).forward(&x.log_softmax(-1), targets, &steps, &lengths)
    };
}
