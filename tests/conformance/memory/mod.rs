//! Every op and its backward pass when memory is refused, and how much they take when it is not.
//!
//! An allocation that can't fail aborts the process, so such a fault ends these tests with no report.
//! `CONFORMANCE_OPS` then narrows it down.

mod allocator;
mod models;

use crate::fixture::Case;
use crate::gradients::{differentiable, is_tracked, tracked};
use crate::harness::{BLAMED, CASES, Outcome, TURN, caught, failures, report};
use crate::row::Row;
use crate::values::typed;
use crate::{device, table, values::Values};
use allocator::{Usage, watch};
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use tensor_core::{cpu, prelude::*};

/// The elements of a usual input, and the bytes of a large request.
const USUAL: usize = 6 << 10;
const LARGE: usize = 6 << 10;
/// The most that an op may hold beside its results, as a multiple of its inputs and results; and a fixed allowance.
const MOST_TIMES: usize = 4;
const ALLOWANCE: usize = 64 << 10;

/// These are composed of ops on f32 or on i64 positions, so a narrower element counts as an f32 here.
const WIDENED: &str = "cdist logcumsumexp median nanmean quantile unique_counts fft.irfftn nn.cosine_similarity nn.conv3d \
    nn.conv_transpose1d nn.adaptive_max_pool1d nn.adaptive_max_pool2d nn.adaptive_max_pool3d nn.grid_sample";
/// rustfft allocates its tables and faer a thread's packing buffer itself, and neither can be refused.
const BORROWED: &str = "fft.fft fft.ifft fft.rfft fft.irfft fft.fftn fft.ifftn fft.rfftn fft.irfftn \
    linalg.lstsq linalg.pinv linalg.pinv_with linalg.qr linalg.svd";

fn is_among(row: &Row, ops: &str) -> bool {
    ops.split_whitespace().any(|op| op == row.op())
}

/// Runs a test with every block coming from the allocator, on the thread that asks for it.
fn plainly(test: impl FnOnce()) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if device::chosen() == Device::Cpu {
        cpu::set_cache_limit(0);
        cpu::set_num_threads(1);
        test();
        cpu::set_num_threads(0);
        cpu::set_cache_limit(256 << 20);
    }
}

/// On a thread of its own, which has no working memory left over from earlier ops.
fn afresh<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// Refuses the first large request of `attempt`, then the second, and so on until it has asked for no more.
/// `unchanged` then checks the state that `prepare` made.
fn refuse_each<S>(
    large: usize,
    prepare: &(dyn Fn() -> S + Sync),
    attempt: &(dyn Fn(&mut S) + Sync),
    unchanged: &(dyn Fn(&S) -> bool + Sync),
) -> Result<usize, String> {
    for granted in 0.. {
        let refused = afresh(|| {
            let mut state = prepare();
            let (outcome, usage) = watch(Some((large, granted)), || caught(|| attempt(&mut state)));
            let Err(message) = outcome else { return Ok(false) };
            let (blamed, before) = (BLAMED.take(), message.split("can't allocate").next().unwrap_or_default());
            let is_named = before.split(": ").any(|part| !(part.is_empty() || part.starts_with("shape ")));
            match () {
                _ if usage.refusals == 0 || before == message => Err(format!("it fails otherwise: {message}")),
                _ if !is_named => Err(format!("request {granted} names no op: {message}")),
                _ if !blamed.starts_with("tests") => Err(format!("request {granted} blames {blamed}: {message}")),
                _ if !unchanged(&state) => Err(format!("request {granted} leaves a change: {message}")),
                _ => Ok(true),
            }
        })?;
        if !refused {
            return Ok(granted);
        }
    }
    unreachable!()
}

/// The elements over and over, with `axis` as many `times` as long.
fn longer(values: &Values, axis: usize, times: usize) -> AnyTensor {
    let mut counts = vec![1; values.shape.len()];
    counts.iter_mut().skip(axis).take(1).for_each(|count| *count = times);
    typed!(values.dtype, T: Element => values.tensor().cast::<T>().repeat(counts).contiguous().into())
}

fn bytes(tensors: &[AnyTensor]) -> usize {
    tensors.iter().map(|x| x.shape().iter().product::<usize>() * x.dtype().size()).sum()
}

/// Makes the inputs of a case with about a given number of elements.
type Grown<'a> = &'a (dyn Fn(usize) -> Vec<AnyTensor> + Sync);

/// Checks the first two cases of each row that can be grown, in f32 and in a dtype of one byte or else two.
fn check_grown(check: impl Fn(&Row, &Case, Grown) -> Outcome + Sync) {
    let checked = Mutex::new(BTreeSet::new());
    let check = |row: &Row, case: &Case| {
        let narrow =
            [DType::UInt8, DType::Bool, DType::BFloat16].into_iter().find(|&dtype| (row.function)(dtype).is_some());
        let suits = |other: &&Case| {
            let sized = other.inputs.first().is_some_and(|first| first.elements.len() > 1);
            other.dtype == case.dtype && sized && !other.refused && other.inputs.iter().all(|x| !x.elements.is_empty())
        };
        let is_chosen = CASES[row.name].iter().filter(suits).take(2).any(|chosen| std::ptr::eq(chosen, case));
        if !(is_chosen && (case.dtype == DType::Float32 || Some(case.dtype) == narrow)) {
            return Ok(());
        }
        // The settings may tie a size down: try all inputs and then the first alone, along each axis.
        for (axis, count) in (0..case.inputs[0].shape.len()).flat_map(|axis| [(axis, case.inputs.len()), (axis, 1)]) {
            let grown = |elements: usize| {
                let times = |i: usize| if i < count { elements.div_ceil(case.inputs[0].elements.len()) } else { 1 };
                case.inputs.iter().enumerate().map(|(i, values)| longer(values, axis, times(i))).collect::<Vec<_>>()
            };
            // Results may be neither a crowd of tensors nor a square of the inputs.
            let results = |times: usize| caught(|| row.run(case, &grown(times * case.inputs[0].elements.len())));
            if let (Ok(few), Ok(more)) = (results(2), results(8))
                && more.len() == few.len()
                && bytes(&more) <= 5 * bytes(&few)
            {
                checked.lock().unwrap().insert(row.op());
                return check(row, case, &grown);
            }
        }
        Ok(())
    };
    plainly(|| {
        report(&failures(&check));
        let (checked, has_input) = (checked.lock().unwrap(), |row: &&Row| !CASES[row.name][0].inputs.is_empty());
        let left: BTreeSet<_> =
            table::rows().filter(has_input).map(Row::op).filter(|op| !checked.contains(op)).collect();
        let is_all = ["CONFORMANCE_OPS", "CONFORMANCE_DTYPES"].iter().all(|name| std::env::var_os(name).is_none());
        assert!(!is_all || left.len() * 10 < checked.len(), "too many ops have no case that can be grown: {left:?}");
        println!("{} ops were checked, and these were not: {left:?}", checked.len());
    });
}

/// Sends a gradient that takes no memory back from the first result that has one.
fn backward(results: &[AnyTensor]) {
    if let Some(y) = results.iter().find(|y| is_tracked(y)) {
        typed!(y.dtype(), T: Differentiable => y.cast::<T>().backward_with(&Tensor::ones(()).expand(y.shape())));
    }
}

fn gradients(leaves: &[AnyTensor]) -> Vec<Option<AnyTensor>> {
    let of = |x: &AnyTensor| typed!(x.dtype(), T: Differentiable => x.cast::<T>().grad().map(AnyTensor::from));
    differentiable(leaves).iter().map(of).collect()
}

#[test]
fn a_refused_request_is_a_panic_at_the_callers_line() {
    check_grown(|row, case, grown| {
        if is_among(row, BORROWED) {
            return Ok(());
        }
        let inputs = grown(USUAL);
        let attempt = |leaves: &mut Vec<AnyTensor>| {
            let results = row.run(case, leaves);
            if !case.gradients.is_empty() {
                backward(&results);
            }
        };
        refuse_each(LARGE, &|| tracked(&inputs), &attempt, &|leaves| gradients(leaves).iter().all(Option::is_none))
            .map(drop)
    });
}

/// `measure` gives the usage at a multiple of the usual size, and the bytes of what went in and came out.
fn check_peaks(measure: &(dyn Fn(usize) -> (Usage, usize) + Sync)) -> Outcome {
    for times in [1, 10] {
        let is_over = |&(Usage { peak, .. }, size): &(Usage, usize)| peak > MOST_TIMES * size + ALLOWANCE;
        // A thread's first matrix product also takes the blocks that it keeps for all later ones.
        if let Some((Usage { peak, .. }, size)) =
            Some(measure(times)).filter(is_over).map(|_| measure(times)).filter(is_over)
        {
            return Err(format!("at {times} times the size it takes {peak} bytes, for inputs and results of {size}"));
        }
    }
    Ok(())
}

#[test]
fn memory_is_in_step_with_inputs_and_results() {
    check_grown(|row, case, grown| {
        let least = if is_among(row, WIDENED) || row.name.starts_with("linalg.") { 4 } else { 1 };
        let bytes = |tensors: &[AnyTensor]| bytes(tensors) * (least / case.dtype.size()).max(1);
        check_peaks(&|times| {
            let inputs = grown(times * USUAL);
            let (results, usage) = watch(None, || row.run(case, &inputs));
            (usage, bytes(&inputs) + bytes(&results))
        })?;
        check_peaks(&|times| {
            let leaves = tracked(&grown(times * USUAL));
            let results = row.run(case, &leaves);
            let ((), usage) = watch(None, || backward(if case.gradients.is_empty() { &[] } else { &results }));
            (usage, 2 * (bytes(&leaves) + bytes(&results)))
        })
        .map_err(|error| format!("backward: {error}"))
    });
}
