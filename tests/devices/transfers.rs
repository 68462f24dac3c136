//! Large transfers, which go beside the queue and in chunks.

use crate::support::gpu;
use tensor_core::prelude::*;

pub fn check_round_trips() {
    for (threads, len) in [(1, 8193), (1, (3 << 19) + 1), (5, (11 << 19) + 3)] {
        tensor_core::cpu::set_num_threads(threads);
        let x = Tensor::<i64>::arange(0, len, 1);
        let there = x.to(gpu());
        assert!(there.cpu().as_slice() == x.as_slice(), "{len} elements on {threads} threads");
        assert!(there.narrow(0, 1, len - 2).cpu().as_slice() == x.narrow(0, 1, len - 2).as_slice());
    }
    tensor_core::cpu::set_num_threads(0);
}

#[test]
fn large_tensors_go_there_and_back() {
    check_round_trips();
}

#[test]
fn an_upload_leaves_alone_what_queued_work_still_reads() {
    let batch = |value: i32| Tensor::<i32>::full([20_000], value).to(gpu());
    let sums = Vec::from_iter((0..12).map(|value| batch(value).sum(..)));
    assert!(sums.iter().map(|sum| sum.item()).eq((0..12).map(|value| 20_000 * value)));
}
