//! Shapes and data that an op over rows refuses.

use crate::support::{assert_fails, on_device};
use tensor_core::{autograd::grad, prelude::*};

define_ops! {
    fn shifted<T: Float>(x: [T], y: [T], by: T) -> [T] { x + y - by }
    fn picked<T: Float>(x: [T], at: i64) -> T { x[at] }
    fn unless_ignored<T: Float>(x: [T], at: i64) -> T { if at == -100 { 0 } else { x.log()[at] } }
    fn largest(x: [f32]) -> f32 { x.max() }
    fn largest_if(x: [f32], wanted: bool) -> f32 { if wanted { x.max() } else { 0 } }
    fn rests(x: [i8], by: [i8]) -> [i64] { if x > 0 { (x % by).sum() + (x % x.len()).long() } else { 0 } }
}

#[test]
fn shapes() {
    on_device(|| {
        let (x, ones) = (Tensor::<f32>::ones([3, 3]), |shape: &[usize]| Tensor::<f32>::ones(shape));
        assert_fails(|| shifted(&x, &x, x.sum(Keep(-1))), &["shifted: ", "[3, 1]", "squeeze"]);
        assert_fails(|| shifted(&ones(&[1, 3]), 0, ones(&[2])), &["broadcasts to [1], not [2]"]);
        assert_fails(|| shifted(&x, &x, ones(&[2, 3])), &["broadcasts to [3], not [2, 3]"]);
        assert_fails(|| shifted(&x, ones(&[2]), 0), &["[3, 3]", "[2]"]);
        assert_fails(|| shifted(&ones(&[]), 1, 0), &["no axes", "unsqueeze"]);
        assert_fails(|| largest(&ones(&[0, 0])), &["largest: axis 1 of shape [0, 0] is empty"]);
        assert_fails(|| largest_if(&ones(&[1, 0]), true), &["largest_if: ", "[1, 0]"]);
        assert_eq!(largest_if(&ones(&[1, 0]), false).item(), 0.0);
        assert_fails(|| rests(&Tensor::ones([128]), 1), &["length, 128, does not fit int8"]);
    });
}

#[test]
fn an_index_out_of_range_fails_where_its_arm_is_taken() {
    on_device(|| {
        for len in [3, 5000] {
            let x = Tensor::<f32>::arange(0, 2 * len, 1).reshape([2, len]).with_grad();
            for bad in [-1, len as i64, i64::MIN] {
                let words = ["picked: ", &format!("index {bad} is out of range for axis 1 of shape [2, {len}]")];
                assert_fails(|| picked(&x, Tensor::new([0, bad])), &words);
            }
            let loss = unless_ignored(&x, Tensor::<i64>::new([-100, 1]));
            assert_close!(loss, Tensor::new([0.0, (len as f32 + 1.0).ln()]));
            // The logarithm of the first element has no finite slope, but takes no part.
            assert_close!(grad(&loss.sum(..), &x), x.eq(len + 1).float() / (len + 1));
        }
    });
}

#[test]
fn a_zero_divisor_fails_where_its_arm_is_taken() {
    on_device(|| {
        let x = Tensor::<i8>::new([7, -5, 8]);
        assert_eq!(rests(&x, Tensor::<i8>::new([4, 3, 5])).to_vec(), [8, 0, 9]);
        assert_eq!(rests(&-x.abs(), 0).to_vec(), [0; 3]);
        assert_fails(|| rests(&x, Tensor::<i8>::new([0, 1, 1])), &["rests: integer division by zero"]);
    });
}
