//! Ops on tensors, optimizers, recurrent layers and files.

use crate::harness::{BACKWARD, Bench, VOCABULARY, Work, floats, ids, op, plain};
use std::{env, path::PathBuf};
use tensor_core::{io, nn, optim, prelude::*};

pub fn reduce(b: &Bench) {
    for (place, axis) in [("first", 0), ("middle", 1), ("last", 2)] {
        let case = |name: &str, run: fn(&Tensor<f32>, i32) -> AnyTensor| {
            b.case(&format!("reduce/{name}_{place}"), || {
                let x = floats(&[16, 128, 768]);
                Box::new(move || vec![run(&x, axis)])
            })
        };
        case("sum", |x, axis| x.sum(axis).into());
        case("max", |x, axis| x.max(axis).into());
        case("argmax", |x, axis| x.argmax(axis).into());
        case("var", |x, axis| x.var(axis).into());
        case("logsumexp", |x, axis| x.logsumexp(axis).into());
        case("cumsum", |x, axis| x.cumsum(axis).into());
    }
}

/// Small enough for the cache, so that the arithmetic shows.
fn functions<T: Float>(b: &Bench, dtype: &str) {
    let case = |name: &str, shift: f64, run: fn(&Tensor<T>) -> Tensor<T>| {
        b.case(&format!("elementwise/{name}_{dtype}"), || {
            let x = (floats(&[128, 3072]) * 2.0 + shift).cast::<T>();
            plain(move || run(&x))
        })
    };
    case("exp", 0.0, |x| x.exp());
    case("log", 4.5, |x| x.log());
    case("tanh", 0.0, |x| x.tanh());
    case("erf", 0.0, |x| x.erf());
    case("pow", 4.5, |x| x.pow(1.75));
    case("sin", 0.0, |x| x.sin());
}

pub fn elementwise(b: &Bench) {
    functions::<f32>(b, "f32");
    functions::<f64>(b, "f64");
    functions::<bf16>(b, "bf16");
    b.case("elementwise/broadcast_channel", || op([floats(&[16, 512, 7, 7]), floats(&[512, 1, 1])], |[x, y]| x * y));
    b.case("elementwise/broadcast_rgb", || op([floats(&[4, 224, 224, 3]), floats(&[3])], |[x, y]| x - y));
    b.case("elementwise/transposed_add", || op([floats(&[1024, 1024]), floats(&[1024, 1024]).t()], |[x, y]| x + y));
    b.case("elementwise/where", || {
        let mask = floats(&[128, 3072]).gt(0);
        op([floats(&[128, 3072]), floats(&[128, 3072])], move |[x, y]| mask.if_else(x, y))
    });
    b.case("elementwise/less_than", || {
        let (x, y) = (floats(&[128, 3072]), floats(&[128, 3072]));
        plain(move || x.lt(&y))
    });
}

pub fn index(b: &Bench) {
    b.case("index/select_rows", || {
        let index = ids(8192, &[4096]);
        op([floats(&[8192, 256])], move |[x]| x.index_select(0, &index))
    });
    b.case("index/select_columns", || {
        let index = ids(2048, &[1024]);
        op([floats(&[512, 2048])], move |[x]| x.index_select(1, &index))
    });
    b.case("index/gather_last", || {
        let index = ids(1024, &[512, 1024]);
        op([floats(&[512, 1024])], move |[x]| x.gather(1, &index))
    });
    // Messages along the edges of a graph.
    b.case("index/scatter_add_rows", || {
        let index = ids(4096, &[32768, 1]).expand([32768, 64]);
        op([floats(&[4096, 64]), floats(&[32768, 64])], move |[x, source]| x.scatter_add(0, &index, source))
    });
    for pass in ["fwd", "fwdbwd"] {
        b.case(&format!("index/embedding_{pass}"), || {
            let tokens = ids(30522, &[16, 128]);
            op([floats(&[30522, 384])], move |[w]| nn::Embedding::from_weights(w.clone()).forward(&tokens))
        });
    }
    b.case("index/masked_fill_causal", || {
        let mask = Tensor::<bool>::ones([256, 256]).triu(1);
        op([floats(&[2, 12, 256, 256])], move |[x]| x.masked_fill(&mask, -9.0))
    });
    b.case("index/cat_rotary_halves", || {
        op([floats(&[1, 32, 512, 64])], |[x]| Tensor::cat(&[x.narrow(3, 32, 32), x.narrow(3, 0, 32)], 3))
    });
    b.case("index/stack_images", || op([(); 16].map(|_| floats(&[3, 224, 224])), |all| Tensor::stack(all, 0)));
    b.case("index/stack_last", || op([(); 2].map(|_| floats(&[512, 32, 32])), |all| Tensor::stack(all, -1)));
    b.case("index/permute_heads", || op([floats(&[8, 256, 12, 64])], |[x]| x.permute([0, 2, 1, 3]).contiguous()));
    b.case("index/permute_to_nhwc", || op([floats(&[8, 64, 56, 56])], |[x]| x.permute([0, 2, 3, 1]).contiguous()));
}

pub fn sort(b: &Bench) {
    for (name, shape) in [("flat_500k", [1, 500_000]), ("rows_4x50k", [4, VOCABULARY])] {
        b.case(&format!("sort/{name}"), || {
            let x = floats(&shape);
            Box::new(move || {
                let (values, indices) = x.sort_descending(1);
                vec![values.into(), indices.into()]
            })
        });
    }
    b.case("sort/top50_of_50k", || op([floats(&[8, VOCABULARY])], |[x]| x.topk(50, 1).0));
    b.case("sort/top2_of_64", || op([floats(&[4096, 64])], |[x]| x.topk(2, 1).0));
}

pub fn random(b: &Bench) {
    b.case("random/randn", || plain(|| Tensor::<f32>::randn([1024, 1024])));
    b.case("random/rand", || plain(|| Tensor::<f32>::rand([1024, 1024])));
    b.case("random/dropout_fwdbwd", || op([floats(&[8, 128, 768])], |[x]| nn::dropout(x, 0.1, true)));
    b.case("random/multinomial_8x50k", || {
        let weights = floats(&[8, VOCABULARY]).softmax(-1);
        plain(move || weights.multinomial(1, false))
    });
}

/// Steps parameters of these shapes, which have gradients.
fn steps(mut optimizer: impl Optimizer + 'static, shapes: &[&[usize]]) -> Work {
    let mut all: Vec<_> = shapes.iter().map(|shape| floats(shape).with_grad()).collect();
    all.iter().for_each(|x| x.set_grad(Some(&floats(x.shape()))));
    Box::new(move || {
        optimizer.step(&mut all);
        vec![all[1].detach().into()]
    })
}

pub fn optimizers(b: &Bench) {
    // 10M parameters, in 17 layers.
    let layers = &[&[768, 768][..], &[768]].repeat(17);
    b.case("optim/adamw", || steps(optim::AdamW::new(0.01), layers));
    b.case("optim/adamw_vs_fused", || steps(optim::AdamW::new(0.01), layers));
    b.case("optim/sgd", || steps(optim::Sgd::new(0.01), layers));
    b.case("optim/sgd_momentum_vs_fused", || steps(optim::Sgd::new(0.01).momentum(0.9), layers));
    b.case("optim/muon", || steps(optim::Muon::new(0.01), &[&[384, 384], &[1536, 384], &[384, 1536]]));
    b.case("optim/adafactor", || steps(optim::Adafactor::new(0.01), layers));
    b.case("optim/moving_average", || {
        let all = Vec::from_iter(layers.iter().map(|shape| floats(shape).with_grad()));
        let mut average = optim::MovingAverage::new(0.999);
        plain(move || {
            average.update(&all);
            average.weights()["1"].cast::<f64>()
        })
    });
}

fn recurrent<M: Module + 'static>(mut layer: M, run: fn(&M, &Tensor<f32>) -> Tensor<f32>, shape: [usize; 3]) -> Work {
    let mut state = layer.state_dict();
    for key in ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"] {
        let values = floats(state[key].shape()) * 0.03125;
        state.insert(key, values);
    }
    layer.load_state_dict(&state).unwrap();
    op([floats(&shape)], move |[x]| {
        if BACKWARD.get() {
            layer.zero_grad();
        }
        run(&layer, x)
    })
}

pub fn rnn(b: &Bench) {
    for (name, shape) in [("batch1_fwd", [1, 128, 256]), ("batch32_fwdbwd", [32, 64, 256])] {
        b.case(&format!("rnn/lstm_{name}"), || recurrent(nn::Lstm::new(256, 256), |m, x| m.forward(x, None).0, shape));
        b.case(&format!("rnn/gru_{name}"), || recurrent(nn::Gru::new(256, 256), |m, x| m.forward(x, None).0, shape));
    }
}

/// A file that is removed on drop.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl AsRef<std::path::Path> for Scratch {
    fn as_ref(&self) -> &std::path::Path {
        &self.0
    }
}

pub fn files(b: &Bench) {
    let checkpoint = || {
        let mut all = TensorMap::new();
        for i in 0..50 {
            all.insert(format!("w{i}"), floats(&[1000, 1000]));
        }
        (Scratch(env::temp_dir().join(format!("wide-{}.safetensors", std::process::id()))), all)
    };
    b.case("files/save_200mb", || {
        let (file, all) = checkpoint();
        Box::new(move || {
            io::save(&file, &all).unwrap();
            vec![Tensor::new(std::fs::metadata(&file).unwrap().len() as i64 / 1_000_000).into()]
        })
    });
    b.case("files/load_200mb", || {
        let (file, all) = checkpoint();
        io::save(&file, &all).unwrap();
        plain(move || io::load(&file).unwrap().get::<f32>("w49").unwrap())
    });
}
