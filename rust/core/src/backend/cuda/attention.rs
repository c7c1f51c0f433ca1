//! The paged KV store, and the launches of attention over it.

use super::Cuda;
use super::memory::Buffer;
use super::records::{Address, Kind, View, WARPS, records};
use super::slabs::Slabs;
use crate::backend::{AttentionArgs, Dtype, KvShape, QueryGrowth};
use crate::{Result, ensure};

/// The most splits that `join_splits` takes.
const MAX_SPLITS: usize = 32;
/// The widest head that `attend_512` takes.
const MAX_HEAD_DIM: usize = 512;

records! {
    Cache { pages: Address, tables: Address, places: Address, heads: u32, dim: u32, layer: u32, kind: u32 }
    Heads {
        query_norm: Address, key_norm: Address, queries: u32, keys: u32, normalize_values: u32, eps: f32,
        growth_rate: f32, growth_period: u32,
    }
    Attention { parts: Address, query_heads: u32, sliding: u32, splits: u32, scale: f32 }
}

pub struct KvStore {
    pub(super) shape: KvShape,
    pub(super) pages: Slabs,
}

impl KvStore {
    pub(super) fn new(shape: KvShape) -> Self {
        let padded = KvShape { head_dim: shape.head_dim.next_multiple_of(4), ..shape };
        Self { shape, pages: Slabs::new(padded.page_bytes()) }
    }

    fn layer(&self, args: &AttentionArgs<Cuda>) -> Cache {
        Cache {
            pages: self.pages.table(),
            tables: args.layout.pages.address(),
            places: args.layout.places.address(),
            heads: self.shape.heads as u32,
            dim: self.shape.head_dim as u32,
            layer: args.layer as u32,
            kind: Kind::Float(self.shape.dtype).code(),
        }
    }

    pub(super) fn write(&mut self, cuda: &Cuda, qkv: View, args: &AttentionArgs<Cuda>) -> Result<()> {
        let kv_heads = if args.has_kv { self.shape.heads } else { 0 };
        let heads = args.query_heads + 2 * kv_heads;
        assert!(qkv.cols as usize >= heads * self.shape.head_dim && qkv.rows as usize == args.layout.places.len());
        assert_eq!(qkv.kind, Kind::F32.code());
        let QueryGrowth { rate, period } = args.query_growth.unwrap_or(QueryGrowth { rate: 0.0, period: 1 });
        let record = Heads {
            query_norm: args.query_norm.map_or(0, Buffer::address),
            key_norm: args.key_norm.map_or(0, Buffer::address),
            queries: args.query_heads as u32,
            keys: kv_heads as u32,
            normalize_values: args.normalize_values.into(),
            eps: args.eps,
            growth_rate: rate,
            growth_period: period,
        };
        let blocks = (qkv.rows as usize * heads).div_ceil(WARPS);
        cuda.device.launch("store_kv", blocks, &[&qkv, &args.rotary.record(), &self.layer(args), &record])
    }

    pub(super) fn attend(
        &self,
        cuda: &Cuda,
        parts: &mut Buffer<[f32; 4]>,
        qkv: View,
        args: &AttentionArgs<Cuda>,
        out: View,
    ) -> Result<()> {
        let KvShape { heads, head_dim: dim, dtype, .. } = self.shape;
        ensure!(
            dim <= MAX_HEAD_DIM,
            Unsupported,
            "head_dim is {dim}, and on a GPU the limit is {MAX_HEAD_DIM}; use device=\"cpu\""
        );
        let in_tiles = dtype == Dtype::Bf16 && qkv.is_wide(Dtype::F32) && out.is_wide(Dtype::Bf16);
        // Each kernel comes with the queries that a warp takes, and the blocks that a multiprocessor should get.
        let (kernel, queries, blocks) = match dim {
            64 if in_tiles => ("attend_tiles_64", 16, 2),
            128 if in_tiles => ("attend_tiles_128", 16, 2),
            ..=128 => ("attend_128", 8, 4),
            129..=256 => ("attend_256", 4, 4),
            _ => ("attend_512", 2, 4),
        };
        let (rows, group) = (qkv.rows as usize, args.query_heads / heads);
        // Only the device may know the contexts' lengths, so the splits just bring the warps up to a full device.
        let busy = (rows * group).div_ceil(queries).max(1) * heads;
        let splits = (blocks * WARPS * cuda.device.multiprocessors / busy).clamp(1, MAX_SPLITS);
        let attention = Attention {
            parts: if splits > 1 {
                parts.resize(cuda, rows * args.query_heads * splits * (1 + dim.div_ceil(4)))?
            } else {
                0
            },
            query_heads: args.query_heads as u32,
            sliding: args.sliding.into(),
            splits: splits as u32,
            scale: args.scale,
        };
        let warps = rows * group.div_ceil(queries) * splits * heads;
        cuda.device.launch(kernel, warps.div_ceil(WARPS), &[&qkv, &self.layer(args), &attention, &out])?;
        let joins = if splits > 1 { rows * args.query_heads } else { 0 };
        cuda.device.launch("join_splits", joins.div_ceil(WARPS), &[&attention, &out])
    }
}
