//! A small character-level transformer with tied embeddings, as a list of layers.

use candle_core::{D, Device, Result, Tensor, Var};
use std::collections::BTreeMap;
use std::ops::Range;

pub const WIDTH: usize = 16;
pub const LENGTH: usize = 8;
const HEADS: usize = 2;
const ALPHABET: &str = " abcdefghijklmnopqrstuvwxyz";
const TEXT: &str = "the quick brown fox jumps over the lazy dog ";

pub const LAYERS: [&str; 4] = ["embed", "block0", "block1", "head"];

/// The names and shapes of a layer's weights. The first layer and the last share `table`.
pub fn weights_of(layer: &str) -> Vec<(String, [usize; 2])> {
    let table = ("table".into(), [ALPHABET.len(), WIDTH]);
    let own = |name, shape| (format!("{layer}.{name}"), shape);
    match layer {
        "embed" => vec![table, own("positions", [LENGTH, WIDTH])],
        "head" => vec![table],
        _ => vec![
            own("qkv", [WIDTH, 3 * WIDTH]),
            own("out", [WIDTH, WIDTH]),
            own("up", [WIDTH, 2 * WIDTH]),
            own("down", [2 * WIDTH, WIDTH]),
        ],
    }
}

/// The characters of some samples, `shift` places on.
pub fn characters(samples: Range<usize>, shift: usize) -> Result<Tensor> {
    let code = |at: usize| {
        ALPHABET
            .find(TEXT.as_bytes()[at % TEXT.len()] as char)
            .unwrap_or(0) as u32
    };
    let codes = samples.flat_map(|sample| (0..LENGTH).map(move |at| code(7 * sample + at + shift)));
    Tensor::from_iter(codes, &Device::Cpu)
}

/// Some layers, with their weights.
pub struct Layers {
    names: Vec<String>,
    pub weights: BTreeMap<String, Var>,
}

impl Layers {
    /// A weight's first value follows from its name, so that every process starts alike.
    pub fn new(names: Vec<String>) -> Result<Self> {
        let mut weights = BTreeMap::new();
        for (name, [rows, columns]) in names.iter().flat_map(|layer| weights_of(layer)) {
            let next = |state: u32, byte| state.wrapping_mul(1_664_525).wrapping_add(byte);
            let mut state = name.bytes().map(u32::from).fold(1, next);
            let values = (0..rows * columns).map(|_| {
                state = next(state, 1_013_904_223);
                0.5 * (state as f32 / u32::MAX as f32 - 0.5)
            });
            weights.insert(
                name,
                Var::from_vec(values.collect(), (rows, columns), &Device::Cpu)?,
            );
        }
        Ok(Self { names, weights })
    }

    /// The last layer's output, with a row for each character. That of `head` is the mean loss.
    pub fn forward(&self, input: Option<&Tensor>, samples: Range<usize>) -> Result<Tensor> {
        let mut x = input
            .cloned()
            .map_or_else(|| characters(samples.clone(), 0), Ok)?;
        for layer in &self.names {
            x = self.apply(layer, x, samples.clone())?;
        }
        Ok(x)
    }

    /// One layer's output.
    pub fn apply(&self, layer: &str, x: Tensor, samples: Range<usize>) -> Result<Tensor> {
        let weight = |name| self.weights[&format!("{layer}.{name}")].as_tensor();
        Ok(match layer {
            "embed" => {
                let positions = weight("positions").repeat((samples.len(), 1))?;
                (self.weights["table"].index_select(&x, 0)? + positions)?
            }
            "head" => {
                let logits = normalise(&x)?.matmul(&self.weights["table"].t()?)?;
                let next = characters(samples, 1)?.unsqueeze(1)?;
                softmax(&logits)?
                    .gather(&next, 1)?
                    .log()?
                    .mean_all()?
                    .neg()?
            }
            _ => {
                let attended = attend(&normalise(&x)?.matmul(weight("qkv"))?)?;
                let x = (x + attended.matmul(weight("out"))?)?;
                let hidden = normalise(&x)?.matmul(weight("up"))?.gelu()?;
                (x + hidden.matmul(weight("down"))?)?
            }
        })
    }

    /// One step of gradient descent on the weight `name`.
    pub fn descend(&self, name: &str, gradient: &Tensor) -> Result<()> {
        let weight = &self.weights[name];
        weight.set(&weight.sub(&(gradient * 0.3)?)?)
    }
}

fn attend(qkv: &Tensor) -> Result<Tensor> {
    let qkv = qkv
        .reshape(((), LENGTH, 3 * HEADS, WIDTH / HEADS))?
        .transpose(1, 2)?;
    let part = |place| qkv.narrow(1, place * HEADS, HEADS)?.contiguous();
    let scores = (part(0)?.matmul(&part(1)?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?;
    let causal = ((Tensor::tril2(LENGTH, scores.dtype(), &Device::Cpu)? - 1.0)? * 1e4)?;
    let mixed = softmax(&scores.broadcast_add(&causal)?)?.matmul(&part(2)?)?;
    mixed.transpose(1, 2)?.reshape(((), WIDTH))
}

fn normalise(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let powers = x
        .broadcast_sub(&x.max_keepdim(D::Minus1)?.detach())?
        .exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}
