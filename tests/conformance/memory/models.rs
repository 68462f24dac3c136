//! The same for what has no row: layers, writes, optimizers, files, and inputs that are views.

use super::allocator::watch;
use super::{LARGE, afresh, backward, bytes, check_peaks, plainly, refuse_each};
use crate::harness::report;
use tensor_core::nn::{self, ConvOptions, Masks};
use tensor_core::{io, jit, optim, prelude::*};

type X = Tensor<f32>;
type Reduction = fn(&X) -> AnyTensor;
type Named<F> = (&'static str, F);
/// A name, the shape of the input with 0 for the axis that grows, and the op.
type Layer = (&'static str, &'static [usize], fn(&X) -> X);

fn conv1d(x: &X, weight: [usize; 3], options: ConvOptions) -> X {
    nn::conv1d(x, &Tensor::ones(weight).with_grad(), None, &options)
}

const LAYERS: &[Layer] = &[
    ("conv1d", &[1, 6, 0], |x| conv1d(x, [6, 6, 15], ConvOptions::new().padding(7))),
    ("conv1d, depthwise", &[1, 2, 0], |x| conv1d(x, [2, 1, 9], ConvOptions::new().groups(2).stride(2))),
    ("conv1d, dilated", &[1, 5, 0], |x| conv1d(x, [5, 5, 2], ConvOptions::new().dilation(x.size(2) / 2))),
    ("conv2d", &[2, 3, 0, 16], |x| nn::Conv2d::builder(3, 5, 3).stride(2).build().forward(x)),
    ("max_pool1d", &[1, 1, 0], |x| nn::MaxPool1d::new(2).stride(1).forward(x)),
    ("avg_pool1d", &[1, 1, 0], |x| nn::AvgPool1d::new(3).stride(1).forward(x)),
    ("max_pool2d", &[1, 2, 0, 32], |x| nn::max_pool2d(x, 2)),
    ("batch_norm of runs", &[2, 3, 0], |x| nn::BatchNorm::new(3).forward(x)),
    ("batch_norm of columns", &[0, 8], |x| nn::BatchNorm::new(8).forward(x)),
    ("batch_norm of huge values", &[0, 8], |x| nn::BatchNorm::new(8).forward(&(x * 1e30))),
    ("layer_norm", &[0, 32], |x| nn::LayerNorm::new(32).forward(x)),
    ("rms_norm", &[0, 32], |x| nn::RmsNorm::new(32).forward(x)),
    ("group_norm", &[2, 4, 0], |x| nn::GroupNorm::new(2, 4).forward(x)),
    ("instance_norm", &[2, 4, 0], |x| nn::InstanceNorm::new(4).forward(x)),
    ("normalize", &[0, 8], |x| nn::normalize(x, 2, 1, 1e-12)),
    ("cosine_similarity", &[0, 8], |x| nn::cosine_similarity(x, x, 1, 1e-8)),
    ("conv_transpose1d", &[1, 6, 0], |x| nn::ConvTranspose1d::builder(6, 6, 8).stride(2).build().forward(x)),
    ("conv3d", &[1, 2, 0, 8, 8], |x| nn::Conv3d::builder(2, 2, 3).padding(1).build().forward(x)),
    ("interpolate", &[1, 2, 0, 32], |x| nn::interpolate(x, [2 * x.size(2), 64], nn::Interpolation::Bilinear)),
    ("adaptive_max_pool1d", &[1, 2, 0], |x| nn::adaptive_max_pool1d(x, x.size(2) / 3 + 1)),
    ("pixel_shuffle", &[1, 4, 0, 8], |x| nn::pixel_shuffle(x, 2)),
    ("nll_loss", &[0, 32], |x| nn::nll_loss(x, &x.argmax(1))),
    ("kl_div", &[0, 32], |x| nn::kl_div(x, &x.detach())),
    ("linear", &[0, 16], |x| nn::Linear::new(16, 16).forward(x)),
    ("embedding", &[0, 16], |x| nn::Embedding::from_weights(x.clone()).forward(&x.arange_along(0))),
    ("dropout", &[0], |x| nn::dropout(x, 0.5, true)),
    ("attention", &[1, 0, 8], |x| nn::scaled_dot_product_attention(&x.narrow(1, 0, 8), x, x, &Masks::none())),
    ("attention, causal", &[0, 16, 8], |x| nn::scaled_dot_product_attention(x, x, x, &Masks::causal())),
    ("attention, spoilt", &[0, 16, 8], |x| nn::scaled_dot_product_attention(x, x, &(x / 0), &Masks::causal())),
    ("attention, learned", &[1, 0, 8], |x| {
        let masks = Masks::causal().window(4).bias(&x.select(2, 0)).scores(|score| score * x.select(2, 1));
        nn::scaled_dot_product_attention_with(x, x, x, &masks, 0.1, None)
    }),
    ("KvCache", &[1, 0, 8], |x| nn::KvCache::new().attend(&x.narrow(1, 0, 1), x, x, &Masks::none())),
    ("lstm", &[0, 8, 32], |x| nn::Lstm::new(32, 4).forward(x, None).0),
    ("gru", &[0, 8, 32], |x| nn::Gru::new(32, 4).forward(x, None).0),
    ("cross_entropy", &[0, 32], |x| nn::cross_entropy(x, &x.argmax(1))),
    ("mse_loss", &[0], |x| nn::mse_loss(x, &x.detach())),
    ("binary_cross_entropy", &[0], |x| nn::binary_cross_entropy_with_logits(x, &x.detach())),
    ("mean of huge values", &[0], |x| (x * 3e38).mean(..)),
    ("topk", &[0], |x| x.topk(3, 0).0),
    ("multinomial", &[0], |x| x.multinomial(x.size(0), false).float()),
    ("randperm", &[0], |x| Tensor::<i64>::randperm(x.size(0)).float()),
    ("randn", &[0], |x| x.randn_like().bfloat16().rand_like().float()),
    ("bernoulli", &[0], |x| x.bernoulli()),
    ("to_vec", &[0, 2], |x| Tensor::from_vec(x.t().to_vec(), [x.numel()])),
];

fn input(shape: &[usize], elements: usize) -> X {
    let others: usize = shape.iter().filter(|&&size| size > 0).product();
    Tensor::rand(shape.iter().map(|&size| if size == 0 { elements / others } else { size }).collect::<Vec<_>>())
}

#[test]
fn layers_survive_a_refused_request() {
    plainly(|| {
        let check = |&(name, shape, op): &Layer| {
            let attempt = |x: &mut X| backward(&[op(x).into()]);
            // A formula is compiled at its first use, in memory that doesn't grow with the input.
            attempt(&mut input(shape, 4 << 10).with_grad());
            match refuse_each(LARGE, &|| input(shape, 4 << 10).with_grad(), &attempt, &|x| x.grad().is_none()) {
                Ok(0) => Some(format!("{name} makes no large request")),
                outcome => outcome.err().map(|error| format!("{name}: {error}")),
            }
        };
        report(&LAYERS.iter().filter_map(check).collect::<Vec<_>>());
    });
}

#[test]
fn layers_take_memory_in_step_with_inputs_and_results() {
    /// Kernels have working memory of a fixed size, up to that of the processor's second cache.
    const BLOCKS: usize = 128 << 10;
    plainly(|| {
        let check = |&(name, shape, op): &Layer| {
            let outcome = check_peaks(&|times| {
                let x = input(shape, times * (16 << 10)).with_grad();
                let (y, usage) = watch(None, || {
                    let y = [op(&x).into()];
                    backward(&y);
                    y
                });
                (usage, 2 * (bytes(&[x.into()]) + bytes(&y)) + BLOCKS)
            });
            outcome.err().map(|error| format!("{name}: {error}"))
        };
        report(&LAYERS.iter().filter_map(check).collect::<Vec<_>>());
    });
}

#[test]
fn views_are_not_copied_whole() {
    const LEN: usize = 3 << 20;
    let reductions: [Named<Reduction>; 8] = [
        ("sum", |x| x.sum(..).into()),
        ("sum of columns", |x| x.sum(0).into()),
        ("mean", |x| x.mean(..).into()),
        ("max", |x| x.max(1).into()),
        ("argmax", |x| x.argmax(..).into()),
        ("any", |x| x.any(..).into()),
        ("var", |x| x.var(..).into()),
        ("norm", |x| x.norm(1).into()),
    ];
    plainly(|| {
        let x = Tensor::<f32>::ones([1]).expand([LEN >> 10, 1 << 10]);
        for (name, reduce) in reductions {
            let peak = afresh(|| watch(None, || reduce(&x)).1.peak);
            assert!(peak < LEN, "{name} takes {peak} bytes");
        }
        let bytes = Tensor::<u8>::zeros([2, 100_000]);
        assert!(watch(None, || bytes.flip([0, 1])).1.peak < 210_000);
    });
}

#[test]
fn a_loop_over_slices_costs_what_its_steps_do() {
    plainly(|| {
        let total = |steps: usize| {
            let x = Tensor::<f32>::ones([steps, 256]).with_grad();
            let ((), usage) = watch(None, || {
                let (mut out, mut state) = (Tensor::zeros([steps, 256]), Tensor::zeros([256]));
                for step in 0..steps {
                    state += x.slice(step);
                    out.slice_assign(step, &state);
                }
                out.sum(..).backward();
            });
            assert_close!(x.grad().unwrap().select(1, 0), Tensor::<f32>::arange(steps, 0, -1));
            usage.total
        };
        assert!(total(400) < 11 * total(40));
    });
}

fn is_same(a: &TensorMap, b: &TensorMap) -> bool {
    a.keys().eq(b.keys()) && a.iter().all(|(key, x)| x.cast::<f64>().equal(&b[key].cast()))
}

/// Layers of two dtypes, with gradients.
type Model = (nn::Linear<f32>, nn::Linear<bf16>, nn::BatchNorm<f32>);

fn loss(model: &Model) -> X {
    let hidden = model.0.forward(&Tensor::ones([2, 64]));
    model.1.forward(&hidden.cast()).float().sum(..) + model.0.weight.t().sum(..)
}

fn model() -> Model {
    manual_seed(7);
    let model = (nn::Linear::new(64, 64), nn::Linear::new(64, 64), nn::BatchNorm::new(2048));
    loss(&model).backward();
    model
}

#[test]
fn a_refused_request_changes_no_model() {
    let changes: [Named<fn(&mut Model)>; 7] = [
        ("clip_grad_norm", |model| _ = optim::clip_grad_norm(model, 1e-3)),
        ("clip_grad_value", |model| optim::clip_grad_value(model, 1e-3)),
        ("backward", |model| loss(model).backward()),
        ("a write", |model| no_grad(|| model.0.weight *= &model.1.weight.float())),
        ("slice_assign", |model| no_grad(|| model.0.weight.slice_assign(0, model.0.weight.slice(1)))),
        ("running statistics", |model| drop(model.2.forward(&Tensor::ones([2, 2048])))),
        ("load_state_dict", |model| {
            let doubled = |(key, x): (String, AnyTensor)| (key, AnyTensor::from(x.cast::<f64>() * 2));
            model.load_state_dict(&model.state_dict().into_iter().map(doubled).collect()).unwrap();
        }),
    ];
    plainly(|| {
        let before = model();
        let unchanged = |(model, _): &(Model, _)| {
            is_same(&model.state_dict(), &before.state_dict()) && is_same(&model.gradients(), &before.gradients())
        };
        // The gradients are shared, so that no change can be made in place.
        let prepare =
            || Some(model()).map(|model| (model.gradients(), model)).map(|(held, model)| (model, held)).unwrap();
        let check = |(name, change): (&str, fn(&mut Model))| {
            let outcome = refuse_each(LARGE, &prepare, &|(model, _)| change(model), &unchanged);
            outcome.map_or_else(Some, |count| (count == 0).then(String::new)).map(|error| format!("{name}: {error}"))
        };
        report(&changes.into_iter().filter_map(check).collect::<Vec<_>>());

        let weight = Tensor::<f32>::ones([4096]).with_grad();
        let multiply = |y: &mut X| *y *= &weight;
        assert!(refuse_each(LARGE, &|| Tensor::ones([4096]), &multiply, &|y| y.to_vec() == [1.0; 4096]).unwrap() > 0);
    });
}

#[test]
fn a_refused_request_changes_no_optimizer() {
    let makers: [fn() -> Box<dyn Optimizer>; 3] = [
        || Box::new(optim::Sgd::new(0.1)),
        || Box::new(optim::Sgd::new(0.1).momentum(0.9)),
        || Box::new(optim::AdamW::new(0.1)),
    ];
    plainly(|| {
        for (make, steps) in makers.into_iter().flat_map(|make| [(make, 0), (make, 1)]) {
            // With copies held, as for a checkpoint, no step can be made in place.
            let prepare = || {
                let (mut model, mut optimizer) = (model(), make());
                (0..steps).for_each(|_| optimizer.step(&mut model));
                let held = [model.state_dict(), optimizer.state_dict()];
                (model, optimizer, held)
            };
            let requests = refuse_each(
                LARGE,
                &prepare,
                &|(model, optimizer, _)| optimizer.step(model),
                &|(model, optimizer, held)| {
                    is_same(&model.state_dict(), &held[0]) && is_same(&optimizer.state_dict(), &held[1])
                },
            );
            assert!(requests.unwrap() > 0);
        }
    });
}

#[test]
fn a_refused_request_loses_no_program() {
    plainly(|| {
        let (layer, x) = (nn::Linear::<f32>::new(256, 256), Tensor::ones([1, 256]));
        let program = jit::trace(jit::Input::new(&x), |x| layer.forward(x)).unwrap();
        let path = format!("{}/refused-{}.onnx", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        program.save(&path).unwrap();
        let loads = |_: &()| jit::Program::load(&path).is_ok();
        assert!(refuse_each(128 << 10, &|| (), &|()| program.save(&path).unwrap(), &loads).unwrap() > 0);
        assert!(refuse_each(128 << 10, &|| (), &|()| drop(jit::Program::load(&path).unwrap()), &loads).unwrap() > 0);
        std::fs::remove_file(path).unwrap();
    });
}

#[test]
fn a_refused_request_loses_no_file() {
    /// Files have buffers of a fixed size below this.
    const LARGE: usize = 3 << 19;
    plainly(|| {
        let old = TensorMap::from([("x", Tensor::<f32>::ones([2]))]);
        let new = TensorMap::from([("x", Tensor::<f32>::zeros([2, LARGE / 8]).t())]);
        for extension in ["safetensors", "npy", "npz"] {
            let path = format!("{}/refused-{}.{extension}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
            let holds =
                |tensors: &TensorMap| io::load(&path).unwrap().iter().next().unwrap().1.shape() == tensors["x"].shape();
            refuse_each(LARGE, &|| io::save(&path, &old).unwrap(), &|()| io::save(&path, &new).unwrap(), &|()| {
                holds(&old)
            })
            .unwrap();
            assert!(refuse_each(LARGE, &|| (), &|()| drop(io::load(&path).unwrap()), &|()| holds(&new)).unwrap() > 0);
            std::fs::remove_file(path).unwrap();
        }
    });
}
