//! Multi-tensor kernels: one launch for the same work on many arrays of different sizes, as PyTorch's `foreach` ops have.
//!
//! A task is the work on one set of arrays, cut into chunks, and each group of threads takes one chunk. The pointers
//! are arguments, since OpenCL can keep none in memory. All else is in a table, with a row for each task:
//!
//! | Words | Hold |
//! |---|---|
//! | 3 | Its first chunk; its elements; where its strides are in the table, or 0 if it is dense and aligned |
//! | one for each array | The offset |
//! | the rest | Its plain numbers |
//!
//! Strides are the number of axes, and then for each its size and each array's stride.

use super::Gpu;
use super::call::Key;
use super::driver::{GROUP, Grid};
use super::formula::{append, run_type};
use super::map::cell;
use super::text::code;
use crate::backend::{Array, Fold};
use crate::dtype::{DType, Kind, kind};
use crate::error::Result;
use crate::layout::{Layout, Space};
use smallvec::SmallVec;

/// The elements that a thread reads with one load, and that a group takes in all.
const LANES: usize = 4;
const CHUNK: usize = 4096;
/// The words of a row before its offsets, and the arguments that a launch may have besides its tasks' pointers.
const HEADER: usize = 3;
const OWN_ARGUMENTS: usize = 6;
/// A kernel's text and its time to compile grow with its tasks.
const MOST_TASKS: usize = 256;

/// What a kernel does with one of a task's arrays.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Read,
    /// It has no axes.
    Scalar,
    Written,
    Updated,
}

pub struct Task<'a> {
    /// They broadcast to the last, which is not empty.
    pub arrays: SmallVec<[&'a Array; 8]>,
    pub numbers: SmallVec<[u64; 8]>,
}

/// The parts of a kernel's text that differ by its work.
pub struct Body {
    pub functions: String,
    /// Each thread runs these before and after its elements. The task's plain numbers are at `words`.
    pub before: String,
    pub after: String,
    /// One element, where `@k@` stands for that of array `k`.
    pub element: String,
}

/// The same work for all of its tasks.
pub struct Foreach<'a> {
    pub name: &'a str,
    /// It decides the body.
    pub key: SmallVec<[u64; 16]>,
    pub arrays: &'a [(DType, Role)],
    pub body: &'a dyn Fn() -> Body,
}

fn chunks(task: &Task) -> usize {
    task.arrays[task.arrays.len() - 1].numel().div_ceil(CHUNK)
}

impl Gpu {
    /// The most tasks of one launch, if each has this many arrays. It may be 0.
    pub(super) fn foreach_capacity(&self, arrays: usize) -> usize {
        (self.traits.arguments.saturating_sub(OWN_ARGUMENTS) / arrays).min(MOST_TASKS)
    }

    /// One launch. The body may write `totals[first_total + GROUP]`. A refusal of memory comes before any write.
    pub(super) fn foreach(&'static self, work: &Foreach, tasks: &[Task], totals: Option<&Array>) -> Result<()> {
        needs_driver!();
        let (capacity, table) = (self.foreach_capacity(work.arrays.len()), self.table(work.arrays, tasks)?);
        assert!(tasks.len() <= capacity);
        let mut call = self.call();
        call.pointer(Some(&table))
            .out(totals)
            .sizes([totals.map_or(0, |totals| totals.layout().offset()), tasks.len()]);
        for task in tasks {
            assert!(task.arrays.iter().map(|array| array.dtype()).eq(work.arrays.iter().map(|array| array.0)));
            for (&array, (_, role)) in task.arrays.iter().zip(work.arrays) {
                match role {
                    Role::Read | Role::Scalar => call.pointer(Some(array)),
                    Role::Written => call.out(array),
                    Role::Updated => call.out(array).also_reads(array),
                };
            }
        }
        (tasks.len() * work.arrays.len()..capacity * work.arrays.len()).for_each(|_| _ = call.pointer(None));

        let mut key = work.key.clone();
        key.extend(work.arrays.iter().map(|&(dtype, role)| (dtype as u64) << 8 | role as u64));
        let width = HEADER + work.arrays.len() + tasks[0].numbers.len();
        let write = || text(work.arrays, &(work.body)(), totals.map_or(DType::UInt8, Array::dtype), capacity, width);
        let grid = Grid { groups: tasks.iter().map(chunks).sum(), threads: GROUP, shared: 0 };
        call.launch(Key::Other("foreach", key), format_args!("foreach_{}", work.name), &write, grid, None)
    }

    fn table(&'static self, roles: &[(DType, Role)], tasks: &[Task]) -> Result<Array> {
        let rows = tasks.len() * (HEADER + roles.len() + tasks[0].numbers.len());
        let (mut words, mut strides, mut first_chunk) = (Vec::with_capacity(rows), Vec::new(), 0);
        for task in tasks {
            let (last, layouts) = (task.arrays[roles.len() - 1], task.arrays.iter().map(|array| Some(array.layout())));
            let space = match last.layout().memory_order() {
                Some(order) => Space::in_order(last.shape(), layouts, &order),
                None => Space::of_layouts(last.shape(), layouts, 0),
            };
            let is_run = |k: usize| {
                let is_dense = space.stride(0, k) == 1 || last.numel() == 1;
                roles[k].1 == Role::Scalar || is_dense && task.arrays[k].layout().offset().is_multiple_of(LANES)
            };
            let is_flat = space.sizes.len() == 1 && (0..roles.len()).all(is_run);
            words.extend([first_chunk, last.numel(), if is_flat { 0 } else { rows + strides.len() }].map(|n| n as u64));
            words.extend(task.arrays.iter().map(|array| array.layout().offset() as u64));
            words.extend(&task.numbers);
            if !is_flat {
                strides.push(space.sizes.len());
                for (size, each) in space.sizes.iter().zip(space.strides_by_axis()) {
                    strides.extend([size].into_iter().chain(each));
                }
            }
            first_chunk += chunks(task);
        }
        words.extend(strides.into_iter().map(|n| n as u64));
        let words = Array::from_vec(words.clone(), &[words.len()])?;
        let mut memory = self.block(8 * words.numel(), 0)?;
        memory.upload(words.bytes().expect("it is contiguous"))?;
        Ok(Array::in_memory(memory, kind::<u64>(), Layout::contiguous(words.shape())?))
    }

    /// Copies each first array, broadcast, to its second. They have one dtype, and none is empty.
    pub fn copy_each(&'static self, pairs: &[[Array; 2]]) -> Result<()> {
        needs_driver!();
        let cell = cell(pairs[0][0].kind());
        let cells = pairs.iter().flatten().map(|array| array.reinterpret(cell)).collect::<Result<Vec<_>>>()?;
        let tasks = Vec::from_iter(
            cells.chunks(2).map(|pair| Task { arrays: pair.iter().collect(), numbers: SmallVec::new() }),
        );
        let body = &|| Body {
            functions: String::new(),
            before: String::new(),
            after: String::new(),
            element: "@1@ = @0@;\n".into(),
        };
        let arrays = &[(cell.dtype, Role::Read), (cell.dtype, Role::Written)];
        let work = Foreach { name: "copy", key: [u64::MAX - 1][..].into(), arrays, body };
        tasks.chunks(self.foreach_capacity(2)).try_for_each(|tasks| self.foreach(&work, tasks, None))
    }

    /// The sum of the squares of all elements of arrays of real floats, with as many digits as the device has.
    pub fn sum_of_squares(&'static self, arrays: &[&Array]) -> Result<Array> {
        needs_driver!();
        let task = |array| Task { arrays: [array][..].into(), numbers: SmallVec::new() };
        let tasks = Vec::from_iter(arrays.iter().copied().filter(|array| array.numel() > 0).map(task));
        let (wide, count) = (self.widest(DType::Float32), tasks.iter().map(chunks).sum());
        if count == 0 {
            return Array::zeros_on(self.device, Kind::of(wide), &[]);
        }
        let (totals, mut done, mut rest) = (Array::on_gpu(self, Kind::of(wide), &[count])?, 0, tasks);
        while let Some(dtype) = rest.first().map(|task| task.arrays[0].dtype()) {
            let same = Vec::from_iter(rest.extract_if(.., |task| task.arrays[0].dtype() == dtype));
            let (arrays, body) = (&[(dtype, Role::Read)], &|| squares(dtype, wide));
            let work = Foreach { name: "sum_of_squares", key: [u64::MAX][..].into(), arrays, body };
            for tasks in same.chunks(self.foreach_capacity(1)) {
                let count = tasks.iter().map(chunks).sum();
                self.foreach(&work, tasks, Some(&totals.view(totals.layout().slice(0, done, count, 1))))?;
                done += count;
            }
        }
        self.fold(Fold::Sum, &totals, &[0], &[])
    }
}

fn squares(dtype: DType, wide: DType) -> Body {
    let [stored, compute, wide] = [dtype, dtype.compute(), wide].map(code);
    Body {
        functions: String::new(),
        before: format!("{wide} total = 0;\n"),
        element: format!("{{ {wide} x = ({wide})cast_{stored}_{compute}(@0@); total += x * x; }}\n"),
        after: format!(
            "SHARED {wide} all[256];\nall[THREAD] = total;\nSYNC();\n\
            for (u32 left = 128; left > 0; left /= 2) {{\nif (THREAD < left) all[THREAD] += all[THREAD + left];\nSYNC();\n}}\n\
            if (THREAD == 0) totals[first_total + GROUP] = all[0];\n"
        ),
    }
}

/// `width` is the words of a row.
fn text(arrays: &[(DType, Role)], body: &Body, totals: DType, capacity: usize, width: usize) -> String {
    use std::fmt::Write;
    // A piece of text for each array that has one of these roles. In it, `$k` is the array's number and `$T` its type.
    let each = |roles: &[Role], piece: &str| -> String {
        let chosen = arrays.iter().enumerate().filter(|(_, (_, role))| roles.contains(role));
        chosen.map(|(k, &(dtype, _))| piece.replace("$k", &k.to_string()).replace("$T", code(dtype))).collect()
    };
    let element = |place: &str| {
        arrays.iter().enumerate().fold(body.element.clone(), |text, (k, (_, role))| {
            let place = if *role == Role::Scalar { "scalar$k" } else { place };
            text.replace(&format!("@{k}@"), &place.replace("$k", &k.to_string()))
        })
    };
    let (all, walked) =
        ([Role::Read, Role::Written, Role::Updated, Role::Scalar], [Role::Read, Role::Written, Role::Updated]);

    let mut text = body.functions.clone();
    text.extend(arrays.iter().enumerate().map(|(k, &(dtype, _))| run_type("Run", k, dtype, LANES)));
    append!(text, "KERNEL(GLOBAL const u64* table, GLOBAL {}* totals, ix first_total, ix tasks", code(totals));
    (0..capacity).for_each(|task| append!(text, "{}", each(&all, &format!(", GLOBAL $T* p$k_{task}"))));
    append!(
        text,
        ") {{
        u32 task = 0;
        for (u32 step = {}; step > 0; step /= 2)
            if (task + step < tasks && table[(task + step) * {width}] <= GROUP) task += step;
        {}
        switch (task) {{",
        capacity.next_power_of_two() / 2,
        each(&all, "GLOBAL $T* p$k = p$k_0; "),
    );
    (1..capacity).for_each(|task| append!(text, "case {task}: {}break;", each(&all, &format!("p$k = p$k_{task}; "))));
    append!(
        text,
        "}}
        GLOBAL const u64 *row = table + task * {width}, *words = row + {HEADER} + {count};
        {offsets}{scalars}
        ix start = (GROUP - (ix)row[0]) * {CHUNK}, end = LEAST(start + {CHUNK}, (ix)row[1]);
        {before}
        if (row[2] == 0) {{
            for (ix i = start + THREAD * {LANES}; i + {LANES} <= end; i += 256 * {LANES}) {{
                {runs}{loads}
                TIMES(lane, {LANES}) {lane}
                {stores}
            }}
            start = end - end % {LANES};
        }}
        for (ix i = start + THREAD; i < end; i += 256) {{
            {positions}
            GLOBAL const u64* axis = table + row[2] + 1;
            for (ix axes = row[2] == 0 ? 0 : (ix)axis[-1], rest = i; axes > 0; axes--, axis += 1 + {count}) {{
                ix outer = axes == 1 ? 0 : rest / (ix)axis[0], along = rest - outer * (ix)axis[0];
                {steps}
                rest = outer;
            }}
            {single}
        }}
        {after}}}",
        count = arrays.len(),
        offsets = each(&all, &format!("p$k += row[{HEADER} + $k]; ")),
        scalars = each(&[Role::Scalar], "$T scalar$k = *p$k; "),
        before = body.before,
        runs = each(&walked, "Run$k run$k; "),
        loads = each(&[Role::Read, Role::Updated], "run$k = *(GLOBAL Run$k*)(p$k + i); "),
        lane = element("run$k.lanes[lane]"),
        stores = each(&[Role::Written, Role::Updated], "*(GLOBAL Run$k*)(p$k + i) = run$k; "),
        positions = each(&walked, "ix at$k = row[2] == 0 ? i : 0; "),
        steps = each(&walked, "at$k += along * (ix)axis[1 + $k]; "),
        single = element("p$k[at$k]"),
        after = body.after,
    );
    text
}
