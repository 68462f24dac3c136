//! Tests that watch or change the whole process, and so take turns: its memory, threads and vector level.

use counting::LIVE_BYTES;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use tensor_core::{cpu, nn, optim, prelude::*};

#[path = "support/counting.rs"]
mod counting;

static TURN: Mutex<()> = Mutex::new(());

#[test]
fn memory_is_flat_over_ten_thousand_steps() {
    let _turn = TURN.lock();
    manual_seed(0);
    let mut net = (nn::Embedding::<bf16>::new(2, 4), nn::Dropout::new(0.1), nn::Linear::<f32>::new(4, 2));
    let (ids, mut optimizer) = (Tensor::<i64>::new([0, 1]), optim::AdamW::new(0.001));
    let mut train = |steps: usize| {
        let step = |_| {
            net.zero_grad();
            let loss = nn::cross_entropy(&net.2.forward(&net.1.forward(&net.0.forward(&ids)).float()), &ids);
            loss.backward();
            optim::clip_grad_norm(&net, 1.0);
            optimizer.step(&mut net);
            loss.item()
        };
        ((0..steps).map(step).sum::<f32>() / steps as f32, LIVE_BYTES.load(Relaxed))
    };
    let ((early_loss, early), (late_loss, late)) = (train(100), train(9_900));
    // A leak of one byte a step would show. The rest is for the test runner's own threads.
    assert!(late - early < 9_900, "{early} bytes grew to {late}");
    assert!(late_loss < early_loss / 2.0);
}

#[test]
fn draws_and_updates_have_the_same_bits_at_every_level_and_thread_count() {
    const LEN: usize = 35_003;
    let _turn = TURN.lock();
    let run = || {
        manual_seed(1);
        let mut x = Tensor::<f32>::randn([LEN]).with_grad();
        x.set_grad(Some(&nn::dropout(&Tensor::rand([LEN]), 0.5, true)));
        let norm = optim::clip_grad_norm(&x, 1.0);
        optim::AdamW::new(0.1).step(&mut x);
        let draws =
            [Tensor::randn([LEN]), Tensor::rand([LEN]), Tensor::randint(0, 1000, [LEN]), x.double(), Tensor::new(norm)];
        draws.map(Tensor::into_vec)
    };
    let (best, expected) = (cpu::Level::current(), run());
    for (level, threads) in cpu::Level::available().into_iter().zip([1, 3, 2, 4]) {
        level.force();
        cpu::set_num_threads(threads);
        assert!(run() == expected, "{level} with {threads} threads");
    }
    best.force();
    cpu::set_num_threads(0);
}
