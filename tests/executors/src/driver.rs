//! Core's driver over the in-memory transport, whose streams are far shorter than the messages.

use rallier_core::memory::{MemoryNetwork, raw::CriticalSectionRawMutex};
use rallier_core::{Call, Collective, Driver, Error, ReduceOp, Transport};

use crate::executors::{Task, under_every_executor};

const COUNT: usize = 5000;

async fn program(transport: impl Transport) -> Result<(), Error> {
    let (rank, size) = (transport.rank(), transport.size());
    let mut driver = Driver::new(transport, [0; 256]);
    for root in 0..size {
        let mut values: Vec<_> = (0..COUNT).map(|i| (i * (rank + 1)) as f32).collect();
        driver.run(Call::broadcast(&mut values, root)).await?;
        driver
            .run(Call::all_reduce(&mut values, ReduceOp::Sum))
            .await?;
        assert!(
            values
                .iter()
                .enumerate()
                .all(|(i, &sum)| sum == (i * (root + 1) * size) as f32)
        );
    }
    let mut ranks = vec![0; size];
    driver
        .run(Call::all_gather(&mut ranks, &[rank as u8]))
        .await?;
    assert_eq!(ranks, Vec::from_iter(0..size as u8));
    driver.run(Call::barrier()).await
}

fn ranks(size: usize) -> Vec<Task> {
    let network = MemoryNetwork::<CriticalSectionRawMutex>::new(size, vec![0; 1500].leak());
    let network = &*Box::leak(Box::new(network.unwrap()));
    let task = |rank| -> Task {
        Box::pin(async move { program(network.transport(rank).unwrap()).await.unwrap() })
    };
    (0..size).map(task).collect()
}

under_every_executor!(ranks);
