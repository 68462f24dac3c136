//! `#[to_static]` and saved programs, as an outside crate uses them.
use tensor_core::{jit, nn, prelude::*};

/// A condition read with `.item()` is part of the saved program.
#[to_static]
fn sum_odd_below(limit: &Tensor<i64>) -> Tensor<i64> {
    let mut i = limit.zeros_like();
    let mut total = limit.zeros_like();
    while i.lt(100).item() {
        i += 1;
        if i.ge(limit).item() {
            break;
        }
        if i.remainder(2).eq(0).item() {
            continue;
        }
        total += &i;
    }
    total
}

#[test]
fn a_saved_loop_follows_its_new_input() -> tensor_core::Result<()> {
    let path = std::env::temp_dir().join("api-loop.onnx");
    jit::trace(jit::Input::new(&Tensor::<i64>::new(4)), sum_odd_below)?.save(&path)?;
    let outputs = jit::Program::load(&path)?.run(&[Tensor::<i64>::new(10).into()])?;
    assert_eq!((outputs[0].cast::<i64>().item(), sum_odd_below(&Tensor::new(10)).item()), (25, 25));
    Ok(())
}

#[test]
fn a_free_axis_takes_any_size() -> tensor_core::Result<()> {
    let example = Tensor::<f32>::ones([2, 3]);
    let program = jit::trace(jit::Input::new(&example).free(0), |x: &Tensor<f32>| {
        Tensor::stack(&x.unstack(-1), 0).full_like_as::<i32>(7)
    })?;
    for batch in [0, 1, 5] {
        let outputs = program.run(&[Tensor::<f32>::ones([batch, 3]).into()])?;
        assert_eq!((outputs[0].shape(), outputs[0].dtype()), (&[3, batch][..], DType::Int32));
    }
    assert!(program.run(&[Tensor::<f64>::ones([2, 3]).into()]).is_err());
    Ok(())
}

#[test]
fn a_value_read_outside_to_static_is_refused_with_its_line() {
    let traced =
        jit::trace(
            jit::Input::new(&Tensor::<f32>::ones([2])),
            |x: &Tensor<f32>| {
                if x.sum(..).item() > 0.0 { x * 2 } else { -x }
            },
        );
    assert!(traced.err().unwrap().to_string().contains("api.rs"));
}

#[test]
fn a_free_size_is_never_baked_in() {
    let traced = jit::trace(jit::Input::new(&Tensor::<f32>::ones([2])).free(0), |x: &Tensor<f32>| x / x.numel());
    assert!(traced.err().unwrap().to_string().contains("api.rs"));
}

#[test]
fn a_saved_model_runs_at_other_sizes() -> tensor_core::Result<()> {
    let lstm = nn::Lstm::<f32>::builder(12, 2).layers(2).bidirectional(true).build();
    let mut transformer =
        nn::Transformer::<f32>::builder(4, 2).encoder_layers(1).decoder_layers(1).feedforward(8).build();
    transformer.eval();
    let model = |source: &Tensor<f32>, target: &Tensor<f32>| {
        transformer.forward(&lstm.forward(source, None).0, target, &nn::Masks::causal())
    };
    let path = std::env::temp_dir().join("api-model.onnx");
    let (source, target) = (Tensor::<f32>::randn([2, 10, 12]), Tensor::<f32>::randn([2, 3, 4]));
    let inputs = (jit::Input::new(&source).free(0).free(1), jit::Input::new(&target).free(0).free(1));
    jit::trace(inputs, model)?.save(&path)?;

    let (source, target) = (Tensor::<f32>::randn([5, 6, 12]), Tensor::<f32>::randn([5, 7, 4]));
    let outputs = jit::Program::load(&path)?.run(&[source.clone().into(), target.clone().into()])?;
    assert!((outputs[0].cast::<f32>() - model(&source, &target)).abs().max(..).item() < 1e-5);
    Ok(())
}
