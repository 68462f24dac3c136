//! The pool, under the loads that could lose a task or run one twice. It changes the process's thread count.

use std::time::Duration;
use tensor_core::{cpu, prelude::*};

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
