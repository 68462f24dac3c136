//! A case of attention, and how it is held to f64 on the CPU.

use crate::support::gpu;
use tensor_core::nn::{KvCache, Masks, scaled_dot_product_attention_with as attend};
use tensor_core::prelude::*;

/// Where the queries, keys and values lie. There is NaN all around them.
#[derive(Clone, Copy, Debug, Default)]
pub enum Placing {
    /// Aligned to 16 bytes, and with the heads inside the rows.
    #[default]
    Aligned,
    Misaligned,
    ByColumns,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Case {
    /// The leading axes of the queries, the keys and the values.
    pub leading: [&'static [usize]; 3],
    /// The queries and the keys.
    pub lengths: [usize; 2],
    /// The columns of a query and of a value.
    pub columns: [usize; 2],
    pub placing: Placing,
    pub causal: bool,
    /// Whether a cache holds all but the last keys, one for each query.
    pub cached: bool,
    /// Masks of these shapes hide a random third of their pairs, all of the last key's, and all of the first row's.
    pub padding: Option<&'static [usize]>,
    pub hidden: Option<&'static [usize]>,
    pub bias: Option<&'static [usize]>,
    pub learned: bool,
    pub dropout: f64,
    pub scale: Option<f64>,
    /// Of the queries, keys, values and the result's gradient, those that get a NaN and an infinity in their last row.
    pub spoilt: &'static [usize],
}

impl Case {
    /// Two batches of two query heads that share a key head.
    pub fn new(queries: usize, keys: usize, columns: usize) -> Case {
        Case {
            leading: [&[2, 2], &[2, 1], &[2, 1]],
            lengths: [queries, keys],
            columns: [columns; 2],
            ..Case::default()
        }
    }

    pub fn causal(self) -> Case {
        Case { causal: true, ..self }
    }

    pub fn heads(self, query: &'static [usize], key: &'static [usize]) -> Case {
        Case { leading: [query, key, key], ..self }
    }

    /// The result and the gradients, on the CPU. `H` is the half type to which the inputs are rounded.
    fn run<H: Float, T: Float>(&self, device: Device) -> Vec<Tensor<f64>> {
        manual_seed(3);
        let draw = |shape: &[usize], which: usize| {
            let mut x = Tensor::<f32>::randn(shape);
            if self.spoilt.contains(&which) {
                x.slice_assign((Ellipsis, -1, 3..5), Tensor::<f32>::new([f32::NAN, f32::INFINITY]));
            }
            x.cast::<H>().cast::<T>().to(device)
        };
        let ([queries, keys], [depth, width]) = (self.lengths, self.columns);
        let matrices = [[queries, depth], [keys, depth], [keys, width]];
        let [query, key, value] =
            [0, 1, 2].map(|i| placed(&draw(&[self.leading[i], &matrices[i]].concat(), i), self.placing).with_grad());
        let mut leaves = vec![query.clone(), key.clone(), value.clone()];

        let mut masks = if self.causal { Masks::causal() } else { Masks::none() };
        let mask = |shape: &[usize]| {
            let mut mask = Tensor::<f32>::rand(shape).lt(0.33);
            mask.slice_assign((Ellipsis, -1), true);
            mask.slice_assign((Ellipsis, 0, ..), true);
            mask.to(device)
        };
        if let Some(shape) = self.padding {
            masks = masks.padding(&mask(shape));
        }
        if let Some(shape) = self.hidden {
            masks = masks.hide(&mask(shape));
        }
        if let Some(shape) = self.bias {
            let bias = if self.learned { draw(shape, 4).with_grad() } else { draw(shape, 4) };
            masks = masks.bias(&bias);
            leaves.extend(self.learned.then_some(bias));
        }
        let result = if self.cached {
            let (mut cache, past) = (KvCache::new(), keys - queries);
            _ = cache.append(&key.narrow(-2, 0, past), &value.narrow(-2, 0, past));
            cache.attend(&query, &key.narrow(-2, past, queries), &value.narrow(-2, past, queries), &masks)
        } else {
            attend(&query, &key, &value, &masks, self.dropout, self.scale)
        };
        result.backward_with(&draw(result.shape(), 3));
        let gradients = leaves.iter().map(|leaf| leaf.grad().unwrap());
        [result.detach()].into_iter().chain(gradients).map(|x| x.cpu().cast()).collect()
    }

    #[track_caller]
    pub fn check<H: Float>(&self) {
        let (got, profile) = tensor_core::profile(|| self.run::<H, H>(gpu()));
        assert_eq!(implementations(&profile), [expected_implementation(); 2], "{self:?}");
        for (i, (got, wanted)) in got.iter().zip(self.run::<H, f64>(Device::Cpu)).enumerate() {
            let error = relative_error(got, &wanted);
            assert!(error < limit::<H>(), "result {i} has an error of {error} in {} for {self:?}", H::DTYPE);
        }
    }

    #[track_caller]
    pub fn check_repeats<H: Float>(&self) {
        let [first, second] = [(); 2].map(|()| self.run::<H, H>(gpu()));
        assert!(first.iter().zip(&second).all(|(first, second)| first.equal(second)), "{self:?}");
    }
}

pub fn placed<T: Float>(x: &Tensor<T>, placing: Placing) -> Tensor<T> {
    let (outer, margin) = (if x.rank() > 2 { -3 } else { -2 }, if let Placing::Aligned = placing { 8 } else { 3 });
    let axes = if let Placing::ByColumns = placing { (-2, -1) } else { (outer, -2) };
    let turned = x.transpose(axes.0, axes.1);
    let around = |x: &Tensor<T>, axis: isize, size: usize| {
        let mut shape = x.shape().to_vec();
        shape[x.rank().strict_add_signed(axis)] = size;
        let nan = Tensor::<T>::full(&shape[..], f64::NAN).to(x.device());
        Tensor::cat(&[&nan, x, &nan], axis)
    };
    let room = around(&around(&turned, -1, margin), outer, 1);
    room.narrow(-1, margin, turned.size(-1)).narrow(outer, 1, turned.size(outer)).transpose(axes.0, axes.1)
}

/// A little more than rounding the weights and the result to `H` loses.
pub fn limit<H: Float>() -> f64 {
    if H::DTYPE == DType::BFloat16 { 5e-3 } else { 7e-4 }
}

/// The norm of the difference over that of `wanted`. It is infinite unless the same elements are finite.
pub fn relative_error(got: &Tensor<f64>, wanted: &Tensor<f64>) -> f64 {
    let finite = wanted.is_finite();
    if !got.is_finite().equal(&finite) {
        return f64::INFINITY;
    }
    let norm = |x: &Tensor<f64>| finite.if_else(x, 0).square().sum(..).item().sqrt();
    norm(&(got - wanted)) / norm(wanted).max(1.0)
}

/// How attention ran, forward and then backward.
pub fn implementations(profile: &tensor_core::Profile) -> Vec<&str> {
    let of = |op: &'static str| profile.rows().iter().filter(move |row| row.op == op).map(|row| &*row.implementation);
    of("scaled_dot_product_attention").chain(of("scaled_dot_product_attention_backward")).collect()
}

/// Only the stand-in says which card it is, so on a real one this asks a profile once.
pub fn expected_implementation() -> &'static str {
    const WAYS: [&str; 2] = ["flash attention, wgmma", "flash attention, mma.sync"];
    if std::env::var_os("STAND_IN").is_some() {
        return WAYS[usize::from(std::env::var("STAND_IN_ARCHITECTURE").is_ok_and(|card| card != "90"))];
    }
    let way = way_of::<bf16>();
    WAYS.into_iter().find(|known| *known == way).expect("the device has flash attention")
}

/// How a small forward pass runs.
pub fn way_of<T: Float>() -> String {
    let x = Tensor::<T>::ones([1, 1, 2, 64]).to(gpu());
    implementations(&tensor_core::profile(|| attend(&x, &x, &x, &Masks::none(), 0.0, None)).1).concat()
}
