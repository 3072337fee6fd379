//! What `rallier doctor` finds: the settings of this process, which links of a job work, and how fast.

mod findings;
mod pairs;
mod speeds;
mod survey;

pub use pairs::{Pairs, test_pairs};
pub use survey::{Survey, survey, transport};
