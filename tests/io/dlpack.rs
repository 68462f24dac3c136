//! DLPack on the CPU. `examples/python` tests it against PyTorch and NumPy themselves.

#[path = "../support/dlpack.rs"]
mod peer;

use crate::support::{assert_fails, describe, sample};
use peer::{Consumed, F32, Foreign, WRITES};
use std::ptr::{NonNull, null_mut};
use tensor_core::dlpack::ffi::*;
use tensor_core::dlpack::{ManagedTensor, Stream};
use tensor_core::jit;
use tensor_core::prelude::*;

type Axes = &'static [i64];

fn counting() -> Vec<f32> {
    (0..12).map(|n| n as f32).collect()
}

fn import<T: Element>(foreign: Foreign) -> Tensor<T> {
    Tensor::from_dlpack(foreign.export().0, None).unwrap()
}

fn address(x: &Tensor<f32>) -> *const f32 {
    x.as_slice().unwrap().as_ptr()
}

#[test]
fn imports_follow_any_strides() {
    let mut values = counting();
    let start = values.as_mut_ptr();
    let cases: [(u64, Axes, Axes, &[f32]); 8] = [
        (0, &[2, 2], &[], &[0.0, 1.0, 2.0, 3.0]),
        (5, &[], &[], &[5.0]),
        (1, &[2, 3], &[1, 4], &[1.0, 5.0, 9.0, 2.0, 6.0, 10.0]),
        (2, &[2, 2], &[0, 3], &[2.0, 5.0, 2.0, 5.0]),
        (0, &[2, 2], &[1, 1], &[0.0, 1.0, 1.0, 2.0]),
        (3, &[1, 2], &[i64::MIN, 1], &[3.0, 4.0]),
        (8, &[3, 2], &[-4, 1], &[8.0, 9.0, 4.0, 5.0, 0.0, 1.0]),
        (11, &[2, 2], &[-6, -2], &[11.0, 9.0, 5.0, 3.0]),
    ];
    for (offset, shape, strides, expected) in cases {
        let mut foreign = Foreign::new(start.cast(), shape, strides);
        foreign.header.dl_tensor.byte_offset = 4 * offset;
        let x = import::<f32>(foreign);
        assert!(x.shape().iter().map(|&size| size as i64).eq(shape.iter().copied()));
        assert_eq!(x.to_vec(), expected, "{strides:?}");
        let is_shared = Consumed::new(x.to_dlpack(None)).first() == start.wrapping_add(offset as usize);
        assert_eq!(is_shared, offset < 8, "only negative strides are copied: {strides:?}");
    }
    assert_eq!(import::<f32>(Foreign::new(null_mut(), &[3, 0], &[7, -1])).shape(), [3, 0]);

    let mut pairs = Foreign::new(start.cast(), &[2], &[3]);
    pairs.header.dl_tensor.dtype.lanes = 2;
    assert!(import::<f32>(pairs).equal(&Tensor::new([[0.0, 1.0], [6.0, 7.0]])));
}

#[test]
fn what_is_no_valid_element_is_copied() {
    let mut words = [0u32; 3];
    let start = words.as_mut_ptr().cast::<u8>().wrapping_add(1);
    unsafe { start.cast::<[f32; 2]>().write_unaligned([1.5, -2.0]) };
    assert_eq!(import::<f32>(Foreign::new(start.cast(), &[2], &[])).to_vec(), [1.5, -2.0]);

    let mut bytes = [0u8, 1, 2, 255];
    let mut bools = Foreign::new(bytes.as_mut_ptr().cast(), &[4], &[]);
    bools.header.dl_tensor.dtype = DLDataType { code: 6, bits: 8, lanes: 1 };
    assert_eq!(import::<bool>(bools).cast::<u8>().to_vec(), [0, 1, 1, 1]);
    assert_eq!(bytes, [0, 1, 2, 255]);
}

#[test]
fn dtypes_have_the_codes_of_the_header() {
    for &dtype in DType::ALL {
        let code = match dtype {
            DType::Bool => 6,
            DType::BFloat16 => 4,
            DType::Float8E4M3 => 10,
            DType::Float8E5M2 => 12,
            _ if dtype.is_complex() => 5,
            _ if dtype.is_float() => 2,
            _ => u8::from(!dtype.is_signed()),
        };
        let x = sample(dtype);
        let expected = DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 };
        assert_eq!(Consumed::new(x.to_dlpack(None)).header().dl_tensor.dtype, expected);
        assert_eq!(describe(&AnyTensor::from_dlpack(x.to_dlpack(None).unwrap(), None).unwrap()), describe(&x));
    }
}

#[test]
fn the_owner_lives_as_long_as_any_view_or_graph() {
    let mut values = counting();
    let (tensor, releases) = Foreign::new(values.as_mut_ptr().cast(), &[12], &[]).export();
    let view = Tensor::<f32>::from_dlpack(tensor, None).unwrap().slice(2..4);
    let weight = Tensor::<f32>::ones([2]).with_grad();
    let loss = (&weight * &view).sum(..);
    drop(view);
    assert_eq!(releases(), 0);
    std::thread::spawn(move || loss.backward()).join().unwrap();
    assert_eq!((releases(), weight.grad().unwrap().to_vec()), (1, vec![2.0, 3.0]));
}

#[test]
fn neither_borrowed_nor_lent_memory_is_written() {
    let own = || Tensor::from_vec(counting()[..6].to_vec(), [2, 3]);
    for (i, write) in WRITES.into_iter().enumerate() {
        let expected = write(own());
        let mut values = counting();
        assert!(write(import(Foreign::new(values.as_mut_ptr().cast(), &[2, 3], &[]))).equal(&expected), "{i}");
        assert_eq!(values, counting(), "{i}");

        let x = own();
        let lent = Consumed::new(x.to_dlpack(None));
        assert!(write(x).equal(&expected), "{i}");
        assert_eq!(unsafe { lent.first().cast::<[f32; 6]>().read() }, counting()[..6], "{i}");
    }
}

#[test]
fn a_consumer_may_write_only_what_no_tensor_shares() {
    let x = Tensor::from_vec(counting(), [3, 4]);
    let start = address(&x);
    let lent = Consumed::new(x.t().slice(1..).to_dlpack(None));
    assert_eq!((lent.header().flags, lent.header().version.major), (READ_ONLY, 1));
    assert_eq!((lent.first().cast_const(), lent.axes()), (start.wrapping_add(1), [&[3, 3][..], &[1, 4]]));
    drop(lent);

    let borrowed = Tensor::from_dlpack(x.to_dlpack(None).unwrap(), None).unwrap();
    for shared in [x.clone(), borrowed, Tensor::<f32>::zeros([1]).expand([4])] {
        let given = Consumed::new(shared.into_dlpack(None));
        assert_eq!((given.header().flags, given.axes()[1].last()), (IS_COPIED, Some(&1)));
        unsafe { given.first().write(-1.0) };
    }
    assert_eq!(x.to_vec(), counting());
    let given = Consumed::new(x.into_dlpack(None));
    assert_eq!((given.header().flags, given.first().cast_const()), (0, start));
    assert!(Consumed::new(Tensor::<f32>::zeros([0, 2]).to_dlpack(None)).first().is_null());
}

#[test]
fn legacy_tensors_go_both_ways() {
    let x = Tensor::from_vec(counting(), [12]);
    assert_fails(x.to_dlpack(None).unwrap().into_legacy(), &["read-only", "into_dlpack"]);
    let start = address(&x);
    let legacy: NonNull<DLManagedTensor> = x.into_dlpack(None).unwrap().into_legacy().unwrap();
    assert_eq!(unsafe { legacy.as_ref() }.dl_tensor.dtype, F32);
    let back = Tensor::<f32>::from_dlpack(unsafe { ManagedTensor::from_legacy(legacy) }, None).unwrap();
    assert_eq!((address(&back), back.to_vec()), (start, counting()));

    let (tensor, releases) = Foreign::new(null_mut(), &[0], &[]).export();
    let wrapped = unsafe { ManagedTensor::from_legacy(tensor.into_legacy().unwrap()) };
    assert_eq!(releases(), 0);
    drop(wrapped);
    assert_eq!(releases(), 1);
}

#[test]
fn what_is_refused_is_named_and_released() {
    type Change = fn(&mut DLManagedTensorVersioned);
    let cases: [(Axes, Axes, Change, &str); 14] = [
        (&[2], &[], |header| header.version.major = 2, "version 2.7"),
        (&[2], &[], |header| header.dl_tensor.device.device_type = 10, "type 10"),
        (&[2], &[], |header| header.dl_tensor.dtype = DLDataType { code: 14, bits: 8, lanes: 1 }, "float8_e8m0fnu"),
        (&[2], &[], |header| header.dl_tensor.dtype = DLDataType { code: 5, bits: 32, lanes: 1 }, "complex32"),
        (&[2], &[], |header| header.dl_tensor.dtype.code = 99, "code 99"),
        (&[2], &[], |header| header.dl_tensor.dtype.code = 0, "int32, not float32"),
        (&[2], &[], |header| header.dl_tensor.dtype.lanes = 0, "no lanes"),
        (&[2], &[], |header| header.dl_tensor.ndim = -1, "-1 axes"),
        (&[], &[], |header| header.dl_tensor.ndim = 2, "no shape"),
        (&[2], &[], |header| header.dl_tensor.data = null_mut(), "address"),
        (&[2], &[], |header| header.dl_tensor.byte_offset = u64::MAX, "address"),
        (&[-2], &[], |_| (), "not a shape"),
        (&[1 << 30; 3], &[], |_| (), "overflows"),
        (&[3], &[i64::MIN], |_| (), "further than memory"),
    ];
    let mut values = counting();
    for (shape, strides, change, words) in cases {
        let mut foreign = Foreign::new(values.as_mut_ptr().cast(), shape, strides);
        change(&mut foreign.header);
        let (tensor, releases) = foreign.export();
        assert_fails(Tensor::<f32>::from_dlpack(tensor, None), &["from_dlpack", words]);
        assert_eq!(releases(), 1, "{words}");
    }
    assert_fails(Stream::of(Device::OpenCl(0)), &["opencl:0", "cpu()"]);
    assert_eq!(Stream::of(Device::Cpu).unwrap(), None);
}

#[test]
fn an_export_fails_a_trace() {
    let through = |x: &Tensor<f32>| x + Tensor::<f32>::from_dlpack(x.to_dlpack(None).unwrap(), None).unwrap();
    assert_fails(jit::trace(jit::Input::new(&Tensor::ones([2])), through), &["to_dlpack"]);
}
