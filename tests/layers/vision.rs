use crate::seeded::{assert_panics, tests};
use tensor_core::nn::{self, Interpolation};
use tensor_core::{autograd, jit, prelude::*};

#[derive(Module)]
struct UNet {
    down: nn::Conv2d<f64>,
    norm: nn::GroupNorm<f64>,
    up: nn::ConvTranspose2d<f64>,
    resize: nn::Upsample,
    pool: nn::AdaptiveAvgPool2d,
}

impl UNet {
    fn forward(&self, x: &Tensor<f64>) -> Tensor<f64> {
        let low = self.norm.forward(&self.down.forward(x)).hardswish();
        self.pool
            .forward(&Tensor::cat(&[self.up.forward(&low), self.resize.forward(&low), nn::pixel_shuffle(&low, 2)], 1))
    }
}

tests! {
    fn a_u_net_is_a_program_for_images_of_any_size() {
        let net = UNet {
            down: nn::Conv2d::builder(3, 4, 3).stride(2).padding(1).build(),
            norm: nn::GroupNorm::new(2, 4),
            up: nn::ConvTranspose2d::builder(4, 2, 4).stride(2).padding(1).groups(2).build(),
            resize: nn::Upsample::by_factor(2.0, Interpolation::Bilinear),
            pool: nn::AdaptiveAvgPool2d::new(3),
        };
        assert_eq!((net.up.weight.shape(), net.parameter_count()), (&[4, 1, 4, 4][..], 112 + 8 + 66));
        let program = jit::trace(jit::Input::new(&Tensor::zeros([1, 3, 6, 6])).free(0).free(2).free(3), |x| net.forward(x));
        let x = Tensor::randn([2, 3, 9, 14]);
        assert_close!(program.unwrap().run(&[x.clone().into()]).unwrap()[0].cast::<f64>(), net.forward(&x));
    }

    fn a_volume_may_have_any_batch_and_depth_in_a_program() {
        let layer = nn::Conv3d::<f64>::builder(2, 3, [3, 1, 2]).stride([2, 1, 1]).padding(1).build();
        let program = jit::trace(jit::Input::new(&Tensor::zeros([1, 2, 3, 2, 2])).free(0).free(2), |x| layer.forward(x));
        let x = Tensor::randn([3, 2, 8, 2, 2]);
        assert_close!(program.unwrap().run(&[x.clone().into()]).unwrap()[0].cast::<f64>(), layer.forward(&x));
    }

    /// The inputs are large enough for several threads and for the vector loops.
    fn large_layers_agree_with_plain_ops() {
        let (x, weight) = (Tensor::<f64>::randn([3, 16, 21, 37]).with_grad(), Tensor::randn([16]).with_grad());
        let agree = |fused: Tensor<f64>, plain: Tensor<f64>| {
            let seed = plain.randn_like();
            assert_close!(fused, plain);
            x.zero_grad();
            weight.zero_grad();
            fused.backward_with(&seed);
            assert_close!(x.grad().unwrap(), autograd::grad_with(&plain, &seed, &x));
            weight.grad().inspect(|grad| assert_close!(grad, autograd::grad_with(&plain, &seed, &weight)));
        };
        let groups = x.reshape([3, 4, -1]);
        let standard = (&groups - groups.mean(Keep(2))) / (groups.var_with(Keep(2), 0) + 0.1).sqrt();
        agree(nn::group_norm(&x, 4, Some(&weight), None, 0.1), standard.reshape_as(&x) * weight.reshape([16, 1, 1]));

        // Each output is a triangle around its place among the inputs.
        let matrix = |from: usize, to: usize| {
            (1.0 - (Tensor::<f64>::linspace(0, from - 1, to) - Tensor::<f64>::arange(0, from, 1).unsqueeze(1)).abs()).relu()
        };
        let resized = nn::Upsample::to_size([50, 19], Interpolation::Bilinear).align_corners(true).forward(&x);
        agree(resized, matrix(21, 50).t().matmul(x.matmul(matrix(37, 19))));

        let (kernel, options) = (Tensor::randn([16, 5, 3, 3]), nn::ConvOptions::new().stride(2).padding(1));
        let input = Tensor::zeros([3, 5, 42, 74]).with_grad();
        let transpose = autograd::grad_with(&nn::conv2d(&input, &kernel, None, &options), &x, &input);
        agree(nn::conv_transpose2d(&x, &kernel, None, &options.output_padding(1)), transpose);
    }

    fn a_group_keeps_its_range_and_precision() {
        let level = nn::group_norm(&Tensor::<f32>::full([1, 2, 384], 1000.1), 1, None, None, 1e-12);
        assert_eq!(level.abs().max(..).item(), 0.0);
        let far = nn::instance_norm(&Tensor::<f32>::new([[[3e38, -3e38], [1e20, 3e20]]]), None, None, 1e-5);
        assert_close!(far, Tensor::new([[[1.0, -1.0], [-1.0, 1.0]]]));
        let long = Tensor::<f32>::new([[3e30, 4e30]]);
        assert_close!(nn::normalize(&long, 2, 1, 1e-12), Tensor::new([[0.6, 0.8]]));
        assert_close!(nn::cosine_similarity(&long, &long.flip(1), 1, 1e-8), Tensor::new([0.96]));
    }

    fn an_instance_norm_may_keep_running_statistics() {
        assert!(nn::InstanceNorm::<f64>::new(1).state_dict().is_empty());
        let mut layer = nn::InstanceNorm::<f64>::builder(1).affine(true).track_running_stats(true).momentum(0.5).eps(0.0).build();
        assert!(layer.state_dict().keys().eq(["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]));
        let x = Tensor::new([[[0.0, 2.0]], [[3.0, 7.0]]]);
        assert_close!(layer.forward(&x), Tensor::new([[[-1.0, 1.0]]; 2]));
        layer.eval();
        // The means are 1 and 5, and the unbiased variances 2 and 8.
        assert_close!(layer.forward(&x), (&x - 1.5) / 3f64.sqrt());
    }

    fn layers_name_the_fault() {
        let x = Tensor::<f32>::zeros([1, 2, 3, 3]);
        assert_panics("Linear needs a batch axis, a channel axis and 1 more", || nn::interpolate(&x, 4, Interpolation::Linear));
        assert_panics("one for each of 2 axes, not [1, 2, 3]", || nn::interpolate(&x, [1, 2, 3], Interpolation::Area));
        assert_panics("one positive factor", || nn::Upsample::by_factor(f64::NAN, Interpolation::Nearest).forward(&x));
        assert_panics("can't go from 3 positions to 0", || nn::Upsample::by_factor(0.1, Interpolation::Nearest).forward(&x));
        assert_panics("interpolate: ", || nn::interpolate(&x, 1usize << 61, Interpolation::Bilinear));
        assert_panics("2 channels can't be split into 0 groups", || nn::GroupNorm::<f32>::new(0, 2));
        assert_panics("must be [batch, 4, ..], not [1, 2, 3, 3]", || nn::InstanceNorm::new(4).forward(&x));
        assert_panics("only a transposed convolution", || nn::Conv2d::<f32>::builder(1, 1, 1).output_padding(1).build());
        assert_panics("less than the stride", || nn::ConvTranspose1d::<f32>::builder(1, 1, 1).output_padding(1).build());
        assert_panics("3 output channels can't be split", || nn::ConvTranspose2d::<f32>::builder(2, 3, 1).groups(2).build());
        assert_panics("conv_transpose2d: ", || nn::ConvTranspose2d::builder(2, 1, 1).stride(1usize << 40).build().forward(&x));
        assert_panics("Conv3d: the stride must be positive", || nn::Conv3d::<f32>::builder(1, 1, 1).stride([0, 1, 1]).build());
        assert_panics("l1_loss: the input has shape", || nn::l1_loss(&x, &x.select(0, 0)));
    }
}
