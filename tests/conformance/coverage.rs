//! The table is complete: each op has a row, and each row has cases for each of its dtypes.

use crate::fixture::DTYPES;
use crate::harness::CASES;
use crate::table;
use std::collections::BTreeSet;
use std::path::Path;

/// The public methods that compute nothing that PyTorch could be asked for.
const NO_OPS: [&str; 5] = [
    // Data in and out, and facts about a tensor.
    "new from_vec to_vec into_vec as_slice as_mut_slice iter as_ndarray item dtype shape dims size rank numel is_contiguous",
    // Where it is, and who shares it.
    "device to cpu cuda from_dlpack to_dlpack into_dlpack",
    // A cast under another name.
    "wide",
    // The state of autograd.
    "with_grad requires_grad is_leaf grad set_grad zero_grad retain_grad register_hook backward backward_with",
    // Random numbers come from another generator than PyTorch's, and are tested by their distributions.
    "rand rand_like randn randn_like randint randperm bernoulli multinomial exponential poisson standard_gamma beta dirichlet",
];

#[test]
fn every_op_has_a_row() {
    let mut methods = BTreeSet::new();
    scan(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tensor-core/src"), &mut methods);
    let rows: BTreeSet<_> = table::rows().map(|row| row.op().to_string()).filter(|op| !op.contains('.')).collect();
    let listed: BTreeSet<_> = NO_OPS.iter().flat_map(|names| names.split(' ')).map(String::from).collect();
    let known = &rows | &listed;
    let missing: Vec<_> = methods.difference(&known).collect();
    assert!(missing.is_empty(), "{missing:?} need rows in tests/conformance/table/, or belong in NO_OPS");
    let unseen: Vec<_> = known.difference(&methods).collect();
    assert!(unseen.is_empty(), "the scan of the source did not find {unseen:?}");
}

/// The modules that are features, and whether each is on.
const FEATURES: [(&str, bool); 2] = [("linalg", cfg!(feature = "linalg")), ("fft", cfg!(feature = "fft"))];

#[test]
fn every_function_of_a_feature_is_recorded() {
    for (module, _) in FEATURES {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tensor-core/src/ops/{module}/mod.rs"));
        let text = std::fs::read_to_string(path).unwrap();
        let exports = text.split("pub use ").skip(1).map(|export| export.split_once("::").unwrap().1);
        let names = exports.flat_map(|names| names.split(|c: char| !c.is_alphanumeric() && c != '_'));
        for function in names.filter(|name| name.starts_with(char::is_lowercase)) {
            let op = format!("{module}.{}", function.trim_start_matches("try_"));
            assert!(CASES.keys().any(|row| row.split('/').next() == Some(&op)), "{op} needs a row");
        }
    }
}

/// Collects the public methods of `Tensor`, with `try_` twins under their op's name, and the public or primitive
/// entries of the op tables. It counts on rustfmt: an item starts in column 0, and so does the brace that ends it.
fn scan(path: &Path, found: &mut BTreeSet<String>) {
    if path.is_dir() {
        return path.read_dir().unwrap().for_each(|entry| scan(&entry.unwrap().path(), found));
    }
    let (mut inside, mut primitive) = (false, false);
    for line in std::fs::read_to_string(path).unwrap_or_default().lines() {
        let is_methods = line.starts_with("impl") && line.contains(" Tensor<") && !line.contains(" for ");
        inside = is_methods || line.ends_with("define_builtin_ops! {") || inside && line != "}";
        primitive |= line == "    #[primitive]";
        let public = line.strip_prefix("    pub fn ").or(line.strip_prefix("    pub const fn "));
        if let Some(rest) = public.or(line.strip_prefix("    fn ").filter(|_| primitive)).filter(|_| inside) {
            found.insert(rest.split(['<', '(']).next().unwrap().trim_start_matches("try_").to_string());
        }
        primitive &= !line.contains("fn ");
    }
}

#[test]
fn rows_and_recordings_match() {
    let rows: BTreeSet<_> = table::rows()
        .flat_map(|row| {
            DTYPES.into_iter().filter(|&dtype| (row.function)(dtype).is_some()).map(|dtype| (row.name, dtype))
        })
        .map(|(name, dtype)| format!("{name} {dtype}"))
        .collect();
    let is_off = |row: &str| FEATURES.iter().any(|(module, on)| !on && row.split('.').next() == Some(module));
    let answered = CASES.values().flatten().filter(|case| !case.refused && !is_off(&case.row));
    let recorded: BTreeSet<_> = answered.map(|case| format!("{} {}", case.row, case.dtype)).collect();
    let (unrecorded, unused): (Vec<_>, Vec<_>) =
        (rows.difference(&recorded).collect(), recorded.difference(&rows).collect());
    assert!(unrecorded.is_empty(), "scripts/record_conformance.py records nothing for {unrecorded:?}");
    assert!(unused.is_empty(), "no row replays {unused:?}");
}
