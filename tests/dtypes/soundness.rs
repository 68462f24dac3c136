//! Safe code that gives a tensor another dtype than its own, through sealed or hidden items, panics.

use tensor_core::__private::{Declaration, Formula, List, Mode, Signature, kernel};
use tensor_core::__private::{apply, apply_all, argument, methods::add, tensor};
use tensor_core::autograd::{GradInputs, Tensors};
use tensor_core::prelude::*;

fn bytes(len: usize) -> Tensor<u8> {
    Tensor::ones([len])
}

#[test]
#[should_panic(expected = "own dtype")]
fn packing_as_another_dtype() {
    fn retype<A: Tensors, B: Tensors>(from: A, like: B) -> B {
        let mut raws = Vec::new();
        A::unpack(from, &mut raws);
        B::pack(&B::unpack(like, &mut Vec::new()), &mut raws.into_iter())
    }
    let _ = retype(bytes(4), Tensor::<f64>::zeros([4]));
}

#[test]
#[should_panic(expected = "own dtype")]
fn rebuilding_as_another_dtype() {
    let narrow = Tensor::<f16>::ones([4]);
    let _ = Tensor::<f64>::zeros([4]).rebuild(&mut narrow.raws().into_iter().cloned());
}

#[test]
#[should_panic(expected = "own dtype")]
fn a_kernel_on_a_few_elements_of_another_dtype() {
    let x = bytes(4);
    apply(add::kernel::<f64>(), &mut [argument::<u8>(&x), argument::<u8>(&x)]);
}

#[test]
#[should_panic(expected = "own dtype")]
fn a_kernel_on_many_elements_of_another_dtype() {
    apply_all::<1>(add::kernel::<f64>(), &mut [argument::<u8>(bytes(1 << 20)), argument::<u8>(1)]);
}

#[test]
#[should_panic(expected = "own dtype")]
fn a_result_as_another_dtype() {
    let _ = tensor::<f64>(apply(add::kernel::<u8>(), &mut [argument::<u8>(bytes(4)), argument::<u8>(1)]));
}

/// Written by hand, to claim what it likes. It has no place to claim a dtype.
struct Copies;

type Doubles = (f64, ());

impl Formula<()> for Copies {
    type Inputs = Doubles;
    type Results = Doubles;
    const DECLARATION: Declaration = Declaration {
        name: "copies",
        reads: &[],
        passes: 0,
        stated: 0,
        signature: Signature { row_inputs: 0, row_results: 0, written: 0, draws: false, derived_on_tape: false },
        parts: &[],
        basic: false,
        primitive: None,
        compares: false,
    };

    fn apply<M: Mode>(_: M, inputs: <Doubles as List>::Values<M>) -> <Doubles as List>::Values<M> {
        inputs
    }

    fn reverse<M: Mode>(
        _: M,
        _: <Doubles as List>::Values<M>,
        _: <Doubles as List>::Values<M>,
        seeds: <Doubles as List>::Adjoints<M>,
    ) -> <Doubles as List>::Adjoints<M> {
        seeds
    }
}

#[test]
#[should_panic(expected = "own dtype")]
fn a_formula_by_hand_takes_the_dtypes_that_it_uses() {
    let doubles = Tensor::<f64>::new([1.5, 2.5]);
    assert!(tensor::<f64>(apply(kernel::<Copies, ()>(), &mut [argument::<f64>(&doubles)])).equal(&doubles));
    apply(kernel::<Copies, ()>(), &mut [argument::<u8>(bytes(1 << 10))]);
}
