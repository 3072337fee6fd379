//! The TCP backend.
