//! Whole gangs whose ranks are tasks of one process, joined by real links.

use std::sync::Arc;

use rallier::{FolderStore, Gang, ReduceOp, Result};

use crate::executors::{Task, under_every_executor};

/// More than a link holds, so a rank that kept its thread would starve its peer.
const COUNT: usize = 1 << 20;

async fn program(gang: Gang) -> Result<()> {
    let (rank, size) = (gang.rank(), gang.size());
    let mut values = vec![rank as u32 + 1; COUNT];
    gang.all_reduce(&mut values, ReduceOp::Sum).await?;
    assert!(values == vec![(size * (size + 1) / 2) as u32; COUNT]);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    gang.send_recv(&vec![rank as u32; COUNT], next, &mut values, previous, 0)
        .await?;
    assert!(values == vec![previous as u32; COUNT]);
    if let Some(pair) = gang.create_gang(&[1, 0]).await? {
        assert_eq!(pair.all_gather_objects(&rank).await?, [1, 0]);
    }
    gang.close().await
}

fn ranks(size: usize) -> Vec<Task> {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let task = |rank| -> Task {
        let folder = folder.clone();
        Box::pin(async move {
            for backend in rallier::backends() {
                let store = Arc::new(FolderStore::new(folder.path().join(&backend)));
                let builder = Gang::builder()
                    .rank(rank)
                    .size(size)
                    .store(store)
                    .interfaces("lo");
                let gang = builder.secret("test").backend(backend).build().await;
                program(gang.unwrap()).await.unwrap();
            }
        })
    };
    (0..size).map(task).collect()
}

under_every_executor!(ranks);
