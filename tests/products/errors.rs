//! Bad shapes and equations are refused with their cause.

use tensor_core::prelude::*;

fn zeros(shape: &[usize]) -> Tensor<f32> {
    Tensor::zeros(shape)
}

#[test]
fn matmul_names_both_shapes_and_the_cause() {
    let cases: [(&[usize], &[usize], &str); 5] = [
        (&[2, 3], &[4, 5], "3 columns, but the right side has 4 rows"),
        (&[2, 1], &[3], "1 columns, but the right side has 3 rows"),
        (&[], &[2], "the left side has no axes"),
        (&[2], &[], "the right side has no axes"),
        (&[2, 1, 1], &[3, 1, 1], "don't broadcast"),
    ];
    for (a, b, cause) in cases {
        let message = zeros(a).try_matmul(zeros(b)).err().unwrap().to_string();
        assert!(
            message.starts_with(&format!("matmul of shapes {a:?} and {b:?}")) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_result_that_is_too_large_is_an_error() {
    let message = zeros(&[1 << 40, 0]).try_matmul(zeros(&[0, 1 << 40])).err().unwrap().to_string();
    assert!(message.contains("overflows"), "{message}");
}

#[test]
#[should_panic(expected = "dot: needs two vectors of one size, but the shapes are [2, 2] and [2, 2]")]
fn dot_takes_only_vectors() {
    let _ = zeros(&[2, 2]).dot(zeros(&[2, 2]));
}

#[test]
#[should_panic(expected = "outer: needs two vectors, but the shapes are [2] and [2, 2]")]
fn outer_takes_only_vectors() {
    let _ = zeros(&[2]).outer(zeros(&[2, 2]));
}

#[test]
fn einsum_names_the_equation_and_the_cause() {
    let cases: [(&str, &[&[usize]], &str); 13] = [
        ("i", &[], "there are no operands"),
        ("i,j", &[&[2]], "has subscripts for 2 operands, but 1 were given"),
        ("i", &[&[2, 2]], "operand 0 has 2 axes, but 1 subscripts"),
        ("i,...jk", &[&[2], &[2]], "operand 1 has 1 axes, but 2 subscripts"),
        ("i1", &[&[2, 2]], "'1' is not a subscript"),
        ("é", &[&[2]], "'é' is not a subscript"),
        ("i->i->i", &[&[2]], "'-' is not a subscript"),
        ("..i", &[&[2]], "'.' is not a subscript"),
        ("...i...", &[&[2]], "only one `...`"),
        ("i->j", &[&[2]], "the output's subscript j is in no operand"),
        ("i->ii", &[&[2]], "the output repeats subscript i"),
        ("ii", &[&[1, 3]], "operand 0 repeats subscript i with sizes 1 and 3"),
        ("ij,j", &[&[2, 3], &[4]], "subscript j has sizes 3 and 4"),
    ];
    for (equation, shapes, cause) in cases {
        let operands: Vec<_> = shapes.iter().map(|shape| zeros(shape)).collect();
        let message = Tensor::try_einsum(equation, &operands).err().unwrap().to_string();
        assert!(message.starts_with(&format!("einsum {equation:?}")) && message.contains(cause), "{message}");
    }
}
