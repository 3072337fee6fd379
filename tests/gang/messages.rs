use crate::support::{Job, ranks};
use futures::{TryStreamExt, stream::FuturesUnordered};
use rallier::{ErrorKind, Gang, GangOptions, MAX_EAGER_BYTES, ReduceOp, Result};
use smol::future::{poll_once, try_zip, yield_now};
use std::cell::RefCell;
use std::task::Poll;
use std::time::Duration;

/// Longer than any link holds.
pub const LARGE: usize = (5 << 20) + 3;

/// Bytes that differ from seed to seed, and repeat only at a distance that divides no piece.
pub fn bytes(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..len.min(251)).map(|i| (i * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Polls them all at every wake, the last one first.
pub async fn all<T>(futures: impl IntoIterator<Item: Future<Output = Result<T>>>) -> Vec<T> {
    let start = |future| (Box::pin(future), None);
    let mut slots: Vec<_> = futures.into_iter().map(start).collect();
    std::future::poll_fn(|cx| {
        for (future, output) in slots.iter_mut().rev().filter(|slot| slot.1.is_none()) {
            if let Poll::Ready(outcome) = future.as_mut().poll(cx) {
                *output = Some(outcome.unwrap());
            }
        }
        match slots.iter().all(|slot| slot.1.is_some()) {
            true => Poll::Ready(slots.drain(..).filter_map(|slot| slot.1).collect()),
            false => Poll::Pending,
        }
    })
    .await
}

pub async fn expect(gang: &Gang, from: usize, tag: u64, wanted: &[u8]) {
    let mut buffer = vec![0xee; wanted.len() + 2];
    let got = gang.recv(&mut buffer, from, tag).await.unwrap();
    assert_eq!((got.source, got.tag, got.len), (from, tag, wanted.len()));
    assert!(buffer[..got.len] == *wanted, "{} bytes", got.len);
    assert_eq!(buffer[got.len..], [0xee; 2]);
}

#[test]
fn messages_of_every_length_go_both_ways() {
    ranks(2, async |gang| {
        let (rank, peer) = (gang.rank(), 1 - gang.rank());
        let edges = [24, MAX_EAGER_BYTES, 64 << 10, 256 << 10, 4 << 20];
        let around = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
        for len in around.chain([0, 1, (24 << 20) + 77]) {
            for sender in 0..2 {
                match sender == rank {
                    true => gang.send(&bytes(len, len), peer, u64::MAX).await.unwrap(),
                    false => expect(gang, peer, u64::MAX, &bytes(len, len)).await,
                }
            }
        }
    });
}

#[test]
fn many_in_flight_between_all_ranks_match_in_the_order_of_their_calls() {
    ranks(3, async |gang| {
        let rank = gang.rank();
        // Far more small ones than there is credit for, and every rank sends to itself too.
        let len = |number: usize| [0, 9, 20_000, 300, MAX_EAGER_BYTES, 150_001][number % 6];
        let plan: Vec<_> = (0..3)
            .flat_map(|peer| (0..120).map(move |number| (peer, number, number as u64 % 5)))
            .collect();
        let message = |from: usize, to: usize, n: usize| bytes(from * 83 + to * 29 + n, len(n));
        let outgoing = Vec::from_iter(plan.iter().map(|&(to, n, _)| message(rank, to, n)));
        let mut incoming = vec![vec![0; 150_001]; plan.len()];
        let sends = plan.iter().zip(&outgoing);
        let sends = all(sends.map(|(&(to, _, tag), data)| gang.send(data, to, tag)));
        let receives = plan.iter().zip(&mut incoming);
        let receives = all(receives.map(|(&(from, _, tag), into)| gang.recv(into, from, tag)));
        let (_, received) = smol::future::zip(sends, receives).await;
        for ((&(from, number, _), got), buffer) in plan.iter().zip(received).zip(incoming) {
            assert!(buffer[..got.len] == message(from, rank, number));
        }
    });
}

#[test]
fn a_stream_of_small_messages_outlasts_its_credit() {
    ranks(2, async |gang| {
        for number in 0..6000 {
            let message = bytes(number, number % 200);
            match gang.rank() {
                0 => gang.send(&message, 1, 0).await.unwrap(),
                _ => expect(gang, 0, 0, &message).await,
            }
        }
    });
}

#[test]
fn small_sends_finish_before_their_receives_are_made() {
    ranks(2, async |gang| {
        let peer = 1 - gang.rank();
        let message = |tag| bytes(tag as usize, MAX_EAGER_BYTES - 64);
        // Again and again, so that it rests on credit that came back.
        for _ in 0..6 {
            for tag in 0..4 {
                gang.send(&message(tag), peer, tag).await.unwrap();
            }
            for tag in (0..4).rev() {
                expect(gang, peer, tag, &message(tag)).await;
            }
            // Behind the credit, on the same link.
            let mut nothing = [0u8; 0];
            let both = gang.send_recv(&[0u8; 0], peer, &mut nothing, peer, 9);
            both.await.unwrap();
        }
    });
}

#[test]
fn a_rank_that_waits_for_one_peer_still_takes_in_the_messages_of_another() {
    ranks(3, async |gang| {
        // More than a ring has cells.
        let numbers = 0..1500;
        match gang.rank() {
            0 => {
                for number in numbers {
                    gang.send(&bytes(number, 8), 1, 0).await.unwrap();
                }
                gang.send(&[1u8], 2, 0).await.unwrap();
            }
            1 => {
                expect(gang, 2, 0, &[2]).await;
                for number in numbers {
                    expect(gang, 0, 0, &bytes(number, 8)).await;
                }
            }
            _ => {
                expect(gang, 0, 0, &[1]).await;
                gang.send(&[2u8], 1, 0).await.unwrap();
            }
        }
    });
}

#[test]
fn an_unmatched_message_never_blocks_those_behind_it() {
    ranks(2, async |gang| {
        let lens = [LARGE, 100, LARGE, 0, 70_000];
        let mut lens = Vec::from(lens);
        // These use the credit up.
        lens.extend([MAX_EAGER_BYTES; 12]);
        lens.extend([5, 0]);
        let messages: Vec<_> = (0..).zip(lens).map(|(n, len)| bytes(n, len)).collect();
        let tagged = (0..messages.len() as u64).map(|tag| (tag, &messages[tag as usize]));
        if gang.rank() == 0 {
            all(tagged.map(|(tag, message)| gang.send(message, 1, tag))).await;
        } else {
            for (tag, message) in tagged.rev() {
                expect(gang, 0, tag, message).await;
            }
        }
    });
}

#[test]
fn a_message_that_is_no_longer_polled_blocks_no_other() {
    ranks(2, async |gang| {
        let (first, second) = (bytes(1, 2 * LARGE), bytes(2, LARGE));
        if gang.rank() == 0 {
            let mut sending = gang.send(&first, 1, 1);
            gang.send(&[0u8], 1, 0).await.unwrap();
            // The grant comes before this, so the poll begins the first message.
            expect(gang, 1, 0, &[0]).await;
            assert!(poll_once(&mut sending).await.is_none());
            gang.send(&second, 1, 2).await.unwrap();
            sending.await.unwrap();
        } else {
            let mut buffer = vec![0; first.len()];
            let mut receiving = gang.recv(&mut buffer, 0, 1);
            expect(gang, 0, 0, &[0]).await;
            assert!(poll_once(&mut receiving).await.is_none());
            gang.send(&[0u8], 0, 0).await.unwrap();
            expect(gang, 0, 2, &second).await;
            receiving.await.unwrap();
            assert!(buffer == first);
        }
    });
}

#[test]
fn a_receive_from_any_rank_tells_the_source_and_keeps_each_ranks_order() {
    ranks(4, async |gang| {
        let message = |rank: usize, n: usize| bytes(rank * 16 + n, [3, 100_000, 0][n % 3] + rank);
        if gang.rank() != 1 {
            for number in 0..9 {
                let message = message(gang.rank(), number);
                gang.send(&message, 1, 4).await.unwrap();
            }
            return;
        }
        let (mut seen, mut buffer) = ([0; 4], vec![0u8; 100_004]);
        for _ in 0..27 {
            let got = gang.recv_any(&mut buffer, 4).await.unwrap();
            assert!(buffer[..got.len] == message(got.source, seen[got.source]));
            seen[got.source] += 1;
        }
        assert_eq!(seen, [9, 0, 9, 9]);
    });
}

#[test]
fn a_rank_alone_can_send_to_itself() {
    let real = rallier::block_on(Gang::builder().rank(0).size(1).build());
    for gang in [real, Gang::fake(0, 1)].map(Result::unwrap) {
        rallier::block_on(async {
            gang.send(&[1.5f64, 2.5], 0, 3).await.unwrap();
            let mut small = [0f64; 3];
            assert_eq!(gang.recv_any(&mut small, 3).await.unwrap().len, 2);
            assert_eq!(small, [1.5, 2.5, 0.0]);
            let (large, mut back) = (bytes(1, 2 * LARGE), vec![0; 2 * LARGE]);
            gang.send_recv(&large, 0, &mut back, 0, 3).await.unwrap();
            assert!(back == large);
        });
    }
}

#[test]
fn send_recv_goes_round_a_ring_at_any_size() {
    for size in [2, 3] {
        ranks(size, async |gang| {
            let rank = gang.rank();
            let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
            for len in [0, 8, MAX_EAGER_BYTES + 1, LARGE] {
                let (input, mut output) = (bytes(rank, len), vec![0u8; len]);
                let got = gang.send_recv(&input, next, &mut output, last, 0);
                assert_eq!(got.await.unwrap().source, last);
                assert!(output == bytes(last, len));
            }
        });
    }
}

#[test]
fn a_refused_message_stays_queued_and_the_gang_goes_on() {
    ranks(2, async |gang| {
        let peer = 1 - gang.rank();
        for len in [10, 100_000] {
            let message = bytes(len, len);
            if gang.rank() == 0 {
                gang.send(&message, 1, 7).await.unwrap();
                continue;
            }
            let mut short = vec![9u8; len - 1];
            let error = gang.recv(&mut short, 0, 7).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            let said = format!(
                "rank 0 with tag 7 is {len} u8, but the buffer is {}",
                len - 1
            );
            assert!(error.to_string().contains(&said), "{error}");
            assert!(short == vec![9; len - 1]);
            let error = gang.recv(&mut vec![0f32; len], 0, 7).await.unwrap_err();
            assert!(error.to_string().contains("f32"), "{error}");
            expect(gang, 0, 7, &message).await;
        }
        let refusals = [
            gang.send(&[0u8], 2, 0).await,
            gang.recv(&mut [0u8], usize::MAX, 0).await.map(drop),
            gang.send_recv(&[0u8], peer, &mut [0u8], 2, 0)
                .await
                .map(drop),
        ];
        for error in refusals.map(Result::unwrap_err) {
            assert!(
                error.to_string().contains("the ranks are 0 to 1"),
                "{error}"
            );
        }
        let mut short = [0u8];
        let refused = gang.send_recv(&[4u8, 5], peer, &mut short, peer, 0).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        expect(gang, peer, 0, &[4, 5]).await;
    });
}

#[test]
fn dropped_receives_lose_no_message_and_change_no_order() {
    ranks(2, async |gang| {
        let messages = [bytes(1, 5), bytes(2, 100_000), bytes(3, 5), bytes(4, 5)];
        if gang.rank() == 0 {
            gang.barrier().await.unwrap();
            let sends = Vec::from_iter(messages.iter().map(|each| gang.send(each, 1, 1)));
            try_zip(gang.send(&[0u8], 1, 2), async { Ok(all(sends).await) })
                .await
                .unwrap();
            return;
        }
        let [mut a, mut b, mut c] = [(); 3].map(|()| vec![0u8; 100_000]);
        assert!(poll_once(gang.recv(&mut a, 0, 1)).await.is_none());
        assert!(poll_once(gang.recv_any(&mut a, 1)).await.is_none());
        let dropped = [gang.recv(&mut a, 0, 1), gang.recv_any(&mut b, 1)];
        let kept = gang.recv(&mut c, 0, 1);
        gang.barrier().await.unwrap();
        // All four have arrived before this one.
        expect(gang, 0, 2, &[0]).await;
        drop(dropped);
        let len = kept.await.unwrap().len;
        assert_eq!(c[..len], messages[0]);
        for message in &messages[1..] {
            expect(gang, 0, 1, message).await;
        }
    });
}

#[test]
fn dropping_a_message_that_has_begun_fails_the_gang_at_both_ends() {
    for dropper in 0..2 {
        Job::new(2).run_owned(async |gang| {
            let mut buffer = vec![0u8; 4 * LARGE];
            let outcome = if gang.rank() == 0 {
                let mut sending = gang.send(&buffer, 1, 1);
                gang.send(&[0u8], 1, 0).await.unwrap();
                // The gang may have failed by now.
                _ = gang.recv(&mut [0u8], 1, 0).await;
                _ = poll_once(&mut sending).await;
                match dropper {
                    0 => {
                        drop(sending);
                        Ok(())
                    }
                    _ => sending.await,
                }
            } else {
                let mut receiving = gang.recv(&mut buffer, 0, 1);
                expect(&gang, 0, 0, &[0]).await;
                assert!(poll_once(&mut receiving).await.is_none());
                gang.send(&[0u8], 0, 0).await.unwrap();
                match dropper {
                    1 => {
                        drop(receiving);
                        Ok(())
                    }
                    _ => receiving.await.map(drop),
                }
            };
            assert_eq!(outcome.is_ok(), gang.rank() == dropper);
            let error = gang.barrier().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
            assert_eq!(error.culprit(), Some(dropper));
        });
    }
}

#[test]
fn what_was_handed_over_arrives_after_its_sender_has_left() {
    Job::new(2).run_owned(async |gang| {
        if gang.rank() == 0 {
            gang.send(&bytes(1, LARGE), 1, 1).await.unwrap();
            return gang.send(&bytes(2, 1000), 1, 2).await.unwrap();
        }
        expect(&gang, 0, 1, &bytes(1, LARGE)).await;
        std::thread::sleep(Duration::from_millis(100));
        expect(&gang, 0, 2, &bytes(2, 1000)).await;
        let error = gang.recv_any(&mut [0u8], 2).await.unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Left, Some(0)));
    });
}

#[test]
fn a_receive_times_out_even_while_other_messages_keep_the_gang_awake() {
    Job::new(2).run(async |gang| {
        let hasty = GangOptions::new().timeout(Duration::from_millis(200));
        let patient = GangOptions::new();
        let options = [hasty, patient][gang.rank()];
        let pair = gang.create_gang_with(&[0, 1], options).await;
        let pair = pair.unwrap().unwrap();
        if gang.rank() == 0 {
            let chatter = async {
                loop {
                    pair.send_recv(&[0u8], 0, &mut [0u8], 0, 0).await?;
                    yield_now().await;
                }
            };
            let mut byte = [0u8];
            let outcome = smol::future::or(pair.recv(&mut byte, 1, 5), chatter).await;
            let error = outcome.unwrap_err();
            assert_eq!(
                (error.kind(), error.culprit()),
                (ErrorKind::Timeout, Some(1))
            );
            assert!(error.to_string().contains("tag 5"), "{error}");
        }
        gang.barrier().await.unwrap();
    });
}

#[test]
fn messages_and_collectives_overlap() {
    ranks(2, async |gang| {
        let (message, mut sums) = (bytes(1, LARGE), vec![1f32; 1 << 19]);
        let reducing = gang.all_reduce(&mut sums, ReduceOp::Sum);
        // Rank 1 finishes the collective before it looks at the message.
        if gang.rank() == 0 {
            try_zip(gang.send(&message, 1, 0), reducing).await.unwrap();
        } else {
            reducing.await.unwrap();
            expect(gang, 0, 0, &message).await;
        }
        assert!(sums == vec![2.0; 1 << 19]);
    });
}

#[test]
fn the_promised_small_sends_finish_while_the_receiver_waits_in_another_gang() {
    ranks(2, async |gang| {
        // The receiver has never used the pair's messages.
        let pair = gang.create_gang(&[0, 1]).await.unwrap().unwrap();
        let numbers = 0..(128 << 10) / 8;
        for number in numbers.clone().filter(|_| gang.rank() == 0) {
            pair.send(&bytes(number, 8), 1, 0).await.unwrap();
        }
        gang.barrier().await.unwrap();
        for number in numbers.filter(|_| gang.rank() == 1) {
            expect(&pair, 0, 0, &bytes(number, 8)).await;
        }
    });
}

#[test]
fn a_send_that_waits_for_its_receive_is_not_woken_by_the_others() {
    const SENDS: u64 = 1000;
    ranks(2, async |gang| {
        let (message, wakes) = (
            &bytes(1, MAX_EAGER_BYTES + 1),
            &RefCell::new(vec![0; SENDS as usize]),
        );
        if gang.rank() == 1 {
            for tag in (0..SENDS).rev() {
                expect(gang, 0, tag, message).await;
            }
            return;
        }
        let sends = (0..SENDS).map(|tag| {
            let mut send = gang.send(message, 1, tag);
            std::future::poll_fn(move |cx| {
                wakes.borrow_mut()[tag as usize] += 1;
                std::pin::Pin::new(&mut send).poll(cx)
            })
        });
        FuturesUnordered::from_iter(sends)
            .try_collect::<()>()
            .await
            .unwrap();
        // A few spin for the others, so the median is the measure.
        wakes.borrow_mut().sort_unstable();
        let median = wakes.borrow()[SENDS as usize / 2];
        assert!(median < 50, "{median} polls");
    });
}

#[test]
fn a_message_of_another_element_type_is_refused_and_stays_queued() {
    ranks(2, async |gang| {
        let (peer, mut got) = (1 - gang.rank(), [0u8]);
        gang.send_as(&[68u8], Some("float8_e4m3fn"), peer, 0)
            .await
            .unwrap();
        for other in [None, Some("float8_e5m2")] {
            let error = gang
                .recv_as(&mut got, other, Some(peer), 0)
                .await
                .unwrap_err();
            assert_eq!((error.kind(), got), (ErrorKind::InvalidArgument, [0]));
            assert!(error.message().contains("another element type"), "{error}");
        }
        gang.recv_as(&mut got, Some("float8_e4m3fn"), None, 0)
            .await
            .unwrap();
        assert_eq!(got, [68]);
    });
}

#[test]
fn a_refused_message_goes_to_the_next_receive_whichever_is_awaited_first() {
    for posted_first in [true, false] {
        ranks(2, async |gang| {
            let (mut short, mut second, mut third) = ([0u8], [0u8; 2], [0u8; 2]);
            if gang.rank() == 0 {
                gang.barrier().await.unwrap();
                for (message, tag) in [([1u8; 2], 0), ([2; 2], 0), ([0; 2], 1)] {
                    gang.send(&message, 1, tag).await.unwrap();
                }
                return;
            }
            let arrival = async {
                gang.barrier().await.unwrap();
                expect(gang, 0, 1, &[0; 2]).await;
            };
            let mut arrival = Some(arrival);
            if let Some(arrival) = arrival.take_if(|_| !posted_first) {
                arrival.await;
            }
            let (refused, next) = (gang.recv(&mut short, 0, 0), gang.recv(&mut second, 0, 0));
            if let Some(arrival) = arrival {
                arrival.await;
            }
            next.await.unwrap();
            assert_eq!(
                refused.await.unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            gang.recv(&mut third, 0, 0).await.unwrap();
            assert_eq!([second, third], [[1; 2], [2; 2]]);
        });
    }
}

#[test]
fn a_receive_of_a_short_message_can_be_dropped_also_when_the_credit_has_run_out() {
    ranks(2, async |gang| {
        let messages = Vec::from_iter((0..40).map(|n| bytes(n, [MAX_EAGER_BYTES, 0][n / 39])));
        if gang.rank() == 0 {
            let sends = Vec::from_iter(messages.iter().map(|each| gang.send(each, 1, 0)));
            gang.barrier().await.unwrap();
            all(sends).await;
            return;
        }
        gang.barrier().await.unwrap();
        let mut buffer = vec![0; MAX_EAGER_BYTES];
        for message in &messages {
            let got = loop {
                match poll_once(gang.recv(&mut buffer, 0, 0)).await {
                    Some(got) => break got.unwrap(),
                    None => std::thread::sleep(Duration::from_millis(1)),
                }
            };
            assert!(buffer[..got.len] == *message);
        }
    });
}
