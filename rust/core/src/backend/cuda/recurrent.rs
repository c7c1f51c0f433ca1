//! The launches of the convolution and the delta rule, which advance recurrent states.

use super::Cuda;
use super::records::{Address, THREADS, View, records};
use super::slabs::Slabs;
use crate::backend::{Convolution, ConvolutionKind, DeltaRule, DeltaShape, StateArgs};
use crate::{Result, ensure};

/// The kernels keep a state in registers, which limits a convolution's taps and a head's keys and values.
pub(super) const MAX_TAPS: usize = 8;
pub(super) const MAX_DELTA_DIM: usize = THREADS / 2;

records! {
    States { slots: Address, sequences: Address, offset: u64 }
    Taps { weights: Address, bias: Address, count: u32, is_gated: u32 }
    Delta {
        decay_rates: Address, decay_biases: Address, norm: Address,
        key_heads: u32, value_heads: u32, key_dim: u32, value_dim: u32, head_state_len: u32, is_tiled: u32,
        eps: f32, length_eps: f32,
    }
}

fn states(args: &StateArgs<Cuda>, store: &Slabs) -> States {
    States { slots: store.table(), sequences: args.sequences.address(), offset: args.offset as u64 }
}

pub(super) fn convolve(
    cuda: &Cuda,
    x: View,
    Convolution { shape, weights, bias }: &Convolution<Cuda>,
    args: &StateArgs<Cuda>,
    store: &Slabs,
    out: View,
) -> Result<()> {
    ensure!(
        shape.taps <= MAX_TAPS,
        Unsupported,
        "a convolution has {} taps, and on a GPU the limit is {MAX_TAPS}; use device=\"cpu\"",
        shape.taps
    );
    let taps = Taps {
        weights: weights.address(),
        bias: bias.address(),
        count: shape.taps as u32,
        is_gated: (shape.kind == ConvolutionKind::Gated).into(),
    };
    let blocks = args.sequences.len() * shape.channels.div_ceil(THREADS);
    cuda.device.launch("convolve", blocks, &[&x, &taps, &states(args, store), &out])
}

pub(super) fn apply_delta_rule(
    cuda: &Cuda,
    [qkv, gates]: [View; 2],
    rule: &DeltaRule<Cuda>,
    args: &StateArgs<Cuda>,
    store: &Slabs,
    out: View,
) -> Result<()> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, is_tiled } = rule.shape;
    ensure!(
        key_dim.max(value_dim) <= MAX_DELTA_DIM,
        Unsupported,
        "linear attention has heads of {key_dim} by {value_dim}, and on a GPU the limit is {MAX_DELTA_DIM}; use device=\"cpu\""
    );
    let delta = Delta {
        decay_rates: rule.decay_rates.address(),
        decay_biases: rule.decay_biases.address(),
        norm: rule.norm.address(),
        key_heads: key_heads as u32,
        value_heads: value_heads as u32,
        key_dim: key_dim as u32,
        value_dim: value_dim as u32,
        head_state_len: rule.shape.head_state_len() as u32,
        is_tiled: is_tiled.into(),
        eps: rule.eps,
        length_eps: DeltaShape::LENGTH_EPS,
    };
    let blocks = args.sequences.len() * value_heads;
    cuda.device.launch("apply_delta_rule", blocks, &[&qkv, &gates, &delta, &states(args, store), &out])
}
