//! Convolution of half types, by cuDNN and by our own kernels, against f64 on the CPU.
//!
//! The operands are whole numbers, so sums in f32 are exact. A result that is rounded once then has the bits of f64's.

use crate::support::{assert_says, channels_last, gpu, is_apart, message, misaligned, peak};
use tensor_core::{autograd, io, nn, optim, prelude::*};

type Arrange<T> = fn(&Tensor<T>) -> Tensor<T>;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    input: &'static [usize],
    weight: &'static [usize],
    /// The stride, the padding and the dilation.
    settings: [&'static [usize]; 3],
    groups: usize,
    /// Of a transposed convolution.
    output_padding: Option<usize>,
    bias: bool,
}

pub const PLAIN: Case = Case {
    input: &[2, 8, 6, 5],
    weight: &[16, 8, 3, 3],
    settings: [&[1], &[1], &[1]],
    groups: 1,
    output_padding: None,
    bias: true,
};
const UNEVEN: [&[usize]; 3] = [&[2, 1], &[0, 3], &[1, 2]];
const DEPTHWISE: Case = Case { weight: &[8, 1, 3, 3], groups: 8, ..PLAIN };
const TRANSPOSED: Case = Case { weight: &[8, 3, 3, 2], settings: [&[2], &[1], &[1]], output_padding: Some(1), ..PLAIN };
pub const DEPTHWISE_TRANSPOSED: Case = Case { weight: &[8, 1, 3, 2], groups: 8, ..TRANSPOSED };
const VOLUME: Case =
    Case { input: &[2, 4, 5, 4, 6], weight: &[6, 4, 3, 2, 2], settings: [&[1, 1, 2], &[1, 0, 1], &[2, 1, 1]], ..PLAIN };

pub const KINDS: [Case; 16] = [
    PLAIN,
    Case { input: &[3, 3, 11, 9], weight: &[5, 3, 7, 7], settings: [&[2], &[3], &[1]], bias: false, ..PLAIN },
    Case { weight: &[8, 8, 1, 1], settings: [&[2], &[0], &[1]], bias: false, ..PLAIN },
    Case { weight: &[6, 4, 3, 2], settings: UNEVEN, groups: 2, ..PLAIN },
    Case { weight: &[16, 1, 2, 3], groups: 8, ..PLAIN },
    Case { input: &[1, 1, 1, 1], weight: &[2, 1, 1, 1], ..PLAIN },
    Case { input: &[2, 5, 17], weight: &[7, 5, 4], settings: [&[3], &[2], &[2]], ..PLAIN },
    Case { input: &[8, 6, 5], ..PLAIN },
    DEPTHWISE,
    TRANSPOSED,
    DEPTHWISE_TRANSPOSED,
    Case { input: &[2, 6, 7], weight: &[6, 2, 3], groups: 3, bias: false, ..TRANSPOSED },
    Case { settings: [&[1], &[1], &[2]], ..TRANSPOSED },
    VOLUME,
    Case { weight: &[6, 2, 1, 2, 3], groups: 2, bias: false, ..VOLUME },
    Case { weight: &[4, 1, 2, 2, 2], groups: 4, ..VOLUME },
];

/// On the CPU. Their products pass what a half type holds exactly.
pub fn numbers<T: Float>(shape: &[usize]) -> Tensor<T> {
    Tensor::<i64>::randint(-15, 16, shape).cast()
}

impl Case {
    fn operands<T: Float>(&self) -> Vec<Tensor<T>> {
        let outputs = if self.output_padding.is_some() { self.weight[1] * self.groups } else { self.weight[0] };
        [self.input, self.weight, &[outputs]][..2 + usize::from(self.bias)].iter().map(|shape| numbers(shape)).collect()
    }

    fn apply<T: Float>(&self, operands: &[Tensor<T>]) -> Tensor<T> {
        let [stride, padding, dilation] = self.settings;
        let options = nn::ConvOptions::new().stride(stride).padding(padding).dilation(dilation).groups(self.groups);
        let function = match (self.weight.len() - 2, self.output_padding) {
            (1, None) => nn::conv1d,
            (2, None) => nn::conv2d,
            (_, None) => nn::conv3d,
            (1, _) => nn::conv_transpose1d,
            _ => nn::conv_transpose2d,
        };
        let options = options.output_padding(self.output_padding.unwrap_or(0));
        function(&operands[0], &operands[1], operands.get(2), &options)
    }

    /// The result and all gradients must be those of f64, rounded. `arrange` gives each tensor on the device its layout.
    #[track_caller]
    fn check_arranged<T: Float>(&self, arrange: Arrange<T>) {
        manual_seed(1);
        let exact = Vec::from_iter(self.operands::<f64>().iter().map(Tensor::with_grad));
        let wanted = self.apply(&exact);
        let seed = numbers::<f64>(wanted.shape());
        wanted.backward_with(&seed);

        let there = |x: &Tensor<f64>| arrange(&x.detach().cast::<T>().to(gpu()));
        let leaves = Vec::from_iter(exact.iter().map(|x| there(x).with_grad()));
        let result = self.apply(&leaves);
        result.backward_with(&there(&seed));
        let gradients = leaves.iter().zip(&exact).map(|(leaf, exact)| (leaf.grad().unwrap(), exact.grad().unwrap()));
        for (i, (found, wanted)) in [(result, wanted)].into_iter().chain(gradients).enumerate() {
            let (found, wanted) = (found.detach().cpu(), wanted.detach().cast::<T>());
            assert!(found.equal(&wanted), "{self:?} in {}: tensor {i} is {found}\nand not {wanted}", T::DTYPE);
        }
    }

    #[track_caller]
    pub fn check<T: Float>(&self) {
        self.check_arranged::<T>(Tensor::clone);
    }
}

pub fn check_every_kind() {
    KINDS.iter().for_each(Case::check::<bf16>);
    [PLAIN, TRANSPOSED, VOLUME].iter().for_each(Case::check::<f16>);
}

#[test]
fn every_kind() {
    check_every_kind();
}

#[test]
fn operands_may_have_any_start_and_strides() {
    let with_gaps: Arrange<bf16> = |x| Tensor::stack(&[x, x, x], -1).select(-1, 1);
    let mirrored: Arrange<bf16> = |x| x.transpose(0, -1).contiguous().transpose(0, -1);
    for arrange in [channels_last, misaligned, with_gaps, mirrored] {
        [PLAIN, DEPTHWISE, TRANSPOSED, VOLUME].iter().for_each(|case| case.check_arranged(arrange));
    }

    // A sum's gradient is one element, repeated.
    let on = |device: Device| {
        let [x, weight] =
            [PLAIN.input, PLAIN.weight].map(|shape| Tensor::<bf16>::ones(()).to(device).expand(shape).with_grad());
        PLAIN.apply(&[x.clone(), weight.clone()]).sum(..).backward();
        [x, weight].map(|leaf| leaf.grad().unwrap().to_vec())
    };
    assert_eq!(on(gpu()), on(Device::Cpu));
}

#[test]
fn tensors_may_be_empty() {
    for case in [
        Case { input: &[0, 8, 6, 5], ..PLAIN },
        Case { input: &[2, 8, 0, 5], settings: [&[1], &[2], &[1]], ..PLAIN },
        Case { input: &[2, 0, 6, 5], weight: &[16, 0, 3, 3], ..PLAIN },
        Case { weight: &[0, 8, 3, 3], ..PLAIN },
        Case { input: &[0, 8, 6, 5], ..TRANSPOSED },
        Case { input: &[2, 0, 6, 5], weight: &[0, 3, 3, 2], ..TRANSPOSED },
        Case { input: &[0, 4, 5, 4, 6], ..VOLUME },
    ] {
        case.check::<bf16>();
    }
}

#[test]
fn settings_may_be_too_large_for_cudnn() {
    Case { settings: [&[1 << 33], &[1], &[1]], ..PLAIN }.check::<bf16>();
    let [x, weight] = [[1, 1, 1, 1], [64, 1, 1, 1]].map(|shape| numbers::<bf16>(&shape).to(gpu()));
    let options = nn::ConvOptions::new().padding(1 << 29);
    assert_says(message(|| nn::conv2d(&x, &weight, None, &options)), &["conv2d", "overflows"]);
    assert_says(message(|| nn::adaptive_max_pool2d(&x, 1usize << 40)), &["adaptive_max_pool2d"]);
}

#[test]
fn a_sample_may_take_several_bands() {
    if is_apart(&[("STAND_IN_NO_ENGINE", "forward")]) {
        // Unfolded whole, with its gradient in f32, it would take 70 MB.
        let case = Case { input: &[2, 2, 210, 200], weight: &[1, 2, 11, 11], ..PLAIN };
        assert!(peak(|| case.check::<bf16>()) < 40 << 20);
    }
}

#[test]
fn a_batch_may_take_several_calls() {
    // This setting limits a call to 9 samples. The first case then needs 8 to keep its starts aligned.
    if is_apart(&[("TENSOR_CORE_DEVICE_INDEX", "64")]) {
        Case { input: &[19, 3, 3, 3], weight: &[5, 3, 3, 3], ..PLAIN }.check::<bf16>();
        Case { input: &[19, 8, 3, 3], weight: &[8, 8, 2, 2], ..TRANSPOSED }.check::<bf16>();
    }
}

#[test]
#[ignore = "takes 4 GiB of the device's memory"]
fn an_input_may_have_more_than_2_to_the_31_elements() {
    let (batch, side) = ((1 << 11) + 3, 1 << 10);
    let mut x = gpu().scope(|| Tensor::<bf16>::zeros([batch, 1, side, side]));
    let corners = numbers::<bf16>(&[batch]);
    x.slice_assign((.., 0, 1, 1), corners.to(gpu()));
    let weight = Tensor::<bf16>::new([3.0, -2.0].map(bf16::from_f32)).reshape([2, 1, 1, 1]).expand([2, 1, 2, 2]);
    let weight = weight.to(gpu()).with_grad();
    let result = nn::conv2d(&x, &weight, None, &nn::ConvOptions::new().stride(side));
    assert!(result.detach().cpu().flatten(1, -1).equal(&Tensor::stack(&[&corners * 3, &corners * -2], 1)));
    result.sum(..).backward();
    let total = corners.double().sum(..).bfloat16().item();
    assert_eq!(weight.grad().unwrap().to_vec(), [bf16::ZERO, bf16::ZERO, bf16::ZERO, total].repeat(2));
}

#[test]
fn results_that_are_channels_last_are_tensors_like_any_other() {
    let file =
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-conv.safetensors", std::process::id()));
    let on = |device: Device| {
        manual_seed(2);
        let mut conv = nn::Conv2d::<bf16>::new(8, 16, 3);
        let x = numbers::<bf16>(PLAIN.input).to(device).with_grad();
        conv.load_state_dict(&TensorMap::from([("weight", &numbers::<bf16>(PLAIN.weight)), ("bias", &numbers(&[16]))]))
            .unwrap();
        conv.move_to(device);
        let y = conv.forward(&x);
        let seed = numbers::<bf16>(y.shape()).to(device);

        let fresh = || no_grad(|| conv.forward(&x));
        let (mut added, mut assigned) = (fresh(), fresh());
        added += &seed;
        assigned.slice_assign((.., 3..5, 1), seed.slice((.., ..2, 0)));
        io::save(&file, &TensorMap::from([("y", &fresh())])).unwrap();
        let loaded = io::load(&file).unwrap().get::<bf16>("y").unwrap();
        let picked = y.index_select(1, &Tensor::<i64>::new([5, 0]));
        let mut all =
            vec![y.reshape([4, -1]), y.flatten(1, -1), Tensor::cat(&[&y, &seed], 1), picked, added, assigned, loaded];

        // The weight's gradient of the input's gradient runs each pass as an op of its own.
        let slope = autograd::grad(&(&y * &seed).sum(..), &x);
        all.extend([autograd::grad(&(&slope * x.detach()).sum(..), &conv.weight), slope]);
        y.backward_with(&seed);
        all.extend([x.grad().unwrap(), conv.weight.grad().unwrap()]);
        optim::Sgd::new(0.5).step(&mut conv);
        all.push(conv.weight.clone());
        Vec::from_iter(all.into_iter().map(|x| (x.shape().to_vec(), x.detach().into_vec())))
    };
    let (there, here) = (on(gpu()), on(Device::Cpu));
    (0..here.len()).for_each(|i| assert_eq!(there[i], here[i], "tensor {i}"));
    std::fs::remove_file(file).unwrap();
}
