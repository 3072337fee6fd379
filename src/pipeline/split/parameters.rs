//! Pass 4: colours each parameter with the stages that use it.

use super::index::{Index, Source};
use super::spread::Layout;

/// For each parameter, its stages in rising order.
pub(super) fn colour_parameters(index: &Index, layout: &Layout) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); index.graph.parameters.len()];
    for (stage, members) in layout.stages.iter().enumerate() {
        for &value in &members.needs {
            if let Source::Parameter(parameter) = index.values[value].1 {
                users[parameter].push(stage);
            }
        }
    }
    users
}
