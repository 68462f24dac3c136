//! What a profile and `Stats` count, and the launches that some layers take.

use crate::support::{assert_close_on_both, gpu, message, with_gradients};
use std::time::Duration;
use tensor_core::{Profile, ProfileRow, nn, optim, prelude::*, profile};

fn row<'a>(table: &'a Profile, op: &str) -> &'a ProfileRow {
    table.rows().iter().find(|row| row.op == op).unwrap_or_else(|| panic!("no {op} in\n{table:#}"))
}

fn kernels<'a>(table: &'a Profile, op: &str) -> Vec<&'a str> {
    row(table, op).kernels.iter().map(|kernel| kernel.name.as_str()).collect()
}

#[test]
fn bytes_are_the_sizes_of_the_operands() {
    let [x, bias] = gpu().scope(|| [&[6, 8][..], &[8]].map(Tensor::<f32>::ones));
    let bytes = |work: &dyn Fn() -> Tensor<f32>| {
        let before = gpu().stats().bytes;
        drop(work());
        gpu().stats().bytes - before
    };
    assert_eq!(bytes(&|| &x + bias.expand([6, 8])), 4 * (48 + 8 + 48));
    assert_eq!(bytes(&|| x.narrow(1, 1, 2).exp()), 4 * (12 + 12));
    assert_eq!(bytes(&|| x.matmul(x.t())), 4 * (48 + 48 + 36));
    assert_eq!(bytes(&|| x.cpu()), 0);
}

#[test]
fn a_profile_has_every_launch_under_its_op() {
    let mut net = gpu().scope(|| (nn::Linear::<f32>::new(8, 8), nn::LayerNorm::<f32>::new(8)));
    let (x, mut optimizer) = (Tensor::<bf16>::ones([4, 8]), optim::Sgd::new(0.1));
    let before = gpu().stats();
    let (loss, table) = profile(|| {
        let loss = net.1.forward(&net.0.forward(&x.to(gpu()).float()).gelu()).sum(..);
        loss.backward();
        optimizer.step(&mut net);
        loss.item()
    });
    assert!(loss.abs() < 1e-4);
    let (after, there) = (gpu().stats(), || table.rows().iter().filter(|row| row.device == gpu()));
    assert_eq!(there().map(|row| row.launches).sum::<usize>(), after.launches - before.launches);
    assert_eq!((row(&table, "upload").bytes, row(&table, "download").bytes), (64, 4));
    // `Stats` leaves out transfers.
    let launched = there().flat_map(|row| &row.kernels).filter(|kernel| kernel.launches > 0);
    assert_eq!(launched.map(|kernel| kernel.bytes).sum::<usize>(), after.bytes - before.bytes);
    for row in there() {
        assert_eq!(row.bytes, row.kernels.iter().map(|kernel| kernel.bytes).sum::<usize>());
        assert_eq!(row.time, row.kernels.iter().map(|kernel| kernel.time.unwrap()).sum::<Duration>(), "{}", row.op);
    }
    assert!(there().any(|row| !row.time.is_zero()) && row(&table, "Sgd").calls == 1);
    assert_eq!(kernels(&table, "cast"), ["cast_bf16_to_f32"]);
    for op in ["gelu", "gelu_backward", "layer_norm", "layer_norm_backward"] {
        assert!(kernels(&table, op).contains(&op), "{table:#}");
    }
}

#[test]
fn an_error_in_the_data_outlives_a_profile() {
    let (x, index) = gpu().scope(|| (Tensor::<f32>::ones([2]), Tensor::<i64>::new([7])));
    let (picked, table) = profile(|| x.index_select(0, &index));
    assert_eq!(row(&table, "index_select").calls, 1);
    assert!(message(|| picked.to_vec()).contains("index 7"));
}

#[test]
fn a_rotary_embedding_is_one_launch_each_way() {
    for interleaved in [false, true] {
        let rotary = nn::RotaryEmbedding::new(16, 100.0).interleaved(interleaved);
        // Heads that are views of a product's rows, in sizes for wide and for single loads, and with features to spare.
        for (shape, heads) in [([2, 70, 6, 16], 4), ([1, 3, 2, 19], 2), ([2, 0, 2, 16], 1)] {
            assert_close_on_both(1e-5, || {
                let x = Tensor::<f32>::rand(shape).with_grad();
                with_gradients(rotary.forward(&x.transpose(1, 2).narrow(1, 0, heads), 5), &[&x])
            });
        }
        assert_close_on_both(1e-5, || {
            let (x, positions) = (Tensor::<f32>::rand([2, 3, 2, 16]).with_grad(), Tensor::<u8>::new([[4, 5], [0, 90]]));
            let slope = tensor_core::autograd::grad(&rotary.forward_at(&x, &positions).pow(3).sum(..), &x);
            with_gradients(slope / 16, &[&x])
        });
        let x = gpu().scope(|| Tensor::<bf16>::ones([2, 3, 16])).with_grad();
        let ((), table) = profile(|| rotary.forward(&x, 9).backward_with(&x.detach()));
        assert_eq!(["rotary_embedding", "rotary_embedding_backward"].map(|op| row(&table, op).launches), [1, 1]);
    }
}
