//! A hundred steps of each optimizer beside PyTorch's, unbroken and resumed.

use crate::seeded::{assert_fails, assert_panics, tests};
use crate::support::{assert_same, fixture, under};
use tensor_core::optim::{
    self, Adafactor, Adam, AdamW, GradScaler, Lbfgs, MovingAverage, Muon, RmsProp, Schedule, Sgd,
};
use tensor_core::{io, nn, prelude::*};

#[derive(Clone, Module)]
struct Fitted<T: Float> {
    tall: Tensor<T>,
    wide: Tensor<T>,
    bias: Tensor<T>,
    gain: Tensor<T>,
    cube: Tensor<T>,
    #[module(skip)]
    data: [Tensor<T>; 2],
}

impl<T: Float> Fitted<T> {
    fn new() -> Fitted<T> {
        let start = under(&fixture("long_runs"), "start.");
        let get = |name: &str| start[name].cast::<T>().to(Device::current());
        let [tall, wide, bias, gain, cube] = ["tall", "wide", "bias", "gain", "cube"].map(|name| get(name).with_grad());
        Fitted { tall, wide, bias, gain, cube, data: ["x", "y"].map(get) }
    }

    fn loss(&self) -> Tensor<T> {
        let y = (self.data[0].matmul(self.tall.t()) + &self.bias).tanh().matmul(self.wide.t()) * &self.gain;
        nn::mse_loss(&y, &self.data[1]) + (&self.cube - 0.5).cosh().mean(..) + self.tall.square().sum(..) * 0.01
    }
}

#[track_caller]
fn assert_as_pytorch(actual: &TensorMap, name: &str, tolerance: f64) {
    let expected = under(&fixture("long_runs"), &format!("{name}."));
    assert_eq!(expected.len(), 5);
    for (key, expected) in &expected {
        let error = (actual[key].cast::<f64>().cpu() - expected.cast::<f64>()).abs().max(..).item();
        assert!(error <= tolerance, "{key} of {name} is off by {error:e}");
    }
}

/// A model with all that trains it.
struct Run<T: Float> {
    name: &'static str,
    net: Fitted<T>,
    optimizer: Box<dyn Optimizer>,
    lbfgs: Option<Lbfgs>,
    scaler: GradScaler,
    averages: [MovingAverage; 2],
}

const NAMES: [&str; 15] = [
    "sgd",
    "nesterov",
    "adam",
    "adamw",
    "groups",
    "rmsprop",
    "rmsprop_set",
    "adafactor",
    "adafactor_set",
    "muon",
    "muon_set",
    "lbfgs",
    "lbfgs_plain",
    "one_cycle",
    "scaled",
];

impl<T: Float> Run<T> {
    fn new(name: &'static str) -> Run<T> {
        let is_matrix = |_: &str, shape: &[usize]| shape.len() == 2;
        let muon = Muon::new(0.005).only(is_matrix);
        let optimizer: Box<dyn Optimizer> = match name {
            "sgd" => Box::new(Sgd::new(0.05).weight_decay(0.01)),
            "nesterov" => Box::new(Sgd::new(0.02).momentum(0.9).nesterov(true)),
            "adam" => Box::new(Adam::new(0.01).weight_decay(0.01)),
            "groups" => Box::new(
                (AdamW::new(0.01).weight_decay(0.1).decay_only(is_matrix))
                    .only(|key, _| !["gain", "cube"].contains(&key))
                    .rate_scale(|key, _| if key == "bias" { 4.0 } else { 1.0 }),
            ),
            "rmsprop" => Box::new(RmsProp::new(0.002)),
            "rmsprop_set" => Box::new(RmsProp::new(0.002).momentum(0.5).centered(true)),
            "adafactor" => Box::new(Adafactor::new(0.01)),
            "adafactor_set" => Box::new(Adafactor::new(0.11).beta2_decay(-0.5).eps(0.1, 0.8).d(1.2).weight_decay(0.05)),
            "muon" => Box::new(muon),
            "muon_set" => Box::new(
                (muon.weight_decay(0.0).momentum(0.8).nesterov(false).ns_coefficients(2.0, -1.5, 0.5))
                    .eps(1e-3)
                    .ns_steps(7)
                    .match_rms_adamw(true),
            ),
            _ => Box::new(AdamW::new(0.01)),
        };
        let lbfgs = match name {
            "lbfgs" => Some(Lbfgs::new(1.0).max_iter(1).max_eval(25).history_size(30)),
            "lbfgs_plain" => Some(Lbfgs::new(0.05).max_iter(1).history_size(4).line_search(false)),
            _ => None,
        };
        let (scaler, averages) =
            (GradScaler::new().growth_interval(5), [MovingAverage::new(0.9), MovingAverage::equal()]);
        Run { name, net: Fitted::new(), optimizer, lbfgs, scaler, averages }
    }

    fn steps(&self) -> usize {
        self.lbfgs.as_ref().map_or(self.optimizer.steps(), Lbfgs::steps)
    }

    fn until(mut self, end: usize) -> Run<T> {
        for step in self.steps()..end {
            let Run { name, net, optimizer, lbfgs, scaler, averages } = &mut self;
            net.zero_grad();
            if let Some(lbfgs) = lbfgs {
                lbfgs.step(net, Fitted::loss);
            } else if *name == "scaled" {
                scaler.scale(&(net.loss() * if step % 7 < 2 { f64::INFINITY } else { 1.0 })).backward();
                scaler.unscale(net);
                optim::clip_grad_norm(net, 0.5);
                scaler.step(&mut **optimizer, net);
                scaler.update();
            } else {
                if *name == "one_cycle" {
                    optimizer.set_learning_rate(Schedule::one_cycle(0.02, 100).rate(step));
                    optimizer.set_setting("beta1", Schedule::one_cycle(0.02, 100).momentum(step));
                }
                net.loss().backward();
                optimizer.step(net);
            }
            averages.iter_mut().filter(|_| *name == "adamw").for_each(|average| average.update(net));
        }
        self
    }

    fn state(&self) -> TensorMap {
        let optimizer = self.lbfgs.as_ref().map_or_else(|| self.optimizer.state_dict(), Lbfgs::state_dict);
        let [ema, swa] = self.averages.each_ref().map(MovingAverage::state_dict);
        let parts = [
            ("net", self.net.state_dict()),
            ("optimizer", optimizer),
            ("scaler", self.scaler.state_dict()),
            ("ema", ema),
            ("swa", swa),
        ];
        parts
            .into_iter()
            .flat_map(|(part, state)| state.into_iter().map(move |(key, tensor)| (format!("{part}.{key}"), tensor)))
            .collect()
    }

    fn resumed(name: &'static str, state: &TensorMap) -> tensor_core::Result<Run<T>> {
        let (mut run, optimizer) = (Run::new(name), under(state, "optimizer."));
        run.net.load_state_dict(&under(state, "net."))?;
        run.lbfgs
            .as_mut()
            .map_or_else(|| run.optimizer.load_state_dict(&optimizer), |lbfgs| lbfgs.load_state_dict(&optimizer))?;
        run.scaler.load_state_dict(&under(state, "scaler."))?;
        run.averages[0].load_state_dict(&under(state, "ema."))?;
        run.averages[1].load_state_dict(&under(state, "swa."))?;
        Ok(run)
    }

    fn assert_as_pytorch(&self) {
        let is_cpu = Device::current() == Device::Cpu;
        let tolerance = match self.name {
            // Its iteration is in bf16, whose products a GPU rounds once more.
            "muon" | "muon_set" if !is_cpu => 1e-2,
            // Each iteration magnifies the last one's rounding.
            "lbfgs" | "lbfgs_plain" => 1e-6,
            _ => 1e-10,
        };
        assert_as_pytorch(&self.net.state_dict(), self.name, tolerance);
        if self.name == "adamw" {
            assert_as_pytorch(&self.averages[0].weights(), "ema", tolerance);
            assert_as_pytorch(&self.averages[1].weights(), "swa", tolerance);
        } else if self.name == "scaled" {
            assert_eq!(self.scaler.factor().item(), fixture("long_runs")["scale"].cast::<f32>().item());
        }
    }
}

tests! {
    fn a_hundred_steps_match_pytorch() {
        NAMES.into_iter().for_each(|name| Run::<f64>::new(name).until(100).assert_as_pytorch());
        let (mut net, mut lbfgs) = (Fitted::<f64>::new(), Lbfgs::new(1.0));
        let first = net.loss().item();
        assert_eq!(lbfgs.step(&mut net, Fitted::loss), first);
        lbfgs.step(&mut net, Fitted::loss);
        assert_as_pytorch(&net.state_dict(), "lbfgs_default", 1e-8);
    }

    fn half_precision_runs_resume_bit_for_bit() {
        let path = format!("{}/long-run-{}.safetensors", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        for name in ["adamw", "groups", "adafactor", "muon", "lbfgs", "one_cycle", "scaled"] {
            let run = Run::<bf16>::new(name).until(8);
            // In another order, as other programs may write them.
            io::save(&path, &run.state().iter().rev().collect::<TensorMap>()).unwrap();
            let resumed = Run::<bf16>::resumed(name, &io::load(&path).unwrap()).unwrap();
            assert_same(&resumed.until(14).state(), &run.until(14).state());
        }
        std::fs::remove_file(path).unwrap();
    }

    /// The file holds runs at step 90. It is never written again: later versions must still read it.
    fn the_first_format_of_each_state_still_loads() {
        for name in ["adamw", "adafactor", "muon", "lbfgs", "scaled"] {
            let run = Run::<f64>::resumed(name, &under(&fixture("long_runs-v1"), &format!("{name}."))).unwrap();
            assert_eq!(run.steps(), 90);
            run.until(100).assert_as_pytorch();
        }
    }

    fn damaged_and_foreign_states_are_refused() {
        let damages: [(&str, &str, AnyTensor, &str); 6] = [
            ("lbfgs", "optimizer.Lbfgs.version", Tensor::new(2i64).into(), "version 2"),
            ("lbfgs", "optimizer.state.bias.history", Tensor::<f32>::ones([2, 6]).into(), "not float32 [5, 6]"),
            ("muon", "optimizer.Muon.ns_steps", Tensor::new(1.5f64).into(), "a whole number"),
            ("adafactor", "optimizer.state.tall.variance", Tensor::<f32>::ones([6]).into(), "extra key"),
            ("scaled", "scaler.GradScaler.scale", Tensor::new(f32::NAN).into(), "must be finite"),
            ("adamw", "ema.MovingAverage.decay", Tensor::new(1.5f64).into(), "from 0 to 1"),
        ];
        for (name, key, tensor, words) in damages {
            let mut state = Run::<f32>::new(name).until(2).state();
            state.insert(key, tensor);
            assert_fails(words, Run::<f32>::resumed(name, &state));
        }
        for name in ["lbfgs", "adafactor", "adamw"] {
            for shape in [&[1, 6][..], &[1]] {
                let mut run = Run::<f32>::resumed(name, &Run::<f32>::new(name).until(2).state()).unwrap();
                run.net.bias = Tensor::ones(shape).with_grad();
                if name == "adamw" {
                    assert_panics("is it another module's?", || run.averages[0].update(&run.net));
                }
                assert_panics("is it another module's?", || run.until(3));
            }
        }
    }
}

#[test]
fn lbfgs_may_have_no_limit_on_its_iterations() {
    let mut x = Tensor::<f64>::new([3.0, -2.0]).with_grad();
    Lbfgs::new(1.0).max_iter(usize::MAX).step(&mut x, |x| (x - 1).square().sum(..));
    assert_close!(x, Tensor::<f64>::ones([2]));
}
