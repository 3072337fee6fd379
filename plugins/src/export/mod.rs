//! The plugin's side: Rust backends behind C tables.

mod collectives;
mod transport;

use crate::abi::*;
use rallier_core::log::{self, Level};
use std::any::Any;
use std::ffi::CString;
use std::fmt::Arguments;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

/// Makes this `cdylib` a plugin: `export!(transport: MyBackend)` for a
/// [`Backend`](crate::link::Backend), or `export!(collectives: MyBackend)` for a
/// [`CollectiveBackend`](crate::communicator::CollectiveBackend).
///
/// The expression is evaluated once, when the plugin is loaded. A panic in the backend becomes an
/// error at the host, unless the crate is built with `panic = "abort"`. Lines written with
/// [`log::write`] go to the host's log.
#[macro_export]
macro_rules! export {
    ($($table:ident: $backend:expr),+ $(,)?) => {
        /// The plugin's entry point.
        ///
        /// # Safety
        ///
        /// The caller must keep the rules of `rallier_plugin.h`.
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn rallier_plugin_entry(
            host: *const $crate::abi::RallierHost,
            error: *mut $crate::abi::RallierError,
        ) -> *const $crate::abi::RallierPlugin {
            static EXPORTED: $crate::Exported = $crate::Exported::new();
            let exports = || $crate::Exports::new()$(.$table($backend))+;
            // SAFETY: the host passes its table, and lends an error.
            unsafe { EXPORTED.enter(host, error, exports) }
        }
    };
}

/// A plugin's tables. Each word that [`export!`] takes is a method that adds one.
pub struct Exports(RallierPlugin);

// SAFETY: the tables never change once they are made, and backends are `Send` and `Sync`.
unsafe impl Send for Exports {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exports {}

impl Exports {
    #[allow(clippy::new_without_default, missing_docs)]
    pub fn new() -> Self {
        Self(RallierPlugin {
            size: size_of_table::<RallierPlugin>(),
            version: RALLIER_ABI_VERSION,
            name: std::ptr::null(),
            transport: std::ptr::null(),
            collectives: std::ptr::null(),
        })
    }

    fn named(mut self, name: &str) -> Self {
        self.0.name = c_string(name).into_raw();
        self
    }
}

/// The tables of one [`export!`], made at the first call.
pub struct Exported(OnceLock<Exports>);

impl Exported {
    #[allow(clippy::new_without_default, missing_docs)]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// # Safety
    ///
    /// As for [`RallierEntry`].
    pub unsafe fn enter(
        &'static self,
        host: *const RallierHost,
        error: *mut RallierError,
        exports: impl FnOnce() -> Exports,
    ) -> *const RallierPlugin {
        // A host that is linked together with the plugin shares its log already.
        if !std::ptr::eq(host, &crate::load::HOST) {
            // SAFETY: a host's table lasts, and has these fields in every version.
            HOST.get_or_init(|| unsafe { *host });
            log::set_sink(log_through_host);
        }
        let mut plugin = std::ptr::null();
        let make = || {
            plugin = &self.0.get_or_init(exports).0;
            Ok(())
        };
        // SAFETY: the host lends `error`.
        unsafe { report(error, make) };
        plugin
    }
}

static HOST: OnceLock<RallierHost> = OnceLock::new();

fn log_through_host(level: Level, message: Arguments) {
    let level = match level {
        Level::Warn => RALLIER_LOG_WARN,
        Level::Info => RALLIER_LOG_INFO,
        _ => RALLIER_LOG_DEBUG,
    };
    if let Some(log) = HOST.get().and_then(|host| host.log) {
        // SAFETY: the text ends with a zero byte, and outlives the call.
        unsafe { log(level, c_string(&message.to_string()).as_ptr()) };
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Runs `call`. A panic stops here, and becomes its text.
#[inline]
fn guard<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(describe_panic)
}

#[cold]
fn describe_panic(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    match text.or(panic.downcast_ref::<&str>().copied()) {
        Some(text) => format!("the plugin panicked: {text}"),
        None => {
            // Dropping an unknown value could panic again.
            std::mem::forget(panic);
            "the plugin panicked".into()
        }
    }
}

/// Runs `call`, and returns its status, with any error or panic stored in `error`.
///
/// # Safety
///
/// `error` must be valid for writes.
unsafe fn report(error: *mut RallierError, call: impl FnOnce() -> io::Result<()>) -> i32 {
    // SAFETY: the caller's promise.
    let error = unsafe { &mut *error };
    let outcome = guard(|| call().map_or_else(|problem| error.set_io(&problem), |()| RALLIER_OK));
    outcome.unwrap_or_else(|panic| error.set_io(&io::Error::other(panic)))
}
