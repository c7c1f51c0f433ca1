//! The [`Target`] trait, the native target, and the decoder layers that it shares with the drafter.
//!
//! A [`Layer`] is built from a [`crate::checkpoint::LayerSpec`] alone, and runs on any backend. A [`Pass`] holds the KV
//! store and the activations that the layers work on, and the [`PagePool`] numbers the store's pages.
//!
//! - A new layer type goes in `layer/`, whose header says how. Recurrent state belongs in [`NativeTarget`], which
//!   must then implement [`Target::keep`] and [`Target::release`], and turn off [`TargetInfo::paged`].
//! - A new model family needs nothing here if its layer types exist: `checkpoint/` translates its config into a spec.
//! - A new weight format changes no layer. The [`Loader`] passes each matrix from the checkpoint to the backend.

mod layer;
mod loader;
mod native;
mod pages;
mod pass;
mod tables;
mod target;

pub use layer::{ContextSource, Layer};
pub use loader::{Loader, WeightCount};
pub use native::{Model, NativeTarget};
pub use pages::PagePool;
pub use pass::{LayoutBuilder, Pass};
pub use tables::{Tables, WeightSample};
pub use target::{KeptRows, OutputTensors, Segment, Target, TargetInfo, TargetOutput, check_layers, check_tokens};
