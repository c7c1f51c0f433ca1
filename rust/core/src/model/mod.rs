//! Transformer layers, shared by the drafter and the native target.

mod layer;
mod native;
mod pages;
mod pass;
mod tables;
mod target;

pub use layer::{Layer, Loader};
pub use native::{Model, NativeTarget};
pub use pages::PagePool;
pub use pass::{Pass, Placement};
pub use tables::Tables;
pub use target::{KeptRows, OutputTensors, Segment, Target, TargetInfo, TargetOutput, check_layers, check_tokens};

use crate::backend::{Dtype, KvShape};
use crate::checkpoint::Rope;

/// How a layer is wired.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Llama and the Qwens.
    Llama,
    /// Gemma4: norms after each branch as well as before, GELU, normalised values, unscaled scores.
    Gemma { keys_are_values: bool },
}

/// The dimensions and options of a stack of layers.
#[derive(Clone, Debug)]
pub struct Shape {
    pub family: Family,
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub eps: f32,
    /// Whether each head's queries and keys are normalised.
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    /// For each layer, whether `window` applies to it.
    pub sliding: Vec<bool>,
    pub window: Option<usize>,
    pub max_positions: usize,
    pub rope: Rope,
}

impl Shape {
    pub fn layers(&self) -> usize {
        self.sliding.len()
    }

    pub fn kv(&self, dtype: Dtype) -> KvShape {
        KvShape { layers: self.layers(), heads: self.kv_heads, head_dim: self.head_dim, dtype }
    }
}
