//! One rank's buffers, holding terms, and the rules that a step must keep.

use rallier_core::testing::{Action, Buffer, Sizes, Source, Span, Step, Work};

use super::term::{Algebra, Term};
use super::{Verdict, ensure};
use crate::case::{Case, Origin};

pub struct Memory {
    algebra: Algebra,
    rank: usize,
    input_len: usize,
    pub output: Vec<Term>,
    /// Elements or accumulators: one call may not use the scratch as both.
    scratch: Vec<Term>,
    scratch_view: Option<Buffer>,
    sizes: Sizes,
}

fn overlap(a: Span, b: Span) -> bool {
    a.buffer == b.buffer && a.start.max(b.start) < (a.start + a.len).min(b.start + b.len)
}

impl Memory {
    pub fn new(case: &Case, rank: usize, algebra: Algebra, sizes: Sizes) -> Self {
        let start = |index| {
            if case.in_place() {
                algebra.given(rank, index)
            } else {
                Term::default()
            }
        };
        Self {
            algebra,
            rank,
            input_len: case.input_len(rank),
            output: (0..case.output_len(rank)).map(start).collect(),
            scratch: Vec::new(),
            scratch_view: None,
            sizes,
        }
    }

    /// Checks all that the driver assumes of a step's spans.
    pub fn admit(&mut self, step: &Step) -> Verdict {
        let sent = step.send.map(|send| send.from);
        if let Some(sent) = sent {
            self.reach(sent)?;
            ensure!(sent.buffer != Buffer::Wide, "accumulators are sent");
        }
        let Some(Work {
            source,
            into,
            action,
        }) = step.work
        else {
            return Ok(());
        };
        self.reach(into)?;
        ensure!(into.buffer != Buffer::Input, "the input is written");
        let folds = matches!(action, Action::Fold(_));
        ensure!(
            folds == (into.buffer == Buffer::Wide),
            "only a fold writes accumulators"
        );
        let read = match (source, action) {
            (Source::Peer(_), Action::Copy | Action::Fold(_)) => None,
            (Source::Peer(_), Action::Reduce { own, .. }) => Some(own).filter(|&own| own != into),
            (Source::Local(from), Action::Halve) if from == into => None,
            (Source::Local(from), Action::Identity)
                if from == into && into.buffer == Buffer::Output =>
            {
                None
            }
            (Source::Local(from), Action::Append | Action::Prepend) => Some(from),
            (Source::Local(from), Action::Copy | Action::Fold(_) | Action::Narrow) => Some(from),
            _ => return Err("the driver has no such work".into()),
        };
        if let Some(read) = read {
            self.reach(read)?;
            ensure!(
                read.len == into.len && !overlap(read, into),
                "its operands do not fit"
            );
            let narrows = action == Action::Narrow;
            ensure!(
                narrows == (read.buffer == Buffer::Wide),
                "only narrowing reads accumulators"
            );
        }
        let trails_send = sent == Some(into) && matches!(source, Source::Peer(_));
        ensure!(
            trails_send || !sent.is_some_and(|sent| overlap(sent, into)),
            "it overwrites what it has yet to send"
        );
        Ok(())
    }

    fn reach(&mut self, span: Span) -> Verdict {
        let end = span.start + span.len;
        let limit = match span.buffer {
            Buffer::Input => self.input_len,
            Buffer::Output => self.output.len(),
            Buffer::Scratch => self.sizes.scratch / self.sizes.element,
            Buffer::Wide => self.sizes.scratch / self.sizes.wide,
        };
        ensure!(end <= limit, "{span:?} ends past {limit}");
        if matches!(span.buffer, Buffer::Scratch | Buffer::Wide) {
            ensure!(
                *self.scratch_view.get_or_insert(span.buffer) == span.buffer,
                "views are mixed"
            );
            self.scratch
                .resize(end.max(self.scratch.len()), Term::default());
        }
        Ok(())
    }

    pub fn read(&self, span: Span, offset: usize) -> Verdict<Term> {
        let index = span.start + offset;
        let term = match span.buffer {
            Buffer::Input => self.algebra.given(self.rank, index),
            Buffer::Output => self.output[index],
            Buffer::Scratch | Buffer::Wide => self.scratch[index],
        };
        ensure!(
            term.is_defined(),
            "element {offset} of {span:?} is read before it is written"
        );
        Ok(term)
    }

    /// Does the work of step `number`, on what `arrived` if its source is a peer.
    pub fn work(&mut self, work: &Work, arrived: &[Term], number: usize) -> Verdict {
        let Work {
            source,
            into,
            action,
        } = *work;
        if let Source::Peer(_) = source {
            ensure!(
                arrived.len() == into.len,
                "a message of {} elements arrives",
                arrived.len()
            );
        }
        (0..into.len).try_for_each(|offset| {
            let incoming = match source {
                Source::Peer(_) => arrived[offset],
                Source::Local(from) => self.read(from, offset)?,
            };
            let index = into.start + offset;
            let term = match action {
                Action::Copy => incoming,
                Action::Reduce { own, scale } => {
                    self.algebra
                        .reduce(self.read(own, offset)?, incoming, scale)?
                }
                Action::Fold(folded) => self.algebra.fold(self.scratch[index], incoming, folded)?,
                Action::Narrow => self.algebra.narrow(incoming)?,
                Action::Halve => self.algebra.halve(incoming)?,
                Action::Append => self.algebra.join(self.read(into, offset)?, incoming)?,
                Action::Prepend => self.algebra.join(incoming, self.read(into, offset)?)?,
                Action::Identity => Term::identity(incoming),
            };
            let target = if into.buffer == Buffer::Output {
                &mut self.output
            } else {
                &mut self.scratch
            };
            target[index] = term;
            target[index].written = number as u32 + 1;
            Ok(())
        })
    }

    pub fn verify(&self, origins: &[Origin]) -> Verdict {
        assert_eq!(origins.len(), self.output.len());
        for (position, (&term, &origin)) in self.output.iter().zip(origins).enumerate() {
            ensure!(
                self.algebra.satisfies(term, origin),
                "element {position} of rank {} ends as {term:?}, not {origin:?}",
                self.rank
            );
        }
        Ok(())
    }
}
