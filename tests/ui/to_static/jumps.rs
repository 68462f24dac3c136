use tensor_core::prelude::*;

#[to_static]
fn plain_while(x: &Tensor<f32>, more: bool) {
    while more {
        if x.sum(..).gt(0).item() {
            break;
        }
    }
}

#[to_static]
fn labelled_block(x: &Tensor<f32>) {
    'done: {
        if x.sum(..).gt(0).item() {
            break 'done;
        }
    }
}

#[to_static]
fn in_a_condition(x: &Tensor<bool>, stop: bool) {
    loop {
        if x.item() && (if stop { break } else { true }) {}
    }
}

#[to_static]
fn endless(x: &Tensor<f32>) {
    for i in 0.. {
        if x.sum(..).lt(i).item() {
            break;
        }
    }
}

fn main() {}
