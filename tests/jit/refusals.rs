//! What would make a program wrong for other inputs fails the trace, and names the line.
#![allow(clippy::unit_arg, reason = "`after` runs a statement inside an expression")]

use std::cell::RefCell;
use tensor_core::{autograd, jit, nn, prelude::*};

type X = Tensor<f32>;

fn trace(function: impl FnOnce(&X) -> X) -> tensor_core::Result<jit::Program> {
    jit::trace(jit::Input::new(&X::ones([2, 3])).free(0), function)
}

fn after<V>(_: V, x: &X) -> X {
    x.clone()
}

/// `function` must be on the caller's line.
#[track_caller]
fn refused(word: &str, function: impl FnOnce(&X) -> X) {
    refused_at(std::panic::Location::caller().line(), word, function);
}

#[track_caller]
fn refused_at(line: u32, word: &str, function: impl FnOnce(&X) -> X) {
    let message = trace(function).unwrap_err().to_string();
    assert!(message.contains(word) && message.contains(&format!("refusals.rs:{line}:")), "{message}");
}

#[test]
fn reading_values() {
    refused("item", |x| x * x.sum(..).item());
    refused("to_vec", |x| after(x.to_vec(), x));
    refused("into_vec", |x| after(x.clone().into_vec(), x));
    refused("as_slice", |x| after(x.as_slice(), x));
    refused("cast_checked", |x| after(x.cast_checked::<u8>(), x));
    refused("equal", |x| after(x.equal(x), x));
    refused("allclose", |x| after(X::ones([2, 3]).allclose(x, 0.0, 0.1), x));
    assert!(trace(|x| after(x.to_string(), x)).is_err());
    assert!(trace(|x| after(AnyTensor::from(x).to_string(), x)).is_err());
}

#[test]
fn saving_a_traced_tensor() {
    let path = crate::harness::scratch("traced.safetensors");
    assert!(trace(|x| after(tensor_core::io::save(&path, &TensorMap::from_iter([("x", x.clone())])), x)).is_err());
    _ = std::fs::remove_file(path);
}

#[test]
fn reading_free_sizes() {
    refused("shape", |x| after(x.shape(), x));
    refused("`size_tensor`", |x| x / x.size(0));
    refused("`arange_along`", |x| x / x.size(0));
    refused("dims", |x| after(x.dims::<2>(), x));
    refused("numel", |x| x / x.numel());
    refused("size", |x| x / x.size(-2));
    refused("unstack", |x| x.unstack(0).remove(0));
    refused("split", |x| x.split(1, 0).remove(0));
    refused("chunk", |x| x.chunk(2, 0).remove(0));
    refused("squeeze", |x| x.squeeze(0));
    refused("size", |x| x / x.reshape([-1, 3]).t().size(1));
    refused("size", |x| x / (x.sum(Keep(0)) + x.sum(Keep(1))).size(0));
    refused("size", |x| x / x.sum(0).nonzero().size(0));
    refused("size", |x| x / x.slice(..1).size(0));
}

#[test]
fn fixed_sizes_can_be_read() -> tensor_core::Result<()> {
    trace(|x| {
        assert_eq!((x.size(1), x.rank(), x.sum(0).numel(), x.t().matmul(x).dims()), (3, 2, 3, [3, 3]));
        assert_eq!(((x + X::ones([2, 1])).dims(), x.narrow(0, 0, 1).dims()), ([2, 3], [1, 3]));
        x.clone()
    })?;
    Ok(())
}

#[test]
fn ops_that_no_program_can_keep() {
    let (dropout, weight) = (nn::Dropout::new(0.5), X::ones([3]).with_grad());
    refused("dropout", |x| dropout.forward(x));
    refused("randn", |x| x + X::randn([3]));
    refused("rand_like", |x| x.rand_like());
    refused("bitcast", |x| x.bitcast::<i32>().float());
    refused("backward", |x| after((x * &weight).sum(..).backward(), x));
    refused("grad", |x| autograd::grad(&(x * &weight).sum(..), &weight));
    let inner = trace(|x| x * 2).unwrap();
    refused("Program", |x| inner.run(&[x.into()]).unwrap()[0].cast());
}

#[test]
fn control_flow_that_no_program_can_keep() {
    let line = line!();
    #[to_static]
    fn run(x: &X, case: usize, side: &RefCell<X>) -> X {
        let (mut y, positive) = (x.sum(0), x.sum(..).gt(0));
        match case {
            0 => y = if positive.item() { x.sum(..) } else { y },
            1 => y = if positive.item() { y } else { panic!("no good") },
            2 => y = if positive.item() { y } else { x * x.sum(..).item() },
            3 => y = if positive.item() { after(side.replace(x * 2), &y) } else { y },
            4 => {
                while y.sum(..).gt(100).item() {
                    y = y.sum(..);
                }
            }
            _ => {
                while y.sum(..).lt(100).item() {
                    y = Tensor::cat(&[&y, &y], 0) / y.size(0) * 50;
                }
            }
        }
        y + &*side.borrow()
    }
    let cases = [(5, "rank"), (6, "no good"), (7, "item"), (20, "RefCell"), (10, "rank"), (16, "size")];
    for (case, (offset, word)) in cases.into_iter().enumerate() {
        refused_at(line + offset, word, |x| run(x, case, &RefCell::new(X::zeros(()))));
    }
}

#[test]
fn errors_in_a_skipped_branch_that_the_program_would_not_raise() {
    #[to_static]
    fn run(x: &X, rare: &dyn Fn(&X) -> X) -> X {
        if x.size_tensor(0).gt(3).item() { rare(x) } else { x.sum(0) }
    }
    let fails = |cause: &str, rare: &dyn Fn(&X) -> X| {
        let message = trace(|x| run(x, rare)).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("an example that takes"), "{message}");
    };
    fails("out of range", &|x| x.sum(0) + X::ones([3]).index_select(0, &Tensor::<i64>::new([7])));
    fails("out of range", &|x| x.sum(0) + X::ones([3]).gather(0, &Tensor::<i64>::new([7])));
    fails("by zero", &|x| x.sum(0) + Tensor::<i64>::new(1).floor_divide(0).float());
    let gru = nn::Gru::<f32>::builder(1, 3).build();
    fails("length 9", &|_| {
        gru.forward_with_lengths(&X::ones([1, 1, 1]), &Tensor::<i64>::new([9]), None).0.reshape([3])
    });
    fails("out of range", &|x| x.select(0, 3));

    let program = trace(|x| run(x, &|x| x.index_select(0, &Tensor::<i64>::new([4])).sum(0))).unwrap();
    assert!(program.run(&[X::ones([5, 3]).into()]).is_ok());
    assert!(program.run(&[X::ones([4, 3]).into()]).unwrap_err().to_string().contains("out of range"));
}

#[test]
fn another_thread_is_traced_too() -> tensor_core::Result<()> {
    let elsewhere = |x: &X, work: fn(&X) -> X| std::thread::scope(|scope| scope.spawn(|| work(x)).join().unwrap());
    let program = trace(|x| elsewhere(x, |x| x * 2))?;
    assert_eq!(program.run(&[X::full([1, 3], 4).into()])?[0].cast::<f32>().to_vec(), [8.0; 3]);
    refused("item", |x| elsewhere(x, |x| x * x.sum(..).item()));
    Ok(())
}

#[test]
fn a_trace_ends_with_its_function() {
    let mut kept = X::zeros(());
    trace(|x| after(kept.clone_from(&(x * 2)), x)).unwrap();
    assert_eq!(((&kept + 1).to_vec(), kept.shape()), (vec![3.0; 6], &[2, 3][..]));
    assert!(std::panic::catch_unwind(|| trace(|x| x.matmul(x))).is_err());
    assert!(trace(|x| x + kept.sum(..).item()).is_ok());
    trace(|x| {
        assert!(trace(|y| y + x).unwrap_err().to_string().contains("another trace"));
        x.clone()
    })
    .unwrap();
}

#[test]
fn inputs_and_names_are_checked() {
    let input = || jit::Input::new(&X::ones([2]));
    assert!(jit::trace(input().free(1), |x| -x).unwrap_err().to_string().contains("axis 1"));
    assert!(jit::trace(input(), |_| Vec::<X>::new()).unwrap_err().to_string().contains("no tensor"));
    assert!(
        jit::trace((input().name("a"), input().name("a")), |a, b| a + b).unwrap_err().to_string().contains("\"a\"")
    );
    let program = jit::trace(input().name("a"), |x| -x).unwrap();
    assert!(program.clone().with_output_names(["a"]).is_err());
    assert!(program.with_output_names(["b", "c"]).is_err());
}
