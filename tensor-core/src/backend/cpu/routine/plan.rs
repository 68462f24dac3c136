//! Turns a schedule into steps on buffers.

use super::machine::{self, Op};
use super::tile_loops::{self, TileLoop};
use crate::backend::cpu::cast::{CASTS, staging};
use crate::backend::cpu::loops::Loop;
use crate::backend::routine::formulas::{Lookup, callee};
use crate::backend::routine::schedule::{Class, Guard, Schedule};
use crate::dtype::{Bits, DType, Kind};
use crate::formula::{Across, Action, Instruction, ScalarOp};

/// An index among a plan's buffers.
pub type Id = usize;

/// Where a buffer is, and so how long it is and lasts.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Constant(Bits),
    /// One value.
    Uniform,
    /// One value for each row of a group.
    PerRow,
    /// One for each piece of each row of a group.
    Partial,
    /// A tile, which may share its memory with another step's.
    Tile,
    /// A tile whose memory is its own.
    Lasting,
    /// The whole rows of a group, from one pass to a later one.
    Kept,
    /// A chunk, within one run of the machine.
    Spill,
}

pub struct Buffer {
    pub dtype: DType,
    pub storage: Storage,
    /// The bytes that each element takes in the earlier buffers of its storage.
    pub offset: usize,
}

pub enum Step {
    /// Points a buffer at an input, or copies the input there.
    Load {
        input: usize,
        to: Id,
    },
    /// Points a buffer at a result, if that can be written where it is.
    BindResult {
        result: usize,
        buffer: Id,
    },
    /// Copies to a result, unless the buffer points at it.
    Store {
        from: Id,
        result: usize,
    },
    /// Adds the terms to a result that is summed.
    Add {
        terms: (Id, Option<Id>),
        result: usize,
    },
    Len(Id),
    Clear(Id),
    Positions(Id),
    /// Whether each element is at its row's index.
    OneHot {
        index: Id,
        to: Id,
    },
    Spread {
        block: TileLoop,
        from: Id,
        to: Id,
    },
    Run {
        is_f64: bool,
        code: Vec<(Op, Id)>,
        /// The same for the machine, once the buffers are allocated. Each buffer has the bytes of its step along a row.
        assembled: Vec<machine::Instruction<(Id, usize)>>,
    },
    Call {
        body: Loop,
        operands: Vec<Id>,
    },
    /// A row of several pieces goes through `partial`, which `again` folds.
    Fold {
        block: TileLoop,
        terms: (Id, Option<Id>),
        partial: Id,
        again: TileLoop,
        to: Id,
    },
    Pick {
        row: Id,
        index: Id,
        taken: Id,
        to: Id,
    },
}

/// Steps that run for each value of a class.
pub struct Stage {
    pub over: Class,
    pub guard: Option<(Id, bool)>,
    pub steps: Vec<Step>,
}

#[derive(Default)]
pub struct Plan {
    pub buffers: Vec<Buffer>,
    /// What a worker runs once: uniform values, and those repeated for rows and for elements.
    pub prologue: [Vec<Step>; 3],
    pub stages: Vec<Stage>,
    /// The bytes that one element takes in all buffers of each storage, by [`Storage::region`].
    pub widths: [usize; 6],
}

/// What a plan depends on, besides its schedule.
pub struct Form<'a> {
    /// Whether a group's short rows are one run, so that a row's value must be spread before it is used.
    pub packed: bool,
    /// Whether values last from pass to pass. If not, each pass computes its own.
    pub keeps: bool,
    /// For each result, its class, and whether it is added to a total.
    pub results: &'a [(Class, bool)],
}

struct Planner<'a> {
    schedule: &'a Schedule,
    lookup: Lookup,
    packed: bool,
    plan: Plan,
    /// For each instruction, its buffer, and those that repeat it for rows and for elements.
    known: Vec<[Option<Id>; 3]>,
    /// The stage that is being written.
    over: Class,
    steps: Vec<Step>,
    /// What the machine's running value is, while the last step is a run.
    running: Option<usize>,
}

impl Plan {
    pub fn new(schedule: &Schedule, form: Form, lookup: Lookup) -> Plan {
        let (all, classes) = (&schedule.formula.instructions, &schedule.classes);
        let (plan, known) = (Plan::default(), vec![[None; 3]; all.len()]);
        let mut this = Planner {
            schedule,
            lookup,
            packed: form.packed,
            plan,
            known,
            over: Class::Uniform,
            steps: vec![],
            running: None,
        };
        this.compute(Vec::from_iter((0..all.len()).filter(|&i| classes[i] == Class::Uniform)));
        this.plan.prologue[0] = std::mem::take(&mut this.steps);
        for pass in &schedule.passes {
            this.stage(Class::PerRow, pass.guard, form.keeps, &mut |this| this.compute(pass.values.clone()));
            this.stage(Class::Element, pass.guard, form.keeps, &mut |this| this.reduce(&pass.reductions));
        }
        for class in [Class::Element, Class::PerRow] {
            let results = schedule.formula.results.iter().flatten().zip(form.results).enumerate();
            let own: Vec<_> =
                results.filter(|(_, (_, form))| form.0 == class).map(|(j, (&at, form))| (j, at, form.1)).collect();
            this.stage(class, None, form.keeps, &mut |this| this.write(&own));
        }
        this.plan.allocate_buffers();
        this.plan
    }
}

impl Planner<'_> {
    fn instruction(&self, at: usize) -> &Instruction {
        &self.schedule.formula.instructions[at]
    }

    fn stage(&mut self, over: Class, guard: Guard, keeps: bool, write: &mut dyn FnMut(&mut Self)) {
        let (Schedule { formula, classes, guards, passes }, before) = (self.schedule, self.known.clone());
        let elements = || (0..classes.len()).filter(|&i| classes[i] == Class::Element);
        // A pass that seldom runs should not make the others keep what is cheap to compute. In a long loop, that would be
        // all the turns before it.
        for i in elements().filter(|&i| guard.is_some() && guards[i] != guard && passes.len() <= 24) {
            self.known[i][2] = self.known[i][2].filter(|_| self.op(i).is_none());
        }
        self.over = over;
        write(self);
        for i in 0..classes.len() {
            // What a skipped pass leaves is only ever read as floats, by an arm that is not taken.
            let is_sure = guard.is_none() || guards[i] == guard && formula.instructions[i].dtype.is_float();
            match classes[i] {
                Class::Element if keeps && is_sure => {}
                Class::Element => self.known[i][2] = before[i][2],
                Class::PerRow => self.known[i][2] = None,
                Class::Uniform => {}
            }
            if let Some(id) =
                self.known[i][1].filter(|_| guard.is_some() && classes[i] == Class::PerRow && before[i][1].is_none())
            {
                self.plan.prologue[1].push(Step::Clear(id));
            }
        }
        let (guard, steps) = (guard.map(|(at, wanted)| (self.own(at), wanted)), std::mem::take(&mut self.steps));
        self.plan.stages.extend((!steps.is_empty()).then_some(Stage { over, guard, steps }));
    }

    fn push(&mut self, step: Step) {
        self.steps.push(step);
        self.running = None;
    }

    fn buffer(&mut self, dtype: DType, storage: Storage) -> Id {
        self.plan.buffers.push(Buffer { dtype, storage, offset: 0 });
        self.plan.buffers.len() - 1
    }

    fn fresh(&mut self, dtype: DType, class: Class) -> Id {
        self.buffer(dtype, [Storage::Uniform, Storage::PerRow, Storage::Tile][class as usize])
    }

    /// Gives an instruction its buffer.
    fn define(&mut self, at: usize) -> Id {
        let class = self.schedule.classes[at];
        let id = self.fresh(self.instruction(at).dtype, class);
        *self.known[at][class as usize].insert(id)
    }

    fn own(&self, at: usize) -> Id {
        self.known[at][self.schedule.classes[at] as usize].expect("a value is computed before it is used")
    }

    /// A value with an element for each that the stage works on.
    fn dense(&mut self, at: usize) -> Id {
        if let Some(id) = self.known[at][self.over as usize] {
            return id;
        }
        let (from, dtype) = (self.own(at), self.instruction(at).dtype);
        let to = self.fresh(dtype, self.over);
        let step = Step::Spread { block: tile_loops::broadcast_loop(dtype.size()), from, to };
        match self.schedule.classes[at] {
            Class::Uniform => self.plan.prologue[self.over as usize].push(step),
            _ => self.push(step),
        }
        *self.known[at][self.over as usize].insert(to)
    }

    /// Whether the machine takes a value as one number for each of its rows.
    fn is_number(&self, at: usize) -> bool {
        let class = self.schedule.classes[at];
        class == Class::Uniform || class < self.over && !self.packed
    }

    /// What the machine does for an instruction, if it can do it.
    fn op(&self, at: usize) -> Option<Op> {
        let Instruction { action: Action::Call(primitive), args, dtype } = self.instruction(at) else { return None };
        let is_real =
            matches!(dtype, DType::Float32 | DType::Float64) && self.instruction(args[args.len() - 1]).dtype == *dtype;
        let op = match primitive {
            ScalarOp::Mul if args[0] == args[1] => Op::Square,
            ScalarOp::Add => Op::Add,
            ScalarOp::Sub => Op::Sub,
            ScalarOp::Mul => Op::Mul,
            ScalarOp::Div => Op::Div,
            ScalarOp::Maximum => Op::Max,
            ScalarOp::Minimum => Op::Min,
            ScalarOp::Neg => Op::Negate,
            ScalarOp::Abs => Op::Abs,
            ScalarOp::Sqrt => Op::Sqrt,
            // A uniform mask is one bool, where the machine would read a run of them.
            ScalarOp::IfElse if self.schedule.classes[at] != Class::Uniform => Op::Then,
            _ => return None,
        };
        is_real.then_some(op)
    }

    /// The index in `positions() == index`.
    fn one_hot_index(&self, at: usize) -> Option<usize> {
        let Instruction { action: Action::Call(ScalarOp::Eq), args, .. } = self.instruction(at) else { return None };
        let is_index = matches!(self.instruction(args[0]).action, Action::Positions)
            && self.schedule.classes[args[1]] != Class::Element;
        is_index.then_some(args[1])
    }

    /// Computes the elements that `goals` need.
    fn elements(&mut self, goals: &[usize]) {
        let is_known = |i: usize| self.known[i][2].is_some();
        let mut new = self.schedule.elements(goals, &is_known);
        let is_read = |i: usize| {
            goals.contains(&i)
                || new
                    .iter()
                    .any(|&user| self.one_hot_index(user).is_none() && self.instruction(user).args.contains(&i))
        };
        new = new
            .iter()
            .copied()
            .filter(|&i| !matches!(self.instruction(i).action, Action::Positions) || is_read(i))
            .collect();
        self.compute(new);
    }

    /// Computes values of the stage's class, with the machine's work in as few runs as there can be.
    fn compute(&mut self, values: Vec<usize>) {
        let mut depths = vec![0; self.known.len()];
        for &at in &values {
            let deepest = self.instruction(at).args.iter().map(|&arg| depths[arg]).max();
            depths[at] = deepest.map_or(0, |depth| if self.op(at).is_some() { depth | 1 } else { (depth + 1) & !1 });
        }
        let ordered: Vec<usize> = crate::sort::order_by(&values, |&at| depths[at]).map(|k| values[k]).collect();
        for level in ordered.chunk_by(|&a, &b| depths[a] == depths[b]) {
            // Spreading would cut the run in two.
            for &at in level.iter().filter(|&&at| depths[at] & 1 == 1) {
                for (k, arg) in self.instruction(at).args.clone().into_iter().enumerate() {
                    let is_mask = k == 0 && self.op(at) == Some(Op::Then);
                    if self.schedule.classes[arg] < self.over && (is_mask || !self.is_number(arg)) {
                        self.dense(arg);
                    }
                }
            }
            for &at in level {
                match self.op(at) {
                    Some(op) => self.run(op, at),
                    None => self.call(at),
                }
            }
        }
        self.running = None;
    }

    fn run(&mut self, op: Op, at: usize) {
        let Instruction { args, dtype, .. } = self.instruction(at).clone();
        let is_f64 = dtype == DType::Float64;
        let running = self.running.filter(|&last| self.instruction(last).dtype == dtype);
        let (mask, args) = if op == Op::Then { (Some(self.dense(args[0])), &args[1..]) } else { (None, &args[..]) };
        let turned = [
            (Op::Add, Op::Add),
            (Op::Mul, Op::Mul),
            (Op::Sub, Op::SubFrom),
            (Op::Div, Op::DivInto),
            (Op::Then, Op::Else),
        ];
        let (op, first, second) = match (args, turned.iter().find(|(own, _)| *own == op)) {
            (&[a, b], Some(&(_, turned))) if running == Some(b) && running != Some(a) => (turned, b, Some(a)),
            (&[a, b], _) if op != Op::Square => (op, a, Some(b)),
            _ => (op, args[0], None),
        };
        let mut with =
            |op: Op, arg| if self.is_number(arg) { (op.with_number(), self.own(arg)) } else { (op, self.dense(arg)) };
        let (load, apply) =
            ((running != Some(first)).then(|| with(Op::Load, first)), second.map(|second| with(op, second)));
        let to = self.define(at);
        let new = load
            .into_iter()
            .chain(mask.map(|mask| (Op::Mask, mask)))
            .chain([apply.unwrap_or((op, to)), (Op::Store, to)]);
        match self.steps.last_mut() {
            Some(Step::Run { code, .. }) if running.is_some() => code.extend(new),
            _ => self.steps.push(Step::Run { is_f64, code: new.collect(), assembled: Vec::new() }),
        }
        self.running = Some(at);
    }

    fn call(&mut self, at: usize) {
        let Instruction { action, args, dtype } = self.instruction(at).clone();
        let step = match (action, self.one_hot_index(at)) {
            (Action::Constant(value), _) => {
                return self.known[at][0] =
                    Some(self.buffer(dtype, Storage::Constant((Kind::of(dtype).encode)(value).0)));
            }
            (_, Some(index)) => Step::OneHot { index: self.own(index), to: self.define(at) },
            (Action::Input(input), _) => Step::Load { input, to: self.define(at) },
            (Action::Len, _) => Step::Len(self.define(at)),
            (Action::Positions, _) => Step::Positions(self.define(at)),
            (Action::Cast, _) => {
                let (mut body, is_staged) = CASTS.at(self.instruction(args[0]).dtype).at(dtype).body();
                let mut from = self.dense(args[0]);
                if is_staged {
                    let wide = self.fresh(DType::Float32, self.over);
                    self.push(Step::Call { body, operands: vec![from, wide] });
                    (body, from) = (staging(Kind::of(dtype)).1, wide);
                }
                Step::Call { body, operands: vec![from, self.define(at)] }
            }
            _ => {
                let body = callee(&self.schedule.formula, at, self.lookup).and_then(|kernel| kernel.forward);
                let mut operands: Vec<Id> = args.iter().map(|&arg| self.dense(arg)).collect();
                operands.push(self.define(at));
                Step::Call { body: body.expect("the formula is sound"), operands }
            }
        };
        self.push(step);
    }

    /// A value that is summed, as the factors of a product that need not be stored, or else itself.
    fn factors(&self, at: usize) -> Vec<usize> {
        let args = &self.instruction(at).args;
        let fuses = matches!(self.op(at), Some(Op::Mul | Op::Square)) && self.known[at][self.over as usize].is_none();
        if fuses && args.iter().all(|&arg| self.schedule.classes[arg] == self.over) { args.to_vec() } else { vec![at] }
    }

    fn terms(&mut self, factors: &[usize]) -> (Id, Option<Id>) {
        (self.dense(factors[0]), factors.get(1).map(|&factor| self.dense(factor)))
    }

    fn reduce(&mut self, reductions: &[usize]) {
        let row = |&at: &usize| match self.instruction(at) {
            Instruction { action: Action::Reduce(Across::Sum), args, .. } => self.factors(args[0]),
            Instruction { args, .. } => vec![args[0]],
        };
        let rows: Vec<Vec<usize>> = reductions.iter().map(row).collect();
        self.elements(&rows.concat());
        for (&at, factors) in reductions.iter().zip(rows) {
            let Instruction { action, args, dtype } = self.instruction(at).clone();
            let (terms, to) = (self.terms(&factors), self.define(at));
            let step = match action {
                Action::Reduce(across) => {
                    let [block, again] =
                        [terms.1.is_some(), false].map(|products| tile_loops::fold_loop(across, dtype, products));
                    Step::Fold { block, terms, partial: self.buffer(dtype, Storage::Partial), again, to }
                }
                _ => Step::Pick { row: terms.0, index: self.own(args[1]), taken: self.own(args[2]), to },
            };
            self.push(step);
        }
    }

    /// Each result has its number, its instruction, and whether it is added to a total.
    fn write(&mut self, results: &[(usize, usize, bool)]) {
        let all: Vec<Vec<usize>> =
            results.iter().map(|&(_, at, added)| if added { self.factors(at) } else { vec![at] }).collect();
        let first_new = self.plan.buffers.len();
        self.elements(&all.concat());
        let mut bound = Vec::new();
        for (&(result, at, added), factors) in results.iter().zip(all) {
            let terms = self.terms(&factors);
            let is_computed = self.schedule.classes[at] == Class::Element && !self.instruction(at).args.is_empty();
            if !added && is_computed && terms.0 >= first_new && !bound.contains(&terms.0) {
                bound.push(terms.0);
                self.steps.insert(0, Step::BindResult { result, buffer: terms.0 });
            }
            self.push(if added { Step::Add { terms, result } } else { Step::Store { from: terms.0, result } });
        }
    }
}
