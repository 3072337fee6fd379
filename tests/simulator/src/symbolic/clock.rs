//! What a rank's steps cost, when it sends one message at a time and receives one at a time.

use std::ops::Add;

/// Time on two clocks: one on which only messages count, and one on which only elements do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The factor of a, the time of a message.
    pub rounds: u32,
    /// The factor of b, the time of an element.
    pub elements: u32,
}

impl Cost {
    fn message(elements: usize) -> Self {
        Self {
            rounds: 1,
            elements: elements as u32,
        }
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self {
            rounds: self.rounds.max(other.rounds),
            elements: self.elements.max(other.elements),
        }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rounds: self.rounds + other.rounds,
            elements: self.elements + other.elements,
        }
    }
}

#[derive(Default)]
pub struct Clock {
    pub now: Cost,
    /// When each step began.
    began: Vec<Cost>,
    sent_until: Cost,
    received: Cost,
}

impl Clock {
    pub fn begin_step(&mut self) {
        self.began.push(self.now);
    }

    /// Sends as early as step `earliest` began, and returns when the message has arrived.
    pub fn send(&mut self, elements: usize, earliest: usize) -> Cost {
        self.sent_until = self.sent_until.max(self.began[earliest]) + Cost::message(elements);
        self.now = self.now.max(self.sent_until);
        self.sent_until
    }

    pub fn receive(&mut self, elements: usize, arrival: Cost) {
        self.received = self.received + Cost::message(elements);
        self.now = self.now.max(arrival).max(self.received);
    }
}
