//! Bags of embeddings and sampling on a grid, at sizes that fill the CPU's blocks and threads. The conformance table has
//! PyTorch's values at small ones.

use crate::checks::at_every_level;
use crate::seeded::{assert_panics, tests};
use tensor_core::nn::{self, BagMode, BagOptions, GridOptions, GridPadding, Interpolation};
use tensor_core::{autograd, jit, prelude::*};

/// Each bag by indexing and a reduction, without the id 1.
fn bags_apart(weight: &Tensor<f64>, ids: &[i64], ends: &[usize], mode: BagMode) -> Tensor<f64> {
    let bag = |ends: &[usize]| {
        let own = Vec::from_iter(ids[ends[0]..ends[1]].iter().copied().filter(|&id| id != 1));
        let rows = weight.index_select(0, &Tensor::new(own));
        match mode {
            BagMode::Mean if rows.size(0) > 0 => rows.mean(0),
            BagMode::Max if rows.size(0) > 0 => rows.max(0),
            _ => rows.sum(0),
        }
    };
    Tensor::stack(&Vec::from_iter(ends.windows(2).map(bag)), 0)
}

tests! {
    fn bags_are_reductions_of_their_rows() {
        // The width takes every size of register block, and the longest bag several blocks of rows.
        let (ids, ends) = (Tensor::<i64>::randint(0, 200, [1600]), [0, 3, 3, 700, 701, 1600]);
        let offsets = Tensor::new(ends.map(|end| end as i64));
        for mode in [BagMode::Mean, BagMode::Sum, BagMode::Max] {
            let values = Tensor::<bf16>::randn([200, 64 + 16 + 4 + 1]);
            let (exact, grad) = (values.double().with_grad(), Tensor::<bf16>::randn([5, 85]));
            let expected = bags_apart(&exact, &ids.to_vec(), &ends, mode);
            expected.backward_with(&grad.double());

            let options = BagOptions::new().mode(mode).offsets(&offsets).include_last_offset(true).padding_idx(1);
            let (single, half) = (values.float().with_grad(), values.with_grad());
            at_every_level(|_| {
                assert_close!(nn::embedding_bag(&ids, &single, &options).double(), expected, atol = 1e-4, rtol = 1e-5);
            });
            nn::embedding_bag(&ids, &single, &options).backward_with(&grad.float());
            assert_close!(single.grad().unwrap().double(), exact.grad().unwrap(), atol = 1e-5, rtol = 1e-5);
            let found = nn::embedding_bag(&ids, &half, &options);
            found.backward_with(&grad);
            assert_close!(found, expected.bfloat16());
            assert_close!(half.grad().unwrap(), exact.grad().unwrap().bfloat16());
        }
    }

    fn padding_that_is_not_finite_spoils_no_gradient() {
        let table = Tensor::<f32>::new([[f32::INFINITY], [2.0]]).with_grad();
        let weights = Tensor::<f32>::new([[f32::NAN, 3.0]]).with_grad();
        let options = BagOptions::new().mode(BagMode::Sum).per_sample_weights(&weights).padding_idx(0);
        let sum = nn::embedding_bag(&Tensor::<i64>::new([[0, 1]]), &table, &options);
        sum.sum(..).backward();
        assert_eq!(sum.to_vec(), [6.0]);
        assert_eq!([table, weights].map(|leaf| leaf.grad().unwrap().to_vec()), [[0.0, 3.0], [0.0, 2.0]]);
    }

    fn a_bag_layer_has_pytorchs_key_and_settings() {
        let mut layer = nn::EmbeddingBag::<f32>::with_padding(3, 1, 0);
        assert_eq!((layer.weight.to_vec()[0], layer.parameter_count()), (0.0, 3));
        layer.load_state_dict(&TensorMap::from([("weight", Tensor::<f32>::new([[8.0], [2.0], [5.0]]))])).unwrap();
        assert_eq!(layer.forward(&Tensor::<u8>::new([[0, 1], [1, 2], [0, 0]])).to_vec(), [2.0, 3.5, 0.0]);

        let layer = layer.mode(BagMode::Sum).include_last_offset(true);
        let (ids, offsets) = (Tensor::<i64>::new([1, 2, 0, 2]), Tensor::new([0, 1, 4]));
        let sums = layer.forward_with(&ids, Some(&offsets), Some(&Tensor::new([3.0, 1.0, 1.0, 0.5])));
        sums.sum(..).backward();
        assert_eq!((sums.to_vec(), layer.weight.grad().unwrap().to_vec()), (vec![6.0, 7.5], vec![0.0, 3.0, 1.5]));
        assert_panics("embedding_bag", || layer.forward(&Tensor::<i64>::new([[1, 3]])).to_vec());
    }

    /// A recorded gradient is made of other ops, so it checks the loops. The result is linear in the image.
    fn a_grid_is_sampled_as_its_composed_form_does_it() {
        // The second image is so large that it is read where it lies.
        let shapes: [[&[usize]; 2]; 3] =
            [[&[3, 2, 5, 7], &[3, 9, 31, 2]], [&[2, 5, 17, 19], &[2, 3, 3, 2]], [&[1, 6, 3, 4, 2], &[1, 3, 9, 11, 3]]];
        let paddings = [GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection];
        let modes = [Interpolation::Nearest, Interpolation::Bilinear, Interpolation::Bicubic];
        for (case, [image, points]) in (0..24).map(|case| (case, shapes[case / 9])) {
            let options = GridOptions::new().mode(modes[case % 9 / 3]).padding_mode(paddings[case % 3]);
            let (x, grid) = (Tensor::<f64>::randn(image).with_grad(), (Tensor::<f64>::randn(points) * 1.5).with_grad());
            let y = nn::grid_sample(&x, &grid, &options.align_corners(case % 2 == 1));
            let grad = y.randn_like();
            let total = (&y * &grad).sum(..);
            let (of_x, of_grid) = autograd::grad(&total, (&x, &grid));
            assert_close!(total, (&x * &of_x).sum(..));
            total.backward();
            assert_close!(x.grad().unwrap(), of_x);
            assert_close!(grid.grad().unwrap(), of_grid);
        }
    }

    fn a_coordinate_of_nan_is_padded_to_the_first_pixel() {
        let (x, grid) = (Tensor::<f32>::new([[[[1.0, 2.0], [3.0, 4.0]]]]), Tensor::new([[[[f32::NAN, 0.5], [0.5, f32::NAN]]]]));
        for padding in [GridPadding::Border, GridPadding::Reflection] {
            let options = GridOptions::new().padding_mode(padding);
            for mode in [Interpolation::Bilinear, Interpolation::Nearest] {
                assert_eq!(nn::grid_sample(&x, &grid, &options.mode(mode)).to_vec(), [3.0, 2.0]);
            }
            assert!(nn::grid_sample(&x, &grid, &options.mode(Interpolation::Bicubic)).is_nan().all(..).item());
        }
    }

    fn a_point_outside_reads_no_pixel() {
        let x = Tensor::<f32>::full([1, 1, 2, 2], f32::INFINITY).with_grad();
        let grid = Tensor::new([[[[3.0, 0.0], [0.0, -1e30], [f32::NAN, 0.0], [f32::INFINITY, 0.0]]]]);
        let y = nn::grid_sample(&x, &grid, &GridOptions::new());
        y.backward_with(&y.full_like(f32::INFINITY));
        assert_eq!([y.to_vec(), x.grad().unwrap().to_vec()], [[0.0; 4]; 2]);
    }
}

#[test]
fn both_keep_their_axes_free_in_a_saved_program() -> tensor_core::Result<()> {
    let table = Tensor::<f32>::randn([6, 3]);
    let both = |(x, grid): (&Tensor<f32>, &Tensor<f32>)| {
        let sampled = nn::grid_sample(x, grid, &GridOptions::new().padding_mode(GridPadding::Reflection));
        nn::embedding_bag(&(sampled.flatten(1, -1) * 5).long(), &table, &BagOptions::new().padding_idx(-5))
    };
    let inputs = [[1, 2, 3, 4], [1, 2, 2, 2]].map(|shape| jit::Input::new(&Tensor::<f32>::rand(shape)).free(0).free(2));
    let bytes =
        jit::trace(<(_, _)>::from(inputs), |x: &Tensor<f32>, grid: &Tensor<f32>| both((x, grid)))?.to_bytes()?;
    let (x, grid) = (Tensor::rand([3, 2, 5, 4]), Tensor::randn([3, 2, 7, 2]));
    let found = jit::Program::from_bytes(&bytes)?.run(&[(&x).into(), (&grid).into()])?;
    assert_close!(found[0].cast::<f32>(), both((&x, &grid)));
    Ok(())
}
