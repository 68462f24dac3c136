//! A bad argument gives an error that names the op and the shapes, however large it is.

use crate::support::{Random, attempt, counting};
use tensor_core::ErrorKind;
use tensor_core::prelude::*;

macro_rules! assert_refused {
    ($($call:expr => $message:literal,)*) => {$(
        let error = attempt(|| drop($call)).expect_err(stringify!($call));
        assert!(error.starts_with($message), "{}: {error}", stringify!($call));
    )*};
}

#[test]
fn errors_name_the_op_and_the_shapes() {
    let (x, index) = (counting(&[2, 3]), Tensor::new([[0, 3]]));
    assert_refused! {
        x.reshape([4, -1]) => "reshape: shape [2, 3] can't become [4, -1]: 6 elements are not a multiple of 4",
        x.reshape([-1, -1]) => "reshape: shape [2, 3] can't become [-1, -1]: only one size may be -1",
        x.reshape([-2, -3]) => "reshape: shape [2, 3] can't become [-2, -3]: -2 is not a size",
        x.reshape([0, 3]) => "reshape: shape [2, 3] can't become [0, 3]: 6 elements are not 0",
        counting(&[0]).reshape([0, -1]) => "reshape: shape [0] can't become [0, -1]: -1 can't be inferred",
        x.flatten(1, 0) => "flatten: axis 1 comes after axis 0 in shape [2, 3]",
        x.unflatten(1, [2, 2]) => "unflatten: axis 1 of shape [2, 3] can't become [2, 2]",
        counting(&[]).squeeze(0) => "squeeze: axis 0 is out of range for shape []",
        x.unsqueeze(3) => "unsqueeze: axis 3 is out of range for a new axis of shape [2, 3]",
        x.unsqueeze(0).t() => "t: shape [1, 2, 3] has more than two axes",
        x.permute([1, -1]) => "permute: the axes [1, -1] name axis 1 of shape [2, 3] twice",
        x.expand([-1, 2, 3]) => "expand: shape [2, 3] can't broadcast to [-1, 2, 3]",
        x.slice((0, 0, 0)) => "slice: 3 axes are indexed, but shape [2, 3] has 2",
        x.slice(Step(.., -1)) => "slice: the step along axis 0 of shape [2, 3] is -1",
        x.select(1, -4) => "select: index -4 is out of range for axis 1 of shape [2, 3]",
        x.narrow(1, 2, 2) => "narrow: start 2 and length 2 are out of range for axis 1 of shape [2, 3]",
        x.split(0, 1) => "split: axis 1 of shape [2, 3] can't be cut into parts of size 0",
        x.split_sizes([1, 1], 1) => "split_sizes: the sizes [1, 1] don't add up to axis 1 of shape [2, 3]",
        Tensor::cat(&[&x, &x.t()], 0) => "cat: shapes [2, 3] and [3, 2] (tensor 1) may differ only along axis 0",
        Tensor::stack(&[&x, &x.t()], 0) => "stack: shapes [2, 3] and [3, 2] (tensor 1) must be equal",
        Tensor::cat(&[&x][..0], 0) => "cat: needs at least one tensor",
        x.repeat(2) => "repeat: the counts [2] must cover each axis of shape [2, 3]",
        x.pad([1], 0) => "pad: the pads [1] must be pairs",
        x.pad([-4, 9], 0) => "pad: the pads -4 and 9 are out of range for axis 1 of shape [2, 3]",
        x.byte().pad([1, 1], -1) => "pad: -1 does not fit uint8",
        x.pad_reflect([3, 0]) => "pad_reflect: the pads 3 and 0 are out of range for axis 1 of shape [2, 3]",
        counting(&[3]).tril(0) => "tril: needs at least two axes, but the shape is [3]",
        x.index_select(0, &index) => "index_select: the index must have one axis, but its shape is [1, 2]",
        x.index_select(0, &Tensor::new([-1])) => "index_select: index -1 is out of range for axis 0 of shape [2, 3]",
        x.index_select(0, &Tensor::new([u64::MAX])) => "index_select: index 18446744073709551615 is out of range",
        x.gather(1, &index) => "gather: index 3 is out of range for axis 1 of shape [2, 3]",
        x.gather(1, &x.t()) => "gather: an index of shape [3, 2] must have the axes of shape [2, 3]",
        x.scatter(1, &index, x.slice((.., ..1))) => "scatter: a source of shape [2, 1] must have the axes of the index",
        x.index_add(0, &Tensor::new([0]), &x) => "index_add: 1 indices along axis 0 of shape [2, 3] need a source",
        x.masked_select(&Tensor::new([true, false])) => "masked_select: shapes [2, 3] and [2] don't broadcast",
        index.one_hot(3) => "one_hot: index 3 is out of range",
    }
}

#[test]
fn try_forms_return_the_kind() {
    let x = counting(&[2, 3]);
    assert_eq!(x.try_reshape([usize::MAX, 2]).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(x.try_slice(2).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(x.try_scatter_add(0, &Tensor::new([[2]]), 1).unwrap_err().kind(), ErrorKind::Index);
    let endless = Tensor::<f32>::zeros([1usize << 62, 0]);
    assert_eq!(endless.try_unstack(0).unwrap_err().kind(), ErrorKind::Memory);
    assert_eq!(Tensor::try_cat(&[&endless; 2], 0).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(Tensor::try_cat(&[&endless; 4], 0).unwrap_err().kind(), ErrorKind::Shape);
}

/// Small, or so large that no machine would try to fill a tensor of that size.
fn number(random: &mut Random) -> i64 {
    let huge = [i64::MIN, i64::MIN + 1, -1 << 60, 1 << 60, 1 << 62, i64::MAX - 1, i64::MAX];
    if random.below(7) == 0 { random.pick(&huge) } else { random.pick(&[-3, -2, -1, -1, 0, 0, 0, 1, 1, 1, 2, 2, 3]) }
}

fn any_tensor(random: &mut Random) -> Tensor<f32> {
    let mut shape: Vec<usize> = (0..random.below(4)).map(|_| random.pick(&[0, 1, 1, 2, 2, 3])).collect();
    if shape.contains(&0) && random.below(3) == 0 {
        shape.insert(random.below(shape.len() + 1), 1 << 59);
    }
    Tensor::ones(shape).with_grad()
}

#[test]
fn random_arguments_give_a_result_or_a_clean_error() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let mut random = Random(setting("SHAPE_FUZZ_SEED", 5));
    let mut outcomes = std::collections::BTreeMap::<&str, [usize; 2]>::new();
    for _ in 0..setting("SHAPE_FUZZ_ROUNDS", 700) {
        let (x, y) = (any_tensor(&mut random), any_tensor(&mut random));
        let [a, b, c] = [(); 3].map(|()| number(&mut random));
        let list: Vec<_> = (0..random.below(5)).map(|_| number(&mut random)).collect();
        let index = y.full_like_as::<i64>(b);
        let last = |mut parts: Vec<Tensor<f32>>| parts.pop().unwrap_or(x.clone());
        let calls: &[(&str, &dyn Fn() -> Tensor<f32>)] = &[
            ("reshape", &|| x.reshape(&list)),
            ("flatten", &|| x.flatten(a, b)),
            ("unflatten", &|| x.unflatten(a, [b, c])),
            ("squeeze", &|| x.squeeze(a)),
            ("unsqueeze", &|| x.unsqueeze(a)),
            ("transpose", &|| x.transpose(a, b)),
            ("permute", &|| x.permute(&list)),
            ("expand", &|| x.expand(&list)),
            ("slice", &|| x.slice((Step(a..=b, c), c))),
            ("select", &|| x.select(a, b)),
            ("narrow", &|| x.narrow(a, b, c)),
            ("diagonal", &|| x.diagonal(a, b, c)),
            ("split", &|| last(x.split(a, b))),
            ("split_sizes", &|| last(x.split_sizes(&list, a))),
            ("chunk", &|| last(x.chunk(a, b))),
            ("unstack", &|| last(x.unstack(a))),
            ("cat", &|| Tensor::cat(&[&x, &y], a)),
            ("stack", &|| Tensor::stack(&[&x, &y], a)),
            ("flip", &|| x.flip(&list)),
            ("roll", &|| x.roll(a, b)),
            ("repeat", &|| x.repeat(&list)),
            ("pad", &|| x.pad(&list, 1)),
            ("pad_reflect", &|| x.pad_reflect(&list)),
            ("pad_replicate", &|| x.pad_replicate(&list)),
            ("triu", &|| x.triu(a)),
            ("index_select", &|| x.index_select(a, &index)),
            ("gather", &|| x.gather(a, &index)),
            ("scatter", &|| x.scatter(a, &index, &x)),
            ("scatter_add", &|| x.scatter_add(a, &index, &y)),
            ("index_add", &|| x.index_add(a, &Tensor::new([b]), &y)),
            ("masked_select", &|| x.masked_select(&y.bool())),
            ("one_hot", &|| index.one_hot(a).float()),
            ("slice_assign", &|| {
                let mut copy = &x + 1;
                copy.slice_assign((a..b, c..), &y);
                copy
            }),
        ];
        for (op, call) in calls {
            let case = format!("{op} of {:?} and {:?} with {a}, {b}, {c} or {list:?}", x.shape(), y.shape());
            let outcome = attempt(call);
            outcomes.entry(op).or_default()[usize::from(outcome.is_err())] += 1;
            match outcome {
                Err(error) => assert!(error.starts_with(&format!("{op}: ")), "{case}: {error}"),
                Ok(result) if result.requires_grad() && result.numel() < 1 << 20 => {
                    result.try_backward_with(&result.ones_like()).expect(&case);
                }
                Ok(_) => {}
            }
        }
    }
    assert!(outcomes.values().all(|counts| !counts.contains(&0)), "{outcomes:?}");
}
