//! This library's side of the benchmarks beyond single kernels. `compare.py` runs it and reads its rows.

#[path = "../../../examples/embed/bert.rs"]
mod bert;
mod casts;
#[expect(dead_code, reason = "it is not trained here")]
#[path = "../../../examples/common/gpt2.rs"]
mod gpt2;
#[path = "../../../examples/generate/load.rs"]
mod load;
mod meter;
#[path = "../../../examples/common/pretrained.rs"]
mod pretrained;
mod scaling;
#[expect(dead_code, reason = "`sizes` is for the kernels")]
#[path = "../../timing.rs"]
mod timing;

use meter::Meter;
use std::path::Path;
use tensor_core::{nn, optim, prelude::*};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PROMPT: usize = 8;
const NEW_TOKENS: usize = 32;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["casts"] => casts::run(),
        ["inference", gpt2, bert] => {
            generate::<f32>("distilgpt2 f32", gpt2.as_ref())?;
            generate::<bf16>("distilgpt2 bf16", gpt2.as_ref())?;
            let model = bert::Bert::<f32>::load(bert.as_ref())?;
            let (tokens, padded) = (Tensor::from_vec(tokens(16 * 64), [16, 64]), Tensor::zeros([16, 64]));
            Meter::Time.report("MiniLM 16 x 64", || model.embed(&tokens, &padded));
        }
        ["training"] => training(Meter::Time),
        ["training", "memory"] => training(Meter::Memory),
        ["scaling"] => scaling::run(Meter::Time),
        ["scaling", "memory"] => scaling::run(Meter::Memory),
        _ => return Err("usage: models casts | inference GPT2 BERT | training [memory] | scaling [memory]".into()),
    }
    Ok(())
}

/// Ids within both vocabularies, the same as on PyTorch's side.
fn tokens(count: usize) -> Vec<i64> {
    (0..count as i64).map(|i| 1000 + i * 7919 % 20000).collect()
}

/// The time for each token of a greedy run, the prompt's share included.
fn generate<T: Float>(name: &str, folder: &Path) -> Result<()> {
    let model = gpt2::Gpt2::<T>::load(folder)?;
    let run = timing::microseconds(1.0, || {
        let (mut input, mut cache) = (tokens(PROMPT), model.cache());
        for _ in 0..NEW_TOKENS {
            input = vec![model.next_logits(&input, &mut cache).argmax(0).item()];
        }
        input
    });
    println!("{name}\t{:.3}", run / NEW_TOKENS as f64);
    Ok(())
}

fn training(meter: Meter) {
    manual_seed(0);
    let x = Tensor::<f32>::randn([32, 32, 64]);
    let lstm = nn::Lstm::<f32>::builder(64, 128).layers(2).build();
    train(meter, "LSTM step", lstm, [32, 32, 128], |model| model.forward(&x, None).0);

    let (source, target) = (Tensor::<f32>::randn([16, 32, 128]), Tensor::<f32>::randn([16, 32, 128]));
    let transformer =
        nn::Transformer::<f32>::builder(128, 4).encoder_layers(2).decoder_layers(2).feedforward(256).dropout(0.0);
    train(meter, "Transformer step", transformer.build(), [16, 32, 128], |model| {
        model.forward(&source, &target, &nn::Masks::causal())
    });
}

fn train<M: Module>(meter: Meter, name: &str, mut model: M, output: [usize; 3], forward: impl Fn(&M) -> Tensor<f32>) {
    let (goal, mut optimizer) = (Tensor::<f32>::randn(output), optim::AdamW::new(1e-3));
    meter.report(name, || {
        nn::mse_loss(&forward(&model), &goal).backward();
        optimizer.step(&mut model);
        model.zero_grad();
    });
}
