use super::{Fused, apply};
use crate::autograd::grad;
use crate::{DType, Tensor, assert_close, jit, no_grad};

type Floats = Tensor<f64>;

fn capture(function: impl FnOnce(&Floats) -> Floats) -> crate::Result<Fused> {
    Fused::capture("scores", DType::Float64, |x| function(&x.typed()).raw)
}

fn run(fused: &Fused, x: &Floats) -> Floats {
    let inputs = Vec::from_iter([&x.raw].into_iter().chain(&fused.captured));
    apply(fused.routine, &inputs).unwrap().remove(0).typed()
}

#[test]
fn a_closure_keeps_its_values_and_gradients() {
    let x = Floats::new([[-1.5, 0.0, 2.0], [0.25, 3.0, -0.5]]).with_grad();
    let (slopes, hidden) = (Floats::new([[0.5], [2.0]]).with_grad(), Tensor::<bool>::new([false, true, false]));
    let function = |x: &Floats| {
        let mut y = x.relu() * &slopes + (x / 3).tanh() * x.detach() + no_grad(|| x * &slopes);
        y += &slopes;
        y.masked_fill(&hidden, 4) * x.cast::<f32>().cast::<f64>() + x.ones_like()
    };
    let fused = capture(function).unwrap();
    let (ours, plain) = (run(&fused, &x), function(&x));
    assert_close!(ours, plain);
    for input in [&x, &slopes] {
        assert_close!(grad(&run(&fused, &x).sin().sum(..), input), grad(&function(&x).sin().sum(..), input));
    }
    assert!(std::ptr::eq(fused.routine, capture(function).unwrap().routine));
}

#[test]
fn a_formula_within_a_closure_keeps_its_stated_gradients() {
    let inner = capture(|x| x.relu() + x.detach()).unwrap();
    let (outer, x) = (capture(|x| run(&inner, x) * 3).unwrap(), Floats::new([-1.0, 0.0, 2.0]).with_grad());
    assert_eq!(run(&outer, &x).to_vec(), [-3.0, 0.0, 12.0]);
    assert_eq!(grad(&run(&outer, &x).sum(..), &x).to_vec(), [0.0, 0.0, 3.0]);
}

#[test]
fn a_closure_may_use_the_tensors_of_a_running_trace() {
    let example = jit::Input::new(&Floats::ones([2])).free(0);
    let program = jit::trace(example, |x| run(&capture(|score| score * x.cumsum(0) + 1).unwrap(), x)).unwrap();
    let outputs = program.run(&[Floats::new([1.0, 2.0, 3.0]).into()]).unwrap();
    assert_eq!(outputs[0].cast::<f64>().to_vec(), [2.0, 7.0, 19.0]);
}

#[test]
fn any_other_op_is_refused_by_name() {
    type Change = fn(&Floats) -> Floats;
    let cases: [(&str, Change); 5] = [
        ("softmax", |x| x.softmax(-1)),
        ("sum", |x| x - x.sum(..)),
        ("item", |x| x * x.item()),
        ("shape", |x| x * x.shape()[0] as f64),
        ("randn_like", |x| x + x.randn_like()),
    ];
    for (op, function) in cases {
        let message = capture(function).err().expect(op).to_string();
        assert!(message.starts_with(&format!("scores: `{op}` at {}", file!())), "{message}");
    }
}
