//! The pool, under the loads that could lose a task or run one twice. It changes the process's thread count.

use std::sync::Mutex;
use std::time::Duration;
use tensor_core::{cpu, nn, prelude::*};

/// A test holds it while it relies on the thread count.
static COUNT: Mutex<()> = Mutex::new(());

/// Adds in place, so that a task that is lost or repeated shows in the total.
fn count_to(rounds: i32, len: usize, pause: Duration) {
    let (mut total, one) = (Tensor::<i32>::zeros([len]), Tensor::<i32>::ones([len]));
    for round in 0..rounds {
        total += &one;
        if round % 8 == 0 {
            std::thread::sleep(pause);
        }
    }
    assert!(total.to_vec().iter().all(|&count| count == rounds));
}

#[test]
fn each_task_runs_once_however_the_workers_sleep_and_callers_compete() {
    let _count = COUNT.lock();
    for threads in [2, 7, 3, 33, 2] {
        cpu::set_num_threads(threads);
        // Pauses on both sides of the time after which a worker goes to sleep.
        for pause in [0, 250, 400].map(Duration::from_micros) {
            std::thread::scope(|scope| {
                for len in [16_500, 70_001] {
                    scope.spawn(move || count_to(40, len, pause));
                }
            });
        }
    }
}

#[test]
fn a_convolution_has_the_same_bits_at_any_thread_count() {
    let _count = COUNT.lock();
    manual_seed(1);
    // Winograd's method with two chunks of channels, and narrow groups of which only some blocks are read in place.
    for (x, weight, groups) in [([1, 12, 20, 70], [24, 70, 3, 3], 1), ([1, 40, 30, 6], [12, 3, 3, 3], 2)] {
        let (x, weight) = (Tensor::<f32>::randn(x).permute([0, 3, 1, 2]), Tensor::randn(weight));
        let [alone, shared] = [1, 7].map(|threads| {
            cpu::set_num_threads(threads);
            nn::conv2d(&x, &weight, None, &nn::ConvOptions::new().padding(1).groups(groups))
        });
        assert!(alone.equal(&shared));
    }
}
