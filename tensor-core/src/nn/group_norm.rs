//! The layers that normalise groups of channels within each sample.

use super::batch_norm::{run_frozen, run_tracking};
use super::describe::debug_as_shapes;
use super::init::constant;
use super::{Buffer, Module, Training};
use crate::dtype::Float;
use crate::ir::Layer;
use crate::ops::layers::batch_norm::settings;
use crate::ops::layers::group_norm::{group_norm, instance_norm};
use crate::tensor::Tensor;
use std::marker::PhantomData;

/// [`group_norm`] with a learned weight and bias.
#[derive(Clone, Module)]
pub struct GroupNorm<T> {
    /// `[channels]`. It starts as ones.
    pub weight: Option<Tensor<T>>,
    /// `[channels]`. It starts as zeros.
    pub bias: Option<Tensor<T>>,
    groups: usize,
    channels: usize,
    eps: f64,
}

/// [`instance_norm`] as a layer, for inputs of any rank from 3 up. By default it has no tensors.
#[doc(alias = "InstanceNorm1d", alias = "InstanceNorm2d", alias = "InstanceNorm3d")]
#[derive(Clone, Module)]
pub struct InstanceNorm<T> {
    /// `[channels]`. It starts as ones.
    pub weight: Option<Tensor<T>>,
    /// `[channels]`. It starts as zeros.
    pub bias: Option<Tensor<T>>,
    /// `[channels]`. It starts as zeros.
    pub running_mean: Option<Buffer<T>>,
    /// `[channels]`, unbiased. It starts as ones.
    pub running_var: Option<Buffer<T>>,
    /// PyTorch saves it, and never counts.
    num_batches_tracked: Option<Buffer<i64>>,
    channels: usize,
    eps: f64,
    momentum: f64,
    training: Training,
}

debug_as_shapes!(GroupNorm, InstanceNorm);

/// The settings of a [`GroupNorm`] or an [`InstanceNorm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupNormBuilder<M> {
    groups: usize,
    channels: usize,
    eps: f64,
    affine: bool,
    momentum: f64,
    running: bool,
    builds: PhantomData<M>,
}

impl<M> GroupNormBuilder<M> {
    fn new(groups: usize, channels: usize, affine: bool) -> Self {
        GroupNormBuilder { groups, channels, eps: 1e-5, affine, momentum: 0.1, running: false, builds: PhantomData }
    }

    /// What is added under the square root: 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        GroupNormBuilder { eps, ..self }
    }

    /// Whether the layer has a weight and a bias. By default a [`GroupNorm`] has, and an [`InstanceNorm`] has not.
    pub fn affine(self, affine: bool) -> Self {
        GroupNormBuilder { affine, ..self }
    }

    fn parameters<T: Float>(&self) -> [Option<Tensor<T>>; 2] {
        [1, 0].map(|value| self.affine.then(|| constant(self.channels, value)))
    }
}

impl<T: Float> GroupNormBuilder<GroupNorm<T>> {
    /// Makes the layer.
    ///
    /// # Panics
    /// Unless the groups divide the channels.
    #[track_caller]
    pub fn build(self) -> GroupNorm<T> {
        let (GroupNormBuilder { groups, channels, eps, .. }, [weight, bias]) = (&self, self.parameters());
        assert!(
            *groups > 0 && channels % groups == 0,
            "GroupNorm: {channels} channels can't be split into {groups} groups"
        );
        GroupNorm { weight, bias, groups: *groups, channels: *channels, eps: *eps }
    }
}

impl<T: Float> GroupNormBuilder<InstanceNorm<T>> {
    /// Whether the layer keeps running statistics, for use after [`eval`](Module::eval). By default it does not.
    pub fn track_running_stats(self, running: bool) -> Self {
        GroupNormBuilder { running, ..self }
    }

    /// The share of a new batch in the running statistics: 0.1 by default.
    pub fn momentum(self, momentum: f64) -> Self {
        GroupNormBuilder { momentum, ..self }
    }

    /// Makes the layer.
    pub fn build(self) -> InstanceNorm<T> {
        let [weight, bias] = self.parameters();
        let GroupNormBuilder { channels, eps, momentum, running, .. } = self;
        InstanceNorm {
            weight,
            bias,
            running_mean: running.then(|| Buffer::wide(Tensor::zeros(channels))),
            running_var: running.then(|| Buffer::wide(Tensor::ones(channels))),
            num_batches_tracked: running.then(|| Buffer::new(Tensor::zeros(()))),
            channels,
            eps,
            momentum,
            training: Training::default(),
        }
    }
}

#[track_caller]
fn check(layer: &str, shape: &[usize], channels: usize) {
    assert!(shape.get(1) == Some(&channels), "{layer}: the input must be [batch, {channels}, ..], not {shape:?}");
}

impl<T: Float> GroupNorm<T> {
    /// A layer with the default settings.
    ///
    /// # Panics
    /// Unless the groups divide the channels.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> GroupNorm<T> {
        GroupNorm::builder(groups, channels).build()
    }

    /// Like [`new`](Self::new), with settings.
    pub fn builder(groups: usize, channels: usize) -> GroupNormBuilder<GroupNorm<T>> {
        GroupNormBuilder::new(groups, channels, true)
    }

    /// Takes `[batch, channels, ..]`, and keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        check("GroupNorm", x.raw.shape(), self.channels);
        group_norm(x, self.groups, self.weight.as_ref(), self.bias.as_ref(), self.eps)
    }
}

impl<T: Float> InstanceNorm<T> {
    /// A layer with the default settings.
    pub fn new(channels: usize) -> InstanceNorm<T> {
        InstanceNorm::builder(channels).build()
    }

    /// Like [`new`](Self::new), with settings.
    pub fn builder(channels: usize) -> GroupNormBuilder<InstanceNorm<T>> {
        GroupNormBuilder::new(channels, channels, false)
    }

    /// Takes `[batch, channels, ..]`, and keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        check("InstanceNorm", x.raw.shape(), self.channels);
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        let (Some(means), Some(variances)) = (&self.running_mean, &self.running_var) else {
            return instance_norm(x, weight, bias, self.eps);
        };
        if !self.training.get() {
            return run_frozen([Some(x), weight, bias], [means, variances], self.eps);
        }
        let (norm, momentum) = (settings(weight, bias, self.eps), Some(self.momentum));
        let layer = Layer::RunningNorm { norm, instance: true, momentum };
        // As in PyTorch, the count of batches stays 0, so a copy takes the new one.
        let batches = self.num_batches_tracked.as_ref().map(|batches| Buffer::new(batches.get()));
        run_tracking("instance_norm", layer, [Some(x), weight, bias], [means, variances], batches.as_ref())
    }
}
