//! Windows, documents and formulas in each form of attention, against plain ops.

use super::cases::limit;
use super::on_both_kernels;
use crate::score_cases::{Case, Documents, Formula, Passes};
use crate::support::gpu;
use tensor_core::prelude::*;

#[track_caller]
fn check_flash(case: Case) {
    let ways = case.check::<bf16>(gpu(), Passes::Backward, limit::<bf16>());
    // A kernel that differed from its twin would leave the work to that.
    let way = super::cases::expected_implementation();
    assert!(ways.len() == 2 && ways.iter().all(|own| own == way), "{ways:?} for {case:?}");
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn flash_attention_has_windows_and_documents() {
    on_both_kernels(false, || {
        let base = |queries, keys| Case {
            leading: [1, 2, 1],
            documents: Documents::Runs(150),
            ..Case::new(queries, keys, 64)
        };
        [
            base(330, 330).causal().window(140),
            Case { cached: true, documents: Documents::Runs(35), ..base(70, 200).window(65) },
            Case { documents: Documents::Scattered, ..base(200, 70).window(3) },
            base(3, 70).window(0),
        ]
        .into_iter()
        .for_each(check_flash);
    });
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn flash_attention_has_formulas_beside_a_learned_bias() {
    on_both_kernels(true, || {
        // The sum of the bias and the padding would be larger than the queries, so the padding joins the formula.
        let case = Case { formula: Formula::Capped, biases: &[&[2, 20, 75]], padded: true, ..Case::new(20, 75, 64) };
        check_flash(Case { cached: true, documents: Documents::Runs(62), ..case.causal() });
    });
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_step_of_decoding_has_them_all() {
    let step = Case { leading: [2, 4, 2], cached: true, ..Case::new(1, 300, 64).causal() };
    let all = Case { formula: Formula::Capped, documents: Documents::Runs(140), padded: true, ..step };
    let hiding = Case { formula: Formula::Hiding, lengths: [3, 40], causal: false, ..step };
    for case in [step.window(150), step.window(0), all, Case { lengths: [3, 290], ..all.window(9) }, hiding.window(2)] {
        assert_eq!(case.check::<f32>(gpu(), Passes::Forward, 2e-6), ["split keys"]);
    }
}
