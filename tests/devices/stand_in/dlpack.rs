//! DLPack on CUDA. The tests play another library on the default stream, and the stand-in ends the process if its work
//! and ours could race.

#[path = "../../support/dlpack.rs"]
mod peer;

use crate::support::{assert_says, gpu, is_apart};
use peer::{Consumed, Foreign, WRITES};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::without_provenance_mut;
use tensor_core::dlpack::Stream;
use tensor_core::dlpack::ffi::DLDevice;
use tensor_core::prelude::*;

const THEIRS: Option<Stream> = Some(Stream::DEFAULT);

/// Calls the driver. All its arguments here are words, and a function ignores those that it lacks.
fn driver(name: &CStr, [a, b, c, d]: [usize; 4]) -> c_int {
    unsafe extern "C" {
        fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(
            library: *mut c_void,
            name: *const c_char,
        ) -> Option<extern "C" fn(usize, usize, usize, usize) -> c_int>;
    }
    unsafe { dlsym(dlopen(c"libcuda.so.1".as_ptr(), 1), name.as_ptr()).unwrap()(a, b, c, d) }
}

/// The word that a function writes through its first argument.
fn made(name: &CStr, argument: usize) -> usize {
    let mut word = 0usize;
    assert_eq!(driver(name, [(&raw mut word).expose_provenance(), argument, 0, 0]), 0);
    word
}

fn write(to: usize, values: &[f32]) {
    assert_eq!(driver(c"cuMemcpyHtoDAsync_v2", [to, values.as_ptr().expose_provenance(), size_of_val(values), 1]), 0);
}

fn read(from: usize, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    assert_eq!(driver(c"cuMemcpyDtoHAsync_v2", [values.as_mut_ptr().expose_provenance(), from, 4 * len, 1]), 0);
    values
}

/// A block of the other library's, with its copy of the values still queued.
fn block(values: &[f32]) -> usize {
    driver(c"cuCtxSetCurrent", [made(c"cuDevicePrimaryCtxRetain", 0), 0, 0, 0]);
    let block = made(c"cuMemAlloc_v2", size_of_val(values));
    write(block, values);
    block
}

fn foreign(address: usize, shape: &[i64], strides: &[i64]) -> Foreign {
    let mut foreign = Foreign::new(without_provenance_mut(address), shape, strides);
    foreign.header.dl_tensor.device = DLDevice { device_type: 2, device_id: 0 };
    foreign
}

fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|n| n as f32).collect()
}

#[test]
#[ignore = "needs the stand-in driver"]
fn an_import_takes_turns_with_its_producer() {
    if !is_apart(&[]) {
        return;
    }
    let values = counting(9000);
    let start = block(&values);
    let cases: [(usize, &[i64], &[i64]); 4] =
        [(0, &[8192], &[]), (3, &[8192], &[]), (5, &[40, 30], &[2, 90]), (7, &[8], &[-1])];
    for (offset, shape, strides) in cases {
        let on_host = Foreign::new(values[offset..].as_ptr().cast_mut().cast(), shape, strides);
        let expected = Tensor::<f32>::from_dlpack(on_host.export().0, None).unwrap() * 2;
        let mut there = foreign(start + 4 * offset, shape, strides);
        // The producer's allocator hands the block on at once, and the next import finds that write queued.
        // A reversed tensor is released once it is copied, and the stand-in would take our later work for a race.
        if strides != [-1] {
            let again = values.clone();
            there.on_release = Box::new(move || write(start, &again));
        }
        let ((tensor, releases), before) = (there.export(), gpu().stats());
        let x = Tensor::<f32>::from_dlpack(tensor, THEIRS).unwrap();
        let doubled = (&x * 2).contiguous();
        drop(x);
        assert_eq!((releases(), gpu().stats().downloads), (1, before.downloads));
        let found = Consumed::new(doubled.to_dlpack(THEIRS));
        assert_eq!(read(found.first().addr(), expected.numel()), expected.to_vec(), "{strides:?}");
        assert_eq!(found.header().dl_tensor.device, DLDevice { device_type: 2, device_id: 0 });
    }
    assert_eq!(gpu().stats().memory, 0);
    assert_says(
        Tensor::<f32>::from_dlpack(foreign(start + 2, &[2], &[]).export().0, THEIRS).unwrap_err(),
        &["multiple of 4"],
    );
}

#[test]
#[ignore = "needs the stand-in driver"]
fn with_streams_the_host_never_waits() {
    if !is_apart(&[("STAND_IN_NO_WAITS", "1")]) {
        return;
    }
    let start = block(&counting(6));
    for _ in 0..3 {
        let x = Tensor::<f32>::from_dlpack(foreign(start, &[2, 3], &[]).export().0, THEIRS).unwrap();
        assert_eq!(Consumed::new(x.to_dlpack(THEIRS)).first().addr(), start);
        let given = Consumed::new((x + 1).into_dlpack(THEIRS));
        assert_eq!((given.axes(), read(given.first().addr(), 2)), ([&[2, 3][..], &[3, 1]], vec![1.0, 2.0]));
        // Our pool reuses this block in the next round, and in this one for the zeros.
        write(given.first().addr(), &[9.0; 6]);
        drop(given);
        drop(gpu().scope(|| Tensor::<f32>::zeros([6])));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn with_no_stream_the_host_waits() {
    if !is_apart(&[]) {
        return;
    }
    let ours = Stream::of(gpu()).unwrap().unwrap().as_raw().addr();
    let x = Tensor::new(counting(4)).to(gpu()) * 2;
    let lent = Consumed::new(x.to_dlpack(None));
    assert_eq!(driver(c"cuStreamQuery", [ours, 0, 0, 0]), 0);

    let mut there = foreign(lent.first().addr(), &[4], &[]);
    there.on_release = Box::new(move || assert_eq!(driver(c"cuStreamQuery", [ours, 0, 0, 0]), 0));
    let (tensor, releases) = there.export();
    let y = Tensor::<f32>::from_dlpack(tensor, None).unwrap() + 1;
    assert_eq!((releases(), y.to_vec()), (1, vec![1.0, 3.0, 5.0, 7.0]));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn shared_memory_is_not_written() {
    if !is_apart(&[]) {
        return;
    }
    let (values, own) = (counting(6), || Tensor::new(counting(6)).reshape([2, 3]).to(gpu()));
    let start = block(&values);
    for (i, write) in WRITES.into_iter().enumerate() {
        let found = write(Tensor::from_dlpack(foreign(start, &[2, 3], &[]).export().0, THEIRS).unwrap()).to_vec();
        let x = own();
        let lent = Consumed::new(x.to_dlpack(THEIRS));
        assert_eq!([found, write(x).to_vec()], [0; 2].map(|_| write(own()).to_vec()), "{i}");
        assert_eq!([start, lent.first().addr()].map(|at| read(at, 6)), [values.clone(), values.clone()], "{i}");
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn an_export_raises_late_errors_and_its_release_keeps_the_threads_card() {
    if !is_apart(&[]) {
        return;
    }
    let x = Tensor::<f32>::ones([3]).to(gpu());
    let picked = x.index_select(0, &Tensor::new([7i64]).to(gpu()));
    assert_says(picked.to_dlpack(THEIRS).unwrap_err(), &["index_select", "7"]);

    let lent = Consumed::new(x.to_dlpack(THEIRS));
    let other = made(c"cuDevicePrimaryCtxRetain", 1);
    driver(c"cuCtxSetCurrent", [other, 0, 0, 0]);
    drop(lent);
    assert_eq!(made(c"cuCtxGetCurrent", 0), other);
}
