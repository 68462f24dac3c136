//! Layers, as an outside crate uses them.

use tensor_core::{nn, prelude::*};

#[test]
fn vision_layers() {
    let x = Tensor::<f32>::randn([2, 4, 5, 5]);
    assert_eq!(nn::interpolate(&x, [8, 3], nn::Interpolation::Bilinear).shape(), [2, 4, 8, 3]);
    assert_eq!(nn::adaptive_avg_pool2d(&x, [3, 2]).shape(), [2, 4, 3, 2]);
    assert_close!(nn::GroupNorm::<f32>::new(2, 4).forward(&x), nn::group_norm(&x, 2, None, None, 1e-5));
    let up = nn::ConvTranspose2d::<f32>::builder(4, 6, 3).stride(2).padding(1).output_padding(1).build();
    assert_eq!((up.weight.shape(), up.forward(&x).shape()), (&[4, 6, 3, 3][..], &[2, 6, 10, 10][..]));
}

#[test]
fn attention_shares_key_heads() {
    let (query, key) = (Tensor::<f32>::randn([3, 6, 4, 8]), Tensor::<f32>::randn([3, 2, 4, 8]));
    let masks = nn::Masks::causal().bias(&Tensor::<f32>::randn([3, 1, 4, 4]));
    let wide = key.repeat_interleave(3, 1);
    assert_close!(
        nn::scaled_dot_product_attention(&query, &key, &key, &masks),
        nn::scaled_dot_product_attention(&query, &wide, &wide, &masks)
    );
}
