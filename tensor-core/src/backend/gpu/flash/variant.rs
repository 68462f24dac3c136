//! Which kernel a pass of a problem takes: its tiles and its text.

use crate::backend::gpu::call::Key;
use crate::backend::gpu::driver::Grid;
use crate::backend::gpu::terms::Splice;
use crate::dtype::DType;
use std::fmt::Write;

/// The most columns of a query or a value.
pub const MOST_COLUMNS: usize = 256;

/// See the top of `problem.c`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    Queries,
    Keys,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BiasKind {
    /// Whether it has the queries' dtype, and not f32.
    pub is_half: bool,
    pub by_query: bool,
    pub by_key: bool,
}

/// All that decides a kernel's text. `problem.c` says what each means.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub pass: Pass,
    pub dtype: DType,
    pub depth: usize,
    pub width: usize,
    pub plain: bool,
    pub bias: Option<BiasKind>,
    pub window: bool,
    pub splice: Splice,
    pub sums: bool,
    pub dropout: bool,
    pub one_tile: bool,
    pub wgmma: bool,
}

struct Tiles {
    warps: usize,
    blocks: usize,
    step: usize,
    resident: usize,
    hold: bool,
}

/// A third stage gains nothing.
const STAGES: usize = 2;

impl Variant {
    /// The columns of a row in shared memory.
    fn columns(self) -> usize {
        self.depth.max(self.width).next_power_of_two().max(64)
    }

    /// Up to 128 columns, these were within 3% of the best of 354 on an H100. Those for 256 columns are the largest that
    /// fit, and were not timed. Without `wgmma` all fit the 99 KB of sm_86.
    fn tiles(self) -> Tiles {
        // These need more registers than the most resident groups leave.
        let is_heavy = self.dropout
            || self.bias.is_some_and(|bias| bias.by_query && bias.by_key)
            || self.splice.formula.is_some()
            || self.splice.documents && self.pass == Pass::Keys;
        let [warps, blocks, step, resident] = match (self.wgmma, self.columns(), self.pass) {
            (false, 64, Pass::Forward | Pass::Queries) | (false, 128, Pass::Forward) => [4, 2, 64, 2],
            (false, 64, Pass::Keys) | (false, 128, Pass::Queries) => [4, 2, 32, 2],
            (false, 128, Pass::Keys) => [4, 1, 64, 2],
            (false, _, Pass::Forward) => [4, 1, 32, 1],
            (false, ..) => [4, 1, 16, 1],
            (true, 64, Pass::Forward | Pass::Queries) => [4, 1, 64, 4 - usize::from(is_heavy)],
            (true, 64, Pass::Keys) => [4, 1, 64, 3 - usize::from(is_heavy)],
            (true, 128, Pass::Forward) if !is_heavy => [8, 1, 64, 2],
            (true, 128, _) => [4, 1, 64, 2],
            (true, _, Pass::Forward) => [8, 1, 64, 1],
            (true, ..) => [8, 1, 32, 1],
        };
        let hold = !self.wgmma && self.columns() == 64 && self.pass == Pass::Forward;
        Tiles { warps, blocks, step, resident, hold }
    }

    /// The rows that fit one tile both with `wgmma` and without, so that the twins compute the same.
    pub fn least_step(self) -> usize {
        let step = |wgmma| Variant { wgmma, ..self }.tiles().step;
        step(false).min(step(true))
    }

    /// For `slots` heads of `rows` owned rows each.
    pub fn grid(self, slots: usize, rows: usize) -> Grid {
        let (Tiles { warps, blocks, step, .. }, row_bytes) = (self.tiles(), 2 * self.columns());
        let (owned, numbers) = (16 * warps * blocks, if self.pass == Pass::Keys { 1024 } else { 0 });
        let tensors = if self.pass == Pass::Forward { 1 } else { 2 };
        let shared = tensors * owned * row_bytes + STAGES * (2 * step * row_bytes + numbers);
        Grid { groups: slots * rows.div_ceil(owned), threads: 32 * warps, shared }
    }

    pub fn name(self) -> &'static str {
        match self.pass {
            Pass::Forward => "flash_attention",
            Pass::Queries => "flash_attention_backward_queries",
            Pass::Keys => "flash_attention_backward_keys",
        }
    }

    pub fn options(self) -> &'static [&'static str] {
        if self.wgmma { &["--gpu-architecture=sm_90a"] } else { &[] }
    }

    fn settings(self) -> [(&'static str, usize); 13] {
        let bias = |flag: fn(BiasKind) -> bool| usize::from(self.bias.is_some_and(flag));
        [
            ("PASS", self.pass as usize),
            ("BF16", usize::from(self.dtype == DType::BFloat16)),
            ("DEPTH", self.depth),
            ("WIDTH", self.width),
            ("WGMMA", self.wgmma.into()),
            ("PLAIN", self.plain.into()),
            ("BIAS_BYTES", self.bias.map_or(0, |bias| if bias.is_half { 2 } else { 4 })),
            ("BIAS_BY_QUERY", bias(|bias| bias.by_query)),
            ("BIAS_BY_KEY", bias(|bias| bias.by_key)),
            ("WINDOW", self.window.into()),
            ("SUMS", self.sums.into()),
            ("DROPOUT", self.dropout.into()),
            ("ONE_TILE", self.one_tile.into()),
        ]
    }

    pub fn key(self) -> Key {
        Key::Other(
            "flash attention",
            self.settings().iter().map(|&(_, value)| value as u64).chain(self.splice.words()).collect(),
        )
    }

    pub fn text(self) -> String {
        let Tiles { warps, blocks, step, resident, hold } = self.tiles();
        let tiles = [
            ("WARPS", warps),
            ("BLOCKS", blocks),
            ("STEP", step),
            ("STAGES", STAGES),
            ("RESIDENT", resident),
            ("HOLD", hold.into()),
            ("SHARED_BYTES", self.grid(0, 0).shared),
        ];
        let mut text = String::new();
        for (name, value) in self.settings().into_iter().chain(tiles) {
            _ = writeln!(text, "#define {name} {value}");
        }
        let on_hopper = |file| if self.wgmma { file } else { "" };
        text.extend([
            include_str!("../ptx/warp.c"),
            on_hopper(include_str!("../ptx/warpgroup.c")),
            &self.splice.text(),
            include_str!("problem.c"),
            include_str!("scores.c"),
            include_str!("tiles.c"),
            on_hopper(include_str!("hopper.c")),
            include_str!("passes.c"),
        ]);
        text
    }
}
