//! The paged KV store, and the launches of attention over it.

use super::Cuda;
use super::memory::Buffer;
use super::records::{Address, Kind, View, WARPS, records};
use crate::backend::{AttentionArgs, Dtype, KvShape};
use crate::{Result, ensure};

/// The store grows by as much as it has, but by no more than this unless it must.
const SLAB_BYTES: usize = 64 << 20;
/// The most splits that `join_splits` takes.
const MAX_SPLITS: usize = 32;
/// The widest head that `attend_512` takes.
const MAX_HEAD_DIM: usize = 512;

records! {
    Cache { pages: Address, tables: Address, places: Address, heads: u32, dim: u32, layer: u32, kind: u32 }
    Attention { parts: Address, query_heads: u32, sliding: u32, splits: u32, scale: f32 }
}

/// Pages lie in slabs and are found through a table, so that growing copies no keys.
pub struct KvStore {
    shape: KvShape,
    slabs: Vec<Buffer<u8>>,
    pages: Vec<Address>,
    table: Buffer<Address>,
}

impl KvStore {
    pub(super) fn new(shape: KvShape) -> Self {
        Self { shape, slabs: Vec::new(), pages: Vec::new(), table: Buffer::default() }
    }

    pub(super) fn grow(&mut self, cuda: &Cuda, pages: usize) -> Result<()> {
        if pages > self.pages.len() {
            let bytes = KvShape { head_dim: self.shape.head_dim.next_multiple_of(4), ..self.shape }.page_bytes();
            let count = (pages - self.pages.len()).max(self.pages.len().min(SLAB_BYTES / bytes));
            let mut slab = Buffer::default();
            self.pages.extend((slab.resize(cuda, count * bytes)?..).step_by(bytes).take(count));
            self.slabs.push(slab);
        }
        if self.table.len() < self.pages.len() {
            self.table.upload(cuda, &self.pages)?;
        }
        Ok(())
    }

    fn layer(&self, args: &AttentionArgs<Cuda>) -> Cache {
        Cache {
            pages: self.table.address(),
            tables: args.layout.pages.address(),
            places: args.layout.places.address(),
            heads: self.shape.heads as u32,
            dim: self.shape.head_dim as u32,
            layer: args.layer as u32,
            kind: Kind::Float(self.shape.dtype).code(),
        }
    }

    pub(super) fn write(&mut self, cuda: &Cuda, qkv: View, args: &AttentionArgs<Cuda>) -> Result<()> {
        let heads = args.query_heads + 2 * self.shape.heads;
        assert!(qkv.cols as usize == heads * self.shape.head_dim && qkv.rows as usize == args.layout.places.len());
        assert_eq!(qkv.kind, Kind::F32.code());
        let [query_norm, key_norm] = args.norms.map_or([0; 2], |norms| norms.each_ref().map(Buffer::address));
        let (angles, cache, query_heads) = (args.rotary.record(), self.layer(args), args.query_heads as u32);
        cuda.device.launch(
            "store_kv",
            (qkv.rows as usize * heads).div_ceil(WARPS),
            &[
                &qkv,
                &angles,
                &cache,
                &query_heads,
                &query_norm,
                &key_norm,
                &u32::from(args.normalize_values),
                &args.eps,
            ],
        )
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
