//! The state of training, and its step.

use crate::corpus::{Batch, Corpus};
use crate::gpt2::{Config, Gpt2, is_hidden_matrix};
use crate::ranks::Ranks;
use crate::settings::{Method, Settings};
use crate::tokenizer::Tokenizer;
use crate::{Result, sample};
use std::path::Path;
use tensor_core::{nn, optim, prelude::*};

/// The pieces of text that the validation loss is taken over.
const VALIDATION_PIECES: usize = 128;

pub struct Run<'a, T: Float> {
    pub settings: Settings,
    pub tokenizer: Box<dyn Tokenizer>,
    pub corpus: Corpus,
    pub model: Gpt2<T>,
    /// Each with its name in a checkpoint.
    pub optimizers: Vec<(&'static str, Box<dyn Optimizer>)>,
    /// One for each step up to the last `log`.
    pub losses: Vec<f32>,
    /// This rank's losses since then, which are still on the device.
    unread: Vec<Tensor<f32>>,
    ranks: &'a Ranks,
}

impl<'a, T: Float> Run<'a, T> {
    pub fn new(settings: Settings, tokenizer: Box<dyn Tokenizer>, text: &Path, ranks: &'a Ranks) -> Result<Self> {
        settings.check(ranks.count)?;
        let Settings { context, width, layers, heads, rate, weight_decay, .. } = settings;
        let corpus = Corpus::read(text, &*tokenizer, context.into())?;
        // A GPU multiplies such sizes fastest. The rows past the tokenizer's are never a target, and soon never a guess.
        let rows = tokenizer.vocabulary().max(settings.vocabulary as usize).next_multiple_of(64);
        let config = Config::new(rows, context.into(), width.into(), layers.into(), heads.into());
        manual_seed(settings.seed);
        let mut model = Gpt2::random(Config { end_of_text: tokenizer.end_of_text(), ..config });
        ranks.broadcast(&mut model)?;

        let has_muon = settings.optimizer == Method::Muon;
        let adamw = optim::AdamW::new(rate).betas(0.9, 0.95).weight_decay(weight_decay);
        let adamw = adamw.decay_only(|_, shape| shape.len() > 1);
        let adamw = adamw.only(move |key, shape| !(has_muon && is_hidden_matrix(key, shape)));
        let mut optimizers: Vec<(_, Box<dyn Optimizer>)> = vec![("adamw", Box::new(adamw))];
        if has_muon {
            let muon = optim::Muon::new(rate).weight_decay(weight_decay).match_rms_adamw(true);
            optimizers.push(("muon", Box::new(muon.only(is_hidden_matrix))));
        }
        Ok(Run { settings, tokenizer, corpus, model, optimizers, losses: Vec::new(), unread: Vec::new(), ranks })
    }

    /// The pieces of text that a rank takes at once.
    fn pass_size(&self) -> usize {
        usize::from(self.settings.batch / self.settings.accumulate) / self.ranks.count
    }

    fn loss(&self, [tokens, next]: &Batch, reduction: nn::Reduction) -> Tensor<f32> {
        let (features, loss) = (self.model.features(tokens, None), nn::CrossEntropyLoss::new().reduction(reduction));
        loss.forward_linear(&features, &self.model.words.weight, None, next).float()
    }

    /// Queues a step. Nothing in it waits for a GPU.
    pub fn step(&mut self) -> Result<()> {
        let Settings { batch, accumulate, steps, rate, clip, seed, .. } = self.settings;
        let (step, passes, size) = (self.losses.len() + self.unread.len(), usize::from(accumulate), self.pass_size());
        let mut shares = Vec::new();
        for pass in 0..passes {
            let first = step * usize::from(batch) + (self.ranks.own * passes + pass) * size;
            let share = self.loss(&self.corpus.training_batch(first..first + size, seed), nn::Reduction::Mean) / passes;
            // The last pass also averages the gradients over the ranks.
            if pass + 1 == passes { self.ranks.backward(&share, &self.model) } else { share.try_backward() }?;
            shares.push(share.detach());
        }
        self.unread.extend(shares.into_iter().reduce(|sum, share| sum + share));
        if clip > 0.0 {
            optim::clip_grads_with_norm(&self.model, clip, &optim::grad_norm(&self.model));
        }
        let schedule = optim::Schedule::cosine(rate, rate / 10.0, steps.get()).warm_up(steps.get() / 20);
        for (_, optimizer) in &mut self.optimizers {
            optimizer.set_learning_rate(schedule.rate(step));
            optimizer.try_step(&mut self.model)?;
        }
        self.model.zero_grad();
        Ok(())
    }

    /// Waits for the steps so far, and reads their losses.
    pub fn log(&mut self) -> Result<()> {
        let unread = Tensor::stack(&std::mem::take(&mut self.unread), 0);
        for loss in self.ranks.average(unread)?.to_vec() {
            self.losses.push(self.finite(loss)?);
        }
        Ok(())
    }

    fn finite(&self, loss: f32) -> Result<f32> {
        let failed = || format!("the loss is {loss} after {} steps; try a lower --rate", self.losses.len());
        Ok(Some(loss).filter(|loss| loss.is_finite()).ok_or_else(failed)?)
    }

    /// The mean is taken in f32, for bf16 has too few digits.
    pub fn validation_loss(&self) -> Result<f32> {
        let batches = self.corpus.validation_batches(VALIDATION_PIECES, self.pass_size());
        let terms = Vec::from_iter(batches.iter().map(|batch| no_grad(|| self.loss(batch, nn::Reduction::None))));
        self.finite(Tensor::cat(&terms, 0).mean(..).item())
    }

    /// The prompt with `length` tokens more.
    pub fn write(&self, prompt: &[u32], length: usize, temperature: f64) -> Result<String> {
        let (context, known) = (self.model.config.context, self.tokenizer.vocabulary());
        let (mut tokens, mut cache) = (prompt.to_vec(), self.model.cache());
        let mut fresh = tokens.len().min(context);
        for _ in 0..length {
            // The model has no positions past its context, so it then starts again from the last half.
            if cache[0].len() == context {
                (cache, fresh) = (self.model.cache(), context.div_ceil(2));
            }
            let input = Vec::from_iter(tokens[tokens.len() - fresh..].iter().map(|&token| token.into()));
            let logits = no_grad(|| self.model.next_logits(&input, &mut cache));
            tokens.push(sample::pick(&logits.slice(..known), temperature, 200)? as u32);
            fresh = 1;
        }
        self.tokenizer.decode(&tokens)
    }
}
