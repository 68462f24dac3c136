use crate::support::{assert_panics, assert_same, padded};
use tensor_core::nn::{KvCache, Masks, TransformerDecoder, TransformerEncoder, scaled_dot_product_attention};
use tensor_core::{jit, prelude::*};

/// A prompt, single steps, and a stretch that outgrows the cache.
const STEPS: [usize; 6] = [3, 1, 1, 0, 30, 1];

fn stepwise(x: &Tensor<f64>, step: impl FnMut(&Tensor<f64>) -> Tensor<f64>) -> Tensor<f64> {
    Tensor::cat(&x.split_sizes(STEPS, -2).iter().map(step).collect::<Vec<_>>(), -2)
}

#[test]
fn cached_attention_equals_uncached_with_its_gradients() {
    let cached = |x: &[Tensor<f64>]| {
        let mut cache = KvCache::new();
        stepwise(&x[0], |x| cache.attend(x, &x.sin(), &x.cos(), &Masks::causal()))
    };
    let whole = |x: &[Tensor<f64>]| scaled_dot_product_attention(&x[0], &x[0].sin(), &x[0].cos(), &Masks::causal());
    let inputs = [Tensor::randn([2, 2, 36, 3])];
    assert_close!(cached(&inputs), whole(&inputs));
    assert_same(&inputs, cached, whole);
}

#[test]
fn cached_stacks_equal_uncached() {
    let encoder = TransformerEncoder::<f64>::builder(4, 2).layers(2).feedforward(5).dropout(0.0).pre_norm(true).build();
    let decoder = TransformerDecoder::<f64>::builder(4, 2).layers(2).feedforward(5).dropout(0.0).build();
    let (x, left) = (Tensor::randn([2, 36, 4]), !padded([2, 0], 36));
    no_grad(|| {
        let mut cache = encoder.cache();
        let cached = stepwise(&x, |x| {
            let masks = Masks::causal().padding(&left.narrow(1, 0, cache[0].len() + x.size(1)));
            encoder.forward_cached(x, &masks, &mut cache)
        });
        assert_close!(cached, encoder.forward(&x, &Masks::causal().padding(&left)));

        // The second round must not reuse the first memory's keys.
        let (mut cache, mut memory) = (decoder.cache(), Tensor::randn([2, 3, 4]));
        let masks = Masks::causal().source_padding(&padded([3, 2], 3));
        for _ in 0..2 {
            assert_close!(
                stepwise(&x, |x| decoder.forward_cached(x, &memory, &masks, &mut cache)),
                decoder.forward(&x, &memory, &masks)
            );
            cache.iter_mut().for_each(|cache| cache.truncate(0));
            memory += 1;
        }
        assert_panics("one batch size", || decoder.forward_cached(&x, &memory.narrow(0, 0, 1), &masks, &mut cache));
        assert!(cache.iter().all(KvCache::is_empty));
    });
}

#[test]
fn steps_write_in_place_and_change_no_other_tensor() {
    let (mut cache, row) = (KvCache::<f16>::new(), |i: usize| Tensor::full([1, 1], i));
    let mut places: Vec<_> = (0..200).map(|i| cache.append(&row(i), &row(i)).0.as_slice().unwrap().as_ptr()).collect();
    places.dedup();
    assert!(places.len() <= 4, "{places:?}");

    cache.truncate(1);
    let (mut fork, (earlier, _)) = (cache.clone(), cache.append(&row(7), &row(7)));
    cache.truncate(1);
    let later = [cache.append(&row(8), &row(8)).0, fork.append(&row(9), &row(9)).0];
    assert_eq!(Tensor::cat(&[&earlier, &later[0], &later[1]], 0).int().to_vec(), [0, 7, 0, 8, 0, 9]);
}

#[test]
fn beams_can_be_reordered() {
    let (mut cache, keys) = (KvCache::<f32>::new(), Tensor::new([[[1.0]], [[2.0]]]));
    let _ = cache.append(&keys, &keys);
    cache.reorder(&Tensor::<u8>::new([1, 1]));
    assert_eq!(cache.append(&keys, &keys).1.to_vec(), [2.0, 1.0, 2.0, 2.0]);
}

#[test]
fn a_refused_step_leaves_the_cache_as_it_was() {
    let (mut cache, x) = (KvCache::<f32>::new(), Tensor::randn([2, 1, 3]));
    let _ = cache.append(&x, &x);
    assert_panics("it holds keys [2, 1, 3] and values [2, 1, 3], which [2, 1, 2]", || {
        cache.append(&x.narrow(2, 0, 2), &x)
    });
    assert_panics("a padding mask of [batch, 2], not [2, 1]", || {
        cache.attend(&x, &x, &x, &Masks::none().padding(&padded([1, 1], 1)))
    });
    assert!(cache.append(&-&x, &x).0.equal(&Tensor::cat(&[&x, &-&x], 1)));
}

#[test]
fn a_half_precision_cache_serves_both_attend_and_append() {
    let (mut cache, x) = (KvCache::<bf16>::new(), Tensor::randn([2, 6, 4]));
    let whole = scaled_dot_product_attention(&x, &x, &x, &Masks::causal());
    for i in 0..6 {
        let step = x.narrow(1, i, 1);
        if i % 3 == 2 {
            assert!(cache.append(&step, &step).0.equal(&x.narrow(1, 0, i + 1)));
        } else {
            assert_close!(cache.attend(&step, &step, &step, &Masks::causal()), whole.narrow(1, i, 1));
        }
    }
}

#[test]
fn a_trace_refuses_to_read_a_free_length() {
    let x = Tensor::<f32>::randn([1, 3, 2]);
    let trace = |free: usize, read: fn(&mut KvCache<f32>) -> usize| {
        jit::trace(jit::Input::new(&x).free(free), |x| {
            let mut cache = KvCache::new();
            cache.attend(x, x, x, &Masks::causal()) * read(&mut cache) as f64
        })
    };
    type Read = fn(&mut KvCache<f32>) -> usize;
    let reads: [(&str, Read); 3] = [
        ("KvCache::len", |cache| cache.len()),
        ("KvCache::is_empty", |cache| cache.is_empty().into()),
        ("KvCache::truncate", |cache| {
            cache.truncate(2);
            1
        }),
    ];
    for (name, read) in reads {
        let message = trace(1, read).expect_err(name).to_string();
        assert!(message.contains(name) && message.contains("tests/layers/cache.rs"), "{message}");
        trace(0, read).unwrap();
    }
    let cleared = trace(1, |cache| {
        cache.truncate(0);
        cache.len()
    });
    cleared.unwrap();
}

#[test]
fn a_trace_writes_only_to_its_own_caches() {
    let (mut cache, x, y) = (KvCache::<f32>::new(), Tensor::randn([1, 1, 2]), Tensor::randn([1, 1, 2]));
    let _ = cache.append(&x, &x);
    let refused = [
        jit::trace(jit::Input::new(&x), |x| cache.attend(x, x, x, &Masks::causal())),
        jit::trace(jit::Input::new(&x), |x| cache.append(x, x).0),
        jit::trace(jit::Input::new(&Tensor::<i64>::new([0, 0])), |beams| {
            cache.reorder(beams);
            beams.clone()
        }),
    ];
    for traced in refused {
        assert!(traced.expect_err("it is refused").to_string().contains("`KvCache` from outside"));
    }
    assert_eq!(cache.len(), 1);
    let step = |x: &Tensor<f32>| cache.clone().attend(x, x, x, &Masks::causal());
    let program = jit::trace(jit::Input::new(&x), step).unwrap();
    assert_close!(program.run(&[(&y).into()]).unwrap()[0].cast::<f32>(), step(&y));
}
