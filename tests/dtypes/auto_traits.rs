//! The auto traits of the public types, which a private field could take away unnoticed.

use std::panic::{RefUnwindSafe, UnwindSafe};
use tensor_core::{Error, ErrorKind, Generator, autograd, cpu, io, jit, nn, optim, prelude::*};

fn has_all<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
fn crosses_threads<T: Send + Sync + Unpin>() {}

macro_rules! check {
    ($check:ident: $($ty:ty),* $(,)?) => { $($check::<$ty>();)* };
}

#[test]
fn public_types_keep_their_auto_traits() {
    check!(has_all:
        Tensor<f32>, Tensor<bf16>, Tensor<Complex<f64>>, AnyTensor, TensorMap, DType, ErrorKind, Generator,
        Keep<i32>, Step<std::ops::RangeFull, i32>, cpu::Level, autograd::GradCheck,
        io::Entry, io::Reader, io::SaveOptions, jit::Input<f32>, jit::Program,
        f8e4m3, f8e5m2, tensor_core::Quantization, tensor_core::Quantized,
        optim::Adam, optim::AdamW, optim::Sgd, optim::Schedule, optim::RmsProp, optim::Custom, Device, tensor_core::Stats,
        nn::Activation, nn::AvgPool1d, nn::AvgPool2d, nn::BatchNorm<f32>, nn::BatchNormBuilder<f32>,
        nn::BceWithLogitsLoss, nn::Buffer<f32>, nn::Conv1d<f32>, nn::Conv2d<f32>, nn::ConvBuilder<nn::Conv2d<f32>>,
        nn::ConvOptions, nn::CrossEntropyLoss, nn::Dropout, nn::Embedding<f32>, nn::Gru<f32>, nn::KvCache<f32>,
        nn::LayerNorm<f32>, nn::Linear<f32>, nn::Lstm<f32>, nn::Masks, nn::MaxPool1d, nn::MaxPool2d, nn::MseLoss,
        nn::MultiheadAttention<f32>, nn::MultiheadAttentionBuilder<f32>, nn::NormBuilder<nn::LayerNorm<f32>>,
        nn::RecurrentBuilder<nn::Lstm<f32>>, nn::Reduction, nn::RmsNorm<f32>, nn::Training, nn::Transformer<f32>,
        nn::TransformerBuilder<f32>, nn::TransformerDecoder<f32>, nn::TransformerDecoderLayer<f32>,
        nn::TransformerEncoder<f32>, nn::TransformerEncoderLayer<f32>, nn::Visitor,
    );
    check!(crosses_threads: Error, io::Writer, nn::VisitorMut<'static>);
}
