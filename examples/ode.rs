//! Solves a damped oscillator's equation with a small network, and compares with the exact solution.
//!
//! The equation is `u'' + 2d u' + w² u = 0`, with `u(0) = 1` and `u'(0) = 0`. The network never sees the solution:
//! its loss is what is left of the equation, so training differentiates a second derivative once more.
//!
//! ```text
//! cargo run --release --example ode
//! ```

#[path = "common/device.rs"]
mod device;

use clap::Parser;
use std::f64::consts::PI;
use tensor_core::autograd::grad;
use tensor_core::nn::Linear;
use tensor_core::optim::Adam;
use tensor_core::prelude::*;

const DAMPING: f64 = 0.4;
const FREQUENCY: f64 = 3.0;
const END: f64 = 4.0;
const WIDTH: usize = 16;
const STEPS: usize = 1500;

#[derive(Module)]
struct Solution {
    layers: [Linear<f64>; 3],
}

impl Solution {
    /// `u` at a column of times.
    fn at(&self, t: &Tensor<f64>) -> Tensor<f64> {
        let [first, second, last] = &self.layers;
        let hidden = second.forward(&first.forward(&(t - END / 2.0)).sin()).sin();
        // The factor and its slope are 0 at the start, so the initial conditions hold for any weights.
        1.0 + t.tanh().square() * last.forward(&hidden)
    }

    /// The left side of the equation.
    fn residual(&self, t: &Tensor<f64>) -> Tensor<f64> {
        let t = t.with_grad();
        let u = self.at(&t);
        // Each row depends on its own time alone, so the gradient of the sum holds each row's derivative.
        let velocity = grad(&u.sum(..), &t);
        let acceleration = grad(&velocity.sum(..), &t);
        acceleration + velocity * (2.0 * DAMPING) + u * FREQUENCY.powi(2)
    }
}

fn exact(t: &Tensor<f64>) -> Tensor<f64> {
    let ringing = (FREQUENCY.powi(2) - DAMPING.powi(2)).sqrt();
    (t * -DAMPING).exp() * ((t * ringing).cos() + (t * ringing).sin() * (DAMPING / ringing))
}

fn times(count: usize) -> Tensor<f64> {
    Tensor::linspace(0.0, END, count).unsqueeze(1)
}

/// Solves a damped oscillator's equation with a small network.
#[derive(Parser)]
#[command(name = "ode")]
struct Arguments {
    #[command(flatten)]
    on: device::Flag,
}

fn main() {
    Arguments::parse().on.device.scope(solve);
}

fn solve() {
    tensor_core::manual_seed(0);
    let mut solution = Solution { layers: [Linear::new(1, WIDTH), Linear::new(WIDTH, WIDTH), Linear::new(WIDTH, 1)] };
    let mut optimizer = Adam::new(0.02);
    let t = times(32);
    for step in 1..=STEPS {
        let loss = solution.residual(&t).square().mean(..);
        solution.zero_grad();
        loss.backward();
        optimizer.set_learning_rate(0.01 * (1.0 + (PI * step as f64 / STEPS as f64).cos()));
        optimizer.step(&mut solution);
        if step % 250 == 0 {
            println!("step {step:4}  mean squared residual {:.2e}", loss.item());
        }
    }

    println!("\n   t   network     exact");
    for t in times(21).unstack(0) {
        let (found, wanted) = (solution.at(&t.unsqueeze(0)).item(), exact(&t).item());
        let indent = (20.0 * (found + 1.0)).clamp(0.0, 40.0) as usize;
        println!("{:4.1}  {found:8.5}  {wanted:8.5}  {:indent$}*", t.item(), "");
    }
    let t = times(1000);
    println!("\nlargest error at 1000 times: {:.1e}", (solution.at(&t) - exact(&t)).abs().max(..).item());
}
