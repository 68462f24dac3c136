//! The cache of freed memory, seen through the allocator. It is one test, since the cache is the whole process's.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tensor_core::{cpu, prelude::*};

#[path = "support/counting.rs"]
mod counting;

const MIB: usize = 1 << 20;

fn held() -> usize {
    counting::LIVE_BYTES.load(Relaxed) as usize / MIB
}

/// Zeros are never touched, so these take no real memory.
fn block(mib: usize) -> Tensor<u8> {
    Tensor::zeros([mib * MIB])
}

#[test]
fn freed_memory_is_kept_within_its_cap() {
    drop([block(100), block(100), block(100)]);
    assert_eq!(held(), 200, "the default cap is 256 MiB");
    drop(block(300));
    assert!(held() <= 256, "with nothing live, a larger block is freed at once");

    let live = Tensor::from_vec(vec![0u8; 400 * MIB], [400 * MIB]);
    drop(block(300));
    assert!(held() >= 700, "beside a tensor of its size it is kept");
    let start = Instant::now();
    while held() > 400 + 256 {
        assert!(start.elapsed() < Duration::from_secs(60), "but not for good");
        std::thread::sleep(Duration::from_millis(50));
    }
    drop(block(300));
    drop(live);
    assert!(held() <= 256, "and not once that tensor is gone");

    let live = block(400);
    cpu::set_cache_limit(16 * MIB);
    drop([block(10), block(10), block(300)]);
    assert_eq!(held(), 410, "a limit that is set always holds");
    cpu::set_cache_limit(0);
    drop(live);
    assert_eq!(held(), 0);
}
