//! What the second release stored, and what it made of that next. The files are never written again.

use crate::support::{fixture, under};
use tensor_core::optim::{Adam, AdamW, Custom, Parameter, RmsProp, Rule, Sgd};
use tensor_core::{Quantization, Quantized, jit, nn, prelude::*};

struct Velocity;

impl Rule for Velocity {
    const NAME: &str = "Velocity";
    const STATE: &[&str] = &["velocity"];

    fn update<T: Float>(&self, step: Parameter<T>) {
        step.state[0] = &step.state[0] * 0.5 + step.grad.wide();
        *step.weight -= (step.state[0].cast::<T>() + &*step.weight * step.weight_decay) * step.learning_rate;
    }
}

type Net = (nn::Linear<bf16>, Tensor<f64>, Tensor<Complex<f32>>);

/// Each parameter's gradient is its own values.
fn step(net: &mut Net, optimizer: &mut dyn Optimizer) {
    net.0.weight.set_grad(Some(&net.0.weight.detach()));
    net.1.set_grad(Some(&net.1.detach()));
    net.2.set_grad(Some(&net.2.detach()));
    optimizer.step(net);
}

fn net() -> Net {
    (nn::Linear::without_bias(3, 2), Tensor::randn([2]).with_grad(), Tensor::randn([2]).with_grad())
}

fn assert_near(actual: &TensorMap, expected: &TensorMap) {
    for (key, expected) in expected {
        assert_close!(actual[key].cast::<Complex<f64>>(), expected.cast::<Complex<f64>>(), rtol = 1e-6, atol = 1e-7);
    }
}

#[test]
fn optimizers_go_on_from_their_states() -> tensor_core::Result<()> {
    let all: [(&str, Box<dyn Optimizer>); 6] = [
        ("sgd.", Box::new(Sgd::new(9.0))),
        ("nesterov.", Box::new(Sgd::new(9.0))),
        ("adam.", Box::new(Adam::new(9.0))),
        ("adamw.", Box::new(AdamW::new(9.0))),
        ("rmsprop.", Box::new(RmsProp::new(9.0))),
        ("rule.", Box::new(Custom::new(Velocity, 9.0))),
    ];
    for (name, mut optimizer) in all {
        let (saved, mut net) = (under(&fixture("release-2"), name), net());
        net.load_state_dict(&under(&saved, "net."))?;
        optimizer.load_state_dict(&under(&saved, "optimizer."))?;
        step(&mut net, &mut *optimizer);
        assert_near(&net.state_dict(), &under(&saved, "next.net."));
        assert_near(&optimizer.state_dict(), &under(&saved, "next.optimizer."));
    }
    Ok(())
}

#[test]
fn batches_go_on_from_their_state() -> tensor_core::Result<()> {
    // The second state is from after an epoch's last batch, and before its end was reported.
    for (name, epoch) in [("batches.midway.", 1), ("batches.last.", 2)] {
        let (saved, mut batches) = (under(&fixture("release-2"), name), nn::Batches::new(10, 4));
        batches.load_state(&saved.get("state")?)?;
        let next = batches.next().or_else(|| batches.next()).unwrap();
        assert_eq!((next.to_vec(), batches.epoch()), (saved.get::<i64>("next")?.to_vec(), epoch));
    }
    Ok(())
}

#[test]
fn quantized_weights_load() -> tensor_core::Result<()> {
    let saved = fixture("release-2");
    let mut weights = [Quantization::Q4_0, Quantization::Q8_0].map(|kind| Quantized::zeros([2, 32], kind));
    weights.load_state_dict(&under(&saved, "quantized.state."))?;
    assert!(Tensor::cat(&weights.map(|weight| weight.dequantize::<f32>()), 0).equal(&saved.get("quantized.values")?));
    Ok(())
}

/// It has a convolution, batch, group and layer norm, pooling, causal attention, an LSTM and a user's op over rows.
#[test]
fn a_program_runs() -> tensor_core::Result<()> {
    let saved = fixture("release-2");
    let program = jit::Program::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/training/release-2.onnx"))?;
    let outputs = program.run(&[saved["program.input"].clone()])?;
    assert_close!(outputs[0].downcast::<f32>()?, saved.get::<f32>("program.output")?, rtol = 1e-4, atol = 1e-5);
    Ok(())
}
