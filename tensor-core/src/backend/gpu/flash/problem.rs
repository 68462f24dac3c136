//! Attention as the kernels take it, and their launch.

use super::variant::{BiasKind, Pass, Variant};
use crate::backend::gpu::Gpu;
use crate::backend::gpu::call::Call;
use crate::backend::gpu::terms::Terms;
use crate::backend::layers::Band;
use crate::backend::{Array, Philox};
use crate::error::Result;

/// The heads of a band take this much of the L2 cache. See `find_place` in `problem.c`.
const BAND_BYTES: usize = 32 << 20;

/// The inputs and the settings. No size is zero, and the counts of rows and of groups fit an `i32`.
#[derive(Clone)]
pub struct Problem {
    pub gpu: &'static Gpu,
    /// The queries, keys and values. Like each tensor of [`Arrays`], they are `[batches, heads, rows, columns]`, and
    /// [aligned](is_aligned).
    pub inputs: [Array; 3],
    /// It broadcasts to `[outer batches, inner batches, heads, queries, keys]`, and has all the inner batches. Its keys
    /// are adjacent, and it has the queries' dtype or f32.
    pub bias: Option<Array>,
    pub terms: Terms,
    pub band: Band,
    pub scale: f32,
    pub dropout: Option<Dropout>,
    /// Whether rows with a NaN are computed again, without their hidden pairs.
    pub mends: bool,
}

#[derive(Clone, Copy)]
pub struct Dropout {
    pub from: Philox,
    pub threshold: u32,
    pub boost: f32,
}

/// What a pass reads and writes beside the inputs. `problem.c` has their shapes.
#[derive(Clone, Copy, Default)]
pub struct Arrays<'a> {
    pub result: Option<&'a Array>,
    pub of_result: Option<&'a Array>,
    /// Those of the inputs that this pass computes.
    pub gradients: [Option<&'a Array>; 3],
    pub lse: Option<&'a Array>,
    pub delta: Option<&'a Array>,
    pub sums: Option<&'a Array>,
    /// The batches and the heads that have groups of their own, if some share their `sums`.
    pub slots: Option<[usize; 2]>,
}

/// Whether each row is a run of whole chunks of 16 bytes.
pub fn is_aligned(x: &Array) -> bool {
    let (layout, rank) = (x.layout(), x.shape().len());
    let steps = (1..rank).map(|back| layout.stride_from_end(back));
    layout.stride_from_end(0) == 1 && steps.chain([layout.offset(), x.shape()[rank - 1]]).all(|n| n.is_multiple_of(8))
}

fn pointer<'a>(call: &mut Call<'a>, x: Option<&'a Array>, is_written: bool) {
    if is_written { call.out(x) } else { call.pointer(x) }.at_start(x);
}

/// All but the last of an array's `N + 1` strides.
fn strides<const N: usize>(x: Option<&Array>) -> [u64; N] {
    std::array::from_fn(|axis| x.map_or(0, |x| x.layout().stride_from_end(N - axis) as u64))
}

impl Problem {
    /// The batches, the heads, the key heads, the queries and the keys.
    pub fn sizes(&self) -> [usize; 5] {
        let [query, key] = [0, 1].map(|i| self.inputs[i].shape());
        [query[0], query[1], key[1], query[2], key[2]]
    }

    /// Whether the kernels may find the largest score before they scale it.
    fn is_plain(&self) -> bool {
        self.bias.is_none() && self.terms.formula.is_none() && (1e-30..1e30).contains(&self.scale)
    }

    pub fn variant(&self, pass: Pass, arrays: &Arrays, wgmma: bool) -> Variant {
        let dtype = self.inputs[0].dtype();
        let kind_of = |bias: &Array| BiasKind {
            is_half: bias.dtype() == dtype,
            by_query: bias.shape()[3] > 1,
            by_key: bias.shape()[4] > 1,
        };
        let general = Variant {
            pass,
            dtype,
            depth: self.inputs[0].shape()[3],
            width: self.inputs[2].shape()[3],
            plain: self.is_plain(),
            bias: self.bias.as_ref().map(kind_of),
            window: self.band.hides_earlier(),
            splice: self.terms.splice(),
            sums: arrays.sums.is_some(),
            dropout: self.dropout.is_some(),
            one_tile: false,
            wgmma,
        };
        let [.., keys] = self.sizes();
        Variant { one_tile: pass == Pass::Queries && keys <= general.least_step(), ..general }
    }

    /// Queues the kernel of one of this problem's own [variants](Self::variant), with a `call` that has no arguments yet.
    pub fn launch<'a>(&'a self, mut call: Call<'a>, variant: Variant, arrays: Arrays<'a>) -> Result<()> {
        let ([batches, heads, key_heads, queries, keys], pass) = (self.sizes(), variant.pass);
        let (owners, owned) = if pass == Pass::Keys { (key_heads, keys) } else { (heads, queries) };
        let [batch_slots, head_slots] = arrays.slots.unwrap_or([batches, owners]);
        let head_bytes = 2 * (variant.depth + variant.width) * queries.max(keys);
        let band = (BAND_BYTES / head_bytes).clamp(1, batch_slots * head_slots);

        let tensors = (self.inputs.iter().map(|input| (Some(input), false)))
            .chain([(arrays.result, pass == Pass::Forward)])
            .chain(arrays.gradients.map(|gradient| (gradient, true)))
            .chain([(arrays.of_result, false)]);
        call.structure(|call| {
            for (x, is_written) in tensors {
                assert!(x.is_none_or(is_aligned));
                pointer(call, x, is_written);
                call.words(strides::<3>(x));
            }
            let bias = self.bias.as_ref();
            pointer(call, bias, false);
            call.words(strides::<4>(bias)).words([bias.map_or(1, |bias| bias.shape()[1] as u64)]);
            match self.dropout {
                Some(Dropout { from, threshold, boost }) => {
                    call.words([from.key, from.stream, from.position]).half_words([threshold, boost.to_bits()])
                }
                None => call.words([0; 4]),
            };
            pointer(call, arrays.lse, pass == Pass::Forward);
            pointer(call, arrays.delta, pass == Pass::Queries);
            pointer(call, arrays.sums, true);
            call.words([(batches * heads * queries) as u64]);
            let counts = [batches, heads, key_heads, queries, keys, batch_slots, head_slots];
            call.half_words(counts.map(|count| count as u32)).half_words([self.band.last as u32, band as u32]);
            call.half_words([self.scale.to_bits(), self.mends.into(), self.band.first as u32]);
            self.terms.pass(call);
        });
        let grid = variant.grid(batch_slots * head_slots, owned);
        call.options(variant.options()).in_64_bits().launch(
            variant.key(),
            variant.name(),
            &|| variant.text(),
            grid,
            None,
        )
    }
}
