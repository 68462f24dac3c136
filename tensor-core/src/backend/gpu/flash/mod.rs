//! Flash attention: bf16 and f16 on the tensor cores of sm_80 and later, in one launch forward and two backward.
//!
//! `problem.c` describes the kernels. No weight and no mask of dropout is ever stored, and there are no atomics.

mod operands;
mod problem;
mod variant;
mod verify;

pub(super) use verify::Verdicts;

use super::terms::{self, Terms};
use crate::backend::layers::{Band, Gradients, Implementation, Job, Outputs, only, sum_to};
use crate::backend::{Array, Draw, profile};
use crate::dtype::{DType, kind};
use crate::error::Result;
use crate::ir::Attention;
use crate::layout::Dims;
use operands::{as_bias, as_tensor, columns, room_for_gradients, size_from_end};
use problem::{Arrays, Dropout, Problem};
use variant::{MOST_COLUMNS, Pass};

pub const FLASH: Implementation = Implementation {
    name: "flash attention",
    widens: false,
    supports,
    forward: |job| forward(job).map(Some),
    backward: Some(|job, saved, gradients| backward(job, saved, only(gradients))),
};

/// The groups that add up a bias's gradient, if it has fewer of its own and is shared by that many heads. Each further
/// group costs the memory of its rows of the bias.
const SUMMING_GROUPS: usize = 512;

fn supports(job: &Job) -> bool {
    let is_half = matches!(job.dtype, DType::BFloat16 | DType::Float16);
    let fits = |x: &Array| x.dtype() == job.dtype && size_from_end(x.shape(), 0) <= MOST_COLUMNS;
    if !is_half || job.gpu().traits.architecture < 80 || job.has_empty_input() || !job.inputs[..3].iter().all(fits) {
        return false;
    }
    let scores = job.attention().1;
    let (leading, &[queries, keys]) = scores.split_last_chunk().expect("the scores are matrices");
    let most_groups = leading.iter().fold(queries.max(keys).div_ceil(64), |groups, &size| groups.saturating_mul(size));
    queries.max(keys) < 1 << 29 && most_groups < 1 << 31 && terms::are_supported(job)
}

/// The job's problem, and the leading axes of its scores that are not the heads.
fn problem_of(job: &Job) -> Result<(Problem, Dims)> {
    let ((settings, scores), gpu) = (job.attention(), job.gpu());
    let (batch, heads) = (Dims::from_slice(&scores[..scores.len().saturating_sub(3)]), size_from_end(&scores, 2));
    let [query, key, value] = [0, 1, 2].map(|i| &job.inputs[i]);
    let key_heads = size_from_end(key.shape(), 2).max(size_from_end(value.shape(), 2));
    let tensor = |x, heads| as_tensor(gpu, x, &batch, heads);
    let bias_at = settings.operands().end;
    let bias = match job.inputs.get(bias_at) {
        // Each element of a learned bias has a gradient of its own, even where the bias repeats one.
        Some(bias) if job.wanted[bias_at] => Some(as_bias(bias, &batch, job.dtype)?),
        Some(bias) => Some(as_bias(&bias.unbroadcast()?, &batch, job.dtype)?),
        None => None,
    };
    let (Draw::AtLeast { threshold }, boost) = Draw::dropout(settings.dropout) else { unreachable!("it is a mask") };
    let problem = Problem {
        gpu,
        inputs: [tensor(query, heads)?, tensor(key, key_heads)?, tensor(value, key_heads)?],
        bias,
        terms: Terms::of(job, &batch)?,
        band: Band::new(&settings, [1, 0].map(|back| size_from_end(&scores, back))),
        scale: settings.scale as f32,
        dropout: job.random.map(|from| Dropout { from, threshold, boost: boost as f32 }),
        mends: gpu.mends,
    };
    Ok((problem, batch))
}

impl Problem {
    /// Runs a pass, with `wgmma` where the card has it and the kernel is sound.
    fn run(&self, pass: Pass, arrays: Arrays) -> Result<()> {
        let wgmma =
            self.gpu.traits.architecture == 90 && verify::is_sound(self.gpu, self.variant(pass, &arrays, true))?;
        [FLASH.name, if wgmma { "wgmma" } else { "mma.sync" }].into_iter().for_each(profile::implementation);
        self.launch(self.gpu.call(), self.variant(pass, &arrays, wgmma), arrays)
    }

    /// For this many numbers about each query.
    fn room_for_queries(&self, numbers: usize) -> Result<Array> {
        let [batches, heads, _, queries, _] = self.sizes();
        Array::on_gpu(self.gpu, kind::<f32>(), &[numbers, batches, heads, queries])
    }

    /// In a step of decoding, the queries that share a key head become the rows of one matrix, so that its keys are read
    /// once. Gives `result` in the same form.
    fn fold_heads_into_rows(&mut self, result: &Array) -> Result<Array> {
        let [_, heads, key_heads, queries, keys] = self.sizes();
        if queries > 1 || heads == key_heads || self.band.hides_any() || self.terms.documents {
            return Ok(result.clone());
        }
        let folded = |x: &Array| {
            let (mut shape, axis) = (Dims::from_slice(x.shape()), x.shape().len() - 3);
            if shape[axis] > 1 {
                (shape[axis], shape[axis + 1]) = (key_heads, heads / key_heads);
            }
            x.reshape(&shape)
        };
        (self.inputs[0], self.band) =
            (folded(&self.inputs[0])?, Band::new(&Attention::default(), [heads / key_heads, keys]));
        for term in self.terms.arrays.iter_mut().filter(|term| !term.shape().is_empty()) {
            *term = folded(term)?;
        }
        self.bias = self.bias.as_ref().map(folded).transpose()?;
        folded(result)
    }
}

/// Saves the result with its padding, and the `lse` of `problem.c`.
fn forward(job: &Job) -> Result<Outputs> {
    needs_driver!();
    let (mut problem, _) = problem_of(job)?;
    let (gpu, query, [batches, heads, _, queries, _]) = (problem.gpu, &job.inputs[0], problem.sizes());
    let mut shape = job.attention().1;
    let (last, width) = (shape.len() - 1, size_from_end(job.inputs[2].shape(), 0));
    shape[last] = width;
    // The heads lie side by side in each row, so merging them copies nothing. A lone leading axis may be a batch instead.
    let [head_stride, row_stride] = [2, 1].map(|back| query.layout().stride_from_end(back));
    let order = if shape.len() > 3 || (1..row_stride).contains(&head_stride) { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
    let result = Array::on_gpu_in(gpu, query.kind(), &[batches, heads, queries, width.next_multiple_of(8)], &order)?;
    let lse = problem.room_for_queries(3)?;
    let rows = problem.fold_heads_into_rows(&result)?;
    problem.run(Pass::Forward, Arrays { result: Some(&rows), lse: Some(&lse), ..Arrays::default() })?;
    let results = [columns(&result, width).dense_in(&order)?.reshape(&shape)?].into();
    Ok(Outputs { results, saved: vec![result, lse] })
}

/// Where a pass adds up the gradient of a bias.
struct Sums {
    pass: Pass,
    /// Summed down to the bias's shape, it is the gradient.
    array: Array,
    slots: Option<[usize; 2]>,
}

impl Sums {
    /// `None` for a bias that is the same for all keys, which changes no weight.
    fn new(problem: &Problem, batch: &[usize], bias: &[usize]) -> Result<Option<Sums>> {
        let [batches, heads, _, queries, keys] = problem.sizes();
        let zeros = |shape: &[&[usize]]| Array::zeros_on(problem.gpu.device, kind::<f32>(), &shape.concat());
        Ok(match [2, 1, 0].map(|back| size_from_end(bias, back)) {
            [_, _, 1] => None,
            [_, 1, _] => Some(Sums { pass: Pass::Keys, array: zeros(&[batch, &[heads, 1, keys]])?, slots: None }),
            [own_heads, ..] => {
                // Batches share a slot if they differ only along the first axes, up to one on which the bias varies.
                let mut own_batch = Dims::from_slice(batch);
                let is_shared = |&axis: &usize| size_from_end(bias, batch.len() + 2 - axis) == 1;
                (0..batch.len()).take_while(is_shared).for_each(|axis| own_batch[axis] = 1);
                let own_batches: usize = own_batch.iter().product();
                let spare = (SUMMING_GROUPS / (own_batches * own_heads * queries.div_ceil(64))).max(1);
                let head_copies = spare.min(heads / own_heads);
                let (copies, head_slots) = ((spare / head_copies).min(batches / own_batches), head_copies * own_heads);
                let array = zeros(&[&[copies], &own_batch, &[head_slots, queries, keys]])?;
                Some(Sums { pass: Pass::Queries, array, slots: Some([copies * own_batches, head_slots]) })
            }
        })
    }
}

fn backward(job: &Job, saved: &[Array], gradient: &Array) -> Result<Gradients> {
    needs_driver!();
    let (problem, batch) = problem_of(job)?;
    let (gradient, delta) =
        (as_tensor(problem.gpu, gradient, &batch, problem.sizes()[1])?, problem.room_for_queries(1)?);
    let bias_at = job.attention().0.operands().end;
    let learned = job.inputs.get(bias_at).filter(|_| job.wanted[bias_at]);
    let sums = learned.map(|bias| Sums::new(&problem, &batch, bias.shape())).transpose()?.flatten();
    let sums_of = |pass| sums.as_ref().filter(|sums| sums.pass == pass);
    let needs_keys = job.wanted[1] || job.wanted[2] || sums_of(Pass::Keys).is_some();
    let found = room_for_gradients(problem.gpu, &problem.inputs[..if needs_keys { 3 } else { 1 }])?;

    let arrays_of = |pass| Arrays {
        result: (pass == Pass::Queries).then_some(&saved[0]),
        of_result: Some(&gradient),
        gradients: [0, 1, 2].map(|i| found.get(i).filter(|_| (i == 0) == (pass == Pass::Queries))),
        lse: Some(&saved[1]),
        delta: Some(&delta),
        sums: sums_of(pass).map(|sums| &sums.array),
        slots: sums_of(pass).and_then(|sums| sums.slots),
    };
    problem.run(Pass::Queries, arrays_of(Pass::Queries))?;
    if needs_keys {
        problem.run(Pass::Keys, arrays_of(Pass::Keys))?;
    }
    job.each(&|i| {
        let input = &job.inputs[i];
        match &sums {
            Some(sums) if i == bias_at => sum_to(&sums.array, input.shape()),
            None if i == bias_at => Array::zeros_on(job.device, input.kind(), input.shape()),
            _ => {
                let own = columns(&found[i], size_from_end(input.shape(), 0));
                sum_to(&own.reshape(&[&batch, &own.shape()[1..]].concat())?, input.shape())
            }
        }
    })
}
