//! The data and the model that the examples train: handwritten digits, and a perceptron with one
//! hidden layer. README.md, beside this file, credits the data.
#![allow(dead_code, reason = "each example uses a part")]

pub const PIXELS: usize = 64;
pub const HIDDEN: usize = 32;
pub const CLASSES: usize = 10;

/// Each layer is a row for each output: its weights, then its bias.
const FIRST_LAYER: usize = HIDDEN * (PIXELS + 1);
pub const PARAMETERS: usize = FIRST_LAYER + CLASSES * (HIDDEN + 1);

#[derive(Clone)]
pub struct Image {
    /// From 0 to 1.
    pub pixels: [f32; PIXELS],
    pub digit: usize,
}

pub struct Digits {
    pub training: Vec<Image>,
    pub held_out: Vec<Image>,
}

impl Digits {
    pub fn load() -> Self {
        let (mut training, mut held_out) = (Vec::new(), Vec::new());
        for (row, line) in include_str!("digits.csv").lines().enumerate() {
            let values: Vec<u8> = line.split(',').map(|v| v.parse().unwrap()).collect();
            let part = if row % 5 == 4 {
                &mut held_out
            } else {
                &mut training
            };
            part.push(Image {
                pixels: std::array::from_fn(|pixel| f32::from(values[pixel]) / 16.0),
                digit: values[PIXELS].into(),
            });
        }
        Self { training, held_out }
    }
}

/// `size` of `images`, drawn by `step` alone, so that every process draws the same batch.
pub fn batch(images: &[Image], step: usize, size: usize) -> impl Iterator<Item = &Image> {
    (0..size).map(move |slot| &images[scramble(step * size + slot) as usize % images.len()])
}

/// A well-mixed number for each `seed` (SplitMix64).
fn scramble(seed: usize) -> u32 {
    let mut x = (seed as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    (x >> 32) as u32
}

#[derive(Clone)]
pub struct Model {
    /// [`PARAMETERS`] values in one slice, ready for a collective.
    pub weights: Vec<f32>,
}

impl Model {
    /// Small random weights, the same in every process.
    pub fn new() -> Self {
        let weight = |index| (scramble(index) as f32 / u32::MAX as f32 - 0.5) * 0.4;
        Self {
            weights: (0..PARAMETERS).map(weight).collect(),
        }
    }

    /// The hidden layer's values, and each digit's probability.
    fn forward(&self, image: &Image) -> ([f32; HIDDEN], [f32; CLASSES]) {
        let (first, second) = self.weights.split_at(FIRST_LAYER);
        let hidden = layer(first, &image.pixels).map(f32::tanh);
        let scores: [f32; CLASSES] = layer(second, &hidden);
        let highest = scores.into_iter().fold(f32::MIN, f32::max);
        let odds = scores.map(|score| (score - highest).exp());
        let total: f32 = odds.iter().sum();
        (hidden, odds.map(|odd| odd / total))
    }

    /// Sets `gradient` to that of the loss summed over `images`, and returns that sum.
    pub fn gradient<'a>(
        &self,
        images: impl IntoIterator<Item = &'a Image>,
        gradient: &mut [f32],
    ) -> f32 {
        gradient.fill(0.0);
        let (first, second) = gradient.split_at_mut(FIRST_LAYER);
        let mut loss = 0.0;
        for image in images {
            let (hidden, mut error) = self.forward(image);
            loss -= error[image.digit].max(f32::MIN_POSITIVE).ln();
            error[image.digit] -= 1.0;
            let hidden_error: [f32; HIDDEN] = std::array::from_fn(|unit| {
                let rows = self.weights[FIRST_LAYER..].chunks(HIDDEN + 1);
                let through: f32 = rows.zip(error).map(|(row, error)| row[unit] * error).sum();
                through * (1.0 - hidden[unit] * hidden[unit])
            });
            add_layer_gradient(second, &hidden, &error);
            add_layer_gradient(first, &image.pixels, &hidden_error);
        }
        loss
    }

    /// Moves the weights by `rate` times `gradient`, downhill.
    pub fn descend(&mut self, gradient: &[f32], rate: f32) {
        for (weight, slope) in self.weights.iter_mut().zip(gradient) {
            *weight -= rate * slope;
        }
    }

    /// The percentage of `images` that the model gets right.
    pub fn accuracy(&self, images: &[Image]) -> f32 {
        let is_right = |image: &&Image| {
            let (_, probability) = self.forward(image);
            let mut rivals = (0..CLASSES).filter(|&digit| digit != image.digit);
            rivals.all(|rival| probability[rival] < probability[image.digit])
        };
        100.0 * images.iter().filter(is_right).count() as f32 / images.len() as f32
    }
}

fn layer<const OUTPUTS: usize>(rows: &[f32], inputs: &[f32]) -> [f32; OUTPUTS] {
    std::array::from_fn(|output| {
        let row = &rows[output * (inputs.len() + 1)..];
        let weighted: f32 = row.iter().zip(inputs).map(|(w, input)| w * input).sum();
        weighted + row[inputs.len()]
    })
}

fn add_layer_gradient(rows: &mut [f32], inputs: &[f32], errors: &[f32]) {
    for (row, error) in rows.chunks_mut(inputs.len() + 1).zip(errors) {
        for (slope, input) in row.iter_mut().zip(inputs) {
            *slope += error * input;
        }
        row[inputs.len()] += error;
    }
}
