use tensor_core::prelude::*;

#[test]
fn values_line_up_under_the_shape_dtype_and_tracking() {
    let x = Tensor::<f32>::new([[1.0, -22.5], [f32::NAN, 0.125]]).with_grad();
    assert_eq!(x.to_string(), "Tensor([2, 2], float32, requires_grad)\n[[  1.0000, -22.5000],\n [     nan,   0.1250]]");
    assert_eq!(
        format!("{:.1}", -&x),
        "Tensor([2, 2], float32, requires_grad from `neg`)\n[[-1.0, 22.5],\n [ nan, -0.1]]"
    );
    assert_eq!(Tensor::new([true, false]).to_string(), "Tensor([2], bool)\n[ true, false]");
    assert_eq!(Tensor::new(u64::MAX).to_string(), "Tensor([], uint64) 18446744073709551615");
    assert_eq!(Tensor::new([1e-9, 2.0]).to_string(), "Tensor([2], float64)\n[1.0000e-09, 2.0000e+00]");
    assert_eq!(Tensor::new(Complex::new(1f32, -2.0)).to_string(), "Tensor([], complex64) 1.-2.i");
    assert_eq!(format!("{:?}", AnyTensor::from(Tensor::<i8>::zeros([0, 3]))), "Tensor([0, 3], int8) []");
}

#[test]
fn large_tensors_are_shortened() {
    let x = Tensor::new((0..2000).collect::<Vec<i32>>());
    assert_eq!(x.to_string(), "Tensor([2000], int32)\n[   0,    1,    2, ..., 1997, 1998, 1999]");
    assert!(format!("{x:#}").contains("1000") && format!("{x:#}").lines().all(|line| line.len() <= 100));
    assert_eq!(x.reshape([40, 50]).to_string().lines().nth(4), Some(" ...,"));
    assert!(Tensor::<u8>::zeros([2; 20]).to_string().matches('0').count() <= 2000);
}
