//! The C interface. Addresses and handles are taken as integers, which the ABI passes as it does pointers.
#![allow(non_snake_case)]

pub mod controls;
#[cfg(not(feature = "stand-in"))]
mod cuda;
#[cfg(not(feature = "stand-in"))]
mod hip;
#[cfg(not(feature = "stand-in"))]
mod nccl;
