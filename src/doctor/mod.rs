//! What `rallier doctor` prints. This serves the command alone, and may change in any release.

mod pairs;
mod survey;

pub use pairs::{Pairs, test_pairs};
pub use survey::{Survey, survey, transport};
