//! The profiler on the CPU. `tests/devices/profile.rs` has it on a GPU.

use std::panic::catch_unwind;
use std::sync::Barrier;
use tensor_core::{Profile, autograd, nn, optim, prelude::*, profile};

/// Each op with its calls, by name.
fn calls(profile: &Profile) -> Vec<(&str, usize)> {
    let mut calls = Vec::from_iter(profile.rows().iter().map(|row| (row.op.as_str(), row.calls)));
    calls.sort();
    calls
}

#[test]
fn it_counts_calls_and_bytes() {
    let (x, row, half) = (Tensor::<f32>::ones([6, 10]), Tensor::<f32>::ones([10]), Tensor::<bf16>::ones([4]));
    let (sum, table) = profile(|| {
        let views = x.t().unsqueeze(0).slice((.., 1..));
        drop((views, &row + &row, &x + row.expand([6, 10]), half.double(), x.matmul(x.t()), x.softmax(1)));
        x.sum(..).item()
    });
    assert_eq!(sum, 60.0);
    assert_eq!(calls(&table), [("add", 2), ("cast", 1), ("matmul", 1), ("softmax", 1), ("sum", 1)]);
    let bytes = [("add", 4 * (30 + 130)), ("cast", 8 + 32), ("matmul", 4 * (120 + 36)), ("softmax", 480), ("sum", 244)];
    for (op, bytes) in bytes {
        let row = table.rows().iter().find(|row| row.op == op).unwrap();
        assert_eq!((row.device, row.launches, row.bytes), (Device::Cpu, row.calls, bytes), "{op}");
        assert!(row.time == row.host_time && row.time <= table.elapsed() && row.implementation.contains("loops"));
    }
    assert!(table.rows().is_sorted_by(|a, b| a.time >= b.time));
    let text = table.to_string();
    assert!(text.lines().count() == 7 && text.starts_with("Op ") && text.contains("640 B"), "{text}");
    assert_eq!(profile(|| ()).1.to_string().lines().count(), 2);
}

#[test]
fn it_covers_a_training_step() {
    let mut net = (nn::Embedding::<f32>::new(9, 8), nn::Conv1d::<f32>::new(3, 3, 1), nn::LayerNorm::<f32>::new(8));
    let (ids, labels) = (Tensor::<i64>::new([[1, 2, 3]]), Tensor::<i64>::new([0, 1, 2]));
    let mut optimizer = optim::AdamW::new(0.1);
    let ((), table) = profile(|| {
        let x = net.1.forward(&net.0.forward(&ids));
        nn::cross_entropy(&autograd::checkpoint(net.2.forward(&x), |x| x.tanh()).squeeze(0), &labels).backward();
        optim::clip_grad_norm(&net, 1.0);
        optimizer.step(&mut net);
    });
    let calls = calls(&table);
    for op in ["embedding", "conv1d", "layer_norm", "cross_entropy"] {
        assert!(calls.contains(&(op, 1)) && calls.contains(&(&format!("{op}_backward"), 1)), "{op}: {table}");
    }
    // A checkpoint's ops run twice, and keep their rows.
    for expected in [("tanh", 2), ("tanh_backward", 1), ("clip_grad_norm", 1), ("AdamW", 1)] {
        assert!(calls.contains(&expected), "{expected:?}: {table}");
    }
}

#[test]
fn an_inner_profile_counts_for_the_outer_one_even_if_it_panics() {
    let x = Tensor::<f32>::ones([3]);
    let (inner, outer) = profile(|| {
        drop(x.exp());
        let inner = profile(|| (x.exp(), x.sin())).1;
        assert!(catch_unwind(|| profile(|| x.cos().matmul(Tensor::ones([2])))).is_err());
        drop(x.sin());
        inner
    });
    assert_eq!(calls(&inner), [("exp", 1), ("sin", 1)]);
    assert_eq!(
        calls(&outer).into_iter().filter(|call| call.0 != "fill").collect::<Vec<_>>(),
        [("cos", 1), ("exp", 2), ("sin", 2)]
    );
    assert_eq!(calls(&profile(|| x.exp()).1), [("exp", 1)]);
}

#[test]
fn threads_profile_only_their_own_ops() {
    let (x, meeting) = (Tensor::<f32>::ones([100_000]), Barrier::new(3));
    let overlapping = |op: fn(&Tensor<f32>) -> Tensor<f32>| drop((meeting.wait(), op(&x), op(&x), meeting.wait()));
    std::thread::scope(|scope| {
        scope.spawn(|| overlapping(Tensor::cos));
        scope.spawn(|| assert_eq!(calls(&profile(|| overlapping(Tensor::sin)).1), [("sin", 2)]));
        assert_eq!(calls(&profile(|| overlapping(Tensor::exp)).1), [("exp", 2)]);
    });
}
