//! DSpark speculative decoding.
//!
//! A round passes through [`draft`], [`survival`], [`schedule`] and [`verify`], in that order, and
//! [`engine`] runs rounds. All arithmetic on tensors goes through a [`backend::Backend`].

#[allow(unsafe_code)]
pub mod backend;
pub mod checkpoint;
pub mod draft;
pub mod engine;
mod error;
pub mod grammar;
#[cfg(test)]
mod layers;
pub mod model;
mod replacement;
pub mod schedule;
pub mod survival;
pub mod verify;

pub use error::{Error, Result};
pub use replacement::Replacement;
