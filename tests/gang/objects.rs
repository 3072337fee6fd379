use crate::support::{Job, ranks};
use rallier::ErrorKind;
use serde::{Deserialize, Serialize, Serializer};
use std::collections::{BTreeMap, HashMap};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct State {
    name: String,
    losses: BTreeMap<u32, f64>,
    resumed: Option<Box<State>>,
}

fn state(rank: usize) -> State {
    State {
        name: "é\0\n".repeat(rank * 200_000),
        losses: (0..rank as u32).map(|step| (step, 0.1)).collect(),
        resumed: (rank == 1).then(Box::default),
    }
}

#[test]
fn objects_of_any_length_are_broadcast_and_gathered() {
    for size in [1, 3] {
        ranks(size, async |gang| {
            let rank = gang.rank();
            for root in 0..size {
                let mut object = state(rank);
                gang.broadcast_objects(&mut object, root).await.unwrap();
                assert!(object == state(root));
                let flag = gang.broadcast_flag(rank == 1, root).await.unwrap();
                assert_eq!(flag, root == 1);
                let gathered = gang.gather_objects(&state(rank), root).await.unwrap();
                assert_eq!(gathered.len(), if rank == root { size } else { 0 });
                assert!(gang.scatter_objects(&gathered, root).await.unwrap() == state(rank));
            }
            let all = gang.all_gather_objects(&state(rank)).await.unwrap();
            assert!(all.into_iter().eq((0..size).map(state)));
            assert_eq!(gang.all_gather_objects(&()).await.unwrap().len(), size);
            let sum = gang.all_sum(rank as u64 + 1).await.unwrap();
            assert_eq!(sum as usize, size * (size + 1) / 2);
        });
    }
}

/// Refuses to be encoded if it is true.
#[derive(Debug, Deserialize)]
struct Shy(bool);

impl Serialize for Shy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            true => Err(serde::ser::Error::custom("shy")),
            false => serializer.serialize_bool(false),
        }
    }
}

#[test]
fn an_object_that_cannot_be_encoded_is_refused_on_every_rank() {
    ranks(2, async |gang| {
        let mut object = Shy(gang.rank() == 1);
        for outcome in [
            gang.all_gather_objects(&object).await.map(drop),
            gang.broadcast_objects(&mut object, 1).await,
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("rank 1 cannot be encoded"));
        }
        let error = gang.broadcast_objects(&mut object, 2).await.unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
    });
}

#[test]
fn objects_of_different_types_are_a_mismatch() {
    Job::new(2).run_owned(async |gang| {
        let outcome = match gang.rank() {
            0 => gang.all_gather_objects(&1u32).await.map(drop),
            _ => gang.all_gather_objects(&1i32).await.map(drop),
        };
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

/// Rank 0 broadcasts its `$ours`, and rank 1 has a type of the same name that is `$theirs`.
macro_rules! differ {
    ($($kind:ident $ours:tt $value:expr, $theirs:tt $other:expr;)*) => {$(
        Job::new(2).run_owned(async |gang| {
            let outcome = if gang.rank() == 0 {
                #[derive(Serialize, Deserialize)]
                $kind Config $ours
                gang.broadcast_objects(&mut vec![$value], 0).await.and(gang.close().await)
            } else {
                #[derive(Serialize, Deserialize)]
                $kind Config $theirs
                gang.broadcast_objects(&mut vec![$other], 0).await
            };
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(error.message().contains("other names or types"), "{error}");
        });
    )*};
}

#[test]
fn objects_of_one_name_with_other_fields_are_a_mismatch() {
    differ! {
        struct { rate: f32, decay: f32 } Config { rate: 1.0, decay: 2.0 },
            { decay: f32, rate: f32 } Config { rate: 0.0, decay: 0.0 };
        struct { steps: u32 } Config { steps: 2 }, { steps: i32 } Config { steps: 0 };
        struct { steps: Option<u8> } Config { steps: Some(2) }, { steps: Vec<u8> } Config { steps: vec![] };
        enum { Sgd, Adam } Config::Sgd, { Adam, Sgd } Config::Sgd;
    }
}

#[test]
fn hash_tables_match_in_whatever_order_they_hold_their_entries() {
    ranks(2, async |gang| {
        let table: HashMap<_, _> = (0..100)
            .map(|key| (key, (key % 3 > 0).then_some(key)))
            .collect();
        let all = gang.all_gather_objects(&table).await.unwrap();
        assert_eq!(all, [table.clone(), table]);
    });
}

#[test]
fn messages_of_unknown_length_come_from_any_rank() {
    ranks(3, async |gang| {
        let rank = gang.rank();
        if rank > 0 {
            gang.send_object(&state(rank), 0, 1).await.unwrap();
            gang.send_object(&(), 0, 2).await.unwrap();
            let values = vec![[rank as u16; 3]; (rank - 1) * 100_000];
            return gang.send(&values, 0, 3).await.unwrap();
        }
        let error = gang.recv_object::<String>(1, 1).await.unwrap_err();
        assert!(error.message().contains("stays queued"), "{error}");
        let mut sources = Vec::new();
        for _ in 1..3 {
            let (object, received) = gang.recv_object::<State>(None, 1).await.unwrap();
            assert!(object == state(received.source));
            sources.push(received.source);
            gang.recv_object::<()>(received.source, 2).await.unwrap();
            let (values, received) = gang.recv_vec::<[u16; 3]>(received.source, 3).await.unwrap();
            assert!(values == vec![[received.source as u16; 3]; (received.source - 1) * 100_000]);
            assert_eq!(received.len, values.len());
        }
        sources.sort_unstable();
        assert_eq!(sources, [1, 2]);
    });
}

#[test]
fn a_scatter_of_too_few_objects_is_refused_and_the_gang_goes_on() {
    ranks(2, async |gang| {
        if gang.rank() == 0 {
            let error = gang.scatter_objects(&[1], 0).await.unwrap_err();
            assert!(error.message().contains("but 2 are needed"), "{error}");
        }
        let error = gang.gather_objects(&1, 2).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_eq!(gang.scatter_objects(&[0, 1], 0).await, Ok(gang.rank()));
    });
}

#[test]
fn a_borrowed_object_arrives_as_an_owned_one() {
    ranks(1, async |gang| {
        gang.send_object(&"hi", 0, 0).await.unwrap();
        gang.send_object(&&Some(7u8), 0, 0).await.unwrap();
        gang.send_object(&(&[1u8, 2][..], vec![Some("a")]), 0, 0)
            .await
            .unwrap();
        let error = gang.recv_object::<Vec<u8>>(0, 0).await.unwrap_err();
        assert!(error.message().contains("Vec<u8>"), "{error}");
        assert_eq!(gang.recv_object::<String>(0, 0).await.unwrap().0, "hi");
        assert_eq!(gang.recv_object(0, 0).await.map(|got| got.0), Ok(Some(7u8)));
        let (pair, _) = gang
            .recv_object::<(Vec<u8>, Vec<Option<String>>)>(0, 0)
            .await
            .unwrap();
        assert_eq!(pair, (vec![1, 2], vec![Some("a".into())]));
    });
}
