//! Collective algorithms as state machines.

#![no_std]
