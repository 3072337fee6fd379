use crate::support::{Job, ranks};
use rallier::{ErrorKind, ReduceOp};

#[test]
fn many_buffers_are_each_reduced() {
    let mixed = [[3, 0, 200_000, 1, 16_384, 16_385].as_slice(), &[9000; 40]].concat();
    for size in [1, 3] {
        ranks(size, async |gang| {
            for lengths in [&[][..], &[0], &[5], &mixed] {
                let scaled = |factor: usize| {
                    let one = |(number, &length)| (number..number + length).map(|at| at * factor);
                    let narrow = |values| Vec::from_iter(Iterator::map(values, |at| at as u32));
                    Vec::from_iter(lengths.iter().enumerate().map(one).map(narrow))
                };
                let mut buffers = scaled(gang.rank() + 1);
                let mut slices = Vec::from_iter(buffers.iter_mut().map(Vec::as_mut_slice));
                gang.all_reduce_many(&mut slices, ReduceOp::Sum)
                    .await
                    .unwrap();
                assert!(buffers == scaled(size * (size + 1) / 2));
            }
        });
    }
}

#[test]
fn buffers_that_are_cut_differently_are_a_mismatch_and_stay_as_they_were() {
    Job::new(2).run_owned(async |gang| {
        let mut values = [1; 5];
        let (first, second) = values.split_at_mut(2 + gang.rank());
        let outcome = gang
            .all_reduce_many(&mut [first, second], ReduceOp::Sum)
            .await;
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), values), (ErrorKind::Mismatch, [1; 5]));
        assert!(
            error.message().contains("lengths of their buffers"),
            "{error}"
        );
    });
}

#[test]
fn vectors_of_any_lengths_are_exchanged() {
    ranks(3, async |gang| {
        let block = |from: usize, to: usize| vec![[from as u8, to as u8, 7]; from * to * 30_000];
        let error = gang.all_to_all_vecs(vec![vec![1]]).await.unwrap_err();
        assert!(error.message().contains("but 3 are needed"), "{error}");
        let outgoing = (0..3).map(|to| block(gang.rank(), to)).collect();
        let incoming = gang.all_to_all_vecs(outgoing).await.unwrap();
        assert!(
            incoming
                .into_iter()
                .eq((0..3).map(|from| block(from, gang.rank())))
        );
    });
}
