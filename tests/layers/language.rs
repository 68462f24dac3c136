use crate::seeded::{assert_fails, assert_panics, tests};
use tensor_core::nn::{self, Masks, scaled_dot_product_attention as attention};
use tensor_core::{jit, prelude::*};

fn heads<T: Float>(length: usize) -> [Tensor<T>; 3] {
    [6, 2, 2].map(|heads| Tensor::<f32>::randn([3, heads, length, 8]).cast())
}

/// Attention from a prompt of two positions on, a position at a time.
fn decoded<T: Float>(mut cache: nn::KvCache<T>, inputs: &[Tensor<T>; 3], padding: &Tensor<bool>) -> Tensor<T> {
    let steps = (2..=inputs[0].size(2)).map(|end| {
        let [query, key, value] = inputs.each_ref().map(|x| x.slice((.., .., cache.len()..end)));
        cache.attend(&query, &key, &value, &Masks::causal().padding(&padding.slice((.., ..end))))
    });
    Tensor::cat(&no_grad(|| steps.collect::<Vec<_>>()), 2)
}

tests! {
    fn a_cache_holds_fewer_heads_in_any_dtype() {
        let padding = Tensor::<i64>::arange(0, 40, 1).eq(Tensor::<i64>::new([[1], [5], [38]]));
        let whole = |[query, key, value]: [Tensor<f32>; 3]| {
            let [key, value] = [key, value].map(|x| x.repeat_interleave(3, 1));
            attention(&query, &key, &value, &Masks::causal().padding(&padding))
        };
        let (wide, narrow) = (heads::<f32>(40), heads::<bf16>(40));
        assert_close!(decoded(nn::KvCache::new(), &wide, &padding), whole(wide.clone()));
        assert_close!(decoded(nn::KvCache::new(), &narrow, &padding), whole(narrow.each_ref().map(Tensor::float)).bfloat16());
        let rounded = [wide[0].clone(), wide[1].half().float(), wide[2].half().float()];
        assert_close!(decoded(nn::KvCache::stored_as::<f16>(), &wide, &padding), whole(rounded));
    }

    fn shared_heads_have_the_gradients_and_the_dropout_of_repeated_ones() {
        for length in [1, 5] {
            let inputs = heads::<f64>(length).map(|x| x.with_grad());
            let [shared, repeated] = [1, 3].map(|times| {
                let [key, value] = [1, 2].map(|at| inputs[at].repeat_interleave(times, 1));
                manual_seed(2);
                let y = nn::scaled_dot_product_attention_with(&inputs[0], &key, &value, &Masks::causal(), 0.3, None);
                inputs.zero_grad();
                y.square().sum(..).backward();
                inputs.each_ref().map(|x| x.grad().unwrap())
            });
            shared.iter().zip(&repeated).for_each(|(shared, repeated)| assert_close!(shared, repeated));
        }
    }

    fn only_a_head_axis_is_shared() {
        let zeros = |shape: &[usize]| Tensor::<f32>::zeros(shape);
        let [batch, four] = [zeros(&[2, 3, 8]), zeros(&[1, 4, 3, 8])];
        assert_panics("don't broadcast", || attention(&zeros(&[4, 3, 8]), &batch, &batch, &Masks::none()));
        assert_panics("nor do the key's heads divide", || attention(&zeros(&[1, 6, 3, 8]), &four, &four, &Masks::none()));
    }

    fn rotary_embeddings_turn_each_pair() {
        let (x, positions) = (Tensor::<f64>::randn([2, 3, 2, 5]), Tensor::<u16>::new([[4, 5], [0, 900]]));
        for (interleaved, pairs) in [(false, [[0, 2], [1, 3]]), (true, [[0, 1], [2, 3]])] {
            let rotary = nn::RotaryEmbedding::new(4, 100.0).interleaved(interleaved);
            let y = rotary.forward_at(&x, &positions);
            for (pair, frequency) in pairs.into_iter().zip([1.0, 0.1]) {
                let [before, after] = [&x, &y].map(|x| x.select(-1, pair[0]).complex(x.select(-1, pair[1])));
                let angles = positions.double().unsqueeze(1) * frequency;
                assert_close!(after, before * angles.cos().complex(angles.sin()));
            }
            assert_close!(y.select(-1, 4), x.select(-1, 4));
            assert_close!(rotary.forward(&x, 4).select(0, 0), y.select(0, 0));
            assert_panics("needs [.., length, 4 or more]", || rotary.forward(&x.slice((Ellipsis, ..3)), 0));
        }
    }

    fn rotary_embeddings_take_positions_in_any_order() {
        let (rotary, x) = (nn::RotaryEmbedding::new(4, 100.0), Tensor::<f64>::randn([300, 4]));
        // Within the positions of the call before, across their end, before them, and far from them.
        for (start, length) in [(3, 2), (258, 1), (258, 2), (0, 300), (299, 1), (300, 0), (1 << 40, 3), (1, 1)] {
            let (x, positions) = (x.narrow(0, 0, length), Tensor::<i64>::arange(0, length, 1) + start);
            assert!(rotary.forward(&x, start).equal(&rotary.forward_at(&x, &positions)), "{start}");
            assert!(rotary.clone().forward(&x.half(), start).equal(&rotary.forward_at(&x.half().float(), &positions).half()));
        }
    }

    fn a_sampler_keeps_the_nucleus() {
        let logits = Tensor::<f64>::new([[0.1, 0.4, 0.2, 0.3], [0.0, 0.05, 0.9, 0.05]]).log();
        let kept = |sampler: nn::Sampler| sampler.probabilities(&logits);
        let sampler = nn::Sampler::new();
        assert_close!(kept(sampler), logits.exp());
        assert_close!(kept(sampler.top_p(0.69)), Tensor::new([[0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0], [0.0, 0.0, 1.0, 0.0]]));
        // Of the two that are left, the first has 4 / 7.
        for likeliest in [sampler.top_k(2).top_p(0.55), sampler.top_p(0.0), sampler.temperature(0.0), sampler.temperature(1e-300)] {
            assert_close!(kept(likeliest), logits.argmax(1).one_hot(4).double());
        }
        assert_close!(kept(sampler.temperature(0.5)).select(0, 0), Tensor::new([1.0, 16.0, 4.0, 9.0]) / 30);
        let counts = sampler.top_p(0.69).sample(&logits.select(0, 0).expand([7000, 4])).bincount(4).to_vec();
        assert!(counts[0] + counts[2] == 0 && (counts[1] - 4000).abs() < 170, "{counts:?}");
        for bad in [[1.0, f32::NAN], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            for sampler in [sampler, sampler.top_k(1), sampler.top_p(0.5)] {
                assert_fails("Sampler: row 1 of the logits has a NaN", sampler.try_sample(&Tensor::new([[0.0; 2], bad])));
            }
        }
    }

    fn a_huge_temperature_keeps_banned_tokens_out() {
        let logits = Tensor::new([1.0, f32::NEG_INFINITY, f32::MIN]);
        for temperature in [1e60, f64::MAX] {
            let sampler = nn::Sampler::new().temperature(temperature);
            assert_close!(sampler.probabilities(&logits), Tensor::new([0.5, 0.0, 0.5]));
        }
        let logits = Tensor::<f64>::new([0.25, 0.75]).log() * 1e100;
        assert_close!(nn::Sampler::new().temperature(1e100).probabilities(&logits), Tensor::new([0.25, 0.75]));
    }

    fn a_decoder_with_past_keys_is_a_program() {
        let (words, rotary) = (Tensor::<f32>::randn([9, 4, 4]), nn::RotaryEmbedding::new(4, 100.0));
        let step = |tokens: &Tensor<i64>, past: &[Tensor<f32>]| {
            let (x, positions) = (words.index(tokens).transpose(1, 2), tokens.arange_along(1) + past[0].size_tensor(2));
            let key = Tensor::cat(&[&past[0], &rotary.forward_at(&x.narrow(1, 0, 2), &positions)], 2);
            let value = Tensor::cat(&[&past[1], &x.narrow(1, 2, 2)], 2);
            let masks = Masks::none().hide(&key.arange_along(2).gt(positions.unsqueeze(1)));
            (attention(&rotary.forward_at(&x, &positions), &key, &value, &masks), vec![key, value])
        };
        let (tokens, nothing) = (Tensor::<i64>::new([[3, 1, 4, 1, 5]]), Tensor::<f32>::zeros([1, 2, 0, 4]));
        let past = vec![jit::Input::new(&Tensor::<f32>::ones([1, 2, 3, 4])).free(2); 2];
        let program = jit::trace((jit::Input::new(&tokens).free(1), past.clone()), |tokens, past| step(tokens, past)).unwrap();
        let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("decoder-{}.onnx", std::process::id()));
        program.save(&path).unwrap();
        let program = jit::Program::load(&path).unwrap();
        std::fs::remove_file(path).unwrap();

        let first = program.run(&[tokens.slice((.., ..4)).into(), nothing.clone().into(), nothing.clone().into()]).unwrap();
        let last = program.run(&[tokens.slice((.., 4..)).into(), first[1].clone(), first[2].clone()]).unwrap();
        assert_close!(last[0].cast::<f32>(), step(&tokens, &[nothing.clone(), nothing]).0.slice((.., .., 4..)));
        assert!(jit::trace(past, |past| &past[0] + &past[1]).unwrap().input_names().eq(["input_0", "input_1"]));
    }
}
