//! What needs threads, a clock, a process id or files elsewhere. Each works in a browser, or is an error.

#[path = "../src/mailbox.rs"]
mod mailbox;
#[path = "../../../tests/support/quantized.rs"]
mod quantized;

use std::error::Error;
use tensor_core::jit::{self, Program};
use tensor_core::{ErrorKind, Quantization, cpu, io, nn, prelude::*};

const _: () = assert!(cfg!(target_feature = "simd128"), "`.cargo/config.toml` turns the vectors on");

type Outcome = Result<(), Box<dyn Error>>;

#[unsafe(no_mangle)]
extern "C" fn check() -> bool {
    let all = [unseeded_layers, threads, profiles, files, large_memory, wide_indices, products, quantized_products];
    mailbox::answer(|_| all.iter().try_for_each(|check| check()).map(|()| b"passed".to_vec()))
}

fn unseeded_layers() -> Outcome {
    let [a, b] = [0; 2].map(|_| nn::Linear::<f32>::new(4, 3));
    assert!(!a.weight.equal(&b.weight));
    assert_eq!((Device::best(), Device::available()), (Device::Cpu, vec![Device::Cpu]));
    Ok(())
}

fn threads() -> Outcome {
    assert_eq!(cpu::num_threads(), 1);
    cpu::set_num_threads(4);
    assert_eq!((Tensor::<i64>::arange(0, 1 << 20, 1) + 1).sum(..).item(), (1 << 39) + (1 << 19));
    cpu::set_num_threads(0);
    Ok(())
}

fn profiles() -> Outcome {
    let (_, profile) = tensor_core::profile(|| Tensor::<f32>::ones([8]).tanh());
    assert!(profile.rows().iter().any(|row| row.op == "tanh" && row.calls == 1));
    let text = format!("{profile:#}");
    assert!(text.contains("tanh") && !text.contains("NaN"), "{text}");
    Ok(())
}

fn files() -> Outcome {
    let x = Tensor::<f32>::new([1.0, -2.0]);
    let (tensors, program) = (TensorMap::from_iter([("tensor", &x)]), jit::trace(jit::Input::new(&x), |x| x.abs())?);
    for format in [io::Format::Safetensors, io::Format::Npy, io::Format::Npz] {
        let bytes = io::SaveOptions::new().compress(true).to_bytes(&tensors, format)?;
        assert!(io::from_bytes(&bytes)?.get::<f32>("tensor")?.equal(&x));
    }
    assert_eq!(Program::from_bytes(&program.to_bytes()?)?.run(&[x.into()])?[0].cast::<f32>().to_vec(), [1.0, 2.0]);
    assert!(!io::from_bytes(include_bytes!("../../../tests/fixtures/io/torch.pt"))?.is_empty());

    let saves = ["a.safetensors", "a.safetensors.index.json", "a.npz"].map(|path| io::save(path, &tensors).err());
    let others = [io::load("a.npy").err(), Program::load("a.onnx").err(), program.save("a.onnx").err()];
    assert!(saves.into_iter().chain(others).all(|error| error.is_some_and(|error| error.kind() == ErrorKind::Io)));
    Ok(())
}

/// Past 256 MiB of freed blocks, the cache asks for a thread.
fn large_memory() -> Outcome {
    let kept = Tensor::<u8>::try_zeros([200 << 20])?;
    drop(Tensor::<u8>::try_zeros([300 << 20])?);
    assert_eq!(kept.slice(-1).item(), 0);
    assert_eq!(Tensor::<f64>::try_zeros([1 << 30]).unwrap_err().kind(), ErrorKind::Memory);
    assert_eq!(Tensor::<u8>::try_zeros([1 << 16, 1 << 16]).unwrap_err().kind(), ErrorKind::Shape);
    Ok(())
}

/// Its low 32 bits would be in range.
fn wide_indices() -> Outcome {
    let (x, index) = (Tensor::<f32>::ones([3]), Tensor::new([(1i64 << 32) + 1]));
    assert_eq!(x.try_index_select(0, &index).unwrap_err().kind(), ErrorKind::Index);
    Ok(())
}

/// The vector loops against integer arithmetic, on values that every dtype holds exactly.
fn products() -> Outcome {
    let [a, b] = [[37, 19], [19, 41]].map(|shape| Tensor::<i64>::randint(-3, 4, shape));
    let exact = (a.unsqueeze(2) * &b).sum(1);
    assert!(a.float().matmul(b.float()).long().equal(&exact) && a.double().matmul(b.double()).long().equal(&exact));
    assert!(a.half().matmul(b.half()).long().equal(&exact) && a.bfloat16().matmul(b.bfloat16()).long().equal(&exact));
    Ok(())
}

fn quantized_products() -> Outcome {
    for &kind in Quantization::ALL {
        let weight = quantized::random_weight(kind, [21, 1024]);
        for x in [1, 2, 7].map(|rows| quantized::exact_inputs(rows, 1024)) {
            quantized::assert_is_product(&weight.linear(&x), &x, &weight);
        }
    }
    Ok(())
}
