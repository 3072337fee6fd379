//! The in-memory transport's limits and failures.

use futures::executor::block_on;
use futures::stream::{FuturesUnordered, StreamExt};
use rallier_core::memory::{MAX_RANKS, MemoryNetwork, raw::NoopRawMutex};
use rallier_core::{Call, Collective, Driver, Error, LinkError, ReduceOp};

use crate::executors::within_a_minute;

type Network<'s> = MemoryNetwork<'s, NoopRawMutex>;

#[test]
fn bad_arguments_say_what_would_work() {
    let refusal = |size, bytes| {
        Network::new(size, &mut vec![0; bytes])
            .err()
            .unwrap()
            .to_string()
    };
    assert_eq!(
        refusal(0, 100),
        "a memory network joins 1 to 16 ranks, not 0"
    );
    assert_eq!(
        refusal(usize::MAX, 100),
        format!("a memory network joins 1 to 16 ranks, not {}", usize::MAX)
    );
    assert_eq!(
        refusal(4, 11),
        "the storage has 11 bytes, but needs 12: one for each stream"
    );

    let network = Network::new(1, &mut []).unwrap();
    let refusal = |rank| network.transport(rank).err().map(|error| error.to_string());
    assert_eq!(
        refusal(1).unwrap(),
        "rank 1 is out of range: it must be below 1"
    );
    assert_eq!(refusal(0), None);
    assert_eq!(
        refusal(0).unwrap(),
        "the transport of rank 0 was handed out before"
    );
}

#[test]
fn streams_of_one_byte_and_of_the_most_bytes_work() {
    for (size, stream, count) in [(MAX_RANKS, 1, 20), (2, 70_000, 50_000)] {
        within_a_minute(move || {
            let mut storage = vec![0; stream * size * (size - 1)];
            let network = Network::new(size, &mut storage).unwrap();
            let rank = async |rank: usize| {
                let mut driver = Driver::new(network.transport(rank).unwrap(), [0; 16]);
                let mut values: Vec<_> = (0..count).map(|i| (i + rank) as u64).collect();
                driver
                    .run(Call::all_reduce(&mut values, ReduceOp::Max))
                    .await
                    .unwrap();
                assert!(values.into_iter().eq((size as u64 - 1..).take(count)));
            };
            // Unlike a join, this polls only the ranks that were woken.
            let ranks: FuturesUnordered<_> = (0..size).map(rank).collect();
            assert_eq!(block_on(ranks.count()), size);
        });
    }
}

#[test]
fn a_rank_that_leaves_is_drained_and_then_fails_the_others() {
    within_a_minute(|| {
        let mut storage = [0; 600];
        let network = Network::new(3, &mut storage).unwrap();
        let rank = async |rank: usize| {
            let mut driver = Driver::new(network.transport(rank).unwrap(), [0; 16]);
            let mut value = [rank as u8];
            driver.run(Call::broadcast(&mut value, 2)).await.unwrap();
            assert_eq!(value, [2]);
            if rank != 2 {
                let failure = driver.run(Call::barrier()).await.unwrap_err();
                assert!(
                    matches!(
                        failure,
                        Error::Link {
                            cause: LinkError::Closed,
                            ..
                        }
                    ),
                    "{failure}"
                );
                assert_eq!(driver.run(Call::barrier()).await, Err(Error::Poisoned));
            }
        };
        let ranks: FuturesUnordered<_> = (0..3).map(rank).collect();
        assert_eq!(block_on(ranks.count()), 3);
    });
}
