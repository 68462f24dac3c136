//! Programs as modules, and their inputs by name.

use crate::any;
use tensor_core::{autograd::grad, jit, nn, optim, prelude::*};

type Floats = Tensor<f64>;

define_ops! {
    #[grad(x = grad)]
    fn straight_through<T: Float>(x: T) -> T { x.round() }

    #[grad(x = [grad * 3, grad * 2])]
    fn halves<T: Float>(x: [[T]; 2]) -> [T] { x[0] * x[1] }
}

#[derive(Module)]
struct Model {
    words: nn::Embedding<f64>,
    attention: nn::MultiheadAttention<f64>,
    norm: nn::BatchNorm<f64>,
    rms: nn::RmsNorm<f64>,
}

impl Model {
    fn new() -> Model {
        manual_seed(0);
        let (words, attention) = (nn::Embedding::new(12, 8), nn::MultiheadAttention::new(8, 2));
        let mut model = Model { words, attention, norm: nn::BatchNorm::new(8), rms: nn::RmsNorm::new(8) };
        model.eval();
        model
    }

    #[to_static]
    fn forward(&self, ids: &Tensor<i64>) -> Floats {
        let x = self.words.forward(ids);
        let mut x = self.attention.forward(&x, &x.flip(1), &x.relu(), &nn::Masks::causal());
        if ids.sum(..).gt(0).item() {
            x = self.rms.forward(&self.norm.forward(&x.transpose(1, 2)).transpose(1, 2));
        }
        x.matmul(self.words.weight.t()).log_softmax(-1)
    }
}

fn loss(logits: &Floats) -> Floats {
    -logits.select(2, 3).mean(..)
}

#[test]
fn a_program_is_tuned_as_its_model_is() {
    let (mut model, ids) = (Model::new(), Tensor::<i64>::new([[1, 5, 2], [7, 7, 0]]));
    let traced = jit::trace(jit::Input::new(&ids.narrow(0, 0, 1)).free(0), |ids| model.forward(ids)).unwrap();
    let (before, file) = (model.forward(&ids), traced.to_bytes().unwrap());
    let mut optimizer = optim::Sgd::new(0.3);
    for _ in 0..3 {
        loss(&model.forward(&ids)).backward();
        optimizer.step(&mut model);
        model.zero_grad();
    }
    for program in [traced, jit::Program::from_bytes(&file).unwrap()] {
        let (mut tuned, mut optimizer) = (program.trainable().unwrap(), optim::Sgd::new(0.3));
        assert_eq!(tuned.parameter_count(), model.parameter_count());
        for _ in 0..3 {
            loss(&tuned.forward(&any![ids]).unwrap()[0].cast()).backward();
            optimizer.step(&mut tuned);
            tuned.zero_grad();
        }
        let saved = tuned.to_program().unwrap().to_bytes().unwrap();
        assert_eq!(saved.len(), file.len());
        let outputs = jit::Program::from_bytes(&saved).unwrap().run(&any![ids]).unwrap();
        assert_close!(outputs[0].cast::<f64>(), model.forward(&ids), atol = 1e-12);
        assert_close!(program.run(&any![ids]).unwrap()[0].cast::<f64>(), before, atol = 1e-12);
    }
}

#[test]
fn gradients_reach_inputs_and_every_view_of_a_weight() {
    let (weight, x) = (Floats::arange(0, 12, 1).reshape([3, 4]).with_grad(), Floats::new([0.3, -1.2]).with_grad());
    let function = |x: &Floats| {
        let mut all = weight.t().contiguous().detach() * 0.0;
        all.slice_assign((0, 0..2), straight_through(x));
        all.slice_assign((1, 0..1), halves(x));
        x.matmul(weight.slice((1.., 1..3))).sum(..) + (&weight * x.sum(..)).sin().sum(..) + all.sum(..)
    };
    let model = jit::trace(jit::Input::new(&x), function).unwrap().trainable().unwrap();
    let result = || model.forward(&any![x]).unwrap()[0].cast::<f64>();
    let own = model.parameters().values().find(|own| own.shape() == [3, 4]).unwrap().cast::<f64>();
    assert_close!(grad(&result(), &x), grad(&function(&x), &x));
    assert_close!(grad(&result(), &own), grad(&function(&x), &weight));

    let around = jit::trace(jit::Input::new(&x), |x| model.forward(&any![x * 2]).unwrap()).unwrap();
    assert_close!(around.run(&any![x]).unwrap()[0].cast::<f64>(), function(&(&x * 2)));
}

#[test]
fn wrong_names_are_listed() {
    let x = Floats::ones([2]);
    let [a, b] = ["a", "b"].map(|name| jit::Input::new(&x).name(name));
    let program = jit::trace((a, b), |a, b| a - b * 3).unwrap();
    let given = |names: &[&str]| TensorMap::from_iter(names.iter().map(|&name| (name, &x)));
    let error = |names: &[&str]| program.run_named(&given(names)).unwrap_err().to_string();
    assert_eq!(error(&["a"]), r#"the program takes the inputs ["a", "b"], but ["b"] is missing"#);
    assert!(error(&["a", "b", "c"]).ends_with(r#"it got ["c"] too"#));
    let outputs = program.trainable().unwrap().forward_named(&given(&["b", "a"])).unwrap();
    assert_eq!(outputs.get::<f64>("output_0").unwrap().to_vec(), [-2.0, -2.0]);
}
