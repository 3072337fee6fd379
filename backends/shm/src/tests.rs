//! The production ring under loom, which tries the orders that the memory model allows. It fails
//! on a data race in a frame, and on a sleep that nobody ends.

#![allow(unsafe_code)]

use crate::ring::{LINE, Reader, Shared, Word, Writer};
use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, Ordering, fence};
use rallier_core::LinkError;
use std::sync::Arc;
use std::time::Duration;

struct Memory {
    words: Vec<AtomicU64>,
    /// Stands for each cache line, so that loom sees who touches it.
    lines: Vec<UnsafeCell<()>>,
    bytes: std::cell::UnsafeCell<Vec<u8>>,
}

// SAFETY: loom runs one thread at a time, and reports any access that is not ordered.
unsafe impl Sync for Memory {}

#[derive(Clone)]
struct Model<const CELLS: usize>(Arc<Memory>);

impl<const CELLS: usize> Model<CELLS> {
    fn new() -> Self {
        let lines = CELLS + Self::DATA / LINE;
        Self(Arc::new(Memory {
            words: (0..CELLS + 3).map(|_| AtomicU64::new(0)).collect(),
            lines: (0..lines).map(|_| UnsafeCell::new(())).collect(),
            bytes: vec![0; lines * LINE].into(),
        }))
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        &self.0.words[match word {
            Word::Stamp(cell) => cell,
            Word::Credit => CELLS,
            Word::ReaderAsleep => CELLS + 1,
            Word::WriterAsleep => CELLS + 2,
        }]
    }

    fn lines(&self, at: usize, len: usize) -> &[UnsafeCell<()>] {
        if len == 0 {
            &[]
        } else {
            &self.0.lines[at / LINE..(at + len).div_ceil(LINE)]
        }
    }
}

impl<const CELLS: usize> Shared for Model<CELLS> {
    const CELLS: usize = CELLS;
    const DATA: usize = 8 * LINE;
    const PIECE: usize = 2 * LINE;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn write(&mut self, at: usize, bytes: &[u8]) {
        self.lines(at, bytes.len())
            .iter()
            .for_each(|line| line.with_mut(|_| ()));
        // SAFETY: see `Sync` above; no borrow from `read` lasts over a switch of threads.
        unsafe { (&mut *self.0.bytes.get())[at..][..bytes.len()].copy_from_slice(bytes) }
    }

    fn read(&self, at: usize, len: usize) -> &[u8] {
        self.lines(at, len)
            .iter()
            .for_each(|line| line.with(|_| ()));
        // SAFETY: as in `write`.
        unsafe { &(&*self.0.bytes.get())[at..][..len] }
    }
}

/// Sends one frame of each length, with both ends sleeping whenever they cannot go on.
fn check<const CELLS: usize>(lengths: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_duration) = (Some(3), Some(Duration::from_secs(60)));
    model.check(move || {
        let shared = Model::<CELLS>::new();
        let (mut writer, mut reader) = (Writer::new(shared.clone()), Reader::new(shared));
        let bells = Arc::new([Notify::new(), Notify::new()]);
        let frame = |number: usize| vec![number as u8 + 1; lengths[number]];
        let sender = loom::thread::spawn({
            let bells = bells.clone();
            move || {
                let mut number = 0;
                while number < lengths.len() {
                    let frame = frame(number);
                    let (written, wake) = writer.write(&frame[..1], &frame[1..]);
                    if wake {
                        bells[0].notify();
                    }
                    if written > 0 {
                        number += 1;
                    } else if writer.may_sleep() {
                        bells[1].wait();
                    }
                }
            }
        });
        for (number, &length) in lengths.iter().enumerate() {
            while !reader.has_bytes() && reader.may_sleep() {
                bells[0].wait();
            }
            assert_eq!(reader.peek().unwrap(), frame(number));
            if reader.consume(length) {
                bells[1].notify();
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn cells_are_reused_only_after_they_were_read() {
    check::<2>(&[8, 56, 3]);
}

#[test]
fn data_wraps_only_over_what_was_read() {
    check::<8>(&[129, 129, 129]);
}

#[test]
fn a_stamp_with_an_impossible_length_is_refused() {
    loom::model(|| {
        let shared = Model::<2>::new();
        shared.store(Word::Stamp(0), 1 | 0xff_ffff << 32, Ordering::Release);
        assert_eq!(Reader::new(shared).peek(), Err(LinkError::Corrupt));
    });
}
