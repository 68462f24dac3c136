//! Indexing by tensors, awkward layouts and casts, statistics, special functions, losses, linear algebra and FFTs.

use crate::harness::{Bench, Work, channels_last, data, floats, ids, op, plain};
use tensor_core::{Reduce, f8e4m3, f8e5m2, fft, linalg, nn, prelude::*};

/// A case of one input.
fn unary<U: Element>(b: &Bench, name: &str, shape: &[usize], run: fn(&Tensor<f32>) -> Tensor<U>) {
    b.case(name, || {
        let x = floats(shape);
        plain(move || run(&x))
    });
}

pub fn picks(b: &Bench) {
    b.case("picks/rows", || {
        let index = ids(8192, &[32, 128]) - 4096;
        op([floats(&[8192, 256])], move |[x]| x.index(&index))
    });
    b.case("picks/pairs", || {
        let (rows, columns) = (ids(1024, &[200_000]), ids(1024, &[200_000]));
        op([floats(&[1024, 1024])], move |[x]| x.index((&rows, &columns)))
    });
    b.case("picks/mask", || {
        let mask = floats(&[1024, 1024]).gt(0);
        op([floats(&[1024, 1024])], move |[x]| x.index(&mask))
    });
    b.case("picks/put_rows", || {
        let (index, mut x, source) = (Tensor::<i64>::arange(0, 8192, 4), floats(&[8192, 256]), floats(&[2048, 256]));
        plain(move || {
            x.index_put(&index, &source);
            x.select(0, 4) * 1.0
        })
    });
    b.case("picks/put_mask", || {
        let (mask, mut x) = (floats(&[1024, 1024]).gt(0), floats(&[1024, 1024]));
        plain(move || {
            x.index_put(&mask, 0);
            x.select(0, 4) * 1.0
        })
    });
    b.case("picks/scatter_max", || {
        let index = ids(4096, &[500_000]);
        op([floats(&[4096]), floats(&[500_000])], move |[x, y]| x.scatter_reduce(0, &index, y, Reduce::Max, true))
    });
    unary(b, "picks/repeat_interleave", &[8, 512, 64], |x| x.repeat_interleave(4, 0));
}

fn convolution<T: Float>(x: &[usize; 4], w: &[usize], stride: usize) -> Work {
    let options = nn::ConvOptions::new().stride(stride).padding(w[2] / 2).groups(x[1] / w[1]);
    op([channels_last::<T>(x), data(w)], move |[x, w]| nn::conv2d(x, w, None, &options))
}

/// Convolutions of images whose channels are last, and those of a vocoder.
pub fn convolutions(b: &Bench) {
    for pass in ["fwd", "fwdbwd"] {
        let case = |name: &str, make: fn() -> Work| b.case(&format!("conv/channels_last_{name}_{pass}"), make);
        case("3x3", || convolution::<f32>(&[8, 64, 56, 56], &[64, 64, 3, 3], 1));
        case("3x3_bf16", || convolution::<bf16>(&[8, 64, 56, 56], &[64, 64, 3, 3], 1));
        case("3x3_stride", || convolution::<f32>(&[8, 128, 28, 28], &[256, 128, 3, 3], 2));
        case("1x1", || convolution::<f32>(&[8, 512, 28, 28], &[128, 512, 1, 1], 1));
        case("depthwise", || convolution::<f32>(&[8, 384, 14, 14], &[384, 1, 3, 3], 1));
    }
    b.case("conv/1d_dilated_fwd", || {
        let options = nn::ConvOptions::new().padding(9).dilation(3);
        op([floats(&[1, 64, 12000]), floats(&[64, 64, 7])], move |[x, w]| nn::conv1d(x, w, None, &options))
    });
    b.case("conv/1d_transposed_fwd", || {
        let options = nn::ConvOptions::new().stride(8).padding(4);
        op([floats(&[1, 128, 1600]), floats(&[128, 64, 16])], move |[x, w]| nn::conv_transpose1d(x, w, None, &options))
    });
}

pub fn layouts(b: &Bench) {
    unary(b, "layouts/pad_reflect_images", &[8, 64, 56, 56], |x| x.pad_reflect([1, 1, 1, 1]));
    unary(b, "layouts/pad_reflect_signals", &[16, 80, 3000], |x| x.pad_reflect([3, 3]));
    for (name, shape) in [("channels", &[256, 1, 1][..]), ("rows", &[14])] {
        b.case(&format!("layouts/in_place_chain_{name}"), || {
            let (mut x, scale, shift) = (floats(&[16, 256, 14, 14]), floats(shape) * 0.25, floats(shape));
            plain(move || {
                x *= &scale;
                x += &shift;
                x.select(0, 0) * 1.0
            })
        });
    }
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("layouts/max_pool_channels_last_{pass}"), || {
            let layer = nn::MaxPool2d::new(3).stride(2).padding(1);
            op([channels_last(&[4, 64, 112, 112])], move |[x]: &[Tensor<f32>; 1]| layer.forward(x))
        });
        b.case(&format!("layouts/avg_pool_channels_last_{pass}"), || {
            op([channels_last::<f32>(&[4, 128, 56, 56])], |[x]| nn::avg_pool2d(x, 2))
        });
    }
    b.case("layouts/global_avg_channels_last", || {
        op([channels_last::<f32>(&[16, 2048, 7, 7])], |[x]| nn::adaptive_avg_pool2d(x, 1))
    });
    unary(b, "layouts/cumsum_inner_3", &[64, 4096, 3], |x| x.cumsum(1));
    unary(b, "layouts/cumsum_inner_12", &[65536, 12], |x| x.cumsum(0));
    b.case("layouts/f64_to_bf16", || {
        let x = data::<f64>(&[128, 3072]);
        plain(move || x.cast::<bf16>())
    });
    b.case("layouts/float8_to_float8", || {
        let x = floats(&[128, 3072]).cast::<f8e4m3>();
        plain(move || x.cast::<f8e5m2>())
    });
}

pub fn statistics(b: &Bench) {
    b.case("statistics/unique", || {
        let x = ids(50_000, &[500_000]);
        plain(move || x.unique())
    });
    b.case("statistics/bincount", || {
        let x = ids(1000, &[1_000_000]);
        plain(move || x.bincount(0))
    });
    b.case("statistics/isin", || {
        let (x, others) = (ids(50_000, &[200_000]), ids(50_000, &[1000]));
        plain(move || x.isin(&others))
    });
    b.case("statistics/searchsorted", || {
        let (table, x) = (floats(&[10_000]).sort(0).0, floats(&[200_000]));
        plain(move || table.searchsorted(&x))
    });
    let rows = &[512, 1024];
    unary(b, "statistics/median", rows, |x| x.median(1));
    unary(b, "statistics/quantile", rows, |x| x.quantile(0.9, 1));
    unary(b, "statistics/histc", rows, |x| x.histc(64, -2, 2));
    unary(b, "statistics/cummax", rows, |x| x.cummax(1).0);
    unary(b, "statistics/logcumsumexp", rows, |x| x.logcumsumexp(1));
    unary(b, "statistics/nanmean", rows, |x| x.nanmean(1));
    unary(b, "statistics/cov", rows, |x| x.cov());
    b.case("statistics/cdist", || op([floats(&[1024, 64]), floats(&[1024, 64])], |[x, y]| x.cdist(y, 2)));
    b.case("statistics/cdist_l1", || op([floats(&[256, 64]), floats(&[256, 64])], |[x, y]| x.cdist(y, 1)));
}

pub fn special(b: &Bench) {
    let shape = &[128, 3072];
    unary(b, "special/erfc", shape, |x| x.erfc());
    unary(b, "special/lgamma", shape, |x| x.lgamma());
    unary(b, "special/exp2", shape, |x| x.exp2());
    unary(b, "special/logsigmoid", shape, |x| x.logsigmoid());
    unary(b, "special/hardswish", shape, |x| x.hardswish());
    b.case("special/erfinv", || op([floats(shape) * 0.49], |[x]| x.erfinv()));
    b.case("special/digamma", || op([floats(shape) + 2.5], |[x]| x.digamma()));
    b.case("special/logaddexp", || op([floats(shape), floats(shape)], |[x, y]| x.logaddexp(y)));
    b.case("special/hypot", || op([floats(shape), floats(shape)], |[x, y]| x.hypot(y)));
}

pub fn losses(b: &Bench) {
    let (shape, shares) = (&[256, 1000], || floats(&[256, 1000]) * 0.2 + 0.5);
    b.case("losses/smooth_l1_fwdbwd", || op([floats(shape), floats(shape)], |[x, y]| nn::smooth_l1_loss(x, y)));
    b.case("losses/kl_div_fwdbwd", || op([floats(shape), shares()], |[x, y]| nn::kl_div(x, y)));
    b.case("losses/bce_fwdbwd", || op([shares(), shares()], |[x, y]| nn::binary_cross_entropy(x, y)));
    b.case("losses/cosine_similarity", || {
        op([floats(shape), floats(shape)], |[x, y]| nn::cosine_similarity(x, y, 1, 1e-8))
    });
}

/// Symmetric, with eigenvalues from 1 to about 6.
fn positive<T: Float>(shape: &[usize]) -> Tensor<T> {
    let (a, n) = (data::<T>(shape), shape[shape.len() - 1]);
    a.matmul(a.transpose(-2, -1)) / n + Tensor::eye(n)
}

fn solvers<T: Float>(b: &Bench, dtype: &str) {
    b.case(&format!("linalg/cholesky_500_{dtype}"), || op([positive::<T>(&[500, 500])], |[a]| linalg::cholesky(a)));
    b.case(&format!("linalg/solve_500_{dtype}"), || {
        op([positive::<T>(&[500, 500]), data(&[500, 8])], |[a, y]| linalg::solve(a, y))
    });
}

pub fn linalg(b: &Bench) {
    solvers::<f32>(b, "f32");
    solvers::<f64>(b, "f64");
    b.case("linalg/inv_500", || op([positive::<f32>(&[500, 500])], |[a]| linalg::inv(a)));
    b.case("linalg/cholesky_2048x8x8", || op([positive::<f32>(&[2048, 8, 8])], |[a]| linalg::cholesky(a)));
    b.case("linalg/qr_512x256", || op([floats(&[512, 256])], |[a]| linalg::qr(a).0));
    b.case("linalg/svd_256", || op([floats(&[256, 256])], |[a]| linalg::svd(a).1));
    b.case("linalg/eigh_256", || op([positive::<f32>(&[256, 256])], |[a]| linalg::eigh(a).0));
}

pub fn fft(b: &Bench) {
    b.case("fft/complex_4096", || {
        let x = floats(&[4096]).complex(floats(&[4096]));
        plain(move || fft::fft(&x, 0))
    });
    unary(b, "fft/real_4096", &[4096], |x| fft::rfft(x, 0));
    unary(b, "fft/real_64x4096", &[64, 4096], |x| fft::rfft(x, 1));
    unary(b, "fft/real_2d_512", &[512, 512], |x| fft::rfftn(x, [0, 1]));
    b.case("fft/stft_whisper", || {
        let (x, window) = (floats(&[480_000]), fft::hann_window(400, true));
        plain(move || fft::stft(&x, 400, 160, &window))
    });
}
