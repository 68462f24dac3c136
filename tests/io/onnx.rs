//! Models that other tools exported: running them, fine-tuning them, and saving them again.

use crate::imported::*;
use crate::support::Scratch;
use tensor_core::jit::{Program, Size};
use tensor_core::{ErrorKind, optim, prelude::*};

#[test]
fn models_give_what_onnx_runtime_gives() {
    let fails = |path: &&std::path::PathBuf| {
        std::panic::catch_unwind(|| assert_matches_recording(&Program::load(path).unwrap(), path, Device::Cpu)).is_err()
    };
    let models = models();
    assert!(models.len() >= 18);
    assert_eq!(Vec::from_iter(models.iter().filter(fails)), Vec::<&std::path::PathBuf>::new());
}

#[test]
fn a_model_survives_bytes() {
    for path in ["control", "four_bits", "integer", "decoder_dynamo"].map(model) {
        let bytes = Program::from_bytes(&std::fs::read(&path).unwrap()).unwrap().to_bytes().unwrap();
        assert_matches_recording(&Program::from_bytes(&bytes).unwrap(), &path, Device::Cpu);
    }
}

#[test]
fn gradients_are_pytorchs() {
    for path in ["vision", "decoder", "speech"].map(|name| model(&format!("{name}_torchscript"))) {
        let (model, inputs) =
            (Program::load(&path).unwrap().trainable().unwrap(), recorded(&path, "0/in/", Device::Cpu));
        model.forward_named(&inputs).unwrap().values().next().unwrap().cast::<f32>().square().sum(..).backward();
        let (gradients, mut expected) = (model.gradients(), recorded(&path, "grad/", Device::Cpu));
        // The exporter stores equal weights once, and their gradients then add up.
        expected.retain(|name, _| !matches!(name, "stem.1.weight" | "stem.1.bias" | "block.1.weight" | "block.1.bias"));
        assert!(expected.len() >= 7 && gradients.keys().all(|name| !name.contains("running")));
        assert_agree(&gradients, &expected, 1e-4, &path.display().to_string());
    }
}

#[test]
fn a_fine_tuned_model_is_saved_with_its_new_weights() {
    let (path, scratch) = (model("decoder_dynamo"), Scratch::new());
    let (program, inputs) = (Program::load(&path).unwrap(), recorded(&path, "0/in/", Device::Cpu));
    let (mut model, mut optimizer) = (program.trainable().unwrap(), optim::Adam::new(0.05));
    let loss = |outputs: TensorMap| (outputs.values().next().unwrap().cast::<f32>() - 2).square().mean(..);
    for _ in 0..30 {
        loss(model.forward_named(&inputs).unwrap()).backward();
        optimizer.step(&mut model);
        model.zero_grad();
    }
    model.to_program().unwrap().save(scratch.path("tuned.onnx")).unwrap();
    let outputs = Program::load(scratch.path("tuned.onnx")).unwrap().run_named(&inputs).unwrap();
    assert_agree(&outputs, &no_grad(|| model.forward_named(&inputs)).unwrap(), 1e-5, "the tuned model");
    assert!(loss(outputs).item() < 0.1 * loss(program.run_named(&inputs).unwrap()).item());
    assert_matches_recording(&program, &path, Device::Cpu);
}

#[test]
fn outputs_are_saved_under_their_new_names() {
    let path = model("sizes_from_data");
    // Two outputs change places, and one takes the name of an inner value.
    let renamed = Program::load(&path).unwrap().with_output_names(["y1", "y0", "rows", "y3"]).unwrap();
    let loaded = Program::from_bytes(&renamed.to_bytes().unwrap()).unwrap();
    assert!(loaded.output_names().eq(renamed.output_names()));
    assert_matches_recording(&loaded.with_output_names(["y0", "y1", "y2", "y3"]).unwrap(), &path, Device::Cpu);
}

#[test]
fn threads_share_a_program() {
    let path = model("sizes_from_data");
    let program = Program::load(&path).unwrap();
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| assert_matches_recording(&program, &path, Device::Cpu)));
    });
}

#[test]
fn inputs_are_listed_and_checked() {
    let program = Program::load(model("decoder_torchscript")).unwrap();
    let ids = &program.inputs()[0];
    assert_eq!((ids.name(), ids.dtype()), ("ids", Some(DType::Int64)));
    assert_eq!(ids.shape().unwrap(), [Size::Fixed(2), Size::Free("ids_1".into())]);
    assert!(program.to_string().contains("Softmax"));

    let run = |ids: AnyTensor| program.run(&[ids, Tensor::<f32>::zeros([2, 2, 2, 1, 4]).into()]).unwrap_err();
    let error = run(Tensor::<i64>::zeros([3, 1]).into());
    assert_eq!(error.to_string(), r#"input 0 ("ids") has shape [3, 1], but the program takes int64[2, ids_1]"#);
    assert_eq!(run(Tensor::<i32>::zeros([2, 1]).into()).kind(), ErrorKind::DType);
    // Also once these shapes run fused.
    for _ in 0..3 {
        program.run(&[Tensor::<i64>::zeros([2, 1]).into(), Tensor::<f32>::zeros([2, 2, 2, 1, 4]).into()]).unwrap();
        let error = run(Tensor::<i64>::full([2, 1], 11).into());
        assert!(error.to_string().starts_with(r#"Gather at node "/embed/Gather": "#), "{error}");
        assert_eq!(error.kind(), ErrorKind::Index);
    }
}
