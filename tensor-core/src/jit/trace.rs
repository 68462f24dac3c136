//! Running a function on examples to record it.

use super::program::{Names, Program};
use crate::backend::Array;
use crate::dtype::Element;
use crate::error::Result;
use crate::ir::Type;
use crate::layout::{Axis, axis_index};
use crate::tensor::trace::{Place, Trace};
use crate::tensor::{AnyTensor, Tensor};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;

/// An input of a program: an example, which gives its dtype and shape.
#[derive(Clone)]
pub struct Input<T>(Untyped, PhantomData<T>);

#[derive(Clone)]
pub struct Untyped {
    example: Array,
    free: Vec<i128>,
    name: Option<String>,
}

impl<T: Element> Input<T> {
    /// An input with all of the example's sizes fixed.
    pub fn new(example: &Tensor<T>) -> Self {
        Input(Untyped { example: example.raw.array.clone(), free: Vec::new(), name: None }, PhantomData)
    }

    /// Lets an axis have any size.
    #[must_use]
    #[doc(alias = "dynamic_axes")]
    pub fn free(mut self, axis: impl Axis) -> Self {
        self.0.free.push(axis.written());
        self
    }

    /// Names the input, in place of `input_0`, `input_1` and so on.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = Some(name.into());
        self
    }
}

impl<T> std::fmt::Debug for Input<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Untyped { example, free, name } = &self.0;
        let example = format_args!("{}", Type::fixed(example.dtype(), example.shape()));
        f.debug_struct("Input").field("name", name).field("example", &example).field("free", free).finish()
    }
}

mod sealed {
    use super::{AnyTensor, Untyped};

    pub trait Inputs<F> {
        fn untyped(self) -> Vec<Untyped>;
        fn call(function: F, arguments: Vec<AnyTensor>) -> Vec<AnyTensor>;
    }

    pub trait Outputs {
        fn flatten(self, into: &mut Vec<AnyTensor>);
    }
}

/// One [`Input`], or a tuple of up to twelve, where `F` takes a `&Tensor` for each.
#[diagnostic::on_unimplemented(
    message = "`{Self}` are not the inputs of this function",
    note = "pass one `jit::Input`, or a tuple of them, and a function that takes a `&Tensor` for each"
)]
pub trait Inputs<F>: sealed::Inputs<F> {}

/// What a traced function returns: a tensor, or tuples, arrays and `Vec`s of them, which are flattened in order.
#[diagnostic::on_unimplemented(
    message = "a traced function can't return `{Self}`",
    note = "return a tensor, or a tuple, array or `Vec` of tensors"
)]
pub trait Outputs: sealed::Outputs {}

impl<O: sealed::Outputs> Outputs for O {}

impl<T: Element> sealed::Outputs for Tensor<T> {
    fn flatten(self, into: &mut Vec<AnyTensor>) {
        into.push(self.into());
    }
}

impl sealed::Outputs for AnyTensor {
    fn flatten(self, into: &mut Vec<AnyTensor>) {
        into.push(self);
    }
}

impl<O: Outputs> sealed::Outputs for Vec<O> {
    fn flatten(self, into: &mut Vec<AnyTensor>) {
        self.into_iter().for_each(|output| output.flatten(into));
    }
}

impl<O: Outputs, const N: usize> sealed::Outputs for [O; N] {
    fn flatten(self, into: &mut Vec<AnyTensor>) {
        Vec::from(self).flatten(into);
    }
}

impl<T: Element, O: Outputs, F: FnOnce(&Tensor<T>) -> O> Inputs<F> for Input<T> {}

impl<T: Element, O: Outputs, F: FnOnce(&Tensor<T>) -> O> sealed::Inputs<F> for Input<T> {
    fn untyped(self) -> Vec<Untyped> {
        vec![self.0]
    }

    fn call(function: F, arguments: Vec<AnyTensor>) -> Vec<AnyTensor> {
        <(Self,)>::call(function, arguments)
    }
}

macro_rules! tuples {
    ([$($done:tt)*]) => {};
    ([$($done:tt)*] $type:ident $index:tt $($rest:tt)*) => {
        tuples!(@ $($done)* $type $index);
        tuples!([$($done)* $type $index] $($rest)*);
    };
    (@ $($type:ident $index:tt)*) => {
        impl<$($type: Outputs),*> sealed::Outputs for ($($type,)*) {
            fn flatten(self, into: &mut Vec<AnyTensor>) {
                $(self.$index.flatten(into);)*
            }
        }

        impl<$($type: Element,)* O: Outputs, F: FnOnce($(&Tensor<$type>),*) -> O> Inputs<F> for ($(Input<$type>,)*) {}

        impl<$($type: Element,)* O: Outputs, F> sealed::Inputs<F> for ($(Input<$type>,)*)
        where
            F: FnOnce($(&Tensor<$type>),*) -> O,
        {
            fn untyped(self) -> Vec<Untyped> {
                vec![$(self.$index.0),*]
            }

            fn call(function: F, arguments: Vec<AnyTensor>) -> Vec<AnyTensor> {
                let mut outputs = Vec::new();
                function($(&arguments[$index].raw.clone().typed()),*).flatten(&mut outputs);
                outputs
            }
        }
    };
}
tuples!([] T0 0 T1 1 T2 2 T3 3 T4 4 T5 5 T6 6 T7 7 T8 8 T9 9 T10 10 T11 11);

/// Runs `function` on the examples in `inputs`, and returns what it did as a [`Program`].
///
/// Tensors that don't depend on an input, such as weights, are kept with their present values. Whatever
/// would make the program wrong for other inputs is an error that names its line: reading a traced
/// value outside a [`#[to_static]`](crate::to_static) condition, reading a free size, or a random op.
///
/// ```
/// use tensor_core::{jit, prelude::*};
///
/// let weight = Tensor::<f32>::new([[1.0, -1.0], [2.0, 0.0]]);
/// let input = jit::Input::new(&Tensor::<f32>::zeros([1, 2])).free(0);
/// let program = jit::trace(input, |x| x.matmul(&weight).relu())?;
///
/// let outputs = program.run(&[Tensor::<f32>::ones([5, 2]).into()])?;
/// assert_eq!(outputs[0].shape(), [5, 2]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[track_caller]
pub fn trace<F, I: Inputs<F>>(inputs: I, function: F) -> Result<Program> {
    record(inputs.untyped(), Box::new(|arguments| I::call(function, arguments)), Location::caller())
}

type Function<'a> = Box<dyn FnOnce(Vec<AnyTensor>) -> Vec<AnyTensor> + 'a>;

fn record(inputs: Vec<Untyped>, function: Function, place: Place) -> Result<Program> {
    let running = Trace::start();
    let trace = &running.trace;
    let (mut names, mut ids, mut arguments) = (Vec::new(), Vec::new(), Vec::new());
    for (i, Untyped { example, free, name }) in inputs.into_iter().enumerate() {
        let mut input = Type::fixed(example.dtype(), example.shape());
        for axis in free {
            input.shape[axis_index("free", axis, example.shape())
                .map_err(|error| error.within(format_args!("input {i}")))?] = None;
        }
        let id = trace.lock().define(input);
        names.push(name.unwrap_or_else(|| format!("input_{i}")));
        ids.push(id);
        arguments.push(AnyTensor { raw: trace.tensor(id, example) });
    }

    let results = catch_unwind(AssertUnwindSafe(|| function(arguments))).unwrap_or_else(|panic| {
        // Eager code would not have got there, so it is no reason to bring the caller down.
        let Some(branch) = trace.lock().skipped() else { resume_unwind(panic) };
        let cause = super::run::panic_message(&*panic);
        let fix = "both branches run in a trace, so use an example that takes this one";
        trace.lock().fail(branch, format_args!("the branch that the example does not take panics: {cause}; {fix}"));
        Vec::new()
    });
    let outputs: Vec<_> = results.iter().map(|result| trace.id(&result.raw, place)).collect();
    if outputs.is_empty() {
        trace.lock().fail(place, "the function returns no tensor");
    }
    let names = Names { inputs: names, outputs: (0..outputs.len()).map(|i| format!("output_{i}")).collect() };
    let mut graph = trace.lock().finish(ids, outputs)?;
    graph.prune();
    graph.find_last_uses();
    Program::new(Arc::new(graph), names)
}
