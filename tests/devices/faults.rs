//! Errors in the data, and tensors on two devices.

use crate::support::{assert_says, gpu, message};
use tensor_core::{ErrorKind, nn, prelude::*};

#[test]
fn a_late_error_has_the_cpus_message_and_the_ops_line() {
    let ops: [(u32, fn() -> AnyTensor); 8] = [
        (line!(), || Tensor::<f32>::ones([2]).index_select(0, &Tensor::<i64>::new([0, -4, 9])).into()),
        (line!(), || Tensor::<f32>::ones([2]).gather(0, &Tensor::<u64>::new([u64::MAX])).into()),
        (line!(), || Tensor::<i32>::ones([2]).remainder(Tensor::<i32>::new([1, 0])).into()),
        (line!(), || nn::cross_entropy(&Tensor::<f32>::ones([1, 3]), &Tensor::<i64>::new([3])).into()),
        (line!(), || nn::Embedding::<f32>::new(2, 2).forward(&Tensor::<u8>::new([2])).into()),
        (line!(), || Tensor::<f32>::new([0.5, 1.5]).bernoulli().into()),
        (line!(), || Tensor::<i64>::new([5]).one_hot(3).into()),
        (line!(), || nn::Sampler::new().sample(&Tensor::new([1.0, f32::NAN])).into()),
    ];
    for (line, op) in ops {
        let before = gpu().stats().downloads;
        let queued = gpu().scope(op);
        assert_eq!(gpu().stats().downloads, before);
        let late = queued.try_to(Device::Cpu).unwrap_err().to_string();
        assert!(late.starts_with(&message(op)), "{late}");
        assert_says(late, &[&format!("{}:{line}:", file!())]);
        gpu().synchronize().unwrap();
    }
}

#[test]
fn the_first_error_comes_once_with_any_read() {
    let (x, bad) = gpu().scope(|| (Tensor::<i64>::new([4, 0]), Tensor::<i64>::new([2])));
    let _ = (x.index_select(0, &bad), x.floor_divide(&x));
    assert_says(message(|| x.to_vec()), &["index_select"]);
    assert_eq!(x.to_vec(), [4, 0]);
    let _ = x.floor_divide(&x);
    assert_eq!(gpu().synchronize().unwrap_err().kind(), ErrorKind::Value);
    let _ = x.gather(0, &bad);
    assert_says(message(|| x.to_string()), &["gather"]);
}

#[test]
fn a_try_call_waits_for_its_answer() {
    let (x, bad) = gpu().scope(|| (Tensor::<f32>::ones([2]), Tensor::<i64>::new([2])));
    let errors =
        [x.try_index_select(0, &bad), x.try_gather(0, &bad), x.try_scatter(0, &bad, 1), x.try_index_add(0, &bad, 1)];
    assert!(errors.into_iter().all(|outcome| outcome.unwrap_err().kind() == ErrorKind::Index));
    assert!(x.try_scatter_add(0, &bad, 1).is_err() && bad.try_one_hot(2).is_err());
    assert_eq!(x.try_gather(0, &(bad - 1)).unwrap().to_vec(), [1.0]);
    // An index on the CPU is checked there, at once.
    assert_says(message(|| x.index_select(0, &Tensor::<i64>::new([2]))), &["index 2 is out of range"]);
}

#[test]
fn a_branch_that_is_not_taken_divides_nothing() {
    define_ops! {
        fn share<T: Integer>(x: T, by: T) -> T { if by == 0 { 0 } else { x.floor_divide(by) } }
    }
    let by = Tensor::<i32>::new([0, -2]).to(gpu());
    assert_eq!(share(&by.full_like(7), &by).to_vec(), [0, -4]);
}

#[test]
fn two_devices_are_named_with_the_fix() {
    let here = Tensor::<f32>::ones([2, 2, 2, 2]);
    let (there, index) = (here.to(gpu()), Tensor::<i64>::zeros([2]).to(gpu()));
    let ops: [&dyn Fn(&Tensor<f32>, &Tensor<f32>); 11] = [
        &|a, b| drop(a * b),
        &|a, b| drop(a.matmul(b)),
        &|a, b| drop(Tensor::cat(&[a, b], 0)),
        &|a, b| drop(Tensor::stack(&[a, b], 0)),
        &|a, b| a.clone().slice_assign(.., b),
        &|a, b| drop(a.index_add(0, &Tensor::<i64>::zeros([2]), b)),
        &|a, b| drop(nn::conv2d(a, b, None, &nn::ConvOptions::new())),
        &|a, b| drop(nn::layer_norm(a, [2, 2, 2, 2], Some(b), None, 1e-5)),
        &|a, b| drop(nn::batch_norm(a, None, Some(&b.slice((0, 0, 0))), None, 1e-5)),
        &|a, b| drop(nn::scaled_dot_product_attention(a, a, a, &nn::Masks::none().bias(b))),
        &|a, b| a.with_grad().backward_with(b),
    ];
    let words = ["cpu", &gpu().to_string(), ".to("];
    for op in ops {
        assert_says(message(|| op(&here, &there)), &words);
        assert_says(message(|| op(&there, &here)), &words);
    }
    assert_says(message(|| here.index_select(0, &index)), &words);
    let mut target = Tensor::<f32>::ones([2]).to(gpu());
    assert_says(message(|| target += Tensor::<f32>::ones([2])), &words);
    assert_eq!(target.to_vec(), [1.0, 1.0]);
}

#[test]
fn a_cpu_tensor_with_no_axes_goes_anywhere_and_gets_its_gradient() {
    let (scale, mut x) = (to_tensor::<bf16>(3).with_grad(), to_tensor::<bf16>([1, 2]).to(gpu()));
    let both = Tensor::stack(&[(&x * &scale).sum(..), scale.clone()], 0);
    both.sum(..).backward();
    let gradient = scale.grad().unwrap();
    assert_eq!((both.device(), gradient.device(), gradient.float().item()), (gpu(), Device::Cpu, 4.0));
    x.slice_assign(0, scale.detach());
    assert_eq!(x.masked_select(&Tensor::new([true, false])).float().to_vec(), [3.0]);
    assert_eq!(x.to_string(), format!("Tensor([2], bfloat16, {})\n[3., 2.]", gpu()));
}
