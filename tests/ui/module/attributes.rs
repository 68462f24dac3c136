use tensor_core::prelude::*;

#[derive(Module)]
#[module(skip)]
struct Net {
    #[module(ignore)]
    unknown: Tensor<f32>,
    #[module(skip = true)]
    valued: Tensor<f32>,
    #[module(rename = weight)]
    unquoted: Tensor<f32>,
    #[module(skip, rename = "a")]
    both: Tensor<f32>,
    #[module(rename = "b", rename = "c")]
    twice: Tensor<f32>,
    bias: Tensor<f32>,
    #[module(rename = "bias")]
    clash: Tensor<f32>,
}

// The type is still a module, so this adds no error.
fn count(net: &Net) -> usize {
    net.parameter_count()
}

#[derive(Module)]
union Bits {
    word: u32,
}

fn main() {}
