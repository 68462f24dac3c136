//! Attention for a step of decoding. Its few queries would leave most of a card idle, so the keys are split among the
//! groups, and a second launch joins their results. The cache is read in place, in its own dtype.

use super::call::{Key, Written};
use super::driver::{GROUP, Grid};
use super::terms::{self, Terms};
use super::text::code;
use crate::backend::Array;
use crate::backend::layers::{Band, Implementation, Job};
use crate::dtype::{DType, kind};
use crate::error::Result;
use smallvec::smallvec;

pub const SPLIT_KEYS: Implementation = Implementation {
    name: "split keys",
    widens: false,
    supports,
    forward: |job| Ok(Some(forward(job)?.into())),
    backward: None,
};

/// With more queries, or more of them for one key head, the tensor cores of flash attention are worth their tiles.
const MOST_QUERIES: usize = 8;
const MOST_SHARED_QUERIES: usize = 32;
/// The elements of a group's results, which each of its warps keeps in shared memory.
const MOST_SUMS: usize = 1024;
/// From this many keys on, a split is twice as long.
const MANY_KEYS: usize = 4096;
/// The columns that a thread loads at once.
const RUN: usize = 8;

/// As `[batches, heads, rows, columns]`.
fn sizes(x: &Array) -> [usize; 4] {
    [3, 2, 1, 0].map(|back| x.shape().iter().rev().nth(back).copied().unwrap_or(1))
}

fn strides(x: &Array) -> [usize; 4] {
    [3, 2, 1, 0].map(|back| x.layout().stride_from_end(back))
}

fn supports(job: &Job) -> bool {
    let [query, key, value] = [0, 1, 2].map(|i| &job.inputs[i]);
    let fits = |x: &Array| x.dtype().compute() == DType::Float32 && x.dtype().size() > 1 && x.shape().len() <= 4;
    let ([_, heads, queries, depth], [_, key_heads, keys, _]) = (sizes(query), sizes(key));
    job.gpu().traits.architecture > 0
        && !job.is_tracked()
        && job.random.is_none()
        && !job.has_empty_input()
        && job.inputs[..3].iter().chain(job.inputs.get(job.attention().0.operands().end)).all(fits)
        && terms::are_supported(job)
        && key.dtype() == value.dtype()
        && depth.max(sizes(value)[3]) <= MOST_SUMS
        && (queries == 1 || queries < keys.min(MOST_QUERIES + 1) && queries * heads <= MOST_SHARED_QUERIES * key_heads)
}

/// The constants of `split_keys.c`. For heads of 64, they were measured best on an H100.
#[derive(Clone, Copy)]
struct Team {
    rows: usize,
    lanes: usize,
    runs: usize,
    loads: usize,
}

impl Team {
    fn new(rows: usize, columns: usize, keys: usize, cache: DType) -> Team {
        let lanes = columns.div_ceil(RUN).next_power_of_two().min(32);
        let runs = columns.div_ceil(RUN * lanes);
        let loads = if keys >= MANY_KEYS && cache.is_narrow() { 8 } else { 4 };
        let tiles = rows.div_ceil((MOST_SUMS / columns).min(8));
        Team { rows: rows.div_ceil(tiles), lanes, runs, loads: (loads / runs).max(1) }
    }
}

/// Whether each row is dense, and made of whole runs that start at multiples of 16 bytes.
fn has_whole_runs(x: &Array) -> bool {
    let [batch, head, row, column] = strides(x);
    column == 1 && (batch | head | row | x.layout().offset() | sizes(x)[3]).is_multiple_of(RUN)
}

fn forward(job: &Job) -> Result<Array> {
    needs_driver!();
    let ((settings, mut shape), gpu) = (job.attention(), job.gpu());
    let (bias, terms) =
        (job.inputs.get(settings.operands().end), Terms::of(job, &shape[..shape.len().saturating_sub(3)])?);
    let inputs @ [query, key, value] = [0, 1, 2].map(|i| &job.inputs[i]);
    let ([_, _, queries, depth], [_, value_heads, keys, width]) = (sizes(query), sizes(value));
    *shape.last_mut().expect("the scores are matrices") = width;
    // As in flash attention, the heads lie side by side in each row, so merging them copies nothing.
    let interleaves = queries > 1 && shape.len() == 4;
    let result = match interleaves {
        true => Array::on_gpu_in(gpu, query.kind(), &shape, &[0, 2, 1, 3])?,
        false => Array::on_gpu(gpu, query.kind(), &shape)?,
    };
    let ([batches, heads, ..], key_heads) = (sizes(&result), sizes(key)[1].max(value_heads));
    let (band, splice) = (Band::new(&settings, [queries, keys]), terms.splice());
    let (seen, sharing, all_rows) = (band.keys(&(0..queries)), heads / key_heads, batches * heads * queries);

    let Team { rows, lanes, runs, loads } = Team::new(sharing * queries, depth.max(width), seen.len(), key.dtype());
    let splits = seen.len().div_ceil(loads * GROUP / lanes);
    let partial =
        (splits > 1).then(|| Array::on_gpu(gpu, kind::<f32>(), &[splits, all_rows, width + 2])).transpose()?;
    let (whole, of_bias) = (usize::from(inputs.into_iter().all(has_whole_runs)), bias.map(Array::dtype));
    let text = |spliced: &str, kernel: Written| {
        concat!("#define BF16 0\n", include_str!("ptx/warp.c")).to_owned() + spliced + &kernel.text(gpu.traits.has_f64)
    };
    let attend = Written {
        dtypes: [job.dtype, key.dtype()],
        variant: code(of_bias.unwrap_or(DType::Float32)),
        ..Written::new("attend_to_split", job.dtype)
    };
    let write = || {
        format!(
            "#define DEPTH {depth}\n#define WIDTH {width}\n#define ROWS {rows}\n#define LANES {lanes}\n#define RUNS {runs}\n\
            #define LOADS {loads}\n#define WHOLE {whole}\n#define BIASED {}\n{}",
            u8::from(bias.is_some()),
            text(&splice.text(), attend)
        )
    };
    let dtypes = [job.dtype as usize, key.dtype() as usize, of_bias.map_or(usize::MAX, |dtype| dtype as usize)];
    let words = dtypes
        .into_iter()
        .chain([depth, width, rows, loads, whole])
        .map(|word| word as u64)
        .chain(splice.words())
        .collect();

    let mut call = gpu.call();
    call.out(partial.is_none().then_some(&result)).out(partial.as_ref());
    for x in [Some(query), Some(key), Some(value), bias] {
        call.input(x).sizes(x.map_or([0; 4], strides));
    }
    let [first, last] = [band.first, band.last].map(|offset| (offset + queries as i64) as usize);
    call.sizes([batches, key_heads, sharing, queries, seen.start, seen.end, first, last, splits, interleaves.into()]);
    call.half_words([(settings.scale as f32).to_bits()]);
    if settings.documents || settings.formula.is_some() {
        call.structure(|call| terms.pass(call));
    }
    let groups = splits * batches * key_heads * (sharing * queries).div_ceil(rows);
    call.launch(Key::Other(attend.name, words), attend.name, &write, Grid { groups, threads: GROUP, shared: 0 }, None)?;

    if let Some(partial) = &partial {
        let join = Written::new("join_splits", job.dtype);
        let mut call = gpu.call();
        call.out(&result).pointer(Some(partial)).sizes([all_rows, width, splits]);
        call.launch(
            Key::Other(join.name, smallvec![job.dtype as u64]),
            join,
            &|| text("", join),
            result.numel(),
            None,
        )?;
    }
    drop(call);
    Ok(result)
}
