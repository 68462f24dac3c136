//! Bytes between JavaScript and Rust; `module.js` is the other side. A larger program would use `wasm-bindgen`.

use std::cell::RefCell;

thread_local! {
    /// A call's argument, and then its answer or the text of its error.
    static MAILBOX: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(no_mangle)]
extern "C" fn resize_mailbox(len: usize) {
    MAILBOX.set(vec![0; len]);
}

#[unsafe(no_mangle)]
extern "C" fn mailbox_start() -> *mut u8 {
    MAILBOX.with_borrow_mut(|bytes| bytes.as_mut_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn mailbox_len() -> usize {
    MAILBOX.with_borrow(Vec::len)
}

/// Replaces the argument by the answer, and says whether that went well.
pub fn answer(work: impl FnOnce(Vec<u8>) -> Result<Vec<u8>, Box<dyn std::error::Error>>) -> bool {
    // A panic ends in a trap, which carries no message.
    std::panic::set_hook(Box::new(|panic| MAILBOX.set(panic.to_string().into_bytes())));
    let outcome = work(MAILBOX.take());
    let is_ok = outcome.is_ok();
    MAILBOX.set(outcome.unwrap_or_else(|error| error.to_string().into_bytes()));
    is_ok
}
