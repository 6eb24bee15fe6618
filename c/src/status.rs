//! How a call fails: with a status, and a message that its thread can fetch.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use emberline::{Error, Result};

/// What became of a call. After any but `EMBERLINE_STATUS_OK`, `emberline_last_error` says more.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum EmberlineStatus {
    Ok = 0,
    /// A null pointer, text that is not UTF-8, or a value out of range.
    InvalidInput = 1,
    /// The model cannot be found, read or run.
    Model = 2,
    /// The conversation does not fit in the context.
    ContextFull = 3,
    /// A budget is too small, or memory ran out.
    Memory = 4,
    /// The GPU failed. Free the model, and load it again.
    Device = 5,
    Cancelled = 6,
    /// A fault in Emberline itself.
    Internal = 7,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last call that failed, or an empty one. It lasts until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn emberline_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs `work`, and turns its error or its panic into a status.
pub(crate) fn guarded(work: impl FnOnce() -> Result<()>) -> EmberlineStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return EmberlineStatus::Ok,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(_) => (EmberlineStatus::Internal, "Emberline crashed in this call: please report it".into()),
    };
    // A thread that is ending has no place for the message.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

fn status_of(error: &Error) -> EmberlineStatus {
    match error {
        Error::InvalidInput(_) => EmberlineStatus::InvalidInput,
        Error::ContextFull { .. } => EmberlineStatus::ContextFull,
        Error::Budget { .. } | Error::OutOfMemory(_) => EmberlineStatus::Memory,
        Error::Device(_) => EmberlineStatus::Device,
        Error::Cancelled => EmberlineStatus::Cancelled,
        _ => EmberlineStatus::Model,
    }
}

pub(crate) fn is_null(name: &str) -> Error {
    Error::InvalidInput(format!("{name} is null"))
}

/// `None` for a null pointer. `name` is what an error calls the text.
///
/// # Safety
/// `pointer` is null, or points to bytes that end with a zero and outlive the result.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map(Some).map_err(|_| Error::InvalidInput(format!("{name} is not UTF-8")))
}
