//! What an exported file holds: each weight once, and ONNX's own ops where a runtime can fuse them.

use crate::any;
use crate::harness::{Saved, agree, scratch};
use std::fs;
use tensor_core::{jit, nn, prelude::*};

type Function<'a> = &'a dyn Fn(&Tensor<f32>) -> Vec<AnyTensor>;

/// Checks the program against eager code, and gives its file, which a load and a save must leave as it is.
fn exported(name: &str, x: &Tensor<f32>, function: Function) -> Vec<u8> {
    let (program, path) = (jit::trace(jit::Input::new(x).free(0), function).unwrap(), scratch(name));
    program.save(&path).unwrap();
    let file = fs::read(&path).unwrap();
    jit::Program::load(&path).unwrap().save(&path).unwrap();
    assert!(file == fs::read(&path).unwrap(), "{name} changes in a second save");
    fs::remove_file(path).unwrap();
    Saved::new(name, program).unwrap().check(&any![x], &function(x)).unwrap();
    file
}

/// The nodes of this op, whose name is field 4 of each.
fn count(file: &[u8], op: &str) -> usize {
    let field = [&[0x22, op.len() as u8], op.as_bytes()].concat();
    file.windows(field.len()).filter(|window| *window == field).count()
}

#[test]
fn a_vector_beside_a_transposed_matrix() {
    let (x, v) = (Tensor::<f32>::new([[1.0, 2.0], [3.0, 4.0]]), Tensor::<f32>::new([1.0, 2.0]));
    let products = |x: &Tensor<f32>, v: &Tensor<f32>| {
        let batch = x.unsqueeze(0).transpose(1, 2);
        (
            x.t().matmul(v),
            v.matmul(x.t()),
            batch.matmul(v),
            v.matmul(&batch),
            v.matmul(v),
            nn::Linear::from_weights(x.clone(), None).forward(v),
        )
    };
    let program = jit::trace((jit::Input::new(&x), jit::Input::new(&v)), products).unwrap();
    let (columns, rows) = (Tensor::<f32>::new([7.0, 10.0]), Tensor::<f32>::new([5.0, 11.0]));
    let wanted = any![columns, rows, columns.unsqueeze(0), rows.unsqueeze(0), Tensor::new(5f32), rows];
    Saved::new("vectors", program).unwrap().check(&any![x, v], &wanted).unwrap();
}

#[test]
fn other_patterns_that_the_optimiser_gets_wrong() {
    let x = Tensor::<f32>::arange(1, 25, 1).reshape([1, 2, 3, 4]) / 8;
    agree("optimiser", &[0], &[x], &|x| {
        let (turned, double) = (x.transpose(2, 3), x * 2);
        let pooled = nn::AvgPool2d::new(2).padding([1, 0]).forward(&turned.double());
        let products = [x.sigmoid() * &double, Tensor::ones([1; 5]) / x * &double];
        any![double, products[0], products[1], pooled, turned.int().sum(3), x.double().relu().clamp(-1, 2)]
    });
}

#[test]
fn a_weight_is_stored_once_at_its_own_size() {
    manual_seed(0);
    let (w, x) = (Tensor::<f32>::randn([192, 128]), Tensor::<f32>::randn([1]));
    let (narrow, codes, row) = (w.bfloat16(), (&w * 9).int8(), w.select(0, 5).contiguous() * 1);
    let (cube, whole) = (w.reshape([12, 16, 128]), 4 * w.numel());
    type Weights<'a> = &'a dyn Fn() -> Vec<Tensor<f32>>;
    let rows: [(&str, usize, Weights); 14] = [
        ("tied", whole, &|| vec![w.clone(), w.t(), w.clone()]),
        ("reshaped", whole, &|| vec![w.flatten(0, 1), cube.permute([2, 0, 1]), w.unsqueeze(1)]),
        ("copied", whole, &|| vec![w.t().contiguous(), w.t().reshape([64, -1]).t(), w.clone()]),
        ("sliced", whole, &|| vec![w.narrow(0, 64, 128), w.narrow(1, 3, 90).t(), w.select(1, 127), w.clone()]),
        ("inner", whole, &|| vec![cube.narrow(1, 2, 13).narrow(2, 100, 28), w.diagonal(0, 0, 1), w.t()]),
        ("overlapping", whole, &|| vec![w.narrow(0, 0, 150), w.narrow(0, 42, 150)]),
        ("part", whole / 4, &|| vec![w.narrow(1, 32, 32)]),
        ("widened", whole / 2, &|| vec![narrow.float(), narrow.t().float(), narrow.float().t()]),
        ("rounded", whole, &|| vec![w.clone(), w.half().float(), w.double().float(), (w.int().float()).t()]),
        ("rounded-only", whole / 2, &|| vec![w.half().float()]),
        ("integers", whole / 4, &|| vec![codes.float()]),
        ("expanded", 512, &|| vec![row.expand([500, 128]), row.unsqueeze(1).expand([128, 300])]),
        ("expanded-copy", 512, &|| vec![row.expand([500, 128]).double().float().contiguous()]),
        ("expanded-column", 768, &|| vec![w.narrow(1, 7, 1).expand([192, 400]).contiguous()]),
    ];
    for (name, size, constants) in rows {
        let file = exported(&format!("once-{name}"), &x, &|x| constants().iter().map(|w| (x * w).into()).collect());
        assert!((size..size + 6000).contains(&file.len()), "{name}: {} bytes for {size}", file.len());
    }
}

#[test]
fn a_copy_that_is_written_to_is_a_weight_of_its_own() {
    let w = Tensor::<f32>::arange(0, 256, 1).half();
    let program = jit::trace(jit::Input::new(&Tensor::new(1f32)), |x| {
        let mut wide = w.float();
        wide += 0.25;
        (x * wide, x * w.float())
    });
    let wanted = [0.25, 0.0].map(|shift| Tensor::from_vec((0..=255u8).map(|i| f32::from(i) + shift).collect(), [256]));
    Saved::new("written", program.unwrap())
        .unwrap()
        .check(&any![Tensor::new(1f32)], &any![wanted[0], wanted[1]])
        .unwrap();
}

/// The fixture is the first file with weights that the graph transposes and casts. Never write it again.
#[test]
fn a_file_with_shared_weights_still_loads() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/jit/format-1-shared.onnx");
    let outputs = jit::Program::load(path).unwrap().run(&any![Tensor::new(2f32)]).unwrap();
    let table = |value: fn(u8) -> u8| (0..64).map(|i| 2.0 * f32::from(value(i))).collect::<Vec<_>>();
    assert_eq!(outputs[0].cast::<f32>().to_vec(), table(|i| i));
    assert_eq!(outputs[1].cast::<f32>().to_vec(), table(|i| i % 4 * 16 + i / 4));
}

/// `scripts/check_onnx.py` holds this one to the nodes that ONNX Runtime makes of PyTorch's export.
#[test]
fn a_residual_network_is_made_of_ops_that_fuse() {
    manual_seed(0);
    let unit = |from: usize, to: usize, kernel: usize, stride: usize| {
        let conv = nn::Conv2d::<f32>::builder(from, to, kernel).stride(stride).padding(kernel / 2).bias(false).build();
        let statistics = [Tensor::randn([to]) * 0.1, Tensor::rand([to]) + 0.5, Tensor::rand([to]), Tensor::rand([to])];
        move |x: &Tensor<f32>| {
            let [mean, variance, weight, bias] = &statistics;
            nn::batch_norm(&conv.forward(x), Some((mean, variance)), Some(weight), Some(bias), 1e-5)
        }
    };
    let (stem, head) = (unit(3, 16, 7, 2), nn::Linear::<f32>::new(16, 10));
    let block = |stride| (unit(16, 16, 3, stride), unit(16, 16, 3, 1), (stride > 1).then(|| unit(16, 16, 1, stride)));
    let blocks = [1, 1, 2, 1, 2, 1, 2, 1].map(block);
    let file = exported("resnet18", &Tensor::randn([2, 3, 64, 64]), &|x| {
        let x = nn::MaxPool2d::new(3).stride(2).padding(1).forward(&stem(x).relu());
        let x = blocks.iter().fold(x, |x, (first, second, shortcut)| {
            (second(&first(&x).relu()) + shortcut.as_ref().map_or(x.clone(), |shortcut| shortcut(&x))).relu()
        });
        any![head.forward(&x.mean(Keep([2, 3])).flatten(1, 3))]
    });
    let counts = ["BatchNormalization", "MaxPool", "ReduceMean", "Max", "Where", "Shape"].map(|op| count(&file, op));
    assert_eq!(counts, [20, 1, 1, 0, 0, 0]);
}

#[test]
fn onnx_s_own_activations_keep_special_values() {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -30.0, 1e30, -1.5, 0.0, 2.5, -0.25, 7.0, 1.0];
    let x = Tensor::new(special).repeat([32]).reshape([1, 16, 2, 11]);
    let file = exported("activations", &x, &|x| {
        let pooled = nn::MaxPool2d::new(2).stride(1).padding(1).forward(&x.relu());
        any![x.double().relu(), x.leaky_relu(0.1), x.gelu(), x.gelu_tanh(), x.half().clamp(0, 6), pooled]
    });
    assert_eq!(["Relu", "LeakyRelu", "Gelu", "Clip", "MaxPool"].map(|op| count(&file, op)), [3, 1, 2, 1, 1]);
    agree("rectified", &[0, 2], &[x.clone(), x.narrow(0, 0, 0)], &|x| any![nn::MaxPool2d::new(2).forward(&x.relu())]);
}

#[test]
fn ops_are_spelled_out_where_onnx_s_own_would_differ() {
    define_ops! {
        fn relu<T: Float>(x: T) -> T { x.maximum(1) }
    }
    let x = Tensor::<f32>::new([[1e6, 1e6 + 0.125], [1e6 - 0.25, 1e6]]);
    let (mean, variance) = (Tensor::new([1e6, 1e6]), Tensor::new([0.3, 0.7]));
    let file = exported("spelled", &x, &|x| {
        let normal = nn::batch_norm(x, Some((&mean, &variance)), None, None, 1e-5);
        any![relu(&normal), normal.clamp(0.1, -0.1), normal.clamp(f64::NAN, 1), normal.leaky_relu(x), normal]
    });
    assert_eq!(["BatchNormalization", "Relu", "Clip", "LeakyRelu"].map(|op| count(&file, op)), [0; 4]);
}

/// `scripts/check_onnx.py` runs these in ONNX Runtime, whose own f32 sums are 0.1% off here.
#[test]
fn long_sums_do_not_drift() {
    let tenths = Tensor::<f32>::full([200_000, 2], 0.1);
    agree("long_sums", &[0], &[tenths], &|x| any![x.sum(0), x.mean(0), x.sum(..), x.logsumexp(0)]);
}
