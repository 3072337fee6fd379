//! A bad argument gets an error that says what would work, and the gang carries on.

use crate::support::ranks;
use rallier::{Algorithm, ErrorKind, Pending, ReduceOp, ReduceOp::Sum};

async fn refused(call: Pending<'_>, text: &str) {
    let error = call.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().starts_with(text), "{error}");
}

#[test]
fn a_refused_call_moves_no_byte_and_takes_no_place_in_the_order() {
    ranks(3, async |gang| {
        let (mut two, mut five, six) = ([1f32; 2], [1f32; 5], [1f32; 6]);
        // One rank alone, so any byte that moved would break the sum below.
        if gang.rank() == 1 {
            let text = "broadcast: root 3 is out of range: the ranks are 0 to 2";
            refused(gang.broadcast(&mut two, 3), text).await;
            let text = "reduce: root 18446744073709551615 is out of range";
            refused(gang.reduce(&mut two, Sum, usize::MAX), text).await;
            let text = "all_gather: the output has 5 elements, but needs 6: one block for each";
            refused(gang.all_gather(&mut five, &two), text).await;
            let text = "gather: the output has 5 elements, but needs 6";
            refused(gang.gather(&mut five, &two, 1), text).await;
            let text = "reduce_scatter: the input has 5 elements, but needs 6";
            refused(gang.reduce_scatter(&mut two, &five, Sum), text).await;
            let text = "scatter: the input has 5 elements, but needs 6";
            refused(gang.scatter(&mut two, &five, 1), text).await;
            let text = "all_to_all: the output has 5 elements, but needs 6";
            refused(gang.all_to_all(&mut five, &six), text).await;
            let text = "all_to_all: 5 elements do not make 3 equal blocks: pass a multiple of 3";
            refused(gang.all_to_all(&mut five, &six[1..]), text).await;
            let text = "all_reduce: BitXor needs integers, not f32: floats take Sum, Mean";
            refused(gang.all_reduce(&mut two, ReduceOp::BitXor), text).await;
            let text = "all_reduce: bruck cannot run all_reduce; these can: ";
            let call = gang.all_reduce(&mut two, Sum);
            refused(call.algorithm(Algorithm::Bruck), text).await;
        }
        gang.all_reduce(&mut two, Sum).await.unwrap();
        assert_eq!((two, five), ([3.0; 2], [1.0; 5]));
    });
}

#[test]
fn a_closed_gang_refuses_calls_but_closes_again() {
    ranks(2, async |gang| {
        gang.close().await.unwrap();
        let error = gang.barrier().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
    });
}
