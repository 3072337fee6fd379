//! Roles and the parameter server. Tests that kill or signal a server are with the command's.

mod aggregator;
mod checkpoints;
mod contexts;
mod deaths;
mod delegated;
mod direct;
#[path = "../support/freezing.rs"]
mod freezing;
mod job;
mod joining;
mod keyed;
mod modes;
mod optimizers;
mod refusals;
mod requests;
mod stepping;
mod steps;
#[path = "../support/mod.rs"]
mod support;
mod tables;
mod types;
