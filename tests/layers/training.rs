use crate::support::{fixture, padded, under};
use tensor_core::{nn, optim, prelude::*};

#[derive(Module)]
struct Translator {
    embedding: nn::Embedding<f64>,
    body: nn::Transformer<f64>,
    head: nn::Linear<f64>,
}

#[test]
fn ten_adam_steps_of_a_transformer_give_pytorchs_losses() -> tensor_core::Result<()> {
    let file = fixture("training");
    let body = nn::Transformer::builder(8, 2).encoder_layers(2).decoder_layers(2).feedforward(16).dropout(0.0).build();
    let mut model = Translator { embedding: nn::Embedding::new(11, 8), body, head: nn::Linear::new(8, 11) };
    model.load_state_dict(&under(&file, "model/state/"))?;
    let (mut optimizer, schedule) =
        (optim::Adam::new(0.0).betas(0.9, 0.98).eps(1e-9), optim::Schedule::noam(8, 4, 0.2));
    let criterion = nn::CrossEntropyLoss::new().ignore_index(0).label_smoothing(0.1).class_axis(-1);

    let mut losses = Vec::new();
    for step in 0..10 {
        let (source, target) =
            (file.get::<i64>("sources")?.select(0, step), file.get::<i64>("targets")?.select(0, step));
        let masks = nn::Masks::causal().padding(&padded([4, 3], 4)).source_padding(&source.eq(0));
        let embedded = [source, target.slice((.., ..4))].map(|tokens| model.embedding.forward(&tokens));
        let logits = model.head.forward(&model.body.forward(&embedded[0], &embedded[1], &masks));
        let loss = criterion.forward(&logits, &target.slice((.., 1..)));
        model.zero_grad();
        loss.backward();
        optimizer.set_learning_rate(schedule.rate(step));
        optimizer.step(&mut model);
        losses.push(loss.item());
    }
    assert_close!(Tensor::<f64>::new(losses), file.get::<f64>("losses")?, rtol = 1e-5, atol = 0.0);
    Ok(())
}
