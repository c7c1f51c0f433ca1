//! Numbered pieces of device memory, such as the pages of a KV store, whose number only grows.

use super::Cuda;
use super::memory::Buffer;
use super::records::Address;
use crate::Result;

/// They grow by as much as they have, but by no more than this unless they must.
const SLAB_BYTES: usize = 64 << 20;

/// The pieces lie in slabs, and kernels find them through a table, so that growing copies nothing.
pub struct Slabs {
    piece_bytes: usize,
    slabs: Vec<Buffer<u8>>,
    pieces: Vec<Address>,
    table: Buffer<Address>,
}

impl Slabs {
    pub(super) fn new(piece_bytes: usize) -> Self {
        Self { piece_bytes, slabs: Vec::new(), pieces: Vec::new(), table: Buffer::default() }
    }

    /// Makes pieces `0..pieces` usable, keeping those that exist.
    pub(super) fn grow(&mut self, cuda: &Cuda, pieces: usize) -> Result<()> {
        if pieces > self.pieces.len() {
            let bytes = self.piece_bytes;
            let count = (pieces - self.pieces.len()).max(self.pieces.len().min(SLAB_BYTES / bytes));
            let mut slab = Buffer::default();
            self.pieces.extend((slab.resize(cuda, count * bytes)?..).step_by(bytes).take(count));
            self.slabs.push(slab);
        }
        if self.table.len() < self.pieces.len() {
            self.table.upload(cuda, &self.pieces)?;
        }
        Ok(())
    }

    /// Returns the address of the table of the pieces' addresses.
    pub(super) fn table(&self) -> Address {
        self.table.address()
    }
}
