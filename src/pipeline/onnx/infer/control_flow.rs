//! The outputs and costs of `If`, `Loop` and `Scan`.

use super::symbols::{shape_only, unknown};
use super::{Belief, Cost, Fact, Inference};
use crate::pipeline::ElementType;
use crate::pipeline::onnx::body::{Body, Operation};
use rten_shape_inference::{SymExpr, SymTensor};

impl<'a> Inference<'a> {
    pub(super) fn control_flow(
        &mut self,
        operation: &'a Operation,
        inputs: &[Option<Fact>],
    ) -> (Vec<Fact>, Cost) {
        let first = inputs.first().and_then(Option::as_ref);
        let first = match first.and_then(|first| first.tensor.values()) {
            Some(&[SymExpr::Value(value)]) => Some(value),
            _ => None,
        };
        match (operation.node.op(), &operation.bodies[..]) {
            ("If", [one, other]) => {
                let mut graphs = operation.node.attribute.iter().filter(|a| a.g.is_some());
                let then_is_first = graphs.next().is_some_and(|a| a.name == "then_branch");
                match first {
                    Some(flag) if (flag != 0) == then_is_first => self.run_body(one, Vec::new()),
                    Some(_) => self.run_body(other, Vec::new()),
                    None => self.either_branch(one, other),
                }
            }
            ("Loop", [body]) if inputs.len() == body.inputs.len() => {
                let (outputs, cost) = self.repeat(body, inputs, 2, inputs.len());
                // The largest count stands for a loop that only its condition ends.
                let turns = first.filter(|turns| (1..i32::MAX).contains(turns));
                let cost = Cost {
                    compute: cost.compute.saturating_mul(turns.unwrap_or(1) as u64),
                    guessed: cost.guessed || turns.is_none(),
                };
                (outputs, cost)
            }
            ("Scan", [body]) if inputs.len() == body.inputs.len() => {
                let scanned = operation.node.int("num_scan_inputs").unwrap_or(0) as usize;
                let (outputs, cost) =
                    self.repeat(body, inputs, 0, inputs.len().saturating_sub(scanned));
                (
                    outputs,
                    Cost {
                        guessed: true,
                        ..cost
                    },
                )
            }
            _ => (
                Vec::new(),
                Cost {
                    compute: 0,
                    guessed: true,
                },
            ),
        }
    }

    fn run_body(&mut self, body: &'a Body, given: Vec<(Fact, Belief)>) -> (Vec<Fact>, Cost) {
        self.enter(body);
        for (input, (fact, belief)) in body.inputs.iter().zip(given) {
            self.record(&input.view.name, fact, belief);
        }
        let mut total = Cost::default();
        for operation in &body.operations {
            let cost = self.run(operation);
            total.compute = total.compute.saturating_add(cost.compute);
            total.guessed |= cost.guessed;
        }
        let outputs = body
            .outputs
            .iter()
            .map(|o| self.fact(&o.view.name))
            .collect();
        self.scopes.pop();
        (outputs, total)
    }

    /// What holds whichever branch is taken, and the cost of the costlier one.
    fn either_branch(&mut self, one: &'a Body, other: &'a Body) -> (Vec<Fact>, Cost) {
        let [(one, one_cost), (other, other_cost)] =
            [one, other].map(|body| self.run_body(body, Vec::new()));
        let outputs = one.iter().zip(&other).map(|(one, other)| {
            let tensor = match (one.tensor.shape(), other.tensor.shape()) {
                (Some(a), Some(b)) if a.len() == b.len() => {
                    let dims = a.zip(b).map(|(a, b)| {
                        if a == b {
                            a
                        } else {
                            self.symbols.about(&a.max(&b))
                        }
                    });
                    SymTensor::from_shape(dims.collect())
                }
                _ => unknown(),
            };
            Fact {
                element: one.element.or(other.element),
                tensor,
                elements: one.elements.max(other.elements),
            }
        });
        let compute = one_cost.compute.max(other_cost.compute);
        (
            outputs.collect(),
            Cost {
                compute,
                guessed: true,
            },
        )
    }

    /// The outputs of a loop, and the cost of one turn.
    ///
    /// The inputs from `start` to `end` are carried from turn to turn. Those before them control a
    /// `Loop`, and a `Scan` goes through those after them.
    fn repeat(
        &mut self,
        body: &'a Body,
        inputs: &[Option<Fact>],
        start: usize,
        end: usize,
    ) -> (Vec<Fact>, Cost) {
        let mut given = Vec::new();
        for (place, input) in inputs.iter().enumerate() {
            let mut fact = input.clone().unwrap_or_else(Fact::unknown);
            let rank = fact
                .tensor
                .ndim()
                .and_then(|rank| rank.checked_sub(usize::from(place >= end)));
            fact.tensor = match rank {
                _ if place < start => unknown(),
                _ if place < end && !self.certain => shape_only(&fact.tensor),
                // Lengths may change from turn to turn.
                Some(rank) => self.symbols.of_rank(rank),
                None => unknown(),
            };
            if place < start {
                fact.element = Some([ElementType::I64, ElementType::Bool][place]);
            }
            given.push((
                fact,
                if place < start {
                    Belief::Rank
                } else {
                    Belief::Type
                },
            ));
        }
        let carried: Vec<_> = given
            .iter()
            .take(end)
            .skip(start)
            .map(|(fact, _)| fact.tensor.ndim())
            .collect();
        let (mut outputs, cost) = self.run_body(body, given);
        // A `Loop` gives its condition first.
        outputs.drain(..outputs.len().min(start / 2));
        let keeps_ranks = outputs
            .iter()
            .zip(&carried)
            .all(|(fact, &rank)| rank.is_none() || fact.tensor.ndim() == rank);
        for (place, fact) in outputs.iter_mut().enumerate() {
            let stacked = || Some(fact.tensor.ndim()? + 1);
            let rank = carried
                .get(place)
                .copied()
                .unwrap_or_else(stacked)
                .filter(|_| keeps_ranks);
            fact.tensor = rank.map_or_else(unknown, |rank| self.symbols.of_rank(rank));
        }
        (outputs, cost)
    }
}
