//! Corner cases, with PyTorch's values.

use crate::support::{assert_holds, counting};
use tensor_core::prelude::*;

fn sizes(parts: Vec<Tensor<i64>>) -> Vec<usize> {
    parts.iter().map(|part| part.size(0)).collect()
}

#[test]
fn reshapes_follow_logical_order() {
    let x = counting(&[2, 3]);
    assert_holds(x.t().reshape(6), &[6], &[0, 3, 1, 4, 2, 5]);
    assert_holds(x.t().reshape_as(&x.float()), &[2, 3], &[0, 3, 1, 4, 2, 5]);
    assert_holds(x.t().flatten(0, -1).unflatten(0, [-1, 2]), &[3, 2], &[0, 3, 1, 4, 2, 5]);
    assert_holds(counting(&[]).flatten(0, -1), &[1], &[0]);
    assert_holds(counting(&[1, 1]).reshape(()), &[], &[0]);
    assert_holds(counting(&[0, 3]).reshape([3, -1]), &[3, 0], &[]);
    assert_eq!(x.unsqueeze(-1).squeeze(0).shape(), [2, 3, 1]);
    assert_eq!(x.unsqueeze(-3).squeeze(0).shape(), [2, 3]);
    assert_eq!(counting(&[3, 1]).expand([2, -1, 0]).shape(), [2, 3, 0]);
    assert_holds(counting(&[2, 1]).expand_as(&x), &[2, 3], &[0, 0, 0, 1, 1, 1]);
}

#[test]
fn slices_clamp_as_in_python() {
    let x = counting(&[5]);
    assert_holds(x.slice(1..-1), &[3], &[1, 2, 3]);
    assert_holds(x.slice(-99..99), &[5], &[0, 1, 2, 3, 4]);
    assert_holds(x.slice(4..2), &[0], &[]);
    assert_holds(x.slice(-2..=-1), &[2], &[3, 4]);
    assert_holds(x.slice(..=-4), &[2], &[0, 1]);
    assert_holds(x.slice(..=u64::MAX), &[5], &[0, 1, 2, 3, 4]);
    assert_holds(x.slice(Step(1.., 3)), &[2], &[1, 4]);
    assert_holds(x.slice(Step(2.., usize::MAX)), &[1], &[2]);
    assert_holds(x.slice(-5), &[], &[0]);
    assert_holds(x.narrow(0, -2, 2), &[2], &[3, 4]);
    assert_holds(x.narrow(0, 5, 0), &[0], &[]);
    assert_holds(counting(&[3, 3]).slice(vec![1..3, 0..1]), &[2, 1], &[3, 6]);
    assert_holds(counting(&[]).slice(()), &[], &[0]);
}

#[test]
fn splits_have_pytorchs_sizes() {
    assert_eq!(sizes(counting(&[5]).split(2, 0)), [2, 2, 1]);
    assert_eq!(sizes(counting(&[5]).split(usize::MAX, 0)), [5]);
    assert_eq!(sizes(counting(&[0]).split(0, 0)), [0]);
    assert_eq!(sizes(counting(&[0]).split(2, 0)), [0]);
    assert_eq!(sizes(counting(&[6]).chunk(4, 0)), [2, 2, 2]);
    assert_eq!(sizes(counting(&[2]).chunk(3, 0)), [1, 1]);
    assert_eq!(sizes(counting(&[0]).chunk(3, 0)), [0, 0, 0]);
    assert_eq!(sizes(counting(&[3]).split_sizes([0, 3, 0], 0)), [0, 3, 0]);
}

#[test]
fn joins_take_tensors_references_and_empty_parts() {
    let x = counting(&[2, 2]);
    assert_holds(Tensor::cat(&[&x, &x.t()], -1), &[2, 4], &[0, 1, 0, 2, 2, 3, 1, 3]);
    assert_holds(Tensor::stack(&[x.clone(), x.t()], -1), &[2, 2, 2], &[0, 0, 1, 2, 2, 1, 3, 3]);
    assert_holds(Tensor::cat(&[&counting(&[0]), &x], 1), &[2, 2], &[0, 1, 2, 3]);
    assert_holds(Tensor::stack(&counting(&[2]).unstack(0), 0), &[2], &[0, 1]);
}

#[test]
fn rearrangements() {
    let x = counting(&[2, 3]);
    assert_holds(x.flip([0, -1]), &[2, 3], &[5, 4, 3, 2, 1, 0]);
    assert_holds(x.roll(-4, 1), &[2, 3], &[1, 2, 0, 4, 5, 3]);
    assert_holds(counting(&[0, 2]).roll(3, 0), &[0, 2], &[]);
    assert_holds(counting(&[2, 1]).repeat([2, 2, 1]), &[2, 4, 1], &[0, 1, 0, 1, 0, 1, 0, 1]);
    assert_holds(counting(&[2, 1]).repeat([2, 2]), &[4, 2], &[0, 0, 1, 1, 0, 0, 1, 1]);
    assert_holds(x.repeat([0, 2]), &[0, 6], &[]);
    assert_holds(x.tril(0), &[2, 3], &[0, 0, 0, 3, 4, 0]);
    assert_holds(x.triu(1), &[2, 3], &[0, 1, 2, 0, 0, 5]);
    assert_holds(x.tril(i64::MAX), &[2, 3], &[0, 1, 2, 3, 4, 5]);
    assert_holds(x.bool().triu(2), &[2, 3], &[false, false, true, false, false, false]);
    assert_holds(Tensor::<f32>::full([1, 2], f32::NAN).tril(-1), &[1, 2], &[0.0, 0.0]);
    assert_holds(x.diagonal(1, 0, 1), &[2], &[1, 5]);
    assert_holds(x.diagonal(1, 1, 0), &[1], &[3]);
    assert_holds(x.diagonal(i64::MIN, 0, 1), &[0], &[]);
    assert_holds(counting(&[2, 2, 2]).diagonal(0, 0, 2), &[2, 2], &[0, 5, 2, 7]);
}

#[test]
fn pads_start_at_the_last_axis_and_may_crop() {
    assert_holds(counting(&[2, 2]).pad([1, -1, 0, 1], 9), &[3, 2], &[9, 0, 9, 2, 9, 9]);
    assert_holds(counting(&[0]).pad([1, 1], 9), &[2], &[9, 9]);
    let x = counting(&[1, 4]);
    assert_holds(x.pad_reflect([3, 1]), &[1, 8], &[3, 2, 1, 0, 1, 2, 3, 2]);
    assert_holds(x.pad_reflect([2, -3]), &[1, 3], &[2, 1, 0]);
    assert_holds(x.pad_replicate([-1, 2]), &[1, 5], &[1, 2, 3, 3, 3]);
    assert_holds(counting(&[1, 2, 2]).pad_replicate([1, 0, 0, 1]), &[1, 3, 3], &[0, 0, 1, 2, 2, 3, 2, 2, 3]);
}

#[test]
fn masks_and_indices() {
    let x = counting(&[2, 3]);
    assert_holds(x.index_select(1, &Tensor::new(2u8)), &[2, 1], &[2, 5]);
    assert_holds(x.index_select(0, &Tensor::<u64>::zeros([0])), &[0, 3], &[]);
    assert_holds(x.gather(1, &Tensor::new([[2i8, 2, 0, 1]])), &[1, 4], &[2, 2, 0, 1]);
    assert_holds(x.scatter(1, &Tensor::new([[1, 1]]), x.flip(0)), &[2, 3], &[0, 4, 2, 3, 4, 5]);
    assert_holds(x.gather(0, &counting(&[0, 7])), &[0, 7], &[]);
    assert_holds(x.scatter(0, &counting(&[0]), &x), &[2, 3], &[0, 1, 2, 3, 4, 5]);
    assert_holds(x.scatter_add(0, &Tensor::new([[1], [1]]), 10), &[2, 3], &[0, 1, 2, 23, 4, 5]);
    assert_holds(x.index_add(1, &Tensor::new([0, 0]), 1), &[2, 3], &[2, 1, 2, 5, 4, 5]);
    assert_holds(x.t().masked_select(&Tensor::new([[true], [false], [true]])), &[4], &[0, 3, 2, 5]);
    assert_holds(Tensor::new(7).masked_select(&Tensor::new([true, true])), &[2], &[7, 7]);
    assert_holds(Tensor::new([[-0.0, f32::NAN], [2.0, 0.0]]).nonzero(), &[2, 2], &[0, 1, 1, 0]);
    assert_holds(Tensor::new(Complex::new(0f32, 1.0)).nonzero(), &[1, 0], &[]);
    assert_holds(counting(&[2, 0]).nonzero(), &[0, 2], &[]);
    assert_holds(Tensor::new([2u16, 0]).one_hot(3), &[2, 3], &[0, 0, 1, 1, 0, 0]);
    assert_holds(Tensor::new(1).one_hot(-1), &[2], &[0, 1]);
    assert_holds(counting(&[0]).one_hot(2), &[0, 2], &[]);
    assert_holds(x.size_tensor(-1), &[], &[3]);
    assert_holds(x.t().arange_along(0), &[3], &[0, 1, 2]);
}

#[test]
fn scatters_sum_half_types_in_f32_and_wrap_integers() {
    let index = Tensor::<u8>::zeros([3000]);
    assert_eq!(Tensor::<f16>::zeros([1]).scatter_add(0, &index, 1).float().item(), 3000.0);
    assert_eq!(Tensor::<bf16>::zeros([1]).index_add(0, &index, Tensor::ones([3000])).float().item(), 3008.0);
    assert_eq!(Tensor::<u8>::zeros([1]).scatter_add(0, &index, 1).item(), 184);
    assert!(Tensor::new([false]).scatter_add(0, &index, true).item());

    let table = Tensor::<f16>::zeros([1, 2]).with_grad();
    table.index_select(0, &index).sum(..).backward();
    assert_eq!(table.grad().unwrap().float().to_vec(), [3000.0, 3000.0]);
}

#[test]
fn edges_are_padded_alike_with_and_without_a_gradient() {
    manual_seed(12);
    for (shape, pads) in [
        (&[7][..], &[6, 2][..]),
        (&[40, 3, 21, 30], &[1, 3, 2, 0]),
        (&[2, 3, 4, 5, 6], &[0, 0, 1, 4, 3, 1, 0, 2]),
        (&[3, 4], &[0, 0, 2, 1]),
    ] {
        let x = Tensor::<f32>::rand(shape);
        assert!(x.pad_reflect(pads).equal(&x.with_grad().pad_reflect(pads)), "{shape:?}");
        assert!(x.half().pad_replicate(pads).equal(&x.half().with_grad().pad_replicate(pads)), "{shape:?}");
    }
}

#[test]
fn a_long_source_scatters_its_extremes_to_few_places() {
    manual_seed(13);
    for (columns, reduce) in [(1, tensor_core::Reduce::Max), (3, tensor_core::Reduce::Min)] {
        let (index, mut source) =
            (Tensor::<i64>::randint(0, 9, [70_001, columns]), Tensor::<f32>::randn([70_001, columns]));
        source.slice_assign((5, 0), f32::NAN);
        let mut expected = vec![0.5f32; 10 * columns];
        for (at, (place, new)) in index.to_vec().into_iter().zip(source.to_vec()).enumerate() {
            let old = &mut expected[place as usize * columns + at % columns];
            if new.is_nan() || if columns == 1 { new > *old } else { new < *old } {
                *old = new;
            }
        }
        let found = Tensor::<f32>::full([10, columns], 0.5).scatter_reduce(0, &index, &source, reduce, true);
        assert_eq!(format!("{:?}", found.to_vec()), format!("{expected:?}"));
    }
}
