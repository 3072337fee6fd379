//! Reads and evaluates the cost at the head of an algorithm's file.

use std::iter::Peekable;
use std::str::Chars;

use rallier_core::testing::SOURCES;
use rallier_core::{Algorithm, Operation};

/// A cost such as `(p−1)(a + mb/p)`.
#[derive(Clone, Copy, Debug)]
pub struct Formula(pub &'static str);

/// The values of a formula's letters.
#[derive(Clone, Copy, Debug)]
pub struct Letters {
    /// The number of ranks.
    pub p: usize,
    /// The number of chunks.
    pub k: usize,
    /// The size of a rank's largest buffer.
    pub m: usize,
    /// The time of a message.
    pub a: f64,
    /// The time of one unit of `m`.
    pub b: f64,
}

impl Formula {
    /// Finds the row `| algorithm | operations | cost |` among the files' heads.
    pub fn stated(algorithm: Algorithm, operation: Operation) -> Option<Self> {
        let rows = SOURCES.iter().flat_map(|source| source.lines());
        rows.filter_map(|line| line.strip_prefix("//! |"))
            .find_map(|row| {
                let [name, operations, cost, ..] =
                    row.split('|').map(str::trim).collect::<Vec<_>>()[..]
                else {
                    return None;
                };
                let runs = operations.split(", ").any(|each| each == operation.name());
                (name == algorithm.name() && runs).then_some(Self(cost))
            })
    }

    /// The formula's value. Panics on one that is malformed.
    pub fn evaluate(self, letters: Letters) -> f64 {
        let text = self
            .0
            .replace(' ', "")
            .replace("⌈log₂p⌉", "C")
            .replace("⌊log₂p⌋", "F");
        let mut parser = Parser {
            text: text.chars().peekable(),
            letters,
        };
        let value = parser.sum();
        assert_eq!(parser.text.next(), None, "{self:?} is malformed");
        value
    }
}

struct Parser<'a> {
    text: Peekable<Chars<'a>>,
    letters: Letters,
}

impl Parser<'_> {
    fn sum(&mut self) -> f64 {
        let mut value = self.product();
        while let Some(sign) = self.text.next_if(|next| "+−".contains(*next)) {
            value += if sign == '+' {
                self.product()
            } else {
                -self.product()
            };
        }
        value
    }

    fn product(&mut self) -> f64 {
        let mut value = self.factor();
        while self.text.peek().is_some_and(|next| !"+−)".contains(*next)) {
            match self.text.next_if_eq(&'/') {
                Some(_) => value /= self.factor(),
                None => value *= self.factor(),
            }
        }
        value
    }

    fn factor(&mut self) -> f64 {
        let Letters { p, k, m, a, b } = self.letters;
        match self.text.next() {
            Some('(') => {
                let value = self.sum();
                assert_eq!(self.text.next(), Some(')'));
                value
            }
            Some('a') => a,
            Some('b') => b,
            Some('k') => k as f64,
            Some('m') => m as f64,
            Some('p') => p as f64,
            Some('w') => (0..p).map(usize::count_ones).sum::<u32>().into(),
            Some('C') => p.next_power_of_two().ilog2().into(),
            Some('F') => p.ilog2().into(),
            other => other
                .and_then(|digit| digit.to_digit(10))
                .expect("a known letter")
                .into(),
        }
    }
}
