use crate::refused;
use rallier::pipeline::Placement;

#[test]
fn ranks_are_placed_in_blocks() {
    let place = |rank| Placement::new(6, 3, rank).unwrap();
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|rank| place(rank).stage()),
        [0, 0, 1, 1, 2, 2]
    );
    assert_eq!(
        [0, 1, 2].map(|stage| place(3).peer(stage).unwrap()),
        [1, 3, 5]
    );
}

#[test]
fn errors_give_the_numbers() {
    refused(Placement::new(8, 0, 1), &["0 stages", "8 ranks"]);
    refused(Placement::new(8, 3, 1), &["3 stages", "8 ranks"]);
    refused(Placement::new(8, 2, 8), &["rank 8", "8 ranks"]);
    refused(Placement::new(0, 2, 0), &["rank 0", "0 ranks"]);
    refused(
        Placement::new(8, 2, 0).unwrap().peer(2),
        &["stage 2", "2 stages"],
    );
}
