//! Federated averaging of the digits model. Each of five clients has mostly two digits, and one of
//! them crashes on the way.
//!
//! `cargo run --release --features params --example federated`

mod digits;

use digits::{Digits, Image, Model, PARAMETERS};
use rallier::params::{self, Federated, Push};
use rallier::roles::{self, Member, Role};
use rallier::{ErrorKind, Launch, Result};
use std::time::Duration;

const CLIENTS: usize = 5;
const ROUNDS: u64 = 40;
const LOCAL_STEPS: usize = 8;
const BATCH: usize = 16;
const DROPOUT: usize = 3;
const DROPOUT_ROUND: u64 = 15;

fn main() -> Result<()> {
    Launch::new(CLIENTS)
        .servers(1)
        .min_ranks(CLIENTS - 1)
        .relaunch()?;
    rallier::block_on(async {
        let member = Member::from_env().await?;
        if member.context().role() == Role::Server {
            return params::Server::new(roles::Server::new(member)?)
                .serve()
                .await;
        }
        let rank = member.context().rank();
        take_part(
            params::Client::new(roles::Client::new(member)?).await?,
            rank,
        )
        .await
    })
}

/// Seven in ten images go to the client that their digit belongs to. The rest go round.
fn owner(index: usize, image: &Image) -> usize {
    if index % 10 < 7 {
        image.digit / 2
    } else {
        index / 10 % CLIENTS
    }
}

async fn take_part(mut client: params::Client, rank: usize) -> Result<()> {
    let Digits { training, held_out } = Digits::load();
    let own = training
        .into_iter()
        .enumerate()
        .filter(|(i, image)| owner(*i, image) == rank);
    let own: Vec<_> = own.map(|(_, image)| image).collect();

    let (mut model, mut gradient) = (Model::new(), vec![0.0; PARAMETERS]);
    // With no quorum given, a round needs every client that is still there.
    let rounds = Federated::new().deadline(Duration::from_secs(60));
    let mut round = client.init("model", &model.weights, rounds).await?;
    while round < ROUNDS {
        if (rank, round) == (DROPOUT, DROPOUT_ROUND) {
            println!("round {round}: client {rank} drops out");
            std::process::exit(1);
        }
        for step in 0..LOCAL_STEPS {
            let draw = round as usize * LOCAL_STEPS + step;
            model.gradient(digits::batch(&own, draw, BATCH), &mut gradient);
            model.descend(&gradient, 0.5 / BATCH as f32);
        }
        let update = Push::dense("model", &model.weights).samples(own.len() as u64);
        match client.push_pull(&[update], &mut []).await {
            Err(late) if late.kind() == ErrorKind::Late => println!("{late}"),
            pushed => pushed?,
        }
        round = client.pull("model", &mut model.weights).await?;
        if rank == 0 && round % 10 == 0 {
            println!("round {round}: {:.1}%", model.accuracy(&held_out));
        }
    }
    if rank == 0 {
        println!("held-out accuracy {:.1}%", model.accuracy(&held_out));
    }
    client.close().await
}
