//! The shapes of convolutions and pools. The library's rules stop at two spatial axes, so each
//! axis goes through them alone.

use super::shapes::Call;
use rten_shape_inference::ops::{Conv, ConvTranspose, Padding, Pool};
use rten_shape_inference::{InferShapes, SymTensor};

impl Call<'_> {
    /// `weights` is the place of the input that has the kernel's shape, except in a pool.
    pub(super) fn window(&mut self, weights: Option<usize>) -> Option<Vec<SymTensor>> {
        let node = self.node;
        let data: Vec<_> = self.input(0)?.shape()?.collect();
        let kernel: Option<Vec<_>> = match weights {
            Some(place) => Some(self.input(place)?.shape()?.collect()),
            None => None,
        };
        let axes = data.len().checked_sub(2)?;
        if node.attribute("output_shape").is_some() {
            return self.same_rank();
        }

        let mut shape = Vec::new();
        for axis in 0..axes {
            let setting = |name, at: usize, default| match node.ints(name) {
                Some(values) => Some([u16::try_from(*values.get(at)?).ok()?.into()]),
                None => Some([default]),
            };
            let (strides, dilations) = (
                &setting("strides", axis, 1)?,
                &setting("dilations", axis, 1)?,
            );
            let pads = [setting("pads", axis, 0)?, setting("pads", axes + axis, 0)?].concat();
            let padding = match node.text("auto_pad") {
                Some("SAME_UPPER" | "SAME_LOWER") => Padding::Same,
                _ => Padding::Fixed(&pads),
            };
            let (extra, kernel_size) = (
                setting("output_padding", axis, 0)?,
                &setting("kernel_shape", axis, 1)?,
            );
            let rule: &dyn InferShapes = match (node.op(), &kernel) {
                ("ConvTranspose", _) => {
                    let groups = u16::try_from(node.int("group").unwrap_or(1)).ok()?.into();
                    &ConvTranspose {
                        groups,
                        padding,
                        strides,
                        dilations,
                        output_padding: Some(&extra),
                    }
                }
                (_, Some(_)) => &Conv {
                    dilations,
                    padding,
                    strides,
                },
                (_, None) => &Pool {
                    dilations,
                    kernel_size,
                    padding,
                    strides,
                    ceil_mode: node.flag("ceil_mode"),
                },
            };
            let along_axis = |dims: &Vec<_>| {
                let dims = [0, 1, 2 + axis]
                    .iter()
                    .map(|&at| dims.get(at).cloned())
                    .collect::<Option<_>>();
                dims.map(SymTensor::from_shape)
            };
            self.inputs = vec![along_axis(&data), kernel.as_ref().and_then(along_axis)];
            let result = self.apply(rule)?.pop()?;
            shape.extend(result.shape()?.skip(if axis == 0 { 0 } else { 2 }));
            // Here runtimes differ from ONNX's formula, or from each other.
            let is_automatic = node.text("auto_pad").is_some_and(|pad| pad != "NOTSET");
            let is_unusual = dilations != &[1]
                || node.op() == "ConvTranspose"
                || node.attribute("pads").is_some();
            if (is_automatic && is_unusual) || node.flag("ceil_mode") {
                let length = shape.last_mut()?;
                *length = self.symbols.about(length);
            }
        }
        // A `MaxPool` may also give indices.
        Some(vec![SymTensor::from_shape(shape); 2])
    }
}
