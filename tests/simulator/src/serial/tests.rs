use std::pin::pin;
use std::task::{Context, Waker};

use rallier_core::serial::SetupError;
use rallier_core::{Call, Collective, Driver, Error, LinkError, ReduceOp};

use super::*;

#[test]
fn noise_is_repaired_in_every_kind_of_call() {
    let mut damaged = 0;
    for seed in 0..600 {
        let wires = Wires::new([u32::MAX, 1000, 200, 200][seed as usize % 4], seed);
        if let Err(problem) = wires.run(&Scenario::from_seed_on(seed, MOST_RANKS)) {
            panic!("seed {seed}: {problem}");
        }
        damaged += wires.damaged.get();
    }
    assert!(damaged > 5000, "{damaged}");
}

/// A board of a pair that starts afresh, and sums `count` copies of its rank plus one, `calls` times.
async fn board(
    wires: &Wires,
    (rank, size): (usize, usize),
    count: usize,
    calls: usize,
) -> Result<(), LinkError> {
    let mut storage = [0; 512];
    let network = Network::new(rank, size, &mut storage, SerialOptions::default()).unwrap();
    let mut serving = pin!(wires.serve_one(&network, rank, size));
    let mut driver = Driver::new(network.transport().unwrap(), [0; 64]);
    let mut program = pin!(async {
        for _ in 0..calls {
            let mut values = vec![rank as u32 + 1; count];
            match driver
                .run(Call::all_reduce(&mut values, ReduceOp::Sum))
                .await
            {
                Ok(()) => assert!(values == vec![3; count]),
                Err(Error::Link { cause, .. }) => return Err(cause),
                Err(error) => panic!("{error}"),
            }
        }
        Ok(())
    });
    poll_fn(|cx| {
        let _ = serving.as_mut().poll(cx);
        let outcome = program.as_mut().poll(cx);
        let _ = serving.as_mut().poll(cx);
        outcome
    })
    .await
}

/// Polls both until they finish, and fails after ten virtual hours.
fn both<T>(wires: &Wires, one: impl Future<Output = T>, other: impl Future<Output = T>) -> [T; 2] {
    let (cx, mut outcomes) = (&mut Context::from_waker(Waker::noop()), [None, None]);
    let mut boards: [std::pin::Pin<&mut dyn Future<Output = T>>; 2] = [pin!(one), pin!(other)];
    while outcomes.iter().any(Option::is_none) {
        assert!(wires.now.get() < Duration::from_secs(36_000), "they hang");
        wires.now.set(wires.now.get() + POLL_TIME);
        for (board, outcome) in boards.iter_mut().zip(&mut outcomes) {
            if outcome.is_none()
                && let Poll::Ready(ready) = board.as_mut().poll(cx)
            {
                *outcome = Some(ready);
            }
        }
    }
    outcomes.map(Option::unwrap)
}

#[test]
fn any_noise_gives_the_right_sum_or_an_error() {
    let mut outcomes = Vec::new();
    for seed in 0..100 {
        let wires = &Wires::new([1, 5, 20, 60, 200][seed as usize % 5], seed);
        let board = |rank| board(wires, (rank, 2), 100, 3);
        outcomes.extend(both(wires, board(0), board(1)));
    }
    assert!(outcomes.contains(&Ok(())) && outcomes.contains(&Err(LinkError::Aborted)));
}

#[test]
fn a_call_outlasts_the_timeout_while_it_moves() {
    let wires = &Wires::new(u32::MAX, 0);
    let board = |rank| board(wires, (rank, 2), 100_000, 1);
    assert_eq!(both(wires, board(0), board(1)), [Ok(()); 2]);
    assert!(wires.now.get() > SerialOptions::default().timeout);
}

#[test]
fn a_silent_peer_is_an_error_after_the_timeout_and_a_late_one_is_waited_for() {
    let wires = &Wires::new(u32::MAX, 0);
    let outcomes = both(wires, board(wires, (0, 2), 1, 1), async { Ok(()) });
    assert_eq!(outcomes[0], Err(LinkError::Aborted));
    assert!((30..31).contains(&wires.now.get().as_secs()));

    let mut wires = &Wires::new(u32::MAX, 0);
    let outcomes = both(wires, board(wires, (0, 2), 1, 1), async move {
        wires.delay_ms(29_000).await;
        // A port that is off hears nothing.
        wires.bytes[0][1].borrow_mut().clear();
        board(wires, (1, 2), 1, 1).await
    });
    assert_eq!(outcomes, [Ok(()); 2]);
}

#[test]
fn a_restart_is_an_error_at_once_and_both_can_then_begin_again() {
    let wires = &Wires::new(u32::MAX, 0);
    let stays = async {
        assert_eq!(board(wires, (0, 2), 9, 2).await, Err(LinkError::Closed));
        assert!(wires.now.get() < Duration::from_secs(2));
        board(wires, (0, 2), 9, 2).await
    };
    let restarts = async {
        board(wires, (1, 2), 9, 1).await?;
        board(wires, (1, 2), 9, 2).await
    };
    assert_eq!(both(wires, stays, restarts), [Ok(()); 2]);
}

#[test]
fn boards_that_disagree_on_their_places_are_refused() {
    let wires = &Wires::new(u32::MAX, 0);
    let outcomes = both(
        wires,
        board(wires, (0, 2), 1, 1),
        board(wires, (1, 3), 1, 1),
    );
    assert!(outcomes[0] == Err(LinkError::Corrupt) && outcomes[1].is_err());

    let refusal = |rank, size, storage| {
        Network::new(rank, size, &mut vec![0; storage], SerialOptions::default()).err()
    };
    assert!(matches!(refusal(2, 2, 9), Some(SetupError::Place { .. })));
    assert!(matches!(refusal(0, 17, 99), Some(SetupError::Place { .. })));
    assert!(matches!(refusal(0, 3, 3), Some(SetupError::Storage { .. })));
    let mut storage = [0; 4];
    let network = Network::new(0, 3, &mut storage, SerialOptions::default()).unwrap();
    let mut driver = Driver::new(network.transport().unwrap(), [0; 16]);
    let too_few = async {
        wires.serve_one(&network, 0, 2).await;
        true
    };
    let call = async { driver.run(Call::barrier()).await.is_err() };
    assert_eq!(both(wires, too_few, call), [true; 2]);
}
