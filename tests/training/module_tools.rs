use crate::seeded::{assert_fails, tests};
use tensor_core::{Generator, nn, optim, prelude::*, with_dtype};

#[derive(Clone, Module)]
struct Tied {
    first: nn::Linear<f32>,
    second: nn::Linear<f32>,
    norm: nn::BatchNorm<f32>,
}

fn tied() -> Tied {
    let first = nn::Linear::new(2, 2);
    Tied { second: nn::Linear::from_weights(first.weight.clone(), None), first, norm: nn::BatchNorm::new(2) }
}

fn epoch(batches: &mut nn::Batches) -> Vec<Vec<i64>> {
    batches.map(|batch| batch.to_vec()).collect()
}

tests! {
    fn a_deep_copy_trains_apart_and_keeps_its_own_ties() {
        let (mut model, x) = (tied(), Tensor::randn([4, 2]));
        let copy = model.deep_copy();
        assert_eq!(copy.parameter_count(), model.parameter_count());
        let before = copy.first.weight.to_vec();
        (model.norm.forward(&model.first.forward(&x)).sum(..) + model.first.weight.sum(..) - copy.second.weight.sum(..)).backward();
        assert_eq!(copy.first.weight.grad().unwrap().to_vec(), [-1.0; 4]);
        optim::Sgd::new(0.5).step(&mut model);
        assert!(copy.first.weight.to_vec() == before && model.first.weight.to_vec() != before);
        assert_eq!(copy.norm.running_mean.unwrap().get().to_vec(), [0.0; 2]);
    }

    fn a_load_takes_a_prefix_and_reports_what_it_left() {
        let (mut layer, mut state) = (nn::Linear::<f32>::new(1, 1), TensorMap::new());
        for (key, value) in [("net.1.weight", 1), ("net.1.gain", 2), ("net.10.weight", 3), ("other", 4)] {
            state.insert(key, Tensor::<f64>::full([1, 1], value));
        }
        let (options, bias) = (nn::LoadOptions::new().prefix("net.1."), layer.bias.clone().unwrap());
        assert_fails("missing key \"net.1.bias\"\n  extra key \"net.1.gain\"", layer.load_state_dict_with(&state, &options));
        let report = layer.load_state_dict_with(&state, &options.clone().strict(false)).unwrap();
        assert_eq!([report.missing, report.unexpected], [["net.1.bias"], ["net.1.gain"]]);
        assert_eq!((layer.weight.item(), layer.bias.as_ref().unwrap().item()), (1.0, bias.item()));

        let lenient = options.strict(false);
        assert_fails("no key has the prefix \"ne\"", layer.load_state_dict_with(&state, &lenient.clone().prefix("ne")));
        state.insert("net.1.weight", Tensor::<f32>::zeros([1, 1]));
        state.insert("net.1.bias", Tensor::<f32>::zeros([2]));
        assert_fails("\"net.1.bias\" has shape [2]", layer.load_state_dict_with(&state, &lenient));
        assert_eq!(layer.weight.item(), 1.0);
    }

    fn each_epoch_has_every_sample_once_in_an_order_of_its_own() {
        assert_eq!(epoch(&mut nn::Batches::new(5, 2)), [&[0, 1][..], &[2, 3], &[4]]);
        assert_eq!(epoch(&mut nn::Batches::new(5, 2).drop_last(true)), [[0, 1], [2, 3]]);
        assert_eq!(nn::Batches::new(0, 2).shuffle(1).count(), 0);
        let (generator, mut batches) = (Generator::current(), nn::Batches::new(50, 8).shuffle(7));
        let [mut first, second] = [(); 2].map(|()| epoch(&mut batches).concat());
        assert_eq!(first, epoch(&mut nn::Batches::new(50, 3).shuffle(7)).concat());
        assert!(first != second && first != epoch(&mut nn::Batches::new(50, 8).shuffle(8)).concat());
        first.sort();
        assert!(first.into_iter().eq(0..50) && batches.epoch() == 2 && generator == Generator::current());
    }

    fn no_epoch_is_empty() {
        let mut batches = nn::Batches::new(7, 3).shuffle(7);
        for number in 1..=3 {
            assert_eq!((batches.by_ref().take(3).count(), batches.epoch()), (3, number));
        }
        // However an epoch was read, any other way to read the next gets all of it.
        let ways: [fn(&mut nn::Batches) -> usize; 4] = [
            |batches| batches.take(3).count(),
            |batches| batches.take(batches.len()).count(),
            |batches| batches.by_ref().take(9).count(),
            |batches| batches.count(),
        ];
        for (first, second) in ways.iter().flat_map(|first| ways.iter().map(move |second| (first, second))) {
            let mut batches = nn::Batches::new(7, 3);
            assert_eq!((first(&mut batches), second(&mut batches), batches.epoch()), (3, 3, 2));
        }
        let mut zipped = nn::Batches::new(7, 3);
        assert_eq!([(); 2].map(|()| (0..3).zip(zipped.by_ref().take(3)).count()), [3, 3]);
        let mut resumed = nn::Batches::new(7, 3);
        resumed.load_state(&batches.state()).unwrap();
        assert_eq!((resumed.epoch(), epoch(&mut resumed).len(), batches.clone().count()), (3, 3, 3));
        // An epoch that is taken in pieces still ends in an empty one.
        let mut batches = nn::Batches::new(8, 2);
        assert_eq!([(); 4].map(|()| batches.by_ref().take(2).count()), [2, 2, 0, 2]);
        crate::support::assert_panics("3 samples fill no batch of 4", || nn::Batches::new(3, 4).drop_last(true));
    }

    fn batches_resume_from_any_step() {
        let mut batches = nn::Batches::new(7, 3).shuffle(7);
        for _ in 0..9 {
            let mut resumed = nn::Batches::new(7, 3);
            resumed.load_state(&batches.state()).unwrap();
            assert_eq!(epoch(&mut resumed), epoch(&mut batches.clone()));
            batches.next();
        }
        // Version 1: the samples, whether they are shuffled, the seed, the epoch and the samples that are done.
        batches.load_state(&Tensor::new([1, 7, 0, 0, 4, 5])).unwrap();
        assert_eq!((batches.epoch(), epoch(&mut batches)), (4, vec![vec![5, 6]]));
        assert_fails("is for 8 samples, but there are 7", batches.load_state(&Tensor::new([1, 8, 0, 0, 0, 0])));
        assert_fails("has version 2", batches.load_state(&Tensor::new([2, 7])));
        assert_fails("no state", batches.load_state(&Tensor::new([1, 7, 0, 0, 0, 8])));
    }

    fn a_dtype_picks_its_type() {
        for &dtype in DType::ALL {
            assert_eq!(with_dtype!(dtype, |T: Element| T::DTYPE).unwrap(), dtype);
            assert_eq!(with_dtype!(dtype, |I: Integer| size_of::<I>()).is_ok(), dtype.is_integer());
        }
        let refusal = with_dtype!(DType::Int8, |T: Float| T::DTYPE);
        assert_fails("int8 is not a `Float` dtype; those are float16, bfloat16, float32, float64", refusal);
    }
}
