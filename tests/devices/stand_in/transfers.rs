//! Transfers wait for nothing that they need not. The stand-in also ends the process on any race between its streams.

use super::{IN_TURN, is_dry_run};
use crate::support::{assert_says, gpu, is_apart, message};
use crate::transfers::check_round_trips;
use tensor_core::prelude::*;

#[test]
#[ignore = "needs the stand-in driver"]
fn uploads_and_moves_between_cards_never_wait() {
    if !is_dry_run(&[("STAND_IN_NO_WAITS", "1")]) {
        return;
    }
    for len in [1 << 10, 1 << 16, (1 << 16) + 1, 4 << 20, 37 << 20] {
        let batch = Tensor::<u8>::zeros([len]);
        for _ in 0..8 {
            assert_eq!((batch.to(gpu()) + 1).to(Device::Cuda(1)).device(), Device::Cuda(1));
        }
    }
    assert_eq!([gpu(), Device::Cuda(1)].map(|device| device.stats().downloads), [0, 0]);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn uploads_reuse_blocks_that_the_queue_is_done_with() {
    // With no room for a block more than ten, a further one would wait for the queue to give the others back.
    if is_dry_run(&[IN_TURN, ("STAND_IN_NO_WAITS", "1"), ("TENSOR_CORE_DEVICE_MEMORY", &(10 << 20).to_string())]) {
        let batch = Tensor::<u8>::zeros([1 << 20]);
        (0..200).for_each(|_| drop(batch.to(gpu()) + 1));
        assert_eq!(gpu().stats().memory, 0);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn transfers_work_without_pinned_memory() {
    if is_apart(&[("STAND_IN_NO_PINNING", "1")]) {
        check_round_trips();
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_move_between_cards_keeps_values_and_errors() {
    let (x, other) = (Tensor::<i64>::arange(0, 30_000, 1), Device::Cuda(1));
    let there = x.to(gpu());
    for start in 1..4 {
        let before = gpu().stats().downloads;
        let moved = (there.narrow(0, start, 20_000).to(other) + 1).to(gpu());
        assert_eq!(gpu().stats().downloads, before);
        assert!(moved.cpu().equal(&(x.narrow(0, start, 20_000) + 1)));
    }
    assert!(there.narrow(0, 5, 0).to(other).to_vec().is_empty());
    let spoiled = std::thread::scope(|scope| scope.spawn(|| there.index_select(0, &(&there + 1)).to(other)).join());
    assert_says(message(|| spoiled.unwrap().to_vec()), &["30000", "out of range"]);
}
