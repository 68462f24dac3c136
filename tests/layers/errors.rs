use crate::support::{assert_panics, padded};
use tensor_core::nn::{self, Masks};
use tensor_core::prelude::*;

fn zeros(shape: &[usize]) -> Tensor<f32> {
    Tensor::zeros(shape)
}

#[test]
fn norms_name_the_fault() {
    assert_panics("[2, 3] does not end in the normalised shape [2]", || nn::LayerNorm::new(2).forward(&zeros(&[2, 3])));
    assert_panics("rms_norm: the weight must have the normalised shape [3], not [1]", || {
        nn::rms_norm(&zeros(&[3]), 3, Some(&zeros(&[1])), 0.1)
    });
    assert_panics("[2, 3] has 3 channels", || nn::BatchNorm::new(2).forward(&zeros(&[2, 3])));
    assert_panics("must be [batch, channels, ..], not [2]", || nn::BatchNorm::new(2).forward(&zeros(&[2])));
    assert_panics("one value per channel", || nn::BatchNorm::new(2).forward(&zeros(&[1, 2])));
}

#[test]
fn convolutions_and_poolings_name_the_fault() {
    let (x, conv) = (zeros(&[1, 2, 3, 3]), || nn::Conv2d::<f32>::builder(2, 4, 2));
    assert_panics("conv1d: an input of shape [1, 2, 5] has 2 channels", || {
        nn::Conv1d::new(3, 1, 1).forward(&zeros(&[1, 2, 5]))
    });
    assert_panics("the kernel spans [4, 4]", || conv().dilation(3).build().forward(&x));
    assert_panics("overflows", || conv().padding(usize::MAX).build().forward(&x));
    assert_panics("[channels, height, width], not [2, 3]", || conv().build().forward(&zeros(&[2, 3])));
    assert_panics("the stride must be positive", || conv().stride(0).build());
    assert_panics("the padding can't be negative", || conv().padding(-1).build());
    assert_panics("one number or two, not [1, 1, 1]", || conv().dilation([1, 1, 1]).build());
    assert_panics("2 input channels can't be split into 4 groups", || conv().groups(4).build());
    assert_panics("can't be split into 0 groups", || conv().groups(0).build());
    assert_panics("max_pool2d: a kernel of [4, 4] does not fit", || nn::max_pool2d(&x, 4));
    assert_panics("at most half of the kernel", || nn::AvgPool2d::new(2).padding(2).forward(&x));
}

#[test]
fn sequence_layers_name_the_fault() {
    let (x, gru) = (zeros(&[2, 3, 4]), nn::Gru::new(4, 5));
    assert_panics("[batch, steps, 2] or [steps, 2], not [2, 3, 4]", || nn::Lstm::new(2, 2).forward(&x, None));
    assert_panics("a state of shape [1, 2, 5], not [2, 5]", || gru.forward(&x, Some(&zeros(&[2, 5]))));
    assert_panics("sequence 1 has length 4, but the input has 3", || {
        gru.forward_with_lengths(&x, &Tensor::<i64>::new([1, 4]), None)
    });
    assert_panics("lengths of shape [2], not [1]", || gru.forward_with_lengths(&x, &Tensor::<i64>::new([1]), None));

    let attend = |masks: Masks| nn::scaled_dot_product_attention(&x, &x, &x, &masks);
    assert_panics("a value for each key", || {
        nn::scaled_dot_product_attention(&x, &x, &zeros(&[2, 2, 4]), &Masks::none())
    });
    assert_panics("[2, 2] does not broadcast to the scores, [2, 3, 3]", || {
        attend(Masks::none().hide(&padded([1, 1], 2)))
    });
    assert_panics("here, use `padding`", || attend(Masks::none().source_padding(&padded([1, 1], 3))));
    assert_panics("a width of 4 can't be split into 0 heads", || nn::MultiheadAttention::<f32>::new(4, 0));
    let encoder = nn::TransformerEncoder::builder(4, 2).layers(1).feedforward(2).build();
    assert_panics("need a cache each", || encoder.forward_cached(&x, &Masks::causal(), &mut []));
}
