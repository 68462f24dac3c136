//! Layers and losses in a saved program, at other sizes than the example's.

use tensor_core::nn::{self, CrossEntropyLoss};
use tensor_core::{assert_close, jit, prelude::*};

#[test]
fn layers_and_losses_keep_their_axes_free() -> tensor_core::Result<()> {
    manual_seed(0);
    let mut net = (nn::Embedding::<f32>::with_padding(5, 4, 0), nn::Dropout::new(0.5), nn::Linear::new(4, 5));
    net.eval();
    let smoothed = CrossEntropyLoss::new().class_axis(-1).ignore_index(0).label_smoothing(0.1);
    let weighted = smoothed.clone().weight(&Tensor::<f32>::rand([5]));
    let losses = |ids: &Tensor<i64>| {
        let logits = net.2.forward(&net.1.forward(&net.0.forward(ids)));
        let target = ids.one_hot(5).float();
        let all = [
            smoothed.forward(&logits, ids),
            weighted.forward(&logits, ids),
            nn::cross_entropy(&logits.flatten(0, 1), &ids.flatten(0, 1)),
            nn::mse_loss(&logits, &target),
            nn::binary_cross_entropy_with_logits(&logits, &target),
        ];
        Tensor::stack(&all, 0)
    };
    let path = format!("{}/losses-{}.onnx", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    jit::trace(jit::Input::new(&Tensor::<i64>::ones([2, 3])).free(0).free(1), losses)?.save(&path)?;
    let ids = Tensor::<i64>::randint(0, 5, [4, 7]);
    assert_close!(jit::Program::load(&path)?.run(&[(&ids).into()])?[0].cast::<f32>(), losses(&ids));
    std::fs::remove_file(path).unwrap();
    Ok(())
}

#[test]
fn a_trace_refuses_draws_and_changing_state_at_their_line() {
    let buffer = nn::Buffer::new(Tensor::<f32>::ones([2]));
    type Function<'a> = &'a dyn Fn(&Tensor<f32>) -> Tensor<f32>;
    let cases: [(&str, Function); 6] = [
        ("dropout", &|x| nn::Dropout::new(0.5).forward(x)),
        ("randn", &|x| x + Tensor::randn([2])),
        ("rand_like", &|x| x.rand_like()),
        ("bernoulli", &|x| x.bernoulli()),
        ("multinomial", &|x| x.multinomial(1, true).float()),
        ("Buffer::set", &|x| {
            buffer.set(x);
            x * 2
        }),
    ];
    for (name, function) in cases {
        let traced = jit::trace(jit::Input::new(&Tensor::<f32>::ones([2])), function);
        let message = traced.expect_err(name).to_string();
        assert!(message.contains(name) && message.contains("traces.rs"), "{message}");
    }
}
