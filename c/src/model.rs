//! Models, and the switch that cancels a load or a reply.

use std::ffi::c_char;
use std::ptr::null_mut;

use emberline::{Cancel, Model};

use crate::status::{EmberlineStatus, guarded, is_null, text};

/// A loaded model. Any number of threads may chat with it at once.
pub struct EmberlineModel(pub(crate) Model);

/// A switch that another thread can throw. It cannot be reset.
pub struct EmberlineCancel(pub(crate) Cancel);

/// How to load a model. A field that is zero or null has its default.
#[repr(C)]
pub struct EmberlineLoadOptions {
    /// "auto", "cpu", an adapter's index, or part of its name.
    pub device: *const c_char,
    /// The most bytes of VRAM to take.
    pub vram_budget: u64,
    /// The most bytes of RAM to take.
    pub ram_budget: u64,
    /// The tokens that a conversation and its reply may have together.
    pub context: usize,
    pub threads: usize,
    /// Jinja source that replaces the model's chat template.
    pub chat_template: *const c_char,
    pub cancel: *const EmberlineCancel,
}

/// Loads a model by any name that the command line takes, and downloads it if need be. `*model` is null after a failure.
///
/// # Safety
/// Each pointer is null or valid, and each text ends with a zero. Null `options` are the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emberline_model_load(
    name: *const c_char,
    options: *const EmberlineLoadOptions,
    model: *mut *mut EmberlineModel,
) -> EmberlineStatus {
    // SAFETY: the caller's promise.
    guarded(|| unsafe {
        if model.is_null() {
            return Err(is_null("model"));
        }
        model.write(null_mut());
        let mut builder = Model::builder(text(name, "name")?.ok_or_else(|| is_null("name"))?);
        if let Some(options) = options.as_ref() {
            if let Some(device) = text(options.device, "device")? {
                builder = builder.device(device);
            }
            if let Some(template) = text(options.chat_template, "chat_template")? {
                builder = builder.chat_template(template);
            }
            if let Some(cancel) = options.cancel.as_ref() {
                builder = builder.cancel(cancel.0.clone());
            }
            builder = with_limits(builder, options);
        }
        model.write(Box::into_raw(Box::new(EmberlineModel(builder.load()?))));
        Ok(())
    })
}

fn with_limits(mut builder: emberline::ModelBuilder, options: &EmberlineLoadOptions) -> emberline::ModelBuilder {
    if options.vram_budget > 0 {
        builder = builder.vram_budget(options.vram_budget);
    }
    if options.ram_budget > 0 {
        builder = builder.ram_budget(options.ram_budget);
    }
    if options.context > 0 {
        builder = builder.context(options.context);
    }
    if options.threads > 0 {
        builder = builder.threads(options.threads);
    }
    builder
}

/// Frees a model. Null is ignored.
///
/// # Safety
/// `model` came from `emberline_model_load`, and no call uses it now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emberline_model_free(model: *mut EmberlineModel) {
    if !model.is_null() {
        guarded(|| {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(model) });
            Ok(())
        });
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn emberline_cancel_new() -> *mut EmberlineCancel {
    Box::into_raw(Box::new(EmberlineCancel(Cancel::new())))
}

/// Ends every load and reply that was given this switch, within a token or a chunk of a prompt. Null is ignored.
///
/// # Safety
/// `cancel` came from `emberline_cancel_new`, and has not been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emberline_cancel(cancel: *const EmberlineCancel) {
    // SAFETY: the caller's promise.
    if let Some(cancel) = unsafe { cancel.as_ref() } {
        cancel.0.cancel();
    }
}

/// Frees a switch. Null is ignored.
///
/// # Safety
/// `cancel` came from `emberline_cancel_new`, and no call uses it now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emberline_cancel_free(cancel: *mut EmberlineCancel) {
    if !cancel.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(cancel) });
    }
}
