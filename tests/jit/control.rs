//! Captured control flow. Each function is traced on every case, so on every path through it.

use crate::{any, harness::agree};
use tensor_core::{jit, prelude::*};

fn agree_on_numbers(name: &str, numbers: &[i64], function: fn(&Tensor<i64>) -> Tensor<i64>) {
    let cases: Vec<_> = numbers.iter().map(|&number| Tensor::<i64>::new(number)).collect();
    agree(name, &[], &cases, &|x| any![function(x)]);
}

#[to_static]
fn classify(x: &Tensor<i64>) -> Tensor<i64> {
    let mut bonus = x.zeros_like();
    let class = if x.lt(0).item() {
        -x
    } else if x.eq(0).item() {
        bonus += 100;
        Tensor::new(7)
    } else {
        x * 2
    };
    class + bonus
}

#[test]
fn branches() {
    assert_eq!([-3, 0, 4].map(|x| classify(&Tensor::new(x)).item()), [3, 107, 8]);
    agree_on_numbers("branches", &[-3, 0, 4], classify);
}

#[to_static]
fn collatz_steps(start: &Tensor<i64>) -> Tensor<i64> {
    let (mut n, mut steps) = (start.clone(), Tensor::new(0));
    while n.gt(1).item() {
        n = if n.remainder(2).eq(0).item() { n.floor_divide(2) } else { n * 3 + 1 };
        steps += 1;
    }
    steps
}

#[test]
fn a_while_loop_that_may_run_zero_times() {
    assert_eq!(collatz_steps(&Tensor::new(27)).item(), 111);
    agree_on_numbers("while", &[1, 6, 27], collatz_steps);
}

#[to_static]
fn with_break(limit: &Tensor<i64>) -> Tensor<i64> {
    let mut power = limit.ones_like();
    loop {
        if power.gt(limit).item() {
            break;
        }
        power *= 2;
    }
    power
}

#[to_static]
fn with_continue(limit: &Tensor<i64>) -> Tensor<i64> {
    let (mut i, mut total) = (limit.zeros_like(), limit.zeros_like());
    while i.lt(limit).item() {
        i += 1;
        if i.remainder(3).eq(0).item() {
            continue;
        }
        total += &i;
    }
    total
}

#[to_static]
fn with_both(limit: &Tensor<i64>) -> Tensor<i64> {
    let (mut i, mut total) = (limit.zeros_like(), limit.zeros_like());
    while i.lt(20).item() {
        i += 1;
        if i.ge(limit).item() {
            total *= 10;
            break;
        } else if i.remainder(2).eq(0).item() {
            total -= 1;
            continue;
        }
        total += &i;
    }
    total
}

#[test]
fn break_and_continue() {
    agree_on_numbers("break", &[0, 1, 100], with_break);
    agree_on_numbers("continue", &[0, 3, 10], with_continue);
    agree_on_numbers("break-continue", &[0, 3, 10, 50], with_both);
}

#[to_static]
fn count_primes(limit: &Tensor<i64>) -> Tensor<i64> {
    let (mut n, mut count) = (limit.ones_like(), limit.zeros_like());
    'numbers: while n.lt(limit).item() {
        n += 1;
        let mut divisor = n.full_like(2);
        loop {
            if (&divisor * &divisor).gt(&n).item() {
                break;
            }
            if n.remainder(&divisor).eq(0).item() {
                continue 'numbers;
            }
            if divisor.gt(4).item() {
                break 'numbers;
            }
            divisor += 1;
        }
        count += 1;
    }
    count
}

#[test]
fn nested_loops_with_labels() {
    assert_eq!([1, 20, 99].map(|x| count_primes(&Tensor::new(x)).item()), [0, 8, 9]);
    agree_on_numbers("nested", &[1, 2, 20, 99], count_primes);
}

#[to_static]
fn first_weights_that_reach(goal: &Tensor<i64>) -> Tensor<i64> {
    let mut total = goal.zeros_like();
    for (i, weight) in [5, 7, 11, 13, 17].into_iter().enumerate() {
        if i == 1 {
            continue;
        }
        if total.ge(goal).item() {
            break;
        }
        total += weight;
    }
    total
}

#[to_static]
fn leaves_two_fors(goal: &Tensor<i64>) -> Tensor<i64> {
    let mut total = goal.zeros_like();
    'rows: for row in 0..3 {
        for column in 0..3 {
            total += row * 3 + column;
            if total.gt(goal).item() {
                break 'rows;
            }
            if total.remainder(4).eq(3).item() {
                continue 'rows;
            }
        }
        total += 100;
    }
    total
}

#[to_static]
fn long_for(goal: &Tensor<i64>) -> Tensor<i64> {
    let mut total = goal.zeros_like();
    for _ in 0..100 {
        total += 1;
        if total.ge(goal).item() {
            break;
        }
    }
    total
}

#[test]
fn a_for_unrolls_around_a_captured_break() {
    agree_on_numbers("for", &[0, 6, 20, 1000], first_weights_that_reach);
    agree_on_numbers("for-nested", &[-1, 5, 50, 1000], leaves_two_fors);
    agree_on_numbers("for-long", &[3, 1000], long_for);
}

#[to_static]
fn calls_others(x: &Tensor<i64>) -> Tensor<i64> {
    let mut total = x.zeros_like();
    while total.lt(x).item() {
        total += collatz_steps(&(&total + 2)) + classify(&total).remainder(3);
    }
    with_break(&total)
}

#[test]
fn calls_between_static_functions() {
    agree_on_numbers("calls", &[0, 5, 40], calls_others);
}

#[to_static]
fn guarded(x: &Tensor<i64>) -> Tensor<i64> {
    let mut y = x.clone();
    if x.gt(0).item() && x.lt(3).item() {
        y = Tensor::new([10, 20, 30]).index_select(0, &x.unsqueeze(0)).sum(..).floor_divide(x);
        // Would never end for a negative example.
        let mut rest = x.clone();
        while rest.ne(0).item() {
            rest -= 1;
            y += 1;
        }
    }
    if x.eq(0).item() || !x.full_like(12).remainder(x).eq(0).item() {
        y -= 1000;
    }
    y
}

#[to_static]
fn largest_positive(x: &Tensor<f32>) -> Tensor<f32> {
    let positive = x.gt(0);
    if positive.any(..).item() { x.masked_select(&positive).max(..) } else { Tensor::new(-1.0) }
}

#[test]
fn a_branch_that_the_example_skips_raises_no_error() {
    agree_on_numbers("guarded", &[0, -4, 2, 7], guarded);
    let cases = [Tensor::new([-1.0, -2.0]), Tensor::new([3.0, -2.0, 5.0])];
    agree("guarded-empty", &[0], &cases, &|x| any![largest_positive(x)]);
}

#[to_static]
fn fibonacci_below(limit: &Tensor<i64>) -> Tensor<i64> {
    let mut numbers = Tensor::new([[1, 1]]);
    while numbers.select(1, -1).lt(limit).item() {
        let rows = numbers.size(0);
        let next = numbers.slice((.., -2..)).sum(1).reshape([rows, 1]);
        numbers = Tensor::cat(&[numbers, next], 1);
    }
    numbers
}

#[test]
fn a_carried_tensor_may_grow() {
    assert_eq!(fibonacci_below(&Tensor::new(6)).to_vec(), [1, 1, 2, 3, 5, 8]);
    agree_on_numbers("grows", &[0, 6, 100], fibonacci_below);
}

#[to_static]
fn fill_cache(count: &Tensor<i64>) -> Tensor<i64> {
    let (mut cache, mut i) = (Tensor::zeros([2, 3]), count.zeros_like());
    while i.lt(count).item() {
        i += 1;
        let shifted = cache.slice((.., 1..)) + &i;
        cache.slice_assign((.., ..2), &shifted);
    }
    cache
}

#[test]
fn a_write_in_place_is_carried() {
    agree_on_numbers("cache", &[0, 1, 4], fill_cache);
}

#[test]
fn the_file_holds_control_flow_and_the_listing_names_its_lines() {
    let line = line!() + 4;
    #[to_static]
    fn halve(x: &Tensor<f32>) -> Tensor<f32> {
        let mut y = x.clone();
        while y.sum(..).gt(1).item() {
            y = y * 0.5 + x.tanh() * 0.0;
        }
        y
    }
    let listing = jit::trace(jit::Input::new(&Tensor::<f32>::ones([4])), halve).unwrap().to_string();
    for (word, line, column) in [("loop", line, 9), ("sum", line, 17), ("mul", line + 1, 17), ("tanh", line + 1, 29)] {
        let origin = format!("control.rs:{line}:{column}");
        assert!(
            listing.lines().any(|row| row.contains(word) && row.ends_with(&origin)),
            "{word} at {origin}:\n{listing}"
        );
    }
}
