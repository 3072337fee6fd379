//! Pass 6: makes one edge for each value and each other stage that reads it.

use super::index::Index;
use super::propagate::Layout;
use super::refuse;
use crate::Result;
use crate::pipeline::Edge;
use crate::pipeline::value::Cut;

/// The edges, sorted and tagged by nothing but stages and names, so that all ranks agree.
pub(super) fn cut(index: &Index, layout: &Layout, gradients: &[bool]) -> Result<Vec<Edge>> {
    let mut crossings = Vec::new();
    for (to, contents) in layout.stages.iter().enumerate() {
        for &number in &contents.needs {
            if let Some(from) = layout.origin(index, number).filter(|&from| from != to) {
                crossings.push((from, to, &index.values[number].0.name, number));
            }
        }
    }
    crossings.sort_unstable();
    let edges = crossings
        .into_iter()
        .zip(0..)
        .map(|((from, to, name, number), tag)| {
            let value = index.values[number].0;
            let element = value.element.ok_or_else(|| {
                refuse(format!(
                    "{name:?} would cross from stage {from} to stage {to}, but has no known tensor \
                 type; declare its type, or cut elsewhere"
                ))
            })?;
            if value.cut == Cut::Quantised {
                return Err(refuse(format!(
                    "{name:?} would cross from stage {from} to stage {to}, which parts a quantised \
         operator from its QuantizeLinear node; label both alike"
                )));
            }
            let (shape, bytes, gradient) = (value.shape.clone(), value.bytes, gradients[number]);
            Ok(Edge {
                tag,
                value: name.clone(),
                from,
                to,
                element,
                shape,
                bytes,
                gradient,
            })
        });
    edges.collect()
}
