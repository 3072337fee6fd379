//! A transport of your own: mailboxes of eight bytes, such as some chips have between their cores.
//!
//! `tests/simulator.rs` puts it under the simulator, and `fuzz/` under the fuzzer.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use rallier_core::{Interest, LinkError, Transport};

const MAILBOX_BYTES: usize = 8;

struct Chip {
    /// By sender, and then by receiver.
    mailboxes: Vec<Vec<Vec<u8>>>,
    wakers: Vec<Waker>,
}

pub struct Mailboxes {
    rank: usize,
    chip: Rc<RefCell<Chip>>,
    lent: Vec<u8>,
}

/// The transport of each rank.
pub fn connect(size: usize) -> impl Iterator<Item = Mailboxes> {
    let chip = Rc::new(RefCell::new(Chip {
        mailboxes: vec![vec![Vec::new(); size]; size],
        wakers: vec![Waker::noop().clone(); size],
    }));
    (0..size).map(move |rank| Mailboxes {
        rank,
        chip: chip.clone(),
        lent: Vec::new(),
    })
}

impl Transport for Mailboxes {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.chip.borrow().wakers.len()
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let Chip { mailboxes, wakers } = &mut *self.chip.borrow_mut();
        let mailbox = &mut mailboxes[self.rank][peer];
        if !mailbox.is_empty() {
            return Ok(0);
        }
        mailbox.extend(head.iter().chain(body).take(MAILBOX_BYTES));
        wakers[peer].wake_by_ref();
        Ok(mailbox.len())
    }

    fn peek(&mut self, peer: usize, _wanted: usize) -> Result<&[u8], LinkError> {
        (self.lent).clone_from(&self.chip.borrow().mailboxes[peer][self.rank]);
        Ok(&self.lent)
    }

    fn consume(&mut self, peer: usize, count: usize) {
        let Chip { mailboxes, wakers } = &mut *self.chip.borrow_mut();
        mailboxes[peer][self.rank].drain(..count);
        if count > 0 {
            wakers[peer].wake_by_ref();
        }
    }

    fn poll_wait(&mut self, cx: &mut Context, interest: Interest) -> Poll<Result<(), LinkError>> {
        let Chip { mailboxes, wakers } = &mut *self.chip.borrow_mut();
        let can_send = |peer: usize| mailboxes[self.rank][peer].is_empty();
        let can_recv = |peer: usize| !mailboxes[peer][self.rank].is_empty();
        if interest.send.is_some_and(can_send) || interest.recv.is_some_and(can_recv) {
            return Poll::Ready(Ok(()));
        }
        wakers[self.rank].clone_from(cx.waker());
        Poll::Pending
    }
}
