//! Saved programs on a device.

use crate::support::{assert_says, gpu};
use tensor_core::{jit, nn, prelude::*};

fn reloaded(program: &jit::Program) -> (jit::Program, Vec<u8>) {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-device.onnx", std::process::id()));
    program.save(&path).unwrap();
    let both = (jit::Program::load(&path).unwrap(), std::fs::read(&path).unwrap());
    std::fs::remove_file(path).unwrap();
    both
}

#[derive(Module)]
struct Model {
    lstm: nn::Lstm<f32>,
    norm: nn::LayerNorm<f32>,
}

impl Model {
    #[to_static]
    fn forward(&self, x: &Tensor<f32>) -> (Tensor<f32>, Tensor<i64>) {
        let (mut y, mut rounds) = (self.norm.forward(&self.lstm.forward(x, None).0), Tensor::<i64>::new(0));
        while y.abs().max(..).gt(0.1).item() {
            y *= 0.5;
            rounds += 1;
        }
        if x.sum(..).gt(9).item() {
            y += y.arange_along(-1).float();
        }
        (y, rounds)
    }
}

#[test]
fn a_trace_keeps_no_device() {
    manual_seed(0);
    let (mut model, x) =
        (Model { lstm: nn::Lstm::new(3, 4), norm: nn::LayerNorm::new(4) }, Tensor::<f32>::rand([2, 5, 3]));
    let (wanted, rounds) = model.forward(&x);
    let files = [Device::Cpu, gpu()].map(|traced_on| {
        model.move_to(traced_on);
        let example = x.narrow(1, 0, 2).to(traced_on);
        let program = jit::trace(jit::Input::new(&example).free(1), |x| model.forward(x)).unwrap();
        let (loaded, file) = reloaded(&program);
        for (program, device) in
            [&program, &loaded].into_iter().flat_map(|program| [(program, gpu()), (program, Device::Cpu)])
        {
            let outputs = program.run(&[x.to(device).into()]).unwrap();
            assert!(outputs.iter().all(|output| output.device() == device));
            assert_close!(outputs[0].cast::<f32>(), wanted);
            assert_eq!(outputs[1].cast::<i64>().item(), rounds.item());
        }
        file
    });
    assert!(files[0] == files[1]);
}

#[test]
fn a_loaded_users_op_is_one_launch() {
    define_ops! {
        fn scaled<T: Float>(x: T, by: T) -> (T, bool) { (x * by + x.floor(), x > by) }
    }
    let x = to_tensor::<bf16>([1.5, -2.25]);
    let (program, _) = reloaded(&jit::trace(jit::Input::new(&x), |x| scaled(x, 0.1)).unwrap());
    let (there, before) = (x.to(gpu()).into(), gpu().stats().launches);
    let outputs = program.run(&[there]).unwrap();
    assert_eq!(gpu().stats().launches - before, 1);
    assert_eq!(outputs[0].cast::<bf16>().to_vec(), scaled(&x, 0.1).0.to_vec());
    assert_eq!(outputs[1].cast::<bool>().to_vec(), [true, false]);
}

#[test]
fn a_programs_error_is_the_cpus() {
    let (x, index) = (Tensor::<f32>::ones([3]), Tensor::<i64>::new([1]));
    let program =
        jit::trace((jit::Input::new(&x), jit::Input::new(&index)), |x, index| x.gather(0, index) + 1).unwrap();
    let error =
        |x_on, index_on| program.run(&[x.to(x_on).into(), (index.to(index_on) + 5).into()]).unwrap_err().to_string();
    assert_eq!([error(gpu(), gpu()), error(gpu(), Device::Cpu)], [0, 1].map(|_| error(Device::Cpu, Device::Cpu)));
    assert_says(error(Device::Cpu, gpu()), &["cpu", &gpu().to_string()]);
}

#[test]
fn a_program_waits_once_and_names_the_first_bad_node() {
    let (x, index) = (Tensor::<i64>::new([7, 2, 1]), Tensor::<i64>::new([1]));
    let program = jit::trace((jit::Input::new(&x), jit::Input::new(&index)), |x, index| {
        let second = x.gather(0, &x.index_select(0, index));
        x.gather(0, &(index.floor_divide(&second) * 2))
    });
    let run = |x: [i64; 3], device| {
        let inputs = [Tensor::new(x), index.clone()].map(|input| input.to(device).into());
        program.as_ref().unwrap().run(&inputs).map_err(|error| error.to_string())
    };
    let before = gpu().stats().downloads;
    let outputs = run([7, 2, 1], gpu()).unwrap();
    assert_eq!(gpu().stats().downloads - before, 1);
    assert_eq!(outputs[0].cast::<i64>().item(), 1);
    for (x, words) in [([0, 9, 0], "index 9"), ([0, 2, 0], "division by zero"), ([0, 2, -1], "index -2")] {
        assert_says(run(x, gpu()).unwrap_err(), &[words, "programs.rs"]);
        assert_eq!(run(x, gpu()).unwrap_err(), run(x, Device::Cpu).unwrap_err());
    }
    assert!(run([7, 2, 1], gpu()).is_ok());
}

#[test]
fn a_fused_program_gives_the_cpus_results_in_few_launches() {
    fn check<T: Float>(tolerance: f64) {
        manual_seed(0);
        let (conv, [mean, weight]) = (nn::Conv2d::<T>::new(8, 8, 1), [(); 2].map(|()| Tensor::<T>::randn([8])));
        let (x, variance) = (Tensor::<T>::randn([2, 8, 5, 16]), Tensor::<T>::rand([8]) + 0.5);
        let function = |x: &Tensor<T>| {
            let y = (nn::batch_norm(&conv.forward(x), Some((&mean, &variance)), Some(&weight), None, 1e-5) + x).relu();
            let sum = y.flip(0) * 0.5 + x;
            (nn::layer_norm(&sum, [16], None, None, 1e-5).tanh(), sum)
        };
        let program = jit::trace(jit::Input::new(&x), function).unwrap();
        let there = [x.to(gpu()).into()];
        program.run(&there).unwrap();
        let (outputs, profile) = tensor_core::profile(|| program.run(&there).unwrap());
        assert_close!(outputs[0].cast::<T>().cpu(), function(&x).0, atol = tolerance);
        assert_close!(outputs[1].cast::<T>().cpu(), function(&x).1, atol = tolerance, rtol = tolerance);
        let fused = profile.rows().iter().filter(|row| row.op.starts_with("fused"));
        assert_eq!(Vec::from_iter(fused.map(|row| row.launches)), [1, 1], "{profile}");
        assert!(profile.rows().iter().all(|row| row.op != "batch_norm"), "{profile}");
    }
    check::<f32>(1e-5);
    check::<bf16>(0.03);
}

#[test]
#[cfg(feature = "onnx")]
fn imported_models_give_what_onnx_runtime_gives() {
    use crate::imported::{assert_matches_recording, model, models};

    // Each new kernel takes the stand-in a while to compile, so by default a few models stand for all.
    let few = ["decoder_dynamo", "sizes_from_data", "integer"].map(model);
    for path in if std::env::var_os("TEST_ALL_MODELS").is_some() { models() } else { few.into() } {
        assert_matches_recording(&jit::Program::load(&path).unwrap(), &path, gpu());
    }
}
