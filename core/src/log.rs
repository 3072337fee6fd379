//! How a backend writes to the library's log, whether it is compiled in or loaded as a plugin.

use core::fmt::Arguments;
use std::sync::OnceLock;

/// How much a line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Something works worse than the user expects. Shown by default.
    Warn,
    /// A choice that was made, such as a device.
    Info,
    /// Anything else.
    Debug,
}

static SINK: OnceLock<fn(Level, Arguments)> = OnceLock::new();

/// Logs one line: `write(Level::Info, format_args!("using {device}"))`.
pub fn write(level: Level, message: Arguments) {
    if let Some(sink) = SINK.get() {
        sink(level, message);
    }
}

/// Says where lines go. The first call wins.
pub fn set_sink(sink: fn(Level, Arguments)) {
    SINK.get_or_init(|| sink);
}
