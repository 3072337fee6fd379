//! The parts of `nccl.h` and `cuda.h` that the backend uses, under their C names. A test compiles
//! all of it against NVIDIA's headers.

#![allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unsafe_code
)]

pub mod cuda;
pub mod nccl;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
pub use std::ffi::{c_char, c_int, c_uint, c_void};

pub type size_t = usize;

/// Declares a library's integer types, constants and functions.
macro_rules! library {
    (
        $(type $alias:ident = $aliased:ty;)*
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(fn $function:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*
    ) => {
        $(pub type $alias = $aliased;)*
        $(pub const $constant: $kind = $value;)*

        pub struct Functions {
            $(pub $function: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl Functions {
            /// Looks every function up. They stay valid, because `library` is never unloaded.
            pub fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the type is the one that the library's header gives this name.
                    $($function: *unsafe { library.get(stringify!($function).as_bytes()) }?,)*
                })
            }
        }

        #[cfg(test)]
        pub(super) const DECLARED: super::tests::Declared = super::tests::Declared {
            sizes: &[$((stringify!($alias), size_of::<$alias>())),*],
            constants: &[$((stringify!($constant), $constant as i64)),*],
            functions: &[$((stringify!($function), stringify!($result), &[$(stringify!($type)),*])),*],
        };
    };
}
use library;

/// Opens `file` for good, from wherever the dynamic linker finds it.
pub fn open(file: &str) -> Result<&'static libloading::Library, libloading::Error> {
    // SAFETY: this runs the initialisers of NVIDIA's libraries, as linking to them would.
    let library = unsafe { libloading::Library::new(file) }?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
/// `text` must be null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_string_lossy().trim().into()
}
