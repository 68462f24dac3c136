//! Whole models.

use crate::case::{Case, Cases, Traffic};
use crate::gpt2::{Config, Gpt2};
use crate::ops::swiglu;
use tensor_core::{Quantization, Quantized, jit, nn, prelude::*};

type Half = Tensor<bf16>;

pub const CASES: Cases = &[
    ("model/gpt2_train", || gpt::<bf16>([16, 1024], 768, 12, 50304)),
    ("model/small_gpt_train", || gpt::<bf16>([8, 128], 256, 4, 1024)),
    ("model/f32_gpt_train", || gpt::<f32>([16, 256], 512, 4, 1024)),
    ("model/bert_infer", bert),
    ("model/resnet50_train", resnet_training),
    ("model/resnet50_infer", resnet_inference),
    ("model/resnet50_program", resnet_program),
    ("model/llama_decode", || llama(None, 1024, 1)),
    ("model/llama_prompt", || llama(None, 0, 4096)),
    ("model/llama_q4_decode", || llama(Some(Quantization::Q4_0), 1024, 1)),
    ("model/llama_q4_prompt", || llama(Some(Quantization::Q4_0), 0, 512)),
];

fn encoder_traffic(tokens: usize, width: usize, layers: usize) -> Traffic {
    let (mut traffic, x, square) = (Traffic::default(), tokens * width, width * width);
    for _ in 0..layers {
        // A norm, a product, attention, and a product that adds the residual. Then a norm and two more products.
        let attention = [(x, x), (x + 3 * square, 3 * x), (3 * x, x), (2 * x + square, x)];
        let feedforward = [(x, x), (x + 4 * square, 4 * x), (5 * x + 4 * square, x)];
        attention.into_iter().chain(feedforward).for_each(|(read, written)| traffic.step(read, written));
    }
    traffic.step(x, x);
    traffic
}

fn gpt<T: Float>([batch, length]: [usize; 2], width: usize, layers: usize, vocabulary: usize) -> Case {
    let mut traffic = encoder_traffic(batch * length, width, layers);
    let (x, logits) = (batch * length * width, batch * length * vocabulary);
    traffic.step(x + length * width, x);
    traffic.step(x + vocabulary * width, logits);
    traffic.step(logits, 0);
    let model = Gpt2::<T>::random(Config::new(vocabulary, length, width, layers, width / 64));
    let [tokens, next] = [(); 2].map(|()| Tensor::<i64>::randint(0, vocabulary as i64, [batch, length]));
    Case::train::<T, _>(model, traffic, move |model| {
        let logits = model.features(&tokens, None).flatten(0, 1).matmul(model.words.weight.t());
        nn::cross_entropy(&logits, &next.flatten(0, 1)).float()
    })
}

fn bert() -> Case {
    let (traffic, x) = (encoder_traffic(64 * 256, 768, 12), Half::randn([64, 256, 768]));
    let builder = nn::TransformerEncoder::<bf16>::builder(768, 12).layers(12).feedforward(4 * 768).dropout(0.0);
    let mut model = builder.activation(nn::Activation::Gelu).pre_norm(true).final_norm(true).build();
    model.eval();
    Case::new(traffic.forward::<bf16>(), move || no_grad(|| model.forward(&x, &nn::Masks::none())))
}

#[derive(Module)]
struct ConvNorm(nn::Conv2d<bf16>, nn::BatchNorm<bf16>);

impl ConvNorm {
    fn forward(&self, x: &Half) -> Half {
        self.1.forward(&self.0.forward(x))
    }
}

#[derive(Module)]
struct ResNet50 {
    stem: ConvNorm,
    blocks: Vec<([ConvNorm; 3], Option<ConvNorm>)>,
    head: nn::Linear<bf16>,
}

impl ResNet50 {
    /// Outside training, a batch norm is one of the elementwise ops that count as free.
    fn new(batch: usize, trains: bool) -> (ResNet50, Traffic) {
        let (mut traffic, mut residuals) = (Traffic::default(), 0);
        let mut layer = |from: usize, to: usize, size: usize, stride: usize, side: usize| {
            let result = batch * to * (side / stride).pow(2);
            traffic.step(batch * from * side * side + from * to * size * size, result);
            if trains {
                traffic.step(result, result);
            }
            let conv = nn::Conv2d::builder(from, to, size).stride(stride).padding(size / 2).bias(false).build();
            ConvNorm(conv, nn::BatchNorm::new(to))
        };
        let (stem, mut blocks, mut from, mut side) = (layer(3, 64, 7, 2, 224), Vec::new(), 64, 56);
        for (width, count) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
            for i in 0..count {
                let (stride, to) = (if i == 0 && width > 64 { 2 } else { 1 }, 4 * width);
                let (first, second) = (layer(from, width, 1, 1, side), layer(width, width, 3, stride, side));
                let main = [first, second, layer(width, to, 1, 1, side / stride)];
                blocks.push((main, (i == 0).then(|| layer(from, to, 1, stride, side))));
                (from, side) = (to, side / stride);
                residuals += batch * to * side * side;
            }
        }
        traffic.step(residuals, 0);
        traffic.step(batch * 64 * 112 * 112, batch * 64 * 56 * 56);
        traffic.step(batch * 2048 * 7 * 7 + 2048 * 1000, batch * 1000);
        (ResNet50 { stem, blocks, head: nn::Linear::new(2048, 1000) }, traffic)
    }

    fn forward(&self, x: &Half) -> Half {
        let mut x = nn::MaxPool2d::new(3).stride(2).padding(1).forward(&self.stem.forward(x).relu());
        for ([a, b, c], skip) in &self.blocks {
            let main = c.forward(&b.forward(&a.forward(&x).relu()).relu());
            x = (main + skip.as_ref().map_or(x.clone(), |skip| skip.forward(&x))).relu();
        }
        self.head.forward(&x.mean([2, 3]))
    }
}

fn resnet_training() -> Case {
    let (x, labels) = (Half::randn([128, 3, 224, 224]), Tensor::<i64>::randint(0, 1000, [128]));
    let (model, traffic) = ResNet50::new(128, true);
    Case::train::<bf16, _>(model, traffic, move |model| nn::cross_entropy(&model.forward(&x), &labels).float())
}

fn resnet_inference() -> Case {
    let ((mut model, traffic), x) = (ResNet50::new(64, false), Half::randn([64, 3, 224, 224]));
    model.eval();
    Case::new(traffic.forward::<bf16>(), move || no_grad(|| model.forward(&x)))
}

fn resnet_program() -> Case {
    let ((mut model, traffic), x) = (ResNet50::new(64, false), Half::randn([64, 3, 224, 224]));
    model.eval();
    let program = no_grad(|| jit::trace(jit::Input::new(&x).free(0), |x| model.forward(x))).expect("it can be traced");
    Case::new(traffic.forward::<bf16>(), move || program.run(&[(&x).into()]).expect("the input suits it"))
}

/// The shape of Llama 3.2 1B. Each call adds `fresh` tokens to `past` cached ones, and picks the next.
fn llama(quantization: Option<Quantization>, past: usize, fresh: usize) -> Case {
    let (shapes, vocabulary) = ([[3072, 2048], [2048, 2048], [16384, 2048], [2048, 8192]], 128256);
    // Q4_0 keeps 32 weights in the room of 9 halves.
    let weights = |count: usize| if quantization.is_some() { count / 32 * 9 } else { count };
    let (mut traffic, x) = (Traffic::default(), fresh * 2048);
    for _ in 0..16 {
        // Two norms, attention, and the products. Two of those add the residual, and one gates half of its results.
        traffic.step(2 * x, 2 * x);
        traffic.step(x + (past + fresh) * 2 * 512, x);
        let matrices = weights(shapes.iter().map(|[rows, columns]| rows * columns).sum());
        traffic.step(matrices + 9 * x, fresh * (3072 + 8192) + 2 * x);
    }
    traffic.step(x + weights(vocabulary * 2048), x + vocabulary);

    let matrix = move |shape: [usize; 2]| -> Box<dyn Fn(&Half) -> Half> {
        if let Some(quantization) = quantization {
            let weight = Quantized::zeros(shape, quantization).to(Device::current());
            return Box::new(move |x| weight.linear(x));
        }
        let weight = Half::randn(shape) * 0.02;
        Box::new(move |x| x.matmul(weight.t()))
    };
    let mut blocks = Vec::from_iter((0..16).map(|_| (shapes.map(matrix), nn::KvCache::new())));
    let (words, output) = (Half::randn([vocabulary, 2048]), matrix([vocabulary, 2048]));
    let (norm, rotary) = (nn::RmsNorm::<bf16>::new(2048), nn::RotaryEmbedding::new(64, 500000.0));
    let mut step = move |keep: usize, count: usize| -> i64 {
        let mut x = words.index_select(0, &Tensor::<i64>::arange(0, count, 1)).unsqueeze(0);
        for ([qkv, merge, gate_up, down], cache) in &mut blocks {
            cache.truncate(keep);
            let heads = qkv(&norm.forward(&x)).unflatten(-1, [48, 64]).transpose(1, 2);
            let turned = rotary.forward(&heads.narrow(1, 0, 40), keep);
            let (q, k, v) = (turned.narrow(1, 0, 32), turned.narrow(1, 32, 8), heads.narrow(1, 40, 8));
            x = merge(&cache.attend(&q, &k, &v, &nn::Masks::causal()).transpose(1, 2).flatten(2, 3)) + x;
            let both = gate_up(&norm.forward(&x)).chunk(2, -1);
            x = down(&swiglu(&both[0], &both[1])) + x;
        }
        output(&norm.forward(&x.slice((.., -1)))).argmax(-1).item()
    };
    if past > 0 {
        no_grad(|| step(0, past));
    }
    Case::new(traffic.forward::<bf16>(), move || no_grad(|| step(past, fresh)))
}
