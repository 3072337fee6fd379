//! What a schedule asks of the driver. Positions and lengths count elements.

use crate::kernels::Scale;

/// The memory that a step can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The call's input, which is never written.
    Input,
    /// The call's output; for a call in place, its input too.
    Output,
    /// The driver's scratch space.
    Scratch,
    /// The scratch space, seen as wide accumulators.
    Wide,
}

/// Consecutive elements of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

impl Span {
    #[inline]
    pub(super) fn new(buffer: Buffer, start: usize, len: usize) -> Self {
        Self { buffer, start, len }
    }

    #[inline]
    pub(super) fn scratch(start: usize, len: usize) -> Self {
        Self::new(Buffer::Scratch, start, len)
    }

    /// Up to `len` elements from `offset` on: fewer, or none, past the end.
    #[inline]
    pub(super) fn window(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self::new(self.buffer, self.start + offset, len.min(self.len - offset))
    }

    /// Parts `first..end` of `parts` nearly equal ones, the longer ones first.
    #[inline]
    pub(super) fn parts(self, first: usize, end: usize, parts: usize) -> Self {
        let (base, longer) = (self.len / parts, self.len % parts);
        let start = |part: usize| part * base + part.min(longer);
        Self::new(
            self.buffer,
            self.start + start(first),
            start(end) - start(first),
        )
    }

    #[inline]
    pub(super) fn part(self, part: usize, parts: usize) -> Self {
        self.parts(part, part + 1, parts)
    }
}

/// One message out, and one piece of work, which go on together.
///
/// Work starts when all earlier steps are complete. If it writes what this step sends, the two
/// spans are equal, and the driver keeps the work behind the send. Any other two spans of a step
/// are disjoint, or only read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Step {
    pub send: Option<Outgoing>,
    pub work: Option<Work>,
}

/// A message to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing {
    /// The peer.
    pub to: usize,
    /// The payload.
    pub from: Span,
    /// It does not depend on the work of this many steps before its own, and may run ahead.
    pub lead: usize,
}

/// Elements from a peer or from this rank, and what becomes of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Work {
    pub source: Source,
    pub into: Span,
    pub action: Action,
}

/// Where the elements of a piece of work come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The next message from this rank.
    Peer(usize),
    /// This rank's own memory.
    Local(Span),
}

/// What becomes of the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// They replace the target.
    Copy,
    /// The target becomes their reduction with `own`, which may be the target itself.
    #[allow(missing_docs)]
    Reduce { own: Span, scale: Scale },
    /// They are added to wide accumulators that hold this many ranks so far.
    Fold(u32),
    /// They are wide accumulators that hold every rank, and become the result.
    Narrow,
    /// They are the target, a partial mean, whose exponent goes up by one.
    Halve,
    /// They hold the ranks just after the target's, and join it by the caller's function.
    Append,
    /// The same, for the ranks just before the target's.
    Prepend,
    /// They are the target, which becomes the reduction of nothing.
    Identity,
}

impl Step {
    pub(super) const NONE: Self = Self {
        send: None,
        work: None,
    };

    #[inline]
    pub(super) fn send(self, to: usize, from: Span) -> Self {
        self.send_ahead(to, from, 0)
    }

    #[inline]
    pub(super) fn send_ahead(self, to: usize, from: Span, lead: usize) -> Self {
        Self {
            send: Some(Outgoing { to, from, lead }),
            ..self
        }
    }

    #[inline]
    pub(super) fn work(self, source: Source, into: Span, action: Action) -> Self {
        Self {
            work: Some(Work {
                source,
                into,
                action,
            }),
            ..self
        }
    }

    #[inline]
    pub(super) fn recv(self, peer: usize, into: Span) -> Self {
        self.work(Source::Peer(peer), into, Action::Copy)
    }

    #[inline]
    pub(super) fn reduce(self, peer: usize, into: Span, own: Span, scale: Scale) -> Self {
        self.work(Source::Peer(peer), into, Action::Reduce { own, scale })
    }

    /// The same step where an element is `unit` of the driver's. No kernel takes such elements.
    pub(super) fn in_units_of(mut self, unit: usize) -> Self {
        let scale = |span: &mut Span| (span.start, span.len) = (span.start * unit, span.len * unit);
        if let Some(send) = &mut self.send {
            scale(&mut send.from);
        }
        if let Some(work) = &mut self.work {
            scale(&mut work.into);
            if let Source::Local(from) = &mut work.source {
                scale(from);
            }
        }
        self
    }

    /// A local copy, which is nothing where the data is in place already.
    #[inline]
    pub(super) fn copy(from: Span, into: Span) -> Self {
        match from == into || into.len == 0 {
            true => Self::NONE,
            false => Self::NONE.work(Source::Local(from), into, Action::Copy),
        }
    }
}
