//! Loops over reductions, on rows so long that they run as a chain of routines.

use crate::device::chosen;
use tensor_core::prelude::*;

const TURNS: usize = 12;

define_ops! {
    fn iterated<T: Float>(x: [T], weight: [T], rate: T) -> ([T], T) {
        let (mut y, first) = (x, x.max());
        for _ in 0..12 {
            y = y - rate * (y * weight).mean() * y;
        }
        (y, first + y.mean())
    }

    fn iterate<T: Float>(x: &mut [T]) {
        for _ in 0..12 {
            *x = *x - 0.1 * x.mean() * *x;
        }
    }
}

fn composed(x: &Tensor<f64>, weight: &Tensor<f64>, rate: &Tensor<f64>) -> (Tensor<f64>, Tensor<f64>) {
    let y = (0..TURNS).fold(x.clone(), |y, _| &y - (rate * (&y * weight).mean(-1)).unsqueeze(-1) * &y);
    let ends = x.max(-1) + y.mean(-1);
    (y, ends)
}

#[test]
fn a_long_loop_has_the_values_and_gradients_of_its_turns() {
    manual_seed(3);
    for x in [Tensor::<f64>::rand([2, 65_601]), Tensor::<f64>::rand([4_100, 3]).t()] {
        let inputs = [x.clone(), Tensor::rand([x.shape()[1]]), Tensor::rand([x.shape()[0]]) * 0.2];
        let all = |device, is_fused| {
            let [x, weight, rate] = inputs.each_ref().map(|input| input.to(device).with_grad());
            let (y, ends) = if is_fused { iterated(&x, &weight, &rate) } else { composed(&x, &weight, &rate) };
            (y.square().sum(..) + ends.sum(..)).backward();
            [y, ends, x.grad().unwrap(), weight.grad().unwrap(), rate.grad().unwrap()]
        };
        for (found, expected) in all(chosen(), true).iter().zip(all(Device::Cpu, false)) {
            assert_close!(found.cpu(), expected, rtol = 1e-9, atol = 1e-10);
        }
        let mut written = x.to(chosen()) + 0;
        iterate(&mut written);
        assert_close!(written.cpu(), composed(&x, &Tensor::new(1.0), &Tensor::new(0.1)).0);
    }
}
