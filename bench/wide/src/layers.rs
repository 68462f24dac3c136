//! Products and layers.

use crate::harness::{Bench, VOCABULARY, Work, data, floats, ids, op, plain};
use tensor_core::{nn, prelude::*};

/// In `layout`, a `t` makes that operand a transposed view.
fn product<T: Float>([m, k, n]: [usize; 3], layout: &str) -> Work {
    let a = if layout.starts_with('t') { data::<T>(&[k, m]).t() } else { data(&[m, k]) };
    let b = if layout.ends_with('t') { data::<T>(&[n, k]).t() } else { data(&[k, n]) };
    plain(move || a.matmul(&b))
}

pub fn matmul(b: &Bench) {
    for n in [256, 1024, 2048] {
        b.case(&format!("matmul/f32_{n}"), || product::<f32>([n; 3], "nn"));
    }
    for n in [256, 2048] {
        b.case(&format!("matmul/bf16_{n}"), || product::<bf16>([n; 3], "nn"));
    }
    b.case("matmul/f64_1024", || product::<f64>([1024; 3], "nn"));
    b.case("matmul/f16_256", || product::<f16>([256; 3], "nn"));
    for m in [1, 4, 16] {
        b.case(&format!("matmul/f32_decode_m{m}"), || product::<f32>([m, 2048, 5632], "nt"));
        b.case(&format!("matmul/bf16_decode_m{m}"), || product::<bf16>([m, 2048, 5632], "nt"));
    }
    b.case("matmul/f16_decode_m1", || product::<f16>([1, 2048, 5632], "nt"));
    for layout in ["nt", "tn"] {
        b.case(&format!("matmul/f32_1024_{layout}"), || product::<f32>([1024; 3], layout));
    }
    b.case("matmul/batched_96x128x64", || {
        op([floats(&[96, 128, 64]), floats(&[96, 128, 64])], |[q, k]| q.matmul(k.transpose(1, 2)))
    });
    b.case("matmul/batched_4096x8x8", || op([floats(&[4096, 8, 8]), floats(&[4096, 8, 8])], |[x, y]| x.matmul(y)));
}

fn dense<T: Float>(rows: usize, inputs: usize, outputs: usize) -> Work {
    op([data::<T>(&[rows, inputs]), data(&[outputs, inputs]), data(&[outputs])], |[x, w, bias]| {
        nn::Linear::from_weights(w.clone(), Some(bias.clone())).forward(x)
    })
}

pub fn linear(b: &Bench) {
    b.case("linear/f32_512x768x3072_fwdbwd", || dense::<f32>(512, 768, 3072));
    b.case("linear/bf16_512x768x3072_fwdbwd", || dense::<bf16>(512, 768, 3072));
    b.case("linear/f32_32x784x256_fwdbwd", || dense::<f32>(32, 784, 256));
}

fn convolution<T: Float>(x: &[usize], w: &[usize], stride: usize, padding: usize) -> Work {
    let options = nn::ConvOptions::new().stride(stride).padding(padding).groups(x[1] / w[1]);
    let run = if x.len() == 3 { nn::conv1d::<T> } else { nn::conv2d::<T> };
    op([data(x), data(w)], move |[x, w]| run(x, w, None, &options))
}

pub fn conv(b: &Bench) {
    for pass in ["fwd", "fwdbwd"] {
        // Images need no gradient.
        b.case(&format!("conv/stem_{pass}"), || {
            let (x, options) = (floats(&[4, 3, 224, 224]), nn::ConvOptions::new().stride(2).padding(3));
            op([floats(&[64, 3, 7, 7])], move |[w]| nn::conv2d(&x, w, None, &options))
        });
        b.case(&format!("conv/3x3_{pass}"), || convolution::<f32>(&[8, 64, 56, 56], &[64, 64, 3, 3], 1, 1));
        b.case(&format!("conv/3x3_bf16_{pass}"), || convolution::<bf16>(&[8, 64, 56, 56], &[64, 64, 3, 3], 1, 1));
        b.case(&format!("conv/1x1_{pass}"), || convolution::<f32>(&[8, 512, 28, 28], &[128, 512, 1, 1], 1, 0));
        b.case(&format!("conv/depthwise_{pass}"), || convolution::<f32>(&[8, 384, 14, 14], &[384, 1, 3, 3], 1, 1));
        b.case(&format!("conv/1d_whisper_{pass}"), || convolution::<f32>(&[1, 384, 3000], &[384, 384, 3], 2, 1));
        b.case(&format!("conv/patches_{pass}"), || convolution::<f32>(&[4, 3, 224, 224], &[384, 3, 16, 16], 16, 0));
        b.case(&format!("conv/depthwise_stride_{pass}"), || {
            convolution::<f32>(&[1, 96, 112, 112], &[96, 1, 3, 3], 2, 1)
        });
        b.case(&format!("conv/depthwise_small_{pass}"), || convolution::<f32>(&[8, 960, 7, 7], &[960, 1, 5, 5], 1, 2));
        b.case(&format!("conv/transposed_{pass}"), || {
            let options = nn::ConvOptions::new().stride(2).padding(1);
            op([floats(&[8, 128, 16, 16]), floats(&[128, 64, 4, 4])], move |[x, w]| {
                nn::conv_transpose2d(x, w, None, &options)
            })
        });
        b.case(&format!("conv/3d_{pass}"), || {
            let options = nn::ConvOptions::new().padding(1);
            op([floats(&[2, 32, 16, 32, 32]), floats(&[32, 32, 3, 3, 3])], move |[x, w]| {
                nn::conv3d(x, w, None, &options)
            })
        });
    }
    b.case("conv/3x3_512x7x7_batch1_fwd", || convolution::<f32>(&[1, 512, 7, 7], &[512, 512, 3, 3], 1, 1));
    b.case("conv/depthwise_7x7_bf16_fwd", || convolution::<bf16>(&[4, 96, 56, 56], &[96, 1, 7, 7], 1, 3));
}

pub fn pool(b: &Bench) {
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("pool/max3x3_{pass}"), || {
            let layer = nn::MaxPool2d::new(3).stride(2).padding(1);
            op([floats(&[4, 64, 112, 112])], move |[x]| layer.forward(x))
        });
    }
    b.case("pool/avg2x2_fwd", || op([floats(&[4, 128, 56, 56])], |[x]| nn::avg_pool2d(x, 2)));
    b.case("pool/global_avg_fwd", || op([floats(&[16, 2048, 7, 7])], |[x]| nn::adaptive_avg_pool2d(x, 1)));
    b.case("pool/adaptive_avg_fwd", || op([floats(&[8, 256, 13, 13])], |[x]| nn::adaptive_avg_pool2d(x, 6)));
    b.case("pool/pixel_shuffle_fwd", || op([floats(&[2, 256, 64, 64])], |[x]| nn::pixel_shuffle(x, 2)));
    let resize = |name: &str, shape: [usize; 4], layer: nn::Upsample| {
        b.case(&format!("pool/{name}"), || op([floats(&shape)], move |[x]| layer.forward(x)));
    };
    let double = |mode| nn::Upsample::by_factor(2.0, mode);
    resize("nearest2x", [2, 64, 64, 64], double(nn::Interpolation::Nearest));
    resize("bilinear2x", [2, 64, 64, 64], double(nn::Interpolation::Bilinear));
    resize("bilinear2x_fwdbwd", [2, 64, 64, 64], double(nn::Interpolation::Bilinear));
    resize(
        "bicubic_antialias",
        [1, 3, 768, 1024],
        nn::Upsample::to_size(224, nn::Interpolation::Bicubic).antialias(true),
    );
}

fn layer_norm<T: Float>() -> Work {
    op([data::<T>(&[8, 256, 768]), data(&[768]), data(&[768])], |[x, w, bias]| {
        nn::layer_norm(x, 768, Some(w), Some(bias), 1e-5)
    })
}

pub fn norm(b: &Bench) {
    let images = |shape: [usize; 4]| [floats(&shape), floats(&shape[1..2]), floats(&shape[1..2])];
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("norm/layer_{pass}"), layer_norm::<f32>);
        b.case(&format!("norm/rms_{pass}"), || {
            op([floats(&[512, 2048]), floats(&[2048])], |[x, w]| nn::rms_norm(x, 2048, Some(w), 1e-5))
        });
        b.case(&format!("norm/group_{pass}"), || {
            op(images([2, 320, 32, 32]), |[x, w, bias]| nn::group_norm(x, 32, Some(w), Some(bias), 1e-5))
        });
    }
    b.case("norm/layer_bf16_fwd", layer_norm::<bf16>);
    b.case("norm/batch_eval_fwd", || {
        let (mean, variance) = (floats(&[64]), floats(&[64]) + 3.0);
        op(images([8, 64, 56, 56]), move |[x, w, bias]| {
            nn::batch_norm(x, Some((&mean, &variance)), Some(w), Some(bias), 1e-5)
        })
    });
    for (name, shape) in [("56x56", [8, 64, 56, 56]), ("7x7", [32, 512, 7, 7])] {
        b.case(&format!("norm/batch_train_{name}_fwdbwd"), || {
            op(images(shape), |[x, w, bias]| nn::batch_norm(x, None, Some(w), Some(bias), 1e-5))
        });
    }
}

fn cross_entropy<T: Float>() -> Work {
    let labels = ids(VOCABULARY, &[128]);
    op([data::<T>(&[128, VOCABULARY])], move |[x]| nn::cross_entropy(x, &labels))
}

pub fn softmax(b: &Bench) {
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("softmax/50k_{pass}"), || op([floats(&[64, VOCABULARY])], |[x]| x.softmax(-1)));
    }
    b.case("softmax/8_experts_fwd", || op([floats(&[16384, 8])], |[x]| x.softmax(-1)));
    b.case("softmax/cross_entropy_50k_fwdbwd", cross_entropy::<f32>);
    b.case("softmax/cross_entropy_50k_bf16_fwdbwd", cross_entropy::<bf16>);
}

/// The heads are strided views, as after a projection.
fn prefill<T: Float>(batch: usize, heads: usize, length: usize) -> Work {
    op([(); 3].map(|_| data::<T>(&[batch, length, heads, 64]).transpose(1, 2)), |[q, k, v]| {
        nn::scaled_dot_product_attention(q, k, v, &nn::Masks::causal())
    })
}

define_ops! {
    fn alibi(score: f32, slope: f32, query: i64, key: i64) -> f32 { score + slope * (key - query).cast::<f32>() }
}

/// Causal attention of four heads to 4,096 tokens, with more masks of this kind.
fn long_attention<T: Float>(kind: &'static str) -> Work {
    let (slopes, keys) =
        (Tensor::new([0.25, 0.0625, 0.015625, 0.00390625]).reshape([4, 1, 1]), Tensor::arange(0, 4096, 1));
    op([(); 3].map(|_| data::<T>(&[1, 4096, 4, 64]).transpose(1, 2)), move |[q, k, v]| {
        let masks = match (kind, nn::Masks::causal()) {
            ("alibi", masks) => masks.scores(|score| alibi(score, &slopes, keys.unsqueeze(1), &keys)),
            ("soft_cap", masks) => masks.scores(|score: &Tensor<f32>| (score / 50).tanh() * 50),
            ("window", masks) => masks.window(128),
            ("documents", masks) => masks.documents(&keys.floor_divide(1000)),
            (_, masks) => masks,
        };
        nn::scaled_dot_product_attention(q, k, v, &masks)
    })
}

/// Writes position 2048 of a cache, and attends to all.
fn decode<T: Float>() -> Work {
    let [keys, values] = [(); 2].map(|_| data::<T>(&[1, 12, 2048, 64]));
    let [q, k, v] = [(); 3].map(|_| data::<T>(&[1, 12, 1, 64]));
    let mut cache = nn::KvCache::new();
    let _ = cache.attend(&q, &keys, &values, &nn::Masks::none());
    plain(move || {
        cache.truncate(2047);
        cache.attend(&q, &k, &v, &nn::Masks::causal())
    })
}

pub fn attention(b: &Bench) {
    for (heads, length) in [(12, 128), (12, 1024), (4, 4096)] {
        b.case(&format!("attention/causal_{length}_fwd"), || prefill::<f32>(1, heads, length));
    }
    b.case("attention/causal_1024_bf16_fwd", || prefill::<bf16>(1, 12, 1024));
    b.case("attention/causal_512_fwdbwd", || prefill::<f32>(2, 12, 512));
    for kind in ["long", "alibi", "soft_cap", "window", "documents"] {
        for pass in ["fwd", "fwdbwd"] {
            b.case(&format!("attention/{kind}_f32_{pass}"), || long_attention::<f32>(kind));
            b.case(&format!("attention/{kind}_bf16_{pass}"), || long_attention::<bf16>(kind));
        }
    }
    b.case("attention/decode_2048", decode::<f32>);
    b.case("attention/decode_2048_bf16", decode::<bf16>);
    b.case("attention/decode_2048_grouped", || {
        op([floats(&[1, 32, 1, 64]), floats(&[1, 4, 2048, 64]), floats(&[1, 4, 2048, 64])], |[q, k, v]| {
            nn::scaled_dot_product_attention(q, k, v, &nn::Masks::none())
        })
    });
}
