//! Whether this thread records ops.

use std::cell::Cell;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Whether ops on tracked tensors are recorded on this thread. They are, outside [`no_grad`].
#[inline]
pub fn is_grad_enabled() -> bool {
    ENABLED.get()
}

/// Runs `work` without recording ops, on this thread only.
#[doc(alias = "inference_mode")]
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    with_mode(false, work)
}

/// Records ops again inside [`no_grad`].
pub fn enable_grad<R>(work: impl FnOnce() -> R) -> R {
    with_mode(true, work)
}

fn with_mode<R>(enabled: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            ENABLED.set(self.0);
        }
    }
    let _restore = Restore(ENABLED.replace(enabled));
    work()
}
