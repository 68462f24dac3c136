use tensor_core::prelude::*;

struct Decoder {
    state: Tensor<f32>,
}

impl Decoder {
    #[to_static]
    fn step(&mut self, caches: &mut [Tensor<f32>], out: &mut Tensor<f32>) {
        if self.state.sum(..).gt(0).item() {
            self.state = self.state.tanh();
            caches[0] += 1;
            *out = self.state.clone();
        }
    }
}

#[to_static]
fn no_first_value(x: &Tensor<f32>) -> Tensor<f32> {
    let found;
    loop {
        if x.sum(..).gt(0).item() {
            found = x.clone();
            break;
        }
    }
    found
}

fn main() {}
