//! Averages gradients over the replicas of a stage.

use super::tensor::{Tensor, size, with_float};
use crate::pipeline::ElementType;
use crate::{Error, ErrorKind, Gang, ReduceOp, Result};

/// Small gradients travel together, in buckets of about this size.
const BUCKET_BYTES: usize = 16 << 20;

/// A parameter's gradient on one rank, if it has one.
pub(super) struct Gradient<'a> {
    pub stage: usize,
    pub name: &'a str,
    pub tensor: Option<Tensor>,
}

/// Every replica lists the same parameters. One that has no gradient counts as zero.
pub(super) async fn average(replicas: &Gang, gradients: &mut [Gradient<'_>]) -> Result<()> {
    if replicas.size() == 1 {
        return Ok(());
    }
    let mine: Vec<_> = gradients
        .iter()
        .map(|g| g.tensor.as_ref().map(Tensor::form))
        .collect();
    let all = replicas.all_gather_objects(&mine).await?;

    let mut bucket: Vec<&mut Tensor> = Vec::new();
    let mut bytes = 0;
    for (place, gradient) in gradients.iter_mut().enumerate() {
        let (stage, name, tensor) = (gradient.stage, gradient.name, &mut gradient.tensor);
        let mut forms = all.iter().filter_map(|forms| forms.get(place)?.as_ref());
        let Some(first @ (element, shape)) = forms.next() else {
            continue;
        };
        if let Some((other_element, other_shape)) = forms.find(|&other| other != first) {
            let problem = format!(
                "the gradient of {name:?} in stage {stage} is \
                 {element}{shape:?} in one replica and {other_element}{other_shape:?} in another"
            );
            return Err(Error::new(ErrorKind::Mismatch, super::OPERATION, problem));
        }
        if bytes >= BUCKET_BYTES || bucket.last().is_some_and(|last| last.element() != *element) {
            average_bucket(replicas, std::mem::take(&mut bucket)).await?;
            bytes = 0;
        }
        bytes += size(*element, shape)?;
        let present = tensor
            .take()
            .map_or_else(|| Tensor::zeros(*element, shape), Ok)?;
        bucket.push(tensor.insert(present));
    }
    average_bucket(replicas, bucket).await
}

async fn average_bucket(replicas: &Gang, bucket: Vec<&mut Tensor>) -> Result<()> {
    let Some(first) = bucket.first() else {
        return Ok(());
    };
    let mean = with_float!(first.element(), T => {
        let parts = bucket.iter().map(|tensor| tensor.as_slice::<T>());
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let mut elements = parts.concat();
        // As one buffer, unrelated gradients would share a scale if the gang compresses.
        let mut rest = &mut elements[..];
        let each = parts.iter().filter_map(|part| rest.split_off_mut(..part.len()));
        let mut each = Vec::from_iter(each);
        replicas.all_reduce_many(&mut each, ReduceOp::Mean).await?;
        Tensor::new([elements.len()], elements)
    })?;
    let mut offset = 0;
    for tensor in bucket {
        *tensor = mean.part(offset, tensor.shape())?;
        offset += tensor.as_bytes().len();
    }
    Ok(())
}
