//! Users' formulas, layers and single ops. A name that ends in `_both` is the forward and the backward pass.

use crate::case::{Case, Cases, Output};
use tensor_core::{fft, linalg, nn, prelude::*};

define_ops! {
    pub fn swiglu<T: Float>(gate: T, up: T) -> T { gate.silu() * up }

    fn alibi(score: f32, slope: f32, query: i64, key: i64) -> f32 { score + slope * (key - query).cast::<f32>() }

    fn gated<T: Float>(x: T, y: T) -> T { x * x.sigmoid() * y.tanh() + 0.5 * x }

    fn add_norm<T: Float>(x: [T], skip: [T], gain: [T]) -> ([T], [T]) {
        let h = x + skip;
        (h * (h.square().mean() + 1e-5).rsqrt() * gain, h)
    }

    fn distill<T: Float>(student: [T], teacher: [T]) -> T {
        let (s, t) = (student - student.logsumexp(), teacher - teacher.logsumexp());
        (t.exp() * (t - s)).sum()
    }

    fn quantize<T: Float>(x: [T]) -> ([i8], T) {
        let scale = x.abs().max() / 127;
        ((x / scale).round().cast::<i8>(), scale)
    }

    fn rope<T: Float>(x: [[T]; 2], cos: [T], sin: [T]) -> [[T]; 2] {
        let [a, b] = x;
        [a * cos - b * sin, b * cos + a * sin]
    }

    fn packed_swiglu<T: Float>(x: [[T]; 2]) -> [T] {
        let [gate, up] = x;
        swiglu(gate, up)
    }

    fn dropout_norm<T: Float>(x: [T], skip: [T], gain: [T]) -> [T] {
        let h = skip + if x.rand_like() < 0.1 { 0 } else { x * (1.0 / 0.9) };
        h * (h.square().mean() + 1e-5).rsqrt() * gain
    }

    fn selective_scan<T: Float>(x: [T], step: [T], rate: T) -> [T] {
        let step = step.softplus();
        (step * x).recurrence((-step * rate.abs()).exp())
    }

    fn returns<T: Float>(reward: [T], done: [bool]) -> [T] {
        reward.recurrence_reverse(if done { 0 } else { 0.99 })
    }
}

const VECTOR: &[usize] = &[1 << 26];
const SQUARE: &[usize] = &[4096, 4096];
const MATRIX: &[usize] = &[16384, 2048];
const TOKENS: &[usize] = &[32768, 4096];
const HEADS_64: &[usize] = &[16, 12, 1024, 64];
const HEADS_128: &[usize] = &[2, 32, 4096, 128];
const SEQUENCES: &[usize] = &[8, 4096, 2048];
const IMAGES: &[usize] = &[64, 64, 56, 56];

type Half = Tensor<bf16>;
type Single = Tensor<f32>;

#[rustfmt::skip]
pub const CASES: Cases = &[
    ("user/gated_both", || Case::both_ways([VECTOR; 2], |[x, y]: &[Single; 2]| gated(x, y))),
    ("user/swiglu_both", || Case::both_ways([&[16384, 8192]; 2], |[gate, up]: &[Half; 2]| swiglu(gate, up))),
    ("user/add_norm", || Case::forward([TOKENS, TOKENS, &[4096]], |[x, skip, gain]: &[Half; 3]| add_norm(x, skip, gain))),
    ("user/add_norm_both", || {
        Case::both_ways([TOKENS, TOKENS, &[4096]], |[x, skip, gain]: &[Half; 3]| add_norm(x, skip, gain).0)
    }),
    ("user/distill_both", || Case::both_ways([&[4096, 128256]; 2], |[student, teacher]: &[Half; 2]| distill(student, teacher))),
    ("user/quantize", || Case::forward([TOKENS], |[x]: &[Half; 1]| quantize(x))),
    ("user/rope", || Case::forward([HEADS_128], rotation())),
    ("user/rope_both", || Case::both_ways([HEADS_128], rotation())),
    ("user/packed_swiglu", || Case::forward([&[16384, 16384]], |[x]: &[Half; 1]| packed_swiglu(x))),
    ("user/packed_swiglu_both", || Case::both_ways([&[16384, 16384]], |[x]: &[Half; 1]| packed_swiglu(x))),
    ("user/dropout_norm", || Case::forward([TOKENS, TOKENS, &[4096]], |[x, skip, gain]: &[Half; 3]| dropout_norm(x, skip, gain))),
    ("user/dropout_norm_both", || {
        Case::both_ways([TOKENS, TOKENS, &[4096]], |[x, skip, gain]: &[Half; 3]| dropout_norm(x, skip, gain))
    }),
    ("user/selective_scan", || {
        Case::forward([SEQUENCES, SEQUENCES, &[4096]], |[x, step, rate]: &[Half; 3]| selective_scan(x, step, rate))
    }),
    ("user/selective_scan_both", || {
        Case::both_ways([SEQUENCES, SEQUENCES, &[4096]], |[x, step, rate]: &[Half; 3]| selective_scan(x, step, rate))
    }),
    ("user/returns", || Case::forward([MATRIX], discounted())),
    ("user/returns_both", || Case::both_ways([MATRIX], discounted())),

    ("attention/d64", || Case::forward([HEADS_64; 3], causal::<bf16>)),
    ("attention/d64_both", || Case::both_ways([HEADS_64; 3], causal::<bf16>)),
    ("attention/d128", || Case::forward([HEADS_128; 3], causal::<bf16>)),
    ("attention/d128_both", || Case::both_ways([HEADS_128; 3], causal::<bf16>)),
    ("attention/alibi_both", || {
        let (slopes, keys) = (Tensor::<f32>::rand([12, 1, 1]), Tensor::<i64>::arange(0, 1024, 1));
        masked(nn::Masks::causal().scores(|score| alibi(score, &slopes, keys.unsqueeze(1), &keys)))
    }),
    ("attention/soft_cap_both", || masked(nn::Masks::causal().scores(|score: &Single| (score / 50).tanh() * 50))),
    ("attention/window_both", || masked(nn::Masks::causal().window(256))),
    ("attention/documents_both", || masked(nn::Masks::causal().documents(&Tensor::<i64>::arange(0, 1024, 1).floor_divide(256)))),
    ("attention/f32_both", || Case::both_ways([&[8, 12, 1024, 64]; 3], causal::<f32>)),

    ("layer/linear_both", || Case::both_ways([&[16384, 768], &[3072, 768], &[3072]], |[x, weight, bias]: &[Half; 3]| {
        nn::Linear::from_weights(weight.clone(), Some(bias.clone())).forward(x)
    })),
    ("layer/conv_both", || conv::<bf16>(&[128, 128, 28, 28], 1)),
    ("layer/conv_f32_both", || conv::<f32>(IMAGES, 1)),
    ("layer/depthwise_f32_both", || conv::<f32>(IMAGES, 64)),
    ("layer/batch_norm_both", || Case::both_ways([&[128, 256, 56, 56], &[256], &[256]], |[x, weight, bias]: &[Half; 3]| {
        nn::batch_norm(x, None, Some(weight), Some(bias), 1e-5)
    })),
    ("layer/group_norm_both", || Case::both_ways([&[16, 320, 64, 64], &[320], &[320]], |[x, weight, bias]: &[Half; 3]| {
        nn::group_norm(x, 32, Some(weight), Some(bias), 1e-5)
    })),
    ("layer/layer_norm_both", || Case::both_ways([&[16384, 1024], &[1024], &[1024]], |[x, weight, bias]: &[Half; 3]| {
        nn::layer_norm(x, 1024, Some(weight), Some(bias), 1e-5)
    })),
    ("layer/dropout_both", || {
        Case::both_ways([&[16384, 1024]], |[x]: &[Single; 1]| nn::dropout(x, 0.1, true)).at_least(4 * 16384 * 1024 * 4)
    }),
    ("layer/max_pool_both", || {
        // Each way moves the images once, and a quarter as much for the result.
        Case::both_ways([IMAGES], |[x]: &[Single; 1]| nn::max_pool2d(x, 2)).at_least(IMAGES.iter().product::<usize>() * 10)
    }),
    ("layer/cross_entropy_both", || {
        let labels = Tensor::<i64>::randint(0, 50257, [4096]);
        Case::both_ways([&[4096, 50257]], move |[x]: &[Half; 1]| nn::cross_entropy(x, &labels))
    }),
    ("layer/linear_cross_entropy_both", || projected(nn::linear_cross_entropy)),
    ("layer/two_ops_apart_both", || projected(|x, weight, labels| nn::cross_entropy(&x.matmul(weight.t()), labels))),
    ("layer/embedding_both", || {
        let tokens = Tensor::<i64>::randint(0, 50257, [16384]);
        let look_up = move |[table]: &[Single; 1]| nn::Embedding::from_weights(table.clone()).forward(&tokens);
        // Only the rows that are looked up are read, but the whole gradient is written.
        Case::both_ways([&[50257, 1024]], look_up).at_least((3 * 16384 + 50257) * 1024 * 4)
    }),
    ("layer/lstm_both", || {
        let lstm = nn::Lstm::<f32>::new(512, 512);
        Case::both_ways([&[64, 64, 512]], move |[x]: &[Single; 1]| lstm.forward(x, None).0)
    }),

    ("cast/f32_to_bf16", || single(VECTOR, Tensor::bfloat16)),
    ("cast/bf16_to_f32", || Case::forward([VECTOR], |[x]: &[Half; 1]| x.float())),
    ("cast/f32_to_u8", || single(VECTOR, Tensor::byte)),

    ("op/add", || Case::forward([VECTOR; 2], |[x, y]: &[Single; 2]| x + y)),
    ("op/tiny_add", || Case::forward([&[16]; 2], |[x, y]: &[Single; 2]| x + y)),
    ("op/bias_add", || Case::forward([MATRIX, &[2048]], |[x, bias]: &[Single; 2]| x + bias)),
    ("op/exp", || single(VECTOR, Tensor::exp)),
    ("op/gelu", || Case::forward([VECTOR], |[x]: &[Half; 1]| x.gelu())),
    ("op/matmul_f32", || Case::forward([SQUARE; 2], |[a, b]: &[Single; 2]| a.matmul(b))),
    ("op/matmul_bf16", || Case::forward([SQUARE; 2], |[a, b]: &[Half; 2]| a.matmul(b))),
    ("op/transpose", || single(MATRIX, |x| x.t().contiguous())),
    ("op/permute_heads", || Case::forward([&[64, 1024, 16, 64]], |[x]: &[Half; 1]| x.transpose(1, 2).contiguous())),
    ("op/cat", || Case::forward([MATRIX; 2], |[a, b]: &[Half; 2]| Tensor::cat(&[a, b], 1))),
    ("op/sum", || single(MATRIX, |x| x.sum(..))),
    ("op/sum_rows", || single(MATRIX, |x| x.sum(1))),
    ("op/sum_columns", || single(MATRIX, |x| x.sum(0))),
    ("op/argmax_rows", || single(MATRIX, |x| x.argmax(1))),
    ("op/var_rows", || single(MATRIX, |x| x.var(1))),
    ("op/softmax_rows", || single(MATRIX, |x| x.softmax(-1))),
    ("op/softmax_one_row", || single(&[1, 1 << 22], |x| x.softmax(-1))),
    ("op/cumsum_rows", || single(MATRIX, |x| x.cumsum(1))),
    ("op/cumsum_one_row", || single(VECTOR, |x| x.cumsum(0))),
    ("op/sort_rows", || single(MATRIX, |x| x.sort(1))),
    ("op/sort_one_row", || single(&[1 << 24], |x| x.sort(0))),
    ("op/topk_logits", || single(&[64, 128256], |x| x.topk(50, -1))),
    ("op/sample_logits", || single(&[64, 128256], |x| x.softmax(-1).multinomial(1, true))),
    ("op/randn", || Case::new(16384 * 2048 * 4, || Single::randn(MATRIX))),
    ("op/index_add", || {
        let targets = Tensor::<i64>::randint(0, 100_000, [1_000_000]);
        Case::forward([&[100_000, 128], &[1_000_000, 128]], move |[nodes, messages]: &[Single; 2]| {
            nodes.index_add(0, &targets, messages)
        })
    }),
    ("op/rfft", || single(SQUARE, |x| fft::rfft(x, -1))),
    ("op/cholesky", || {
        let x = Single::randn([2048, 2048]);
        let positive = x.matmul(x.t()) + Single::eye(2048) * 2048.0;
        Case::new(2 * positive.bytes(), move || linalg::cholesky(&positive))
    }),
    ("op/upload", || {
        let (x, device) = (Single::randn([1 << 25]).cpu(), Device::current());
        Case::new(x.bytes(), move || x.to(device))
    }),
    ("op/download", || {
        let x = Single::randn([1 << 25]);
        Case::new(x.bytes(), move || x.cpu())
    }),
];

fn single<R: Output>(shape: &[usize], op: impl Fn(&Single) -> R + 'static) -> Case {
    Case::forward([shape], move |[x]| op(x))
}

fn rotation() -> impl Fn(&[Half; 1]) -> Half {
    let [cos, sin] = [(); 2].map(|()| Half::randn([HEADS_128[2], HEADS_128[3] / 2]));
    move |[x]| rope(x, &cos, &sin)
}

fn discounted() -> impl Fn(&[Single; 1]) -> Single {
    let done = Single::rand(MATRIX).lt(0.01);
    move |[reward]| returns(reward, &done)
}

fn causal<T: Float>([query, key, value]: &[Tensor<T>; 3]) -> Tensor<T> {
    nn::scaled_dot_product_attention(query, key, value, &nn::Masks::causal())
}

fn masked(masks: nn::Masks) -> Case {
    Case::both_ways([HEADS_64; 3], move |[query, key, value]: &[Half; 3]| {
        nn::scaled_dot_product_attention(query, key, value, &masks)
    })
}

/// A window of 3 by 3 that keeps the images' shape.
fn conv<T: Float>(images: &[usize], groups: usize) -> Case {
    let options = nn::ConvOptions::new().padding(1).groups(groups);
    let filters = [images[1], images[1] / groups, 3, 3];
    Case::both_ways([images, &filters], move |[x, weight]: &[Tensor<T>; 2]| nn::conv2d(x, weight, None, &options))
}

/// The loss over Llama 3's vocabulary, at the width of its smallest model.
fn projected(loss: fn(&Half, &Half, &Tensor<i64>) -> Half) -> Case {
    let labels = Tensor::<i64>::randint(0, 128256, [16384]);
    Case::both_ways([&[16384, 2048], &[128256, 2048]], move |[x, weight]| loss(x, weight, &labels))
}
