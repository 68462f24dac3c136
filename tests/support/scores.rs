//! Attention with windows, documents and formulas, beside the same in plain ops of f64.
#![allow(dead_code, reason = "each test binary uses a part")]

use tensor_core::nn::{self, KvCache, Masks};
use tensor_core::prelude::*;

define_ops! {
    pub fn alibi<T: Float>(score: T, slope: T, query: i64, key: i64) -> T { score + slope * (key - query).cast::<T>() }

    /// It is NaN for a key after the query, and so is its derivative.
    fn decayed<T: Float>(score: T, rate: T, query: i64, key: i64) -> T {
        score * (-rate * (query - key).cast::<T>().sqrt() / 8).exp()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Formula {
    #[default]
    None,
    Alibi,
    /// ALiBi, and then a soft cap in a second closure.
    Capped,
    /// It needs a causal mask, and learns a rate for each head, a factor for each key and a table of pairs.
    Learned,
    /// It hides a third of the pairs, and all of the first query's.
    Hiding,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Documents {
    #[default]
    None,
    /// Of this length, and one more in each further batch. Their ids are in no order.
    Runs(i64),
    Scattered,
    /// Two sets of ids.
    Both(i64),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Case {
    /// The batches, the heads and the key heads.
    pub leading: [usize; 3],
    /// The queries and the keys.
    pub lengths: [usize; 2],
    pub columns: usize,
    pub causal: bool,
    /// Whether a cache holds all but the last keys, one for each query.
    pub cached: bool,
    pub window: Option<usize>,
    pub documents: Documents,
    pub formula: Formula,
    /// The shapes of learned biases.
    pub biases: &'static [&'static [usize]],
    /// Whether some keys are padding. Those keys and their values are NaN.
    pub padded: bool,
    pub dropout: f64,
}

/// How far a case is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Passes {
    Forward,
    Backward,
    /// By `autograd::grad`, which takes the composed form.
    Recorded,
}

const SCALE: f64 = 0.2;

impl Case {
    pub fn new(queries: usize, keys: usize, columns: usize) -> Case {
        Case { leading: [2, 2, 1], lengths: [queries, keys], columns, ..Case::default() }
    }

    pub fn causal(self) -> Case {
        Case { causal: true, ..self }
    }

    pub fn window(self, size: usize) -> Case {
        Case { window: Some(size), ..self }
    }

    /// The result and the gradients in `T` on a device, or with none by plain ops. The inputs are rounded to `H`.
    pub fn run<H: Float, T: Float>(&self, fused: Option<Device>, passes: Passes) -> Vec<Tensor<f64>> {
        manual_seed(4);
        let ([batches, heads, key_heads], [queries, keys]) = (self.leading, self.lengths);
        let (device, past) = (fused.unwrap_or(Device::Cpu), if self.cached { keys - queries } else { 0 });
        let draw = |shape: &[usize]| Tensor::<f32>::randn(shape).cast::<H>().cast::<T>().to(device);
        let mut leaves = Vec::new();
        let mut leaf = |x: Tensor<T>| {
            leaves.push(if passes == Passes::Forward { x } else { x.with_grad() });
            leaves[leaves.len() - 1].clone()
        };
        let padding = Tensor::<f32>::rand([batches, keys]).lt(0.3).to(device);
        let spoilt = padding.reshape([batches, 1, keys, 1]) & (self.padded && fused.is_some());
        let query = leaf(draw(&[batches, heads, queries, self.columns]));
        let [key, value] =
            [(); 2].map(|()| leaf(draw(&[batches, key_heads, keys, self.columns]).masked_fill(&spoilt, f64::NAN)));
        let biases = Vec::from_iter(self.biases.iter().map(|shape| leaf(draw(shape))));
        let learned = (self.formula == Formula::Learned)
            .then(|| [&[heads, 1, 1][..], &[keys], &[queries, keys]].map(|shape| leaf(draw(shape).abs())));

        let positions = Tensor::<i64>::arange(0, keys.max(queries), 1);
        let (of_queries, of_keys) = (positions.narrow(0, past, queries).unsqueeze(1), positions.narrow(0, 0, keys));
        let [of_queries, of_keys] = [of_queries, of_keys].map(|x| x.to(device));
        let slopes = (Tensor::<f32>::arange(1, heads + 1, 1) / 32).reshape([heads, 1, 1]).cast::<T::Wide>().to(device);
        let holes = (Tensor::<f32>::rand([queries, keys]).lt(0.33).to(device)) | of_queries.eq(past);
        let first = |score: &Tensor<T::Wide>| match (self.formula, &learned) {
            (_, Some([rate, factor, table])) => {
                decayed(score, rate.wide(), &of_queries, &of_keys) * factor.wide() + table.wide()
            }
            (Formula::Hiding, _) => score.masked_fill(&holes, f64::NEG_INFINITY),
            _ => alibi(score, &slopes, &of_queries, &of_keys),
        };
        let cap = |score: &Tensor<T::Wide>| (score / 2).tanh() * 2;

        let runs = |len: i64| positions.floor_divide(Tensor::<i64>::arange(len, len + batches as i64, 1).unsqueeze(1));
        let scattered = (Tensor::<f32>::rand([batches, positions.numel()]) * 3).long() << 32;
        let documents = match self.documents {
            Documents::None => vec![],
            Documents::Runs(len) => vec![(runs(len) * 5).remainder(7) - 3],
            Documents::Scattered => vec![scattered],
            Documents::Both(len) => vec![runs(len), scattered],
        };

        let result = if fused.is_some() {
            let mut masks = if self.causal { Masks::causal() } else { Masks::none() };
            masks = self.window.into_iter().fold(masks, Masks::window);
            masks = documents.iter().fold(masks, |masks, ids| masks.documents(&ids.to(device)));
            masks = biases.iter().fold(masks, Masks::bias);
            masks = if self.padded { masks.padding(&padding) } else { masks };
            masks = if self.formula != Formula::None { masks.scores(first) } else { masks };
            masks = if self.formula == Formula::Capped { masks.scores(cap) } else { masks };
            let mut cache = KvCache::new();
            if self.cached {
                _ = cache.append(&key.narrow(2, 0, past), &value.narrow(2, 0, past));
                let [key, value] = [key, value].map(|x| x.narrow(2, past, queries));
                cache.attend_with(&query, &key, &value, &masks, self.dropout, Some(SCALE))
            } else {
                nn::scaled_dot_product_attention_with(&query, &key, &value, &masks, self.dropout, Some(SCALE))
            }
        } else {
            let ahead = &of_keys - &of_queries;
            let mut hidden = (ahead.gt(0) & self.causal) | (padding.reshape([batches, 1, 1, keys]) & self.padded);
            hidden = &hidden | ahead.abs().ge(self.window.unwrap_or(1 << 30));
            for ids in documents.iter().map(|ids| ids.reshape([batches, 1, 1, ids.size(1)])) {
                hidden = &hidden | ids.narrow(3, past, queries).transpose(2, 3).ne(ids.narrow(3, 0, keys));
            }
            let [key, value] = [key, value].map(|x| x.repeat_interleave(heads / key_heads, 1));
            let mut scores = (query.matmul(key.transpose(2, 3)) * SCALE).wide();
            scores = match (self.formula, &learned) {
                (_, Some([rate, factor, table])) => {
                    let distance = (-ahead).maximum(0).cast::<T>().sqrt();
                    scores * ((distance * rate / -8).exp() * factor).wide() + table.wide()
                }
                (Formula::None, _) => scores,
                (Formula::Capped, _) => cap(&first(&scores)),
                _ => first(&scores),
            };
            scores =
                biases.iter().fold(scores, |scores, bias| scores + bias.wide()).masked_fill(&hidden, f64::NEG_INFINITY);
            let blind = scores.eq(f64::NEG_INFINITY).all(Keep(-1));
            let weights = scores.masked_fill(&blind, 0).softmax(-1).masked_fill(&blind, 0).cast::<T>();
            nn::dropout(&weights, self.dropout, true).matmul(&value)
        };
        manual_seed(5);
        let (seed, mut all) = (draw(result.shape()), vec![result.detach()]);
        match passes {
            Passes::Forward => {}
            Passes::Backward => {
                result.backward_with(&seed);
                all.extend(leaves.iter().map(|leaf| leaf.grad().unwrap()));
            }
            Passes::Recorded => all.extend(tensor_core::autograd::grad(&(result * seed).sum(..), &leaves[..])),
        }
        all.iter().map(|x| x.detach().cpu().cast()).collect()
    }

    /// Holds the norm of each error to `limit` times that of the result, and gives how attention ran in each pass.
    #[track_caller]
    pub fn check<T: Float>(&self, device: Device, passes: Passes, limit: f64) -> Vec<String> {
        let (got, profile) = tensor_core::profile(|| self.run::<T, T>(Some(device), passes));
        let norm = |x: &Tensor<f64>| x.square().sum(..).item().sqrt();
        for (i, (got, wanted)) in got.iter().zip(self.run::<T, f64>(None, passes)).enumerate() {
            assert_eq!(got.shape(), wanted.shape());
            let error = norm(&(got - &wanted)) / norm(&wanted).max(1.0);
            assert!(error < limit, "result {i} has an error of {error} in {} for {self:?}", T::DTYPE);
        }
        let rows = profile.rows().iter().filter(|row| row.op.starts_with("scaled_dot_product_attention"));
        rows.map(|row| row.implementation.clone()).collect()
    }
}

/// Cases of every kind, with more queries than a block of the CPU or of the portable form has.
pub fn of_every_kind() -> Vec<Case> {
    let (long, short) = (Case { leading: [1, 2, 1], ..Case::new(140, 140, 2) }, Case::new(9, 13, 2));
    let step = Case { leading: [2, 4, 2], cached: true, ..Case::new(1, 30, 2).causal() };
    vec![
        Case { dropout: 0.3, ..long.causal().window(7) },
        Case { lengths: [135, 20], padded: true, ..long.window(30) },
        Case { documents: Documents::Runs(45), biases: &[&[140]], dropout: 0.3, ..long },
        Case { formula: Formula::Learned, biases: &[&[2, 140, 140]], ..long.causal().window(20) },
        short.window(0),
        Case { cached: true, formula: Formula::Alibi, ..short.window(3) },
        Case { documents: Documents::Scattered, formula: Formula::Capped, padded: true, ..short.causal() },
        Case { lengths: [13, 9], documents: Documents::Both(5), ..short },
        Case { formula: Formula::Hiding, biases: &[&[], &[2, 1, 9, 1], &[2, 9, 13]], padded: true, ..short },
        Case { formula: Formula::Learned, documents: Documents::Runs(20), padded: true, ..step.window(15) },
    ]
}
