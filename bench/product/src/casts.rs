//! Every cast between two dtypes, beside a plain copy that reads and writes as many bytes.

use crate::timing::{data, microseconds};
use std::{collections::HashMap, hint::black_box, thread};
use tensor_core::{cpu, prelude::*};

const ELEMENTS: usize = 4 << 20;
const SECONDS: f64 = 0.04;

pub fn run() {
    let values = AnyTensor::from(Tensor::from_vec(data(ELEMENTS), [ELEMENTS]));
    let mut copies = HashMap::new();
    for &from in DType::ALL {
        let source = values.to_dtype(from);
        for &to in DType::ALL.iter().filter(|&&to| to != from) {
            let bytes = ELEMENTS * (from.size() + to.size()) / 2;
            println!("cast {from}>{to}\t{:.3}", microseconds(SECONDS, || source.to_dtype(to)));
            println!("copy {from}>{to}\t{:.3}", copies.entry(bytes).or_insert_with(|| copy(bytes)));
        }
    }
}

/// `memcpy` into memory that is already mapped, on one thread or on all, whichever is faster.
fn copy(bytes: usize) -> f64 {
    let (source, mut target) = (vec![1u8; bytes], vec![2u8; bytes]);
    let alone = microseconds(SECONDS, || black_box(&mut target).copy_from_slice(&source));
    let share = bytes.div_ceil(cpu::num_threads());
    let together = microseconds(SECONDS, || {
        let mut parts = black_box(&mut target).chunks_mut(share).zip(source.chunks(share));
        let (own_target, own_source) = parts.next().expect("there is something to copy");
        thread::scope(|scope| {
            for (target, source) in parts {
                scope.spawn(|| target.copy_from_slice(source));
            }
            own_target.copy_from_slice(own_source);
        });
    });
    alone.min(together)
}
