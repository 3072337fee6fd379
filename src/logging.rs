//! The library's log. Use these macros, which take `format!` arguments, instead of `tracing`'s.
//!
//! A program's own `tracing` subscriber gets every event. Without one, events go to standard
//! error, down to the level in `RALLIER_LOG`. The library installs no subscriber, because a
//! process can do that only once, and the program may want to later.

use std::fmt;
use std::io::Write;
use std::sync::LazyLock;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

pub(crate) const VARIABLE: &str = "RALLIER_LOG";

// A malformed value is reported with the other variables, when a gang is made.
static LEVEL: LazyLock<LevelFilter> = LazyLock::new(|| {
    let text = std::env::var(VARIABLE).unwrap_or_default();
    parse_level(text.trim()).unwrap_or(LevelFilter::WARN)
});

/// Reads `RALLIER_LOG` now, so that no background thread has to read the environment.
pub(crate) fn init() {
    LazyLock::force(&LEVEL);
    rallier_core::log::set_sink(from_backend);
}

fn from_backend(level: rallier_core::log::Level, message: fmt::Arguments) {
    use rallier_core::log::Level;
    match level {
        Level::Warn => event!(WARN, "{message}"),
        Level::Info => event!(INFO, "{message}"),
        _ => event!(DEBUG, "{message}"),
    }
}

pub(crate) fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    match text.to_lowercase().trim_start_matches("rallier=") {
        "off" | "none" | "0" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" => Ok(LevelFilter::TRACE),
        _ => Err("off, error, warn, info, debug or trace"),
    }
}

pub(crate) fn program_has_subscriber() -> bool {
    tracing::dispatcher::get_default(|current| !current.is::<NoSubscriber>())
}

pub(crate) fn print(level: tracing::Level, message: fmt::Arguments) {
    if level <= *LEVEL {
        // One write, so that ranks that share a terminal do not mix their lines.
        let line = format!("rallier {level} [pid {}] {message}\n", std::process::id());
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

macro_rules! event {
    ($level:ident, $($message:tt)+) => {
        if $crate::logging::program_has_subscriber() {
            ::tracing::event!(::tracing::Level::$level, $($message)+)
        } else {
            $crate::logging::print(::tracing::Level::$level, format_args!($($message)+))
        }
    };
}

macro_rules! warning {
    ($($message:tt)+) => { $crate::logging::event!(WARN, $($message)+) };
}

macro_rules! info {
    ($($message:tt)+) => { $crate::logging::event!(INFO, $($message)+) };
}

macro_rules! debug {
    ($($message:tt)+) => { $crate::logging::event!(DEBUG, $($message)+) };
}

// A macro that is defined as `warn` cannot be exported: the attribute has that name.
pub(crate) use {debug, event, info, warning as warn};
