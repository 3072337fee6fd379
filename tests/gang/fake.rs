use crate::support::ranks;
use rallier::{Device, Element, ErrorKind, Gang, ReduceOp, bf16, block_on, f16};
use rallier::{fake_gangs, setup_parallel_gangs};

/// What this rank gets from each collective, when every rank gives `data`, two for each rank.
async fn outcomes<T: Element>(gang: &Gang, data: &[T], ops: &[ReduceOp]) -> Vec<Vec<u8>> {
    let (rank, size, mut all) = (gang.rank(), gang.size(), Vec::new());
    macro_rules! note {
        ($output:ident = $initial:expr, $call:expr) => {{
            let mut $output = $initial.to_vec();
            $call.await.unwrap();
            all.push(bytemuck::cast_slice($output.as_slice()).to_vec());
        }};
    }
    let (pair, counts) = (&data[..2], [1, 0, 5]);
    for &op in ops {
        note!(out = data, gang.all_reduce(&mut out, op));
        note!(out = data, gang.reduce(&mut out, op, 1));
        if op != ReduceOp::Mean {
            note!(out = data, gang.scan(&mut out, op));
            note!(out = data, gang.exclusive_scan(&mut out, op));
        }
        note!(out = pair, gang.reduce_scatter(&mut out, data, op));
        note!(out = data, gang.reduce_scatter_in_place(&mut out, op));
        let own = &data[..counts[rank]];
        note!(
            out = own,
            gang.reduce_scatter_uneven(&mut out, data, &counts, op)
        );
    }
    let shift = |left: &mut T, right: &T| {
        let bytes = bytemuck::bytes_of_mut(left);
        bytes[0] = bytes[0].wrapping_add(bytemuck::bytes_of(right)[0]);
    };
    note!(out = data, gang.all_reduce_with(&mut out, shift));
    note!(out = data, gang.all_gather(&mut out, pair));
    note!(out = data, gang.gather(&mut out, pair, 1));
    note!(out = data, gang.all_to_all(&mut out, data));
    let arriving = vec![counts[rank]; size];
    let room = vec![data[0]; counts[rank] * size];
    note!(
        out = room,
        gang.all_to_all_uneven(&mut out, &arriving, data, &counts)
    );
    let mut buffer = data.to_vec();
    buffer[2 * rank..][..2].copy_from_slice(pair);
    note!(out = buffer, gang.all_gather_in_place(&mut out));
    all
}

#[test]
fn a_fake_gang_gives_what_a_real_one_does_when_all_hold_the_same_data() {
    ranks(3, async |real| {
        use ReduceOp::{Max, Mean, Min, Product, Sum};
        let fake = Gang::fake(real.rank(), 3).unwrap();
        macro_rules! compare {
            ($ops:expr, $($convert:expr),*) => {$(
                let data = [1i8, -2, 3, 0, 5, -6].map($convert);
                let wanted = outcomes(real, &data, $ops).await;
                assert_eq!(outcomes(&fake, &data, $ops).await, wanted, stringify!($convert));
            )*};
        }
        let arithmetic = &[Sum, Product, Mean, Min, Max];
        compare!(arithmetic, f64::from, f32::from, f16::from, bf16::from);
        compare!(
            ReduceOp::ALL,
            |n| n * 20,
            i16::from,
            |n| n as u32,
            i64::from
        );
    });
}

#[test]
fn a_fake_gang_multiplies_raises_and_repeats() {
    block_on(async {
        let gang = Gang::fake(2, 4).unwrap();
        assert_eq!(
            (gang.rank(), gang.size(), gang.device()),
            (2, 4, Device::Cpu)
        );
        assert_eq!(gang.all_sum(1.5f32).await.unwrap(), 6.0);
        let mut values = [-3.0, 0.5];
        gang.all_reduce(&mut values, ReduceOp::Product)
            .await
            .unwrap();
        assert_eq!(values, [81.0, 0.0625]);
        gang.broadcast(&mut values, 2).await.unwrap();
        let mut own = [0];
        gang.scatter(&mut own, &[5, 6, 7, 8], 2).await.unwrap();
        assert_eq!(own, [7]);
        let mut list = [[0; 2]; 4];
        gang.all_gather_to_list(&mut list, &[1, 2]).await.unwrap();
        assert_eq!(list, [[1, 2]; 4]);
        let names = gang.all_gather_objects(&"a".to_string()).await.unwrap();
        assert_eq!(names, ["a"; 4]);
        gang.barrier().await.unwrap();
        gang.close().await.unwrap();
    });
}

#[test]
fn what_needs_another_ranks_own_data_is_refused() {
    block_on(async {
        let gang = Gang::fake(2, 4).unwrap();
        for outcome in [
            gang.broadcast(&mut [1], 0).await,
            gang.broadcast_flag(true, 3).await.map(drop),
            gang.broadcast_objects(&mut 1u8, 0).await,
            gang.scatter(&mut [1], &[], 0).await,
            gang.all_gather_uneven(&mut [0; 3], &[1], &[0, 2, 1, 0])
                .await,
            gang.send(&[1], 0, 0).await,
            gang.recv(&mut [1], 0, 0).await.map(drop),
            gang.recv_any(&mut [1], 0).await.map(drop),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("fake gang"), "{error}");
        }
        let error = gang.all_gather(&mut [0; 3], &[1]).await.unwrap_err();
        assert!(
            error.message().contains("has 3 elements, but needs 4"),
            "{error}"
        );
        assert_eq!(gang.all_sum(1).await.unwrap(), 4);
    });
    for (rank, size, said) in [(4, 4, "rank 4 is out of range"), (0, 0, "ranks, not 0")] {
        let error = Gang::fake(rank, size).unwrap_err();
        assert!(error.message().contains(said), "{error}");
    }
}

#[test]
fn fake_gangs_make_meshes() {
    block_on(async {
        let alone = fake_gangs();
        for gang in [&alone.root, &alone.dp, &alone.tp, &alone.pp] {
            assert_eq!((gang.rank(), gang.all_sum(7).await.unwrap()), (0, 7));
        }
        let mesh = setup_parallel_gangs(&Gang::fake(5, 24).unwrap(), 2, 3).await;
        let mesh = mesh.unwrap();
        assert_eq!(mesh.dp.job_ranks(), [1, 3, 5, 7]);
        assert_eq!(mesh.pp.job_ranks(), [5, 13, 21]);
        assert_eq!((mesh.tp.rank(), mesh.tp.all_sum(7).await.unwrap()), (1, 14));
        assert!(mesh.root.create_gang(&[0, 1]).await.unwrap().is_none());
    });
}
