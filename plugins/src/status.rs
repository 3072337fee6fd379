//! Errors and flags, between their Rust and their C forms.

use crate::abi::*;
use rallier_core::link::Directions;
use std::ffi::c_char;
use std::io;

impl RallierError {
    pub(crate) const EMPTY: Self = Self {
        code: 0,
        text: [0; RALLIER_ERROR_TEXT],
    };

    /// Cuts `text` to fit, between characters.
    pub(crate) fn set(&mut self, code: i32, text: &str) {
        let text = &text[..text.floor_char_boundary(RALLIER_ERROR_TEXT - 1)];
        let bytes = text.bytes().map(|byte| if byte == 0 { b' ' } else { byte });
        for (place, byte) in self.text.iter_mut().zip(bytes.chain([0])) {
            *place = byte as c_char;
        }
        self.code = code;
    }

    /// Stores `error`, and returns its status.
    pub(crate) fn set_io(&mut self, error: &io::Error) -> i32 {
        self.set(error.raw_os_error().unwrap_or(0), &error.to_string());
        match error.kind() {
            io::ErrorKind::Unsupported => RALLIER_UNSUPPORTED,
            _ => RALLIER_FAILED,
        }
    }

    /// Empties it, and returns its text, or else its code's. The text need not be well formed.
    pub(crate) fn take(&mut self) -> Option<String> {
        let Self { code, text } = std::mem::replace(self, Self::EMPTY);
        let bytes = text.map(|each| each.to_ne_bytes()[0]);
        match bytes.split(|&byte| byte == 0).next().unwrap_or_default() {
            [] if code == 0 => None,
            [] => Some(io::Error::from_raw_os_error(code).to_string()),
            text => Some(String::from_utf8_lossy(text).into_owned()),
        }
    }

    /// The outcome of a call that returned `status`.
    pub(crate) fn take_io(&mut self, status: i32) -> io::Result<()> {
        let kind = match status {
            0.. => return Ok(()),
            RALLIER_UNSUPPORTED => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        let unexplained = || format!("the plugin returned status {status}, and gave no reason");
        Err(io::Error::new(
            kind,
            self.take().unwrap_or_else(unexplained),
        ))
    }
}

#[inline]
pub(crate) fn bits(directions: Directions) -> u32 {
    (u32::from(directions.send) * RALLIER_SEND) | (u32::from(directions.recv) * RALLIER_RECV)
}

#[inline]
pub(crate) fn directions(bits: u32) -> Directions {
    Directions {
        send: bits & RALLIER_SEND != 0,
        recv: bits & RALLIER_RECV != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_is_cut_between_characters() {
        let mut error = RallierError::EMPTY;
        error.set(0, &"é".repeat(1000));
        assert_eq!(error.take(), Some("é".repeat(509)));
        assert_eq!(error.take(), None);
    }

    #[test]
    fn a_text_with_no_end_stops_at_the_end_of_its_room() {
        let mut error = RallierError::EMPTY;
        error.text.fill(b'x' as c_char);
        assert_eq!(error.take(), Some("x".repeat(RALLIER_ERROR_TEXT)));
    }
}
