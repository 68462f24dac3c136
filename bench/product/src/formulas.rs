//! Users' ops over rows, and users' elementwise ops beside themselves in a program from a file.

mod meter;
mod rows;
#[expect(dead_code, reason = "`sizes` is for the kernels")]
#[path = "../../timing.rs"]
mod timing;

use rows::{SHAPES, both_ways, leaf, report};
use tensor_core::{jit, prelude::*};

define_ops! {
    fn residual_norm<T: Float>(x: [T], residual: [T], weight: [T]) -> [T] {
        let sum = x + residual;
        sum * (sum.square().mean() + 1e-5).rsqrt() * weight
    }

    fn distil<T: Float>(student: [T], teacher: [T]) -> T {
        let (log_q, log_p) = ((student * 0.5).log_softmax(), (teacher * 0.5).log_softmax());
        (log_p.exp() * (log_p - log_q)).sum()
    }

    fn quantize<T: Float>(x: [T]) -> ([i8], T) {
        let scale = x.abs().max() / 127;
        ((x / scale).round().cast::<i8>(), scale)
    }

    fn rope<T: Float>(x: [[T]; 2], cos: [T], sin: [T]) -> [[T]; 2] {
        let [a, b] = x;
        [a * cos - b * sin, b * cos + a * sin]
    }

    fn swiglu<T: Float>(x: [[T]; 2]) -> [T] {
        let [gate, up] = x;
        gate.silu() * up
    }

    fn dropout_norm<T: Float>(x: [T], residual: [T], weight: [T]) -> [T] {
        residual_norm(if x.rand_like() < 0.1 { 0 } else { x * (1.0 / 0.9) }, residual, weight)
    }

    fn selective_scan<T: Float>(x: [T], step: [T], rate: T) -> [T] {
        let step = step.softplus();
        (step * x).recurrence((-step * rate).exp())
    }

    fn returns<T: Float>(reward: [T], done: [bool]) -> [T] {
        reward.recurrence_reverse(if done { 0 } else { 0.99 })
    }

    fn gelu(x: f32) -> f32 { 0.5 * x * (1 + (0.797_884_6 * (x + 0.044_715 * x.pow(3))).tanh()) }
    fn huber(x: f32) -> f32 { if x.abs() < 1 { 0.5 * x * x } else { x.abs() - 0.5 } }
    fn polynomial(x: f32) -> f32 { ((((x * 0.1 + 0.2) * x - 0.3) * x + 0.4) * x - 0.5) * x + 0.6 }
}

fn main() -> tensor_core::Result<()> {
    // A process that has traced an op finds its compiled loop again, so another one loads it.
    if let [_, path, name, len] = &Vec::from_iter(std::env::args())[..] {
        let (program, x) = (jit::Program::load(path)?, leaf::<f32>(&[len.parse().expect("a length")]).detach());
        report(&format!("loaded {name} {len}"), || program.run(&[x.clone().into()]));
        return Ok(());
    }
    ops::<f32>();
    ops::<bf16>();
    kernels::<f32>();
    kernels::<bf16>();
    let path = std::env::temp_dir().join(format!("formulas-{}.onnx", std::process::id()));
    for len in [1 << 16, 1 << 22] {
        let x = leaf::<f32>(&[len]).detach();
        for (name, op) in [("gelu", gelu as fn(&_) -> _), ("huber", huber), ("polynomial", polynomial)] {
            jit::trace(jit::Input::new(&x), op)?.save(&path)?;
            report(&format!("compiled {name} {len}"), || op(&x));
            let mut other = std::process::Command::new(std::env::current_exe().expect("it is running"));
            assert!(other.arg(&path).args([name, &len.to_string()]).status().is_ok_and(|status| status.success()));
        }
    }
    _ = std::fs::remove_file(path);
    Ok(())
}

fn ops<T: Float>() {
    for [rows, len] in SHAPES {
        let (x, other, weight) = (leaf::<T>(&[rows, len]), leaf::<T>(&[rows, len]), leaf::<T>(&[len]));
        let teacher = other.detach().sin();
        both_ways("residual_norm", &[&x, &other, &weight], || residual_norm(&x, &other, &weight));
        both_ways("distil", &[&x], || distil(&x, &teacher));
        report(&format!("quantize {} {len} forward", T::DTYPE), || quantize(&teacher));
    }
}

/// What people write kernels for, each on a small and a large shape.
fn kernels<T: Float>() {
    for shape @ [_, _, tokens, width] in [[2, 8, 100, 64], [2, 16, 512, 128]] {
        let (x, angle) = (leaf::<T>(&shape), leaf::<T>(&[tokens, width / 2]).detach());
        let (cos, sin) = (angle.cos(), angle.sin());
        both_ways("rope", &[&x], || rope(&x, &cos, &sin));
    }
    for shape in [[96, 1376], [384, 5632]] {
        let x = leaf::<T>(&shape);
        both_ways("swiglu", &[&x], || swiglu(&x));
    }
    for shape in [[200, 512], [2048, 1024]] {
        let (x, residual, weight) = (leaf::<T>(&shape), leaf::<T>(&shape), leaf::<T>(&shape[1..]));
        both_ways("dropout_norm", &[&x, &residual, &weight], || dropout_norm(&x, &residual, &weight));
    }
    for shape in [[4, 192, 100], [2, 512, 2048]] {
        let (x, step, rate) =
            (leaf::<T>(&shape), leaf::<T>(&shape), leaf::<T>(&shape[1..2]).detach().abs().with_grad());
        both_ways("selective_scan", &[&x, &step, &rate], || selective_scan(&x, &step, &rate));
    }
    for shape in [[2048, 48], [64, 32_000]] {
        let (reward, done) = (leaf::<T>(&shape), leaf::<f32>(&shape).gt(3.9));
        both_ways("returns", &[&reward], || returns(&reward, &done));
    }
}
