//! Pass 4: finds the stages that use each parameter.

use super::index::{Index, Source};
use super::propagate::Layout;

/// For each parameter, its stages in rising order.
pub(super) fn parameter_users(index: &Index, layout: &Layout) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); index.graph.parameters.len()];
    for (stage, contents) in layout.stages.iter().enumerate() {
        for &value in &contents.needs {
            if let Source::Parameter(parameter) = index.values[value].1 {
                users[parameter].push(stage);
            }
        }
    }
    users
}
