//! The future of a collective call that takes several steps.

use super::Engine;
use super::turn::{CallOptions, Shape, Turn};
use rallier_core::fingerprint::{digest_name, mix};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

pin_project_lite::pin_project! {
    /// A collective call that is made of several steps. Like [`Pending`](crate::Pending), it has
    /// its place in the gang's order already, and dropping it unfinished fails the gang.
    #[must_use = "dropping an unfinished collective fails the gang"]
    pub struct Sequence<'a, F> {
        gang: &'a Engine,
        operation: &'static str,
        ticket: u64,
        is_polled: bool,
        #[pin]
        steps: F,
    }
}

impl Engine {
    /// Takes a place in the order for `steps`, which must finish the turn. Calls of one `operation`
    /// with the same `shape` could be taken for each other.
    pub fn sequence<'a, T, F: Future<Output = T>>(
        &'a self,
        operation: &'static str,
        shape: Option<u32>,
        steps: impl FnOnce(Turn<'a>) -> F,
    ) -> Sequence<'a, impl Future<Output = T>> {
        let mut turn = Turn::take(self, operation);
        Sequence {
            gang: self,
            operation,
            is_polled: false,
            ticket: turn.place.ticket,
            steps: async move {
                *turn.place.options = self.order.take_options(turn.place.ticket).map(Box::new);
                let is_exempt = (turn.place.options.as_ref())
                    .is_some_and(|options| options.label.is_some() || options.is_watched);
                turn.place.shape = match shape.filter(|_| !is_exempt) {
                    Some(shape) => Shape::Digest(mix(digest_name(operation), shape.into())),
                    None => Shape::Unique,
                };
                steps(turn).await
            },
        }
    }
}

/// Each of these must be called before the call is first polled, and otherwise fails the gang.
impl<F> Sequence<'_, F> {
    /// See [`Pending::label`](crate::Pending::label).
    pub fn label(self, label: u64) -> Self {
        self.changed(|options| options.label = Some(label))
    }

    /// See [`Pending::element_type`](crate::Pending::element_type).
    pub fn element_type(self, name: &str) -> Self {
        self.changed(|options| options.element_type = Some(name.into()))
    }

    /// Leaves looking for races to a [`RaceWatch`](super::RaceWatch).
    pub(crate) fn watched(self) -> Self {
        self.changed(|options| options.is_watched = true)
    }

    /// Gives this call another timeout than the gang's.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.changed(|options| options.timeout = Some(timeout))
    }

    fn changed(self, change: impl FnOnce(&mut CallOptions)) -> Self {
        match self.is_polled {
            true => self.gang.refuse_late_option(self.operation),
            false => self.gang.order.set_options(self.ticket, change),
        }
        self
    }
}

impl<F: Future> Future for Sequence<'_, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        *this.is_polled = true;
        this.steps.poll(cx)
    }
}
