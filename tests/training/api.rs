//! Layers and optimizers, as an outside crate uses them.
use tensor_core::{autograd, nn, optim, prelude::*};

#[derive(Module)]
struct Net<T: Float> {
    layers: Vec<nn::Linear<T>>,
    gain: Tensor<f32>,
    #[module(skip)]
    name: String,
}

impl<T: Float> Net<T> {
    fn forward(&self, x: &Tensor<T>) -> Tensor<f32> {
        self.layers[1].forward(&self.layers[0].forward(x).tanh()).float() * &self.gain
    }
}

fn net() -> Net<f64> {
    let layers = vec![nn::Linear::new(2, 16), nn::Linear::new(16, 2)];
    Net { layers, gain: Tensor::ones([2]).with_grad(), name: "xor".into() }
}

#[test]
fn a_model_of_mixed_dtypes_trains_and_reloads() -> tensor_core::Result<()> {
    manual_seed(0);
    let (x, labels) = (to_tensor::<f64>([[0, 0], [0, 1], [1, 0], [1, 1]]), Tensor::<i64>::new([0, 1, 1, 0]));
    let (mut model, mut optimizer) = (net(), optim::AdamW::new(0.05));
    for _ in 0..300 {
        model.zero_grad();
        nn::cross_entropy(&model.forward(&x), &labels).backward();
        optimizer.step(&mut model);
    }
    let state: TensorMap = model.state_dict();
    assert_eq!(state.get::<f64>("layers.0.weight")?.shape(), [16, 2]);
    let mut copy = net();
    copy.load_state_dict(&state)?;
    assert_eq!(copy.forward(&x).argmax(-1).to_vec(), labels.to_vec(), "{}", copy.name);
    Ok(())
}

#[test]
fn sequence_models_are_batch_first_and_shareable() {
    let lstm = nn::Lstm::<f32>::builder(12, 2).layers(2).bidirectional(true).build();
    let (output, (hidden, cell)) = lstm.forward(&Tensor::randn([3, 10, 12]), None);
    assert_eq!([output.shape(), hidden.shape(), cell.shape()], [[3, 10, 4], [4, 3, 2], [4, 3, 2]]);

    let mut transformer =
        nn::Transformer::<f32>::builder(16, 4).encoder_layers(2).decoder_layers(2).feedforward(32).dropout(0.1).build();
    transformer.eval();
    let (source, target) = (Tensor::randn([2, 7, 16]), Tensor::randn([2, 5, 16]));
    let run = || transformer.forward(&source, &target, &nn::Masks::causal());
    let elsewhere = std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    assert_eq!(elsewhere.to_vec(), run().to_vec());
}

#[test]
fn a_checkpoint_recomputes() {
    let (layer, x) = (nn::Linear::<f64>::new(3, 3), Tensor::<f64>::randn([2, 3]));
    layer.forward(&x).tanh().sum(..).backward();
    let expected = layer.weight.grad().unwrap();
    layer.zero_grad();
    let shared = layer.clone();
    autograd::checkpoint(&x, move |x| shared.forward(x).tanh()).sum(..).backward();
    assert_close!(layer.weight.grad().unwrap(), expected);
}
