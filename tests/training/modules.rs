//! The derive, and what a module can do.

use crate::support::{assert_panics, assert_same};
use std::collections::BTreeMap;
use tensor_core::{nn, optim, prelude::*};

#[derive(Module)]
struct Pair<T: Float>(nn::Linear<T>, #[module(skip)] fn(u8), nn::Dropout, Tensor<T>);

#[derive(Module)]
struct Residual<M> {
    #[module(rename = "")]
    inner: Box<M>,
}

#[derive(Module)]
enum Choice {
    Nothing,
    Wrapped(nn::Linear<f32>),
    Named { next: Option<Box<Choice>>, bias: Tensor<f64> },
}

#[derive(Module)]
struct Everything<'a, T, const N: usize>
where
    T: Float,
{
    pairs: [Pair<T>; N],
    #[module(rename = "attn.proj")]
    residual: Residual<nn::Embedding<bf16>>,
    choices: Vec<Choice>,
    absent: Option<Tensor<f32>>,
    r#type: Tensor<bool>,
    heads: BTreeMap<String, Box<dyn Module>>,
    count: nn::Buffer<i64>,
    training: nn::Training,
    settings: (&'a str, Option<[usize; 2]>, Vec<f64>, nn::CrossEntropyLoss, nn::Activation),
}

fn everything() -> Everything<'static, f64, 1> {
    let named = Choice::Named {
        next: Some(Box::new(Choice::Wrapped(nn::Linear::without_bias(1, 1)))),
        bias: Tensor::ones([2]),
    };
    Everything {
        pairs: [Pair(nn::Linear::new(2, 3), drop, nn::Dropout::new(0.5), Tensor::randn([4]).with_grad())],
        residual: Residual { inner: Box::new(nn::Embedding::new(5, 2)) },
        choices: vec![Choice::Nothing, named],
        absent: None,
        r#type: Tensor::new(true),
        heads: BTreeMap::from([("left".to_owned(), Box::new(Tensor::<Complex<f32>>::randn([1]).with_grad()) as _)]),
        count: nn::Buffer::new(Tensor::new(0)),
        training: nn::Training::default(),
        settings: ("name", None, Vec::new(), nn::CrossEntropyLoss::new(), nn::Activation::Gelu),
    }
}

#[test]
fn keys_follow_the_fields() {
    let module = everything();
    module.pairs[0].1(0);
    let expected = [
        "pairs.0.0.weight",
        "pairs.0.0.bias",
        "pairs.0.3",
        "attn.proj.weight",
        "choices.1.next.weight",
        "choices.1.bias",
        "type",
        "heads.left",
        "count",
    ];
    assert_eq!(module.state_dict().keys().collect::<Vec<_>>(), expected);
    assert_eq!((module.parameters().len(), module.parameter_count()), (6, 6 + 3 + 4 + 10 + 1 + 1));
    assert!(!module.state_dict().get::<f64>("pairs.0.3").unwrap().requires_grad());
}

#[test]
fn train_and_eval_reach_every_flag_and_nothing_else_does() {
    let mut module = everything();
    let flags = |module: &Everything<f64, 1>| (module.training.get(), module.pairs[0].2.probability());
    module.eval();
    module.load_state_dict(&everything().state_dict()).unwrap();
    assert_eq!(flags(&module), (false, 0.0));
    module.train();
    assert_eq!(flags(&module), (true, 0.5));
}

#[test]
fn loading_keeps_identities_and_casts_floats() {
    let (source, mut module) = (everything(), everything());
    source.count.set(source.count.get() + 7);
    let (mut state, old_clone) = (source.state_dict(), module.pairs[0].3.clone());
    module.load_state_dict(&state).unwrap();
    assert_same(&module.state_dict(), &state);
    state.insert("pairs.0.3", to_tensor::<f16>([1, 2, 3, 4]));
    module.load_state_dict(&state).unwrap();
    module.pairs[0].3.square().sum(..).backward();
    assert_eq!(old_clone.grad().unwrap().to_vec(), [2.0, 4.0, 6.0, 8.0]);
    assert!(module.gradients().keys().eq(["pairs.0.3"]));
    module.zero_grad();
    assert!(old_clone.grad().is_none() && module.count.get().item() == 7);
}

#[test]
fn a_wrong_checkpoint_lists_every_mismatch_and_changes_nothing() {
    let (mut module, mut state) = (everything(), everything().state_dict());
    let before = module.state_dict();
    state.remove("pairs.0.0.bias");
    state.remove("type");
    state.insert("stray", Tensor::new(1u8));
    state.insert("attn.proj.weight", Tensor::<f32>::ones([2, 5]));
    state.insert("count", Tensor::new(0.5f32));
    let expected = r#"load_state_dict: the state does not fit the module:
  missing key "pairs.0.0.bias"
  "attn.proj.weight" has shape [2, 5], but the module has [5, 2]
  missing key "type"
  "count" is float32, but the module has int64
  extra key "stray""#;
    assert_eq!(module.load_state_dict(&state).unwrap_err().to_string(), expected);
    assert_same(&module.state_dict(), &before);
}

#[test]
fn tied_weights_are_counted_stepped_and_loaded_as_one() {
    let weight = Tensor::<f32>::new([[1.0, 2.0]]).with_grad();
    let mut net = (nn::Embedding::from_weights(weight.clone()), nn::Linear::from_weights(weight, None));
    assert_eq!((net.parameter_count(), net.state_dict().len()), (2, 2));
    let step = |net: &mut (nn::Embedding<f32>, nn::Linear<f32>)| {
        net.zero_grad();
        net.1.forward(&net.0.forward(&Tensor::<u8>::new(0))).backward();
        optim::Sgd::new(0.25).step(net);
        assert_eq!(net.0.weight.as_slice().unwrap().as_ptr(), net.1.weight.as_slice().unwrap().as_ptr());
        net.1.weight.to_vec()
    };
    assert_eq!(step(&mut net), [0.5, 1.0]);
    let mut state = TensorMap::from([("1.weight", Tensor::<f64>::new([[8.0, 4.0]]))]);
    net.load_state_dict(&state).unwrap();
    assert_eq!(step(&mut net), [4.0, 2.0]);
    state.insert("0.weight", Tensor::<f32>::ones([1, 2]));
    assert!(net.load_state_dict(&state).unwrap_err().to_string().contains("to which it is tied"));
}

#[test]
fn a_frozen_module_is_saved_but_not_trained() {
    let mut net = [nn::Linear::<f32>::new(2, 2), nn::Linear::new(2, 1)];
    net[0].freeze();
    let before = net.each_ref().map(|layer| layer.weight.to_vec());
    net[1].forward(&net[0].forward(&Tensor::ones([2]))).backward();
    optim::AdamW::new(0.1).step(&mut net);
    assert!(net[0].weight.to_vec() == before[0] && net[1].weight.to_vec() != before[1]);
    assert_eq!((net.state_dict().len(), net.parameter_count()), (4, 3));
}

#[test]
fn a_buffer_is_untracked_and_its_clone_is_apart() {
    let buffer = nn::Buffer::new(Tensor::<f32>::ones([2]).with_grad());
    let copy = buffer.clone();
    buffer.set(Tensor::ones([2]).with_grad() * 3);
    assert_eq!((buffer.get().to_vec(), copy.get().to_vec()), (vec![3.0; 2], vec![1.0; 2]));
    assert_eq!(buffer.parameter_count() + copy.parameter_count(), 0);
}

#[test]
fn two_fields_with_one_key_are_refused() {
    #[derive(Module)]
    struct Clash(#[module(rename = "")] nn::Linear<f32>, #[module(rename = "bias")] Tensor<f32>);
    assert_panics("the key \"bias\"", || Clash(nn::Linear::new(1, 1), Tensor::ones([1])).state_dict());
}

/// Compiles only if the derive assumes nothing about the names around it.
#[allow(dead_code, non_camel_case_types, non_upper_case_globals)]
mod shadowed {
    struct Option;
    struct Result;
    struct Visitor;
    struct str;
    const visitor: u8 = 0;

    #[derive(tensor_core::nn::Module)]
    struct Unit;

    #[derive(tensor_core::nn::Module)]
    enum Never {}

    macro_rules! holder {
        ($ty:ty) => {
            #[derive(tensor_core::nn::Module)]
            struct Holder<M> {
                visitor: $ty,
                other: M,
            }
        };
    }
    holder!(tensor_core::Tensor<f32>);
}
