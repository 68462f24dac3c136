//! Batch, group and instance norm, with channels first or last.
//!
//! The kernels sum the columns of the input. `spread` neighbouring columns make a channel, and `span` of them share a
//! statistic. Columns count through all samples for a group norm, and through one for a batch norm, whose rows then
//! run through the samples.

use super::Gpu;
use super::call::{Call, Key, Written};
use super::driver::GROUP;
use crate::backend::Array;
use crate::backend::layers::{Gradients, Implementation, Job, Outputs, only};
use crate::dtype::{DType, Kind, Scalar};
use crate::error::Result;
use crate::ir::{Layer, Norm};
use crate::layout::{Dims, Layout};

pub const FUSED: Implementation = Implementation {
    name: "fused norm",
    widens: false,
    // The composed form gives the gradients of given statistics.
    supports: |job| !job.has_empty_input() && !job.wanted[settings(job).inputs()..].contains(&true),
    forward: |job| forward(job).map(Some),
    backward: Some(backward),
};

/// The groups that share the work, with columns first and last. Each is a multiple of what an H100 holds at once of
/// those kernels. They are the same on every card, and so is the order of the sums.
const GROUPS: [usize; 2] = [132 * 8, 132 * 4];
/// The rows that a thread reads at once, which `norm.c` knows too, and the least that are worth a part of their own.
const LOADS: usize = 4;
const ROWS: usize = 4 * LOADS;
/// The most runs of a row that a group takes. More would leave more partial sums.
const ACROSS: usize = 32;
/// With this many samples, a small plane that wide loads don't fit is read as that many columns.
const MANY_SAMPLES: usize = 32;
const SMALL_PLANE: usize = 1024;

/// The numbers in the `Statistic` of `norm.c`, and in its `Sums` of each pass.
const STATISTIC: usize = 4;
const FORWARD_SUMS: usize = 5;
const BACKWARD_SUMS: usize = 2;

fn settings(job: &Job) -> Norm {
    job.layer.norm().expect("it is a norm")
}

/// How the kernels see a job. `norm.c` says what the fields of `TILING` mean.
struct Plan {
    gpu: &'static Gpu,
    dtype: DType,
    /// The order of the axes in memory, of the input and of all that has its shape.
    order: Dims,
    /// Whether neighbours in memory belong to neighbouring columns.
    last: bool,
    given: bool,
    width: usize,
    channels: usize,
    spread: usize,
    span: usize,
    /// The columns of all sets, in elements.
    columns: usize,
    /// `TILING`.
    tiling: [usize; 8],
    parts: usize,
    groups: usize,
}

impl Plan {
    fn new(job: &Job) -> Plan {
        let (x, rank) = (&job.inputs[0], job.inputs[0].shape().len());
        let (samples, channels) = (x.shape()[0], x.shape()[1]);
        let (positions, widest) = (x.numel() / samples / channels, 16 / x.kind().size);
        let is_last = positions > 1 && x.layout().stride_from_end(rank - 2) == 1;
        let order = if is_last { Layout::channels_last_order(rank) } else { (0..rank).collect() };
        // The channels of a group, unless it is a batch norm.
        let grouped = match job.layer {
            Layer::GroupNorm { groups, .. } => Some(groups.map_or(1, |groups| channels / groups)),
            Layer::RunningNorm { instance: true, .. } => Some(1),
            _ => None,
        };
        let is_ragged = !positions.is_multiple_of(widest) && positions <= SMALL_PLANE && samples >= MANY_SAMPLES;
        // In elements. A plane of `None` has its columns last.
        let (sets, rows, columns, plane, spread) = match grouped {
            Some(_) if is_last => (samples, positions, channels, None, 1),
            Some(_) => (1, positions, samples * channels, Some(positions), 1),
            None if is_last => (1, samples * positions, channels, None, 1),
            None if positions == 1 || is_ragged => (1, samples, channels * positions, None, positions),
            None => (1, samples * positions, channels, Some(positions), 1),
        };
        let width = widest.min(1 << plane.unwrap_or(columns).trailing_zeros());
        let (rows, runs) = if plane.is_some() { (rows / width, columns) } else { (rows, columns / width) };
        let (across, members) = match plane {
            None => {
                let across = runs.div_ceil(runs.div_ceil(ACROSS));
                (across, GROUP / across)
            }
            Some(_) => {
                let members = rows.div_ceil(ROWS).max(rows.min(32)).next_power_of_two().min(GROUP);
                (GROUP / members, members)
            }
        };
        let tiles = runs.div_ceil(across);
        let parts = (GROUPS[usize::from(plane.is_none())] / (sets * tiles)).clamp(1, rows.div_ceil(ROWS * members));
        Plan {
            gpu: job.gpu(),
            dtype: job.dtype,
            order,
            last: plane.is_none(),
            given: matches!(job.layer, Layer::BatchNorm { given: true, .. }),
            width,
            channels,
            spread,
            span: spread * grouped.unwrap_or(1),
            columns: sets * columns,
            tiling: [sets, rows, runs, plane.map_or(1, |plane| plane / width), parts, tiles, across, members],
            parts,
            groups: sets * parts * tiles,
        }
    }

    fn statistics(&self) -> usize {
        self.columns / self.span
    }

    /// The array as wide loads can read it, which may be a copy.
    fn readable(&self, x: &Array) -> Result<Array> {
        if x.layout().is_dense_in(&self.order) && x.layout().offset().is_multiple_of(self.width) {
            return Ok(x.clone());
        }
        let copy = self.like(x)?;
        self.gpu.copy(x, &copy).map(|()| copy)
    }

    fn like(&self, x: &Array) -> Result<Array> {
        Array::on_gpu_in(self.gpu, x.kind(), x.shape(), &self.order)
    }

    /// Room for numbers of the compute dtype.
    fn scratch(&self, shape: &[usize]) -> Result<Array> {
        Array::on_gpu(self.gpu, Kind::of(self.dtype.compute()), shape)
    }

    /// The bits of a number of the compute dtype.
    fn word(&self, number: f64) -> u64 {
        (Kind::of(self.dtype.compute()).encode)(Scalar::Float(number)).0.words()[0]
    }

    /// `STATISTICS` and `TILING`.
    fn add_tiling<'a>(&self, call: &mut Call<'a>, job: &'a Job, statistics: Option<&'a Array>) {
        let given = job.inputs.last_chunk::<2>().filter(|_| self.given);
        call.pointer(statistics);
        [0, 1].into_iter().for_each(|k| add_vector(call, given.map(|given| &given[k])));
        call.words([self.word(settings(job).eps)]).sizes([self.span]).sizes(self.tiling);
    }

    /// `RUNNING`. With no `updated` statistics, the kernel leaves them alone.
    fn add_running<'a>(&self, call: &mut Call<'a>, job: &'a Job, updated: &'a [Array]) {
        let old = &job.inputs[job.inputs.len() - updated.len()..];
        call.out(updated.first()).out(updated.get(1)).out(updated.get(2));
        [0, 1].into_iter().for_each(|k| add_vector(call, old.get(k)));
        let momentum = if let Layer::RunningNorm { momentum, .. } = job.layer { momentum } else { None };
        let size = (job.inputs[0].numel() / self.statistics()) as f64;
        call.input(old.get(2)).words([momentum.unwrap_or(0.0), size / (size - 1.0)].map(|number| self.word(number)));
        call.sizes([momentum.is_some().into()]);
    }

    /// Runs a kernel of `norm.c`. Only those that are `tiled` depend on the input's layout.
    fn run(&self, call: &mut Call, name: &'static str, backward: bool, tiled: bool, groups: usize) -> Result<()> {
        let layout = if tiled { [self.last.into(), self.given.into(), self.width] } else { [0, 0, 1] };
        let facts @ [_, _, last, given, width] =
            [self.dtype as usize, backward.into(), layout[0], layout[1], layout[2]];
        let write = || {
            let text = Written::new(name, self.dtype).text(self.gpu.traits.has_f64);
            let backward = u8::from(backward);
            format!(
                "#define BACKWARD {backward}\n#define LAST {last}\n#define GIVEN {given}\n#define WIDTH {width}\n{text}"
            )
        };
        let key = Key::Other(name, facts.into_iter().map(|fact| fact as u64).collect());
        call.launch(
            key,
            format_args!("{name}{}", if backward { "_backward" } else { "" }),
            &write,
            groups * GROUP,
            None,
        )
    }

    /// The sums of each part of each column: of the input, or of its result's gradient if there is one.
    fn partial_sums(&self, job: &Job, gradient: Option<&Array>, statistics: Option<&Array>) -> Result<Array> {
        let numbers = if gradient.is_some() { BACKWARD_SUMS } else { FORWARD_SUMS };
        let (partial, mut call) = (self.scratch(&[self.parts, self.columns, numbers])?, self.gpu.call());
        self.add_tiling(call.out(&partial).input(&job.inputs[0]).input(gradient), job, statistics);
        self.run(&mut call, "norm_sums", gradient.is_some(), true, self.groups)?;
        drop(call);
        Ok(partial)
    }

    /// The result, or from its gradient and the `means` of that gradient's sums, the input's gradient.
    fn apply(&self, job: &Job, [gradient, means, statistics]: [Option<&Array>; 3]) -> Result<Array> {
        let (out, mut call) = (self.like(&job.inputs[0])?, self.gpu.call());
        let x = Some(&job.inputs[0]).filter(|_| !(self.given && gradient.is_some()));
        call.out(&out).input(x).input(gradient).pointer(means);
        settings(job).affine(&job.inputs).into_iter().for_each(|vector| add_vector(&mut call, vector));
        self.add_tiling(call.sizes([self.channels, self.spread]), job, statistics);
        self.run(&mut call, "norm_apply", gradient.is_some(), true, self.groups)?;
        drop(call);
        Ok(out)
    }
}

/// `VECTOR` or `WIDE_VECTOR`.
fn add_vector<'a>(call: &mut Call<'a>, vector: Option<&'a Array>) {
    call.input(vector).sizes([vector.map_or(0, |vector| vector.layout().stride_from_end(0)), vector.is_some().into()]);
}

/// The threads that share one of `count` totals of this many terms, and the groups that all those take.
fn teams(count: usize, terms: usize) -> (usize, usize) {
    let members = terms.div_ceil(2).next_power_of_two().min(GROUP);
    (members, count.div_ceil(GROUP / members))
}

fn forward(job: &mut Job) -> Result<Outputs> {
    needs_driver!();
    let plan = Plan::new(job);
    job.inputs[0] = plan.readable(&job.inputs[0])?;
    let own = settings(job).inputs();
    for statistic in job.inputs.iter_mut().skip(own).take(2) {
        *statistic = statistic.cast(plan.dtype.compute())?;
    }
    if plan.given {
        return Ok(plan.apply(job, [None; 3])?.into());
    }
    let (partial, count) = (plan.partial_sums(job, None, None)?, plan.statistics());
    let (statistics, moments) = (plan.scratch(&[count, STATISTIC])?, plan.scratch(&[2 * count])?);
    let running = &job.inputs[own..];
    let updated = running.iter().map(|old| Array::on_gpu(plan.gpu, old.kind(), old.shape()));
    let updated = updated.collect::<Result<Vec<_>>>()?;
    let (fused, apart) = if count == plan.channels { (&updated[..], &[][..]) } else { (&[][..], &updated[..]) };

    let ((members, groups), mut call) = (teams(count, plan.span * plan.parts), plan.gpu.call());
    plan.add_running(call.out(&statistics).out(&moments).pointer(Some(&partial)), job, fused);
    call.words([plan.word(settings(job).eps)]).sizes([count, plan.span, plan.parts, members]);
    plan.run(&mut call, "norm_statistics", false, false, groups)?;
    drop(call);
    if !apart.is_empty() {
        let mut call = plan.gpu.call();
        plan.add_running(call.pointer(Some(&moments)), job, apart);
        call.sizes([plan.channels, count / plan.channels]);
        plan.run(&mut call, "norm_running", false, false, plan.channels.div_ceil(GROUP))?;
    }

    let mut outputs = Outputs::from(plan.apply(job, [None, None, Some(&statistics)])?);
    if let Layer::BatchNorm { .. } = job.layer {
        outputs.results.extend([0, count].map(|start| moments.view(moments.layout().slice(0, start, count, 1))));
    }
    outputs.results.extend(updated);
    Ok(Outputs { saved: vec![statistics], ..outputs })
}

fn backward(job: &Job, saved: &[Array], gradients: &[Option<Array>]) -> Result<Gradients> {
    needs_driver!();
    let (plan, norm, statistics) = (Plan::new(job), settings(job), saved.first());
    let (gradient, count) = (plan.readable(only(gradients))?, plan.statistics());
    let means = (job.wanted[0] && !plan.given).then(|| plan.scratch(&[count, BACKWARD_SUMS])).transpose()?;
    let vector = || job.wanted[1..].contains(&true).then(|| Array::on_gpu(plan.gpu, gradient.kind(), &[plan.channels]));
    let (of_weight, of_bias) = (vector().transpose()?, vector().transpose()?);

    if means.is_some() || of_weight.is_some() {
        let partial = plan.partial_sums(job, Some(&gradient), statistics)?;
        let (size, samples) = (gradient.numel() / count, plan.columns / plan.channels / plan.spread);
        let (early_members, early) = teams(if means.is_some() { count } else { 0 }, plan.span * plan.parts);
        let (late_members, late) =
            teams(of_weight.as_ref().map_or(0, Array::numel), samples * plan.spread * plan.parts);
        let mut call = plan.gpu.call();
        call.out(means.as_ref()).out(of_weight.as_ref()).out(of_bias.as_ref()).pointer(Some(&partial));
        add_vector(&mut call, norm.affine(&job.inputs)[0]);
        call.sizes([count, plan.span, size, plan.channels, plan.spread, samples, plan.parts]);
        call.sizes([early, late, early_members, late_members]);
        plan.run(&mut call, "norm_totals", true, false, early + late)?;
    }
    let of_x = job.wanted[0].then(|| plan.apply(job, [Some(&gradient), means.as_ref(), statistics])).transpose()?;
    let of_affine = [(norm.weight, of_weight), (norm.bias, of_bias)].into_iter().filter(|(has, _)| *has);
    Ok([of_x].into_iter().chain(of_affine.map(|(_, gradient)| gradient)).collect())
}
