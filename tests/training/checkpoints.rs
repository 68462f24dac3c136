//! Saving and resuming a run.

use crate::optimizers::optimizers;
use crate::support::{assert_same, fixture, under};
use tensor_core::optim::{Adam, AdamW, Schedule, Sgd};
use tensor_core::{Generator, assert_close, io, nn, prelude::*};

#[derive(Module)]
struct Net {
    first: nn::Linear<bf16>,
    dropout: nn::Dropout,
    second: nn::Linear<f32>,
    phase: Tensor<Complex<f32>>,
}

impl Net {
    fn new() -> Net {
        let phase = Tensor::randn([2]).with_grad();
        Net { first: nn::Linear::new(3, 8), dropout: nn::Dropout::new(0.3), second: nn::Linear::new(8, 2), phase }
    }

    fn train_until(&mut self, optimizer: &mut dyn Optimizer, steps: usize) {
        while optimizer.steps() < steps {
            let hidden = self.dropout.forward(&self.first.forward(&Tensor::randn([4, 3])).tanh());
            let logits = self.second.forward(&hidden.float()) * self.phase.abs();
            self.zero_grad();
            nn::cross_entropy(&logits, &Tensor::<u8>::randint(0, 2, [4])).backward();
            optimizer.set_learning_rate(Schedule::cosine(0.01, 0.0, 10).warm_up(2).rate(optimizer.steps()));
            optimizer.step(self);
        }
    }
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() -> tensor_core::Result<()> {
    let path = format!("{}/resumed-{}.safetensors", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    for ((_, mut optimizer), (_, mut resumed_optimizer)) in optimizers().into_iter().zip(optimizers()) {
        let mut net = Net::new();
        net.train_until(&mut *optimizer, 5);
        let mut checkpoint = TensorMap::from([("generator", Generator::current().state())]);
        for (prefix, state) in [("net.", net.state_dict()), ("optimizer.", optimizer.state_dict())] {
            checkpoint.extend(state.into_iter().map(|(key, tensor)| (format!("{prefix}{key}"), tensor)));
        }
        io::save(&path, &checkpoint)?;
        net.train_until(&mut *optimizer, 10);

        let (checkpoint, mut resumed) = (io::load(&path)?, Net::new());
        resumed.load_state_dict(&under(&checkpoint, "net."))?;
        resumed_optimizer.load_state_dict(&under(&checkpoint, "optimizer."))?;
        Generator::from_state(&checkpoint.get("generator")?)?.make_current();
        resumed.train_until(&mut *resumed_optimizer, 10);
        assert_same(&resumed.state_dict(), &net.state_dict());
        assert_same(&resumed_optimizer.state_dict(), &optimizer.state_dict());
    }
    std::fs::remove_file(path).unwrap();
    Ok(())
}

/// `state-v1` is in the first format, and is never written again: later versions must still read it.
#[test]
fn the_first_state_format_still_loads() -> tensor_core::Result<()> {
    let saved = fixture("state-v1");
    let mut adamw = AdamW::new(9.0);
    let mut sgd = Sgd::new(9.0);
    for (name, optimizer) in [("adamw.", &mut adamw as &mut dyn Optimizer), ("sgd.", &mut sgd)] {
        let (saved, mut layer) = (under(&saved, name), nn::Linear::<bf16>::without_bias(2, 1));
        let state = under(&saved, "optimizer.");
        optimizer.load_state_dict(&state)?;
        assert_eq!((optimizer.steps(), optimizer.learning_rate()), (3, 0.001));
        layer.load_state_dict(&TensorMap::from([("weight", &state["state.weight.master"])]))?;
        layer.weight.set_grad(Some(&to_tensor([[0.5, -2.0]])));
        optimizer.step(&mut layer);
        let master = optimizer.state_dict().get::<f32>("state.weight.master")?;
        assert_close!(master, saved.get::<f32>("next")?, rtol = 2e-7, atol = 0.0);
    }
    // The key and the counter of Philox's third published answer.
    let first = Generator::from_state(&saved.get("generator")?)?.scope(|| Tensor::<f32>::rand(()));
    assert_eq!(first.item(), 0xd16cfe as f32 / 16777216.0);
    Ok(())
}

fn stepped<O: Optimizer>(mut optimizer: O, module: &mut dyn Module) -> O {
    for parameter in module.parameters().values() {
        parameter.cast::<f32>().sum(..).backward();
    }
    optimizer.step(module);
    optimizer
}

#[test]
fn a_wrong_optimizer_state_is_refused_and_changes_nothing() {
    let mut optimizer = stepped(AdamW::new(0.1), &mut nn::Linear::<f32>::new(2, 3));
    let good = optimizer.state_dict();
    let with = |key: &str, tensor: AnyTensor| {
        let mut state = good.clone();
        state.insert(key, tensor);
        state
    };
    let mut damaged = with("stray", Tensor::new(true).into());
    damaged.retain(|key, _| key != "state.bias.exp_avg" && key != "AdamW.eps");
    let cases: [(TensorMap, &[&str]); 9] = [
        (TensorMap::new(), &["no state of AdamW"]),
        (Adam::new(0.1).state_dict(), &["it has \"Adam.version\""]),
        (with("AdamW.version", Tensor::new(2i64).into()), &["version 2"]),
        (with("AdamW.beta1", Tensor::new(1.5f64).into()), &["beta1 must be"]),
        (with("AdamW.steps", Tensor::new([1i64, 2]).into()), &["not one int64"]),
        (with("state.bias.step", Tensor::new(-1i64).into()), &["is negative"]),
        (with("state.bias.exp_avg_sq", Tensor::<f16>::ones([3]).into()), &["can't be float16"]),
        (stepped(AdamW::new(0.2), &mut nn::Linear::<f32>::new(2, 4)).state_dict(), &["[4, 2], not float32 [3, 2]"]),
        (damaged, &["missing key \"AdamW.eps\"", "missing key \"state.bias.exp_avg\"", "extra key \"stray\""]),
    ];
    for (state, parts) in cases {
        let message = optimizer.load_state_dict(&state).unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        assert_same(&optimizer.state_dict(), &good);
    }
}

#[test]
fn another_modules_state_stops_the_first_step() {
    let state = stepped(Adam::new(0.1), &mut nn::Linear::<f32>::new(2, 3)).state_dict();
    let others: [Box<dyn Module>; 3] = [
        Box::new(nn::Linear::<f32>::new(2, 4)),
        Box::new(nn::Linear::<f64>::new(2, 3)),
        Box::new([nn::Linear::<f32>::new(2, 3)]),
    ];
    for mut module in others {
        stepped(Sgd::new(0.0), &mut module);
        let (before, mut optimizer) = (module.state_dict(), Adam::new(0.1));
        optimizer.load_state_dict(&state).unwrap();
        assert!(optimizer.try_step(&mut module).unwrap_err().to_string().contains("is it another module's?"));
        assert_same(&module.state_dict(), &before);
        assert_same(&optimizer.state_dict(), &state);
    }
}
