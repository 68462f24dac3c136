//! Replays `scripts/record_products.py`: PyTorch's values and gradients, in every dtype and several layouts.

use tensor_core::prelude::*;
use tensor_core::{autograd, io};

type Exact = Tensor<Complex<f64>>;

struct Expected {
    result: Exact,
    first: Vec<Exact>,
    second: Vec<Exact>,
}

struct Case {
    description: String,
    inputs: Vec<Exact>,
    upstream: Exact,
    /// For the real parts of the inputs.
    real: Expected,
    complex: Expected,
}

fn cases() -> Vec<Case> {
    let file = io::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/products/torch.safetensors")).unwrap();
    let case = |(key, description): (&String, &String)| {
        let parse = |sizes: &str| sizes.split_whitespace().map(|size| size.parse().unwrap()).collect();
        let mut shapes: Vec<Vec<usize>> = description.split(';').skip(1).map(parse).collect();
        let result = shapes.pop().unwrap();
        let pairs = file.get::<i16>(key).unwrap().to_vec();
        let mut values = pairs.chunks(2).map(|pair| Complex::new(f64::from(pair[0]), f64::from(pair[1])));
        let mut next =
            |shape: &Vec<usize>| Exact::from_vec(values.by_ref().take(shape.iter().product()).collect(), &shape[..]);
        let (inputs, upstream) = (shapes.iter().map(&mut next).collect(), next(&result));
        let [real, complex] = [(); 2].map(|()| Expected {
            result: next(&result),
            first: shapes.iter().map(&mut next).collect(),
            second: shapes.iter().map(&mut next).collect(),
        });
        Case { description: description.clone(), inputs, upstream, real, complex }
    };
    let cases: Vec<Case> = file.metadata().iter().map(case).collect();
    assert!(cases.len() > 60);
    cases
}

/// The same values: contiguous, with the axes reversed in memory, and with gaps and an offset.
fn laid_out<T: Element>(x: Tensor<T>, layout: usize) -> Tensor<T> {
    let reversed: Vec<usize> = (0..x.rank()).rev().collect();
    match layout {
        0 => x,
        1 => x.permute(&reversed[..]).contiguous().permute(&reversed[..]),
        _ => Tensor::stack(&[&x.zeros_like(), &x], -1).select(-1, 1),
    }
}

impl Case {
    fn apply<T: Number>(&self, inputs: &[Tensor<T>]) -> Tensor<T> {
        match self.description.split(';').next().unwrap() {
            "matmul" => inputs[0].matmul(&inputs[1]),
            "dot" => inputs[0].dot(&inputs[1]),
            "outer" => inputs[0].outer(&inputs[1]),
            einsum => Tensor::einsum(einsum.strip_prefix("einsum ").unwrap(), inputs),
        }
    }

    fn inputs<T: Element>(&self, layout: usize) -> Vec<Tensor<T>> {
        self.inputs.iter().map(|x| laid_out(x.cast(), layout)).collect()
    }

    fn expected<T: Element>(&self) -> &Expected {
        if T::DTYPE.is_complex() { &self.complex } else { &self.real }
    }

    fn compare<T: Element>(&self, what: &str, got: &Tensor<T>, want: &Exact) {
        let (got, want) = ((got.shape(), got.to_vec()), (want.shape(), want.cast::<T>().to_vec()));
        assert_eq!(got, want, "{what} of {} in {}", self.description, T::DTYPE);
    }

    fn check_values<T: Number>(&self) {
        for layout in 0..3 {
            self.compare("result", &self.apply(&self.inputs::<T>(layout)), &self.expected::<T>().result);
        }
    }

    fn check_gradients<T: Differentiable>(&self) {
        let along = |a: &Tensor<T>, b: &Tensor<T>| (a * b).cast::<f64>().sum(..);
        for layout in 0..3 {
            let leaves: Vec<_> = self.inputs::<T>(layout).iter().map(Tensor::with_grad).collect();
            let loss = along(&self.apply(&leaves), &self.upstream.cast());
            let first: Vec<_> = leaves.iter().map(|leaf| autograd::grad(&loss, leaf)).collect();
            first.iter().zip(&leaves).map(|(grad, leaf)| along(grad, leaf)).reduce(|a, b| a + b).unwrap().backward();
            for (index, leaf) in leaves.iter().enumerate() {
                self.compare("gradient", &first[index], &self.expected::<T>().first[index]);
                self.compare("second gradient", &leaf.grad().unwrap(), &self.expected::<T>().second[index]);

                // With one input tracked, less is saved.
                let mut inputs = self.inputs::<T>(layout);
                inputs[index] = inputs[index].with_grad();
                self.apply(&inputs).backward_with(&self.upstream.cast::<T>().conj());
                self.compare("lone gradient", &inputs[index].grad().unwrap(), &self.expected::<T>().first[index]);
            }
        }
    }
}

#[test]
fn values_match_pytorch_in_every_number_dtype() {
    for case in cases() {
        macro_rules! each {
            ($($dtype:ty),*) => { $(case.check_values::<$dtype>();)* };
        }
        each!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
    }
}

#[test]
fn first_and_second_gradients_match_pytorch() {
    for case in cases() {
        case.check_gradients::<f32>();
        case.check_gradients::<Complex<f64>>();
    }
}
