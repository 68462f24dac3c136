//! A case of the benchmark, and the least bytes that its work moves.
//!
//! That least counts each step once: a product, convolution, attention or norm reads its operands and writes its result,
//! and the elementwise ops beside it are free. Backward, it reads its operands and its result's gradient, and writes
//! theirs.

use std::hint::black_box;
use std::time::{Duration, Instant};
use tensor_core::{optim, prelude::*};

/// The cases by name. Each is built only when it runs, since it may fill the card.
pub type Cases = &'static [(&'static str, fn() -> Case)];

pub struct Case {
    work: Box<dyn FnMut()>,
    pub least_bytes: usize,
}

/// The elements that the steps of a forward pass read and write.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub read: usize,
    pub written: usize,
}

impl Traffic {
    pub fn step(&mut self, read: usize, written: usize) {
        (self.read, self.written) = (self.read + read, self.written + written);
    }

    pub fn forward<T>(self) -> usize {
        (self.read + self.written) * size_of::<T>()
    }

    pub fn both_ways<T>(self) -> usize {
        (3 * self.read + 2 * self.written) * size_of::<T>()
    }
}

/// The result of an op.
pub trait Output {
    fn bytes(&self) -> usize;
}

impl<T: Element> Output for Tensor<T> {
    fn bytes(&self) -> usize {
        self.numel() * size_of::<T>()
    }
}

impl<A: Output, B: Output> Output for (A, B) {
    fn bytes(&self) -> usize {
        self.0.bytes() + self.1.bytes()
    }
}

impl Case {
    pub fn new<R>(least_bytes: usize, mut work: impl FnMut() -> R + 'static) -> Case {
        Case { work: Box::new(move || drop(black_box(work()))), least_bytes }
    }

    /// An op on random inputs of these shapes.
    pub fn forward<T: Float, const N: usize, R: Output>(
        shapes: [&[usize]; N],
        op: impl Fn(&[Tensor<T>; N]) -> R + 'static,
    ) -> Case {
        let inputs = shapes.map(Tensor::<T>::randn);
        Case::new(inputs.iter().map(Output::bytes).sum::<usize>() + op(&inputs).bytes(), move || op(&inputs))
    }

    /// The same, and backward to every input.
    pub fn both_ways<T: Float, const N: usize>(
        shapes: [&[usize]; N],
        op: impl Fn(&[Tensor<T>; N]) -> Tensor<T> + 'static,
    ) -> Case {
        let leaves = shapes.map(|shape| Tensor::<T>::randn(shape).with_grad());
        let grad = no_grad(|| op(&leaves)).randn_like();
        let traffic = Traffic { read: leaves.iter().map(Tensor::numel).sum(), written: grad.numel() };
        Case::new(traffic.both_ways::<T>(), move || {
            op(&leaves).backward_with(&grad);
            leaves.iter().for_each(|leaf| leaf.set_grad(None))
        })
    }

    /// A step of AdamW on a model of `T`.
    pub fn train<T, M: Module + 'static>(
        mut model: M,
        traffic: Traffic,
        loss: impl Fn(&M) -> Tensor<f32> + 'static,
    ) -> Case {
        // It reads the gradient, and reads and writes two moments and the parameter in f32. A half type's is rounded too.
        let update = model.parameter_count() * (4 + 3 * 8);
        let mut optimizer = optim::AdamW::new(1e-4);
        Case::new(traffic.both_ways::<T>() + update, move || {
            loss(&model).backward();
            optimizer.step(&mut model);
            model.zero_grad();
        })
    }

    /// For an op that need not read all of its inputs twice.
    pub fn at_least(self, least_bytes: usize) -> Case {
        Case { least_bytes, ..self }
    }

    /// Queues the work this many times, and waits for it once.
    pub fn run(&mut self, calls: usize) -> tensor_core::Result<Duration> {
        let start = Instant::now();
        (0..calls).for_each(|_| (self.work)());
        Device::current().synchronize().map(|()| start.elapsed())
    }
}
