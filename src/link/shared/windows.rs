//! A peer's shared buffers, as this process maps them: in windows, when a call first names them.

#![allow(unsafe_code)]

use super::handover::{File, fetch};
use crate::link::{Lane, LinkTable};
use crate::sys::mapping::{Mapping, sealed_length};
use smol::Task;
use smol::future::FutureExt;
use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

/// Windows start and end at multiples of this, so one serves many small buffers.
const ALIGNMENT: u64 = 32 << 20;
/// They take only addresses: a buffer's memory goes back when its owner frees it.
const MOST_WINDOWS: usize = 128;

#[derive(Default)]
pub(crate) struct PeerMemory {
    fetching: Option<Task<io::Result<File>>>,
    file: Option<File>,
    /// The file is known to be this long.
    length: u64,
    /// Each with its position in the file, the one that was used last at the end.
    windows: Vec<(u64, Mapping)>,
    /// What was mapped last, within that window.
    start: usize,
    len: usize,
}

impl PeerMemory {
    /// Maps `len` bytes at `position` of the buffers of the gang's rank `peer`, for [`Self::at`].
    #[inline]
    pub fn poll_map(
        &mut self,
        cx: &mut Context<'_>,
        (table, peer): (&LinkTable, usize),
        position: u64,
        len: usize,
    ) -> Poll<io::Result<()>> {
        let (end, windows) = (position.saturating_add(len as u64), &mut self.windows);
        let holds = |(start, pages): &(u64, Mapping)| {
            *start <= position && end - start <= pages.len() as u64
        };
        self.len = 0;
        match windows
            .iter()
            .rposition(holds)
            .filter(|_| end <= self.length)
        {
            Some(index) => windows[index..].rotate_left(1),
            None => ready!(self.poll_window(cx, (table, peer), position, end))?,
        }
        let window = self.windows.last().map_or(0, |&(start, _)| start);
        (self.start, self.len) = ((position - window) as usize, len);
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn poll_window(
        &mut self,
        cx: &mut Context<'_>,
        (table, peer): (&LinkTable, usize),
        position: u64,
        end: u64,
    ) -> Poll<io::Result<()>> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let task = (self.fetching).get_or_insert_with(|| fetch(table, Lane::Buffers, peer));
                let file = ready!(task.poll(cx));
                self.fetching = None;
                self.file.insert(file?)
            }
        };
        self.length = sealed_length(file.as_fd())?;
        if end > self.length {
            return Poll::Ready(Err(io::Error::other(
                "it names memory that it does not have",
            )));
        }
        let (start, end) = (
            position - position % ALIGNMENT,
            end.next_multiple_of(ALIGNMENT),
        );
        let same = |(at, pages): &(u64, Mapping)| (*at, pages.len() as u64) == (start, end - start);
        if let Some(index) = self.windows.iter().position(same) {
            self.windows[index..].rotate_left(1);
            return Poll::Ready(Ok(()));
        }
        if self.windows.len() == MOST_WINDOWS {
            self.windows.remove(0);
        }
        let map = || Mapping::shared(file.as_fd(), start, (end - start) as usize);
        // Under `ulimit -v` the older windows may be what is in the way.
        let pages = map().or_else(|_| {
            self.windows.clear();
            map()
        })?;
        self.windows.push((start, pages.not_inherited()?));
        Poll::Ready(Ok(()))
    }

    /// Fills `into` from `at` bytes into what was mapped last.
    pub fn read(&self, at: usize, into: &mut [u8], streamed: bool) {
        let from = self.at(at, into.len());
        // SAFETY: `at` has checked the range, which lies in a mapping that is no slice's.
        unsafe { rallier_core::host::copy_raw(into.as_mut_ptr(), from, into.len(), streamed) }
    }

    /// Where `len` bytes start, `at` bytes into what was mapped last.
    #[inline]
    pub fn at(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at.saturating_add(len) <= self.len);
        let window = self.windows.last().map(|(_, pages)| pages.start());
        window.unwrap_or_default().wrapping_add(self.start + at)
    }
}
