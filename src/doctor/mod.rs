//! What `rallier doctor` finds: the settings of this process, and which links of a job work.

mod pairs;
mod survey;

pub use pairs::{Pairs, test_pairs};
pub use survey::{Survey, survey, transport};
