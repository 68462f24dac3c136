//! Replays a recorded case, and compares a fused layer with the same maths in plain ops.

use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::{autograd, io, prelude::*};

/// A test of a generic function at each float dtype.
macro_rules! at_every_dtype {
    ($test:ident) => {
        mod $test {
            $crate::support::at_every_dtype!($test: f64, f32, f16, bf16);
        }
    };
    ($test:ident: $($dtype:ident),*) => {$(
        #[test]
        fn $dtype() {
            #[allow(unused_imports)]
            use tensor_core::{bf16, f16};
            $crate::device::chosen().scope(super::$test::<$dtype>);
        }
    )*};
}
pub(crate) use at_every_dtype;

pub fn fixture(name: &str) -> TensorMap {
    let file = io::load(format!("{}/tests/fixtures/layers/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap();
    file.iter().map(|(key, tensor)| (key.to_string(), tensor.to(Device::current()))).collect()
}

/// The tensors under `prefix`, without it.
pub fn under(file: &TensorMap, prefix: &str) -> TensorMap {
    file.iter().filter_map(|(key, tensor)| Some((key.strip_prefix(prefix)?.to_string(), tensor.clone()))).collect()
}

/// True from each length on.
pub fn padded<const N: usize>(lengths: [i64; N], steps: i64) -> Tensor<bool> {
    Tensor::<i64>::arange(0, steps, 1).ge(Tensor::new(lengths).unsqueeze(1))
}

/// The error is measured against the largest expected value, or 1.
#[track_caller]
pub fn assert_near(what: &str, actual: &Tensor<f64>, expected: &Tensor<f64>, tolerance: f64) {
    assert_eq!(actual.shape(), expected.shape(), "{what}");
    let (actual, expected) = (actual.to_vec(), expected.to_vec());
    let limit = tolerance * expected.iter().fold(1.0, |most: f64, x| most.max(x.abs()));
    for (i, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= limit,
            "{what}: element {i} is {actual}, not within {limit} of {expected}"
        );
    }
}

pub struct Recording {
    file: TensorMap,
    /// How many roundings to a half type may add up: one for a single fused op.
    pub roundings: f64,
}

type Forward<'a, T> = &'a dyn Fn(&[Tensor<T>]) -> Vec<Tensor<T>>;

impl Recording {
    pub fn new(name: &str) -> Recording {
        Recording { file: fixture(name), roundings: 1.0 }
    }

    /// Checks the outputs, the gradients and the buffers of a case.
    pub fn check<T: Float, M: Module>(
        &self,
        case: &str,
        mut module: M,
        forward: impl Fn(&M, &[Tensor<T>]) -> Vec<Tensor<T>>,
    ) {
        module.load_state_dict(&under(&self.file, &format!("{case}/state/"))).unwrap();
        self.replay(case, &module, &|inputs| forward(&module, inputs));
    }

    fn replay<T: Float>(&self, case: &str, module: &dyn Module, forward: Forward<T>) {
        let tolerance = match T::DTYPE {
            DType::Float64 => 1e-11,
            DType::Float32 => 2e-5,
            DType::Float16 => self.roundings / 1024.0,
            _ => self.roundings / 128.0,
        };
        let part = |name: &str| under(&self.file, &format!("{case}/{name}/"));
        let list = |name: &str| {
            (0..part(name).len()).map(|i| part(name)[i.to_string().as_str()].cast::<T>()).collect::<Vec<_>>()
        };
        let compare = |name: &str, key: &str, actual: Tensor<f64>| {
            assert_near(&format!("{case}/{name}/{key}"), &actual, &part(name)[key].cast(), tolerance);
        };
        let inputs: Vec<_> = list("input").iter().map(|input| input.with_grad()).collect();
        let (outputs, seeds) = (forward(&inputs), list("seed"));
        assert_eq!(outputs.len(), seeds.len());
        let mut loss = Tensor::<f64>::zeros(());
        for (i, (output, seed)) in outputs.iter().zip(seeds).enumerate() {
            compare("output", &i.to_string(), output.double());
            loss += (output.double() * seed.double()).sum(..);
        }
        part("after").keys().for_each(|key| compare("after", key, module.state_dict()[key].cast()));

        let mut leaves: Vec<_> = inputs.into_iter().enumerate().map(|(i, input)| (i.to_string(), input)).collect();
        leaves.extend(module.parameters().iter().map(|(key, tensor)| (key.to_string(), tensor.cast::<T>())));
        assert_eq!(leaves.len(), part("grad").len(), "{case}");
        // `grad` takes the path that can be differentiated again, and `backward` the fused one.
        let recorded = autograd::grad(&loss, leaves.iter().map(|(_, leaf)| leaf).collect::<Vec<_>>());
        loss.backward();
        for ((key, leaf), recorded) in leaves.iter().zip(recorded) {
            compare("grad", key, leaf.grad().unwrap().double());
            compare("grad", key, recorded.double());
        }
    }
}

/// Checks that two functions agree in their values and their gradients.
#[track_caller]
pub fn assert_same(
    inputs: &[Tensor<f64>],
    fused: impl Fn(&[Tensor<f64>]) -> Tensor<f64>,
    plain: impl Fn(&[Tensor<f64>]) -> Tensor<f64>,
) {
    let [ours, theirs] = [0, 1].map(|_| inputs.iter().map(Tensor::with_grad).collect::<Vec<_>>());
    let (actual, expected) = (fused(&ours), plain(&theirs));
    assert_near("the result", &actual, &expected, 1e-11);
    let seed = Tensor::randn(actual.shape());
    actual.backward_with(&seed);
    expected.backward_with(&seed);
    for (i, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
        assert_near(&format!("gradient {i}"), &ours.grad().unwrap(), &theirs.grad().unwrap(), 1e-11);
    }
}

/// Checks the shape of an empty result, and that it sends zeros to every parameter, by both paths.
#[track_caller]
pub fn assert_empty<M: Module>(
    module: M,
    input: &[usize],
    output: &[usize],
    forward: impl Fn(&M, &Tensor<f32>) -> Tensor<f32>,
) {
    let x = Tensor::<f32>::zeros(input).with_grad();
    let y = forward(&module, &x);
    assert_eq!([y.shape(), autograd::grad(&y.sum(..), &x).shape()], [output, input]);
    y.sum(..).backward();
    assert_eq!(x.grad().unwrap().shape(), input);
    assert_eq!(module.gradients().len(), module.parameters().len());
    for (key, gradient) in module.gradients().iter() {
        assert!(gradient.cast::<f32>().to_vec().iter().all(|&x| x == 0.0), "{key}");
    }
}

#[track_caller]
pub fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("expected a panic with {expected:?}") };
    let message = payload.downcast::<String>().unwrap();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}
