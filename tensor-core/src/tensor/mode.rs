//! Whether this thread records ops.

use std::cell::Cell;
use std::panic::Location;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(true) };
    /// The line of the op whose derivative is being recorded.
    static DIFFERENTIATED: Cell<Option<&'static Location<'static>>> = const { Cell::new(None) };
}

/// Runs the derivative of an op from the line `at`. Errors in the gradients of that derivative then name this line.
#[inline]
pub(crate) fn differentiating<R>(at: &'static Location<'static>, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<&'static Location<'static>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            DIFFERENTIATED.set(self.0);
        }
    }
    let _restore = Restore(DIFFERENTIATED.replace(Some(at)));
    work()
}

/// The line to blame for an op that is recorded at `at`: the user's, where that is a line of one of our derivatives.
#[inline]
pub(super) fn blamed(at: &'static Location<'static>) -> &'static Location<'static> {
    let sources = &file!()[..file!().len() - "tensor/mode.rs".len()];
    DIFFERENTIATED.get().filter(|_| at.file().starts_with(sources)).unwrap_or(at)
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
