//! A child of `fork` can compute, whatever the other threads of its parent were doing.
#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tensor_core::{cpu, prelude::*};

unsafe extern "C" {
    fn fork() -> i32;
    fn alarm(seconds: u32) -> u32;
    fn waitpid(child: i32, status: *mut i32, options: i32) -> i32;
    fn _exit(status: i32) -> !;
}

/// Large enough for the cache of blocks, and for the pool.
fn compute() -> bool {
    (Tensor::<f32>::ones([20_000]) + 1).sum(..).item() == 40_000.0
}

#[test]
fn children_compute_while_the_parent_does() {
    cpu::set_num_threads(2);
    // Blocks that don't fit the cache are freed under its lock, which is then held most of the time.
    cpu::set_cache_limit(1 << 20);
    let done = AtomicBool::new(false);
    let failed = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                assert!(compute());
            }
        });
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop([40, 60, 90, 1000].map(|kib| Tensor::<u8>::zeros([kib << 10])));
            }
        });
        let fails = |_: &i32| {
            let mut status = -1;
            // SAFETY: the child computes and leaves; the alarm ends it if it hangs.
            unsafe {
                match fork() {
                    0 => {
                        alarm(30);
                        _exit(i32::from(!compute()))
                    }
                    child => waitpid(child, &mut status, 0) != child || status != 0,
                }
            }
        };
        let failed = (0..200).find(fails);
        done.store(true, Relaxed);
        failed
    });
    assert_eq!(failed, None, "this child hung or failed");
}
