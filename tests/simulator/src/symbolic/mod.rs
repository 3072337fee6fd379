//! The symbolic check: schedules run on formulas in place of numbers.
//!
//! A schedule passes if
//! - each output element holds exactly the contributions that it should, each once, combined in
//!   the same order at every rank, and a mean is scaled so that it cannot overflow;
//! - its sends and receives pair up, and finish over links that hold nothing;
//! - no step leaves its buffers or the scratch, reads what nobody wrote, overwrites what it has
//!   yet to send, or lets a send run ahead of its data;
//! - no rank can leave a barrier before all have entered;
//! - its rounds and bytes are those at the head of its file.

mod clock;
mod formula;
mod machine;
mod memory;
mod sweep;
mod term;
#[cfg(test)]
mod tests;

pub use self::formula::{Formula, Letters};
pub use self::sweep::{check_costs, check_hosts, check_layouts};

/// What is wrong, if anything is.
pub type Verdict<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($condition:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($problem)+));
        }
    };
}
pub(crate) use ensure;
