//! Runs a check over every case of every row, and reports all the rows that fail.

use crate::fixture::{self, Case};
use crate::row::Row;
use crate::{device, table};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, Once, PoisonError};
use std::thread;
use tensor_core::cpu::Level;
use tensor_core::{DType, Device};

/// `Err` says what is wrong.
pub type Outcome = Result<(), String>;

/// The recorded cases, by the name of their row.
pub static CASES: LazyLock<BTreeMap<String, Vec<Case>>> = LazyLock::new(|| {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    fixture::read_all().into_iter().for_each(|case| rows.entry(case.row.clone()).or_default().push(case));
    rows
});

/// The vector level belongs to the process, so passes take turns. Each spreads its rows over the cores.
pub static TURN: Mutex<()> = Mutex::new(());

/// Checks every case at the default vector level. A panic in `check` fails that case alone.
#[track_caller]
pub fn check_each(check: impl Fn(&Row, &Case) -> Outcome + Sync) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    report(&failures(&check));
}

/// Checks every case at every vector level of this CPU.
#[track_caller]
pub fn check_each_at_every_level(check: impl Fn(&Row, &Case) -> Outcome + Sync) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let default = Level::current();
    let mut all = Vec::new();
    for level in Level::available().into_iter().filter(|&level| device::chosen() == Device::Cpu || level == default) {
        level.force();
        all.extend(failures(&check).into_iter().map(|failure| format!("[{level}] {failure}")));
    }
    default.force();
    report(&all);
}

#[track_caller]
pub fn report(failures: &[String]) {
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

pub fn failures(check: &(dyn Fn(&Row, &Case) -> Outcome + Sync)) -> Vec<String> {
    let only = std::env::var("CONFORMANCE_OPS").ok();
    let chosen = |row: &&Row| only.as_ref().is_none_or(|ops| ops.split(',').any(|op| op == row.op()));
    let rows: Vec<&Row> = table::rows().filter(chosen).collect();
    assert!(!rows.is_empty(), "CONFORMANCE_OPS names no op");
    let dtypes = std::env::var("CONFORMANCE_DTYPES").ok();
    let dtypes: Option<Vec<DType>> = dtypes.map(|names| names.split(',').map(|name| name.parse().unwrap()).collect());
    let wanted = |case: &&Case| dtypes.as_ref().is_none_or(|dtypes| dtypes.contains(&case.dtype));
    let (next, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let Some(row) = rows.get(next.fetch_add(1, Ordering::Relaxed)) {
            for case in CASES.get(row.name).into_iter().flatten().filter(wanted) {
                let outcome = caught(|| check(row, case)).unwrap_or_else(|panic| Err(format!("panic: {panic}")));
                failures.lock().unwrap().extend(outcome.err().map(|error| format!("{case}: {error}")));
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| device::chosen().scope(work));
        }
    });
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    failures
}

thread_local! {
    /// The file that this thread's last panic blamed.
    pub static BLAMED: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `work`, and returns the message of its panic without printing it.
pub fn caught<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            BLAMED.set(info.location().map_or("", |at| at.file()).into());
            if !QUIET.get() {
                print(info);
            }
        }));
    });
    let before = QUIET.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    QUIET.set(before);
    result.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"no message").to_string(),
    })
}
