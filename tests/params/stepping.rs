//! Long weights, which are stepped in pieces while they are pulled.

use crate::job::{FILE, pattern, pull, run, saving_in, start_with, stored_weights};
use rallier::params::{Adam, Aggregator, Kernels, Pull, Push, Update, WeightedMean};

#[test]
fn every_reader_gets_the_whole_step() {
    // The first is read in place in two messages, and the second is copied through the link.
    for (len, rounds) in [((4 << 20) + 70_001, 4), (200_003, 12)] {
        run(async {
            let folder = tempfile::tempdir().unwrap();
            let (servers, [mut a, mut b]) = start_with(1, saving_in(folder.path())).await;
            let (mut weight, adam) = (pattern(0, len), Adam::new(0.1));
            a.init("w", &weight, adam).await.unwrap();
            let kernels = Kernels::new(WeightedMean, adam);
            let mut whole = Aggregator::new(weight.clone(), kernels).unwrap();
            whole.set_push_quota(2).unwrap();
            for round in 0..rounds {
                let gradients = [1, 2].map(|client| pattern(2 * round + client, len));
                for (client, gradient) in gradients.iter().enumerate() {
                    whole.push(client, Update::dense(gradient.clone())).unwrap();
                }
                whole.optimize().unwrap();
                a.push("w", &gradients[0]).await.unwrap();
                let last = [Push::dense("w", &gradients[1])];
                let mut pulls = [Pull::dense("w", &mut weight)];
                let pulled = usize::from(round % 4 < 2);
                b.push_pull(&last, &mut pulls[..pulled]).await.unwrap();
                match round % 4 {
                    2 => {
                        b.get_buffer("w", "exp_avg", &mut weight).await.unwrap();
                        assert!(weight == whole.buffer("exp_avg").unwrap());
                    }
                    3 => {
                        b.checkpoint().await.unwrap();
                        let saved = stored_weights(&folder.path().join(FILE)).unwrap();
                        assert!(saved["w"] == whole.get());
                    }
                    _ => assert!(weight == whole.get()),
                }
                assert!(pull(&mut a, "w").await == whole.pull(0).unwrap());
            }
            servers.finish([a, b]).await;
        });
    }
}
