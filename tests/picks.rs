//! An op that picks a part of a tensor, or reads one from a file, takes memory by its result, whatever the layout.
//! `TEST_DEVICE` moves the ops to a device.

#[path = "conformance/memory/allocator.rs"]
mod allocator;
#[path = "support/device.rs"]
mod device;

use std::path::Path;
use tensor_core::{Ellipsis, Step, autograd, io::Reader, prelude::*};

type Pick = fn(&Tensor<f32>) -> Tensor<f32>;

fn ids<const N: usize>(ids: [i64; N]) -> Tensor<i64> {
    Tensor::new(ids)
}

/// Each takes a few elements of a tensor whose first axis is long, and whose three others have 4 positions or more.
const PICKS: [(&str, Pick); 11] = [
    ("index", |x| x.index(ids([5, -1, 5]))),
    ("index of two axes", |x| x.index((&ids([5, 9]), &ids([3, 0])))),
    ("index of axes apart", |x| x.index((&ids([5, 9]).unsqueeze(1), 1.., &ids([3, 0, 2])))),
    ("index of the ends", |x| x.index((&ids([7]), Ellipsis, &ids([1, 2])))),
    ("index by a mask", |x| x.index(x.arange_along(0).eq(6))),
    ("index_select", |x| x.index_select(0, &ids([8, 2]))),
    ("gather", |x| x.gather(0, &ids([8, 2, 0, 1, 9, 9, 3, 4]).reshape([1, 2, 2, 2]))),
    ("gather of rows", |x| x.gather(0, &ids([8, 2]).reshape([2, 1, 1, 1]).expand([2, 3, 4, 2]))),
    ("take_along_dim", |x| x.take_along_dim(&ids([-2]).reshape([1, 1, 1, 1]), 0)),
    ("masked_select", |x| x.masked_select(&x.arange_along(0).eq(6).reshape([-1, 1, 1, 1]))),
    ("index_select in the middle", |x| x.movedim(0, 2).index_select(2, &ids([8, 2]))),
];

/// Views of `[length, ..]` whose axes can't be merged.
fn views(length: usize) -> [(&'static str, Tensor<f32>); 5] {
    let counting = |shape: &[usize]| Tensor::<f32>::arange(0, shape.iter().product::<usize>(), 1).reshape(shape);
    [
        ("windows", counting(&[length + 15, 4, 4]).unfold(0, 16, 1)),
        ("permuted", counting(&[4, 8, length, 8]).permute([2, 1, 0, 3])),
        ("sliced", counting(&[length, 5, 9, 17]).slice((.., 1.., ..8, Step(.., 2)))),
        ("broadcast", counting(&[length, 1, 8, 1]).expand([length, 4, 8, 8])),
        ("transposed", counting(&[length, 8, 8, 4]).transpose(1, 3)),
    ]
}

#[test]
fn picks_from_a_view_are_those_from_its_copy() {
    device::chosen().scope(|| {
        for (layout, view) in views(40) {
            let (view, copy) = (view.with_grad(), view.contiguous().with_grad());
            for (op, pick) in PICKS {
                let (found, expected) = (pick(&view), pick(&copy));
                assert!(found.equal(&expected), "{op}, {layout}");
                let gradient = |y: &Tensor<f32>, x: &Tensor<f32>| autograd::grad(&y.square().sum(..), x);
                assert!(gradient(&found, &view).equal(&gradient(&expected, &copy)), "the gradient of {op}, {layout}");
            }
            assert_eq!(view.to_string(), copy.to_string());
            assert!(view.try_gather(0, &ids([40]).reshape([1, 1, 1, 1])).is_err());
            assert!(view.try_index((&ids([0]), &ids([9]))).is_err());
        }
    });
}

/// The most bytes that `work` holds, on the host or else on the device.
fn peak<R>(work: impl Fn() -> R) -> usize {
    tensor_core::cpu::set_cache_limit(0);
    if device::chosen() == Device::Cpu {
        return allocator::watch(None, work).1.peak;
    }
    device::chosen().reset_peak_memory();
    let before = device::chosen().stats().memory;
    drop(work());
    device::chosen().stats().peak_memory - before
}

#[test]
fn picks_take_memory_by_their_result() {
    device::chosen().scope(|| {
        for (layout, view) in views(1000) {
            // The source has a megabyte or more.
            for (op, pick) in PICKS {
                let bytes = peak(|| pick(&view));
                assert!(bytes < 64 << 10, "{op}, {layout}: {bytes} bytes");
            }
            assert!(peak(|| view.to_string()) < 256 << 10, "printing, {layout}");
        }
        let sorted = Tensor::<f32>::arange(0, 400_000, 1).slice(Step(.., 2));
        assert!(peak(|| assert_eq!(sorted.searchsorted(&Tensor::new([7.0])).item(), 4)) < 64 << 10);
    });
}

/// A file in PyTorch's older format, with one view of a storage that counts up to `len`.
fn stored(len: usize, offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
    let number = |&n: &usize| [&b"J"[..], &(n as u32).to_le_bytes()].concat();
    let tuple = |numbers: &[usize]| [b"(".to_vec(), numbers.iter().flat_map(number).collect(), b"t".to_vec()].concat();
    let parts: [&[u8]; 10] = [
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.",
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nIntStorage\nU\x010U\x03cpu",
        &number(&len),
        b"NtQ",
        &number(&offset),
        &tuple(shape),
        &tuple(strides),
        b"tR.\x80\x02]U\x010a.",
        &(len as u64).to_le_bytes(),
        &(0..len as i32).flat_map(i32::to_le_bytes).collect::<Vec<_>>(),
    ];
    parts.concat()
}

fn read_view(name: &str, len: usize, offset: usize, shape: &[usize], strides: &[usize]) -> usize {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.pt"));
    std::fs::write(&path, stored(len, offset, shape, strides)).unwrap();
    let reader = Reader::open(path).unwrap();
    let (tensor, usage) = allocator::watch(None, || reader.get::<i32>(name).unwrap());
    let mut expected = vec![offset as i32];
    for (&size, &stride) in shape.iter().zip(strides) {
        expected = expected.iter().flat_map(|base| (0..size).map(move |at| base + (at * stride) as i32)).collect();
    }
    assert_eq!((tensor.shape(), tensor.to_vec()), (shape, expected), "strides {strides:?}");
    usage.peak
}

#[test]
fn a_read_of_a_stored_view_takes_memory_by_the_view() {
    tensor_core::cpu::set_cache_limit(0);
    let views: [(&[usize], &[usize]); 5] = [
        (&[100], &[2000]),
        (&[10, 100], &[1, 2000]),
        (&[2000], &[100]),
        (&[61, 40], &[2000; 2]),
        (&[9, 50], &[0, 4000]),
    ];
    for (shape, strides) in views {
        let bytes = read_view("large", 200_000, 7, shape, strides);
        assert!(bytes < 100_000, "{shape:?} with strides {strides:?}: {bytes} bytes of 800,000");
    }
}

#[test]
fn a_stored_view_of_any_strides_is_read_right() {
    tensor_core::manual_seed(1);
    let below = |bound: i64, count: usize| -> Vec<usize> {
        (Tensor::<f64>::rand([count]) * bound).long().iter().map(|n| n as usize).collect()
    };
    for round in 0..400 {
        let (shape, strides) = (below(5, round % 5), below([4, 12, 60][round % 3], round % 5));
        read_view("small", 800, round % 7, &shape, &strides);
    }
}

#[test]
fn an_iterator_reads_a_repeating_view_in_place() {
    for (name, view) in views(200) {
        assert!(view.iter().eq(view.to_vec()), "{name}");
    }
    let huge = Tensor::<i64>::arange(0, 6, 1).slice(1..).unfold(0, 3, 1).expand([1 << 27, 3, 3]);
    assert!(huge.iter().take(4).eq([1, 2, 3, 2]));
    assert!(huge.iter().rev().take(4).eq([5, 4, 3, 4]));
}
