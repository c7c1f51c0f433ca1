//! Long-lived memory for weights, KV pages and recurrent states, carved in order from regions on huge pages.

use std::sync::{Arc, Weak};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

use crate::{Error, Result};

const REGION: usize = 32 << 20;
const ALIGNMENT: usize = 128;

/// Hands out zeroed blocks. A region is unmapped once all its blocks are dropped.
#[derive(Default)]
pub(super) struct Arena {
    region: Weak<MmapRaw>,
    used: usize,
}

/// Bytes that belong to one owner.
pub(super) struct Block {
    region: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Arena {
    pub fn allocate(&mut self, len: usize) -> Result<Block> {
        let region = match self.region.upgrade() {
            Some(region) if self.used + len <= region.len() => region,
            full => {
                if let Some(full) = full {
                    release_tail(&full, self.used);
                }
                let map = MmapMut::map_anon(len.max(REGION)).map_err(|_| out_of_memory(len))?;
                // This is only advice: a kernel without huge pages refuses it, and all still works.
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                let region = Arc::new(MmapRaw::from(map));
                (self.region, self.used) = (Arc::downgrade(&region), 0);
                region
            }
        };
        let offset = self.used;
        self.used = (offset + len).next_multiple_of(ALIGNMENT);
        Ok(Block { region, offset, len })
    }
}

/// Gives back what lies beyond the `used` bytes of a region that hands out no more. The rest of its last huge page
/// would otherwise stay resident, which over a model's many regions comes to 3% of its size.
fn release_tail(region: &MmapRaw, used: usize) {
    #[cfg(target_os = "linux")]
    {
        const LARGEST_BASE_PAGE: usize = 64 << 10;
        let start = used.next_multiple_of(LARGEST_BASE_PAGE);
        if start < region.len() {
            let _ = region.advise_range(memmap2::Advice::NoHugePage, start, region.len() - start);
            // SAFETY: no block lies in this range, which starts at a page's boundary.
            let _ = unsafe {
                region.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, region.len() - start)
            };
        }
    }
    let _ = (region, used);
}

impl Block {
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the range lies in the live mapping, and the arena gave it to this block alone.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.region.as_ptr().add(self.offset), self.len) })
    }

    /// Returns `len` elements from `start` on, while other tasks may be writing to the rest of the block.
    ///
    /// # Safety
    /// No live mutable slice overlaps this one.
    pub unsafe fn part<T: Pod>(&self, start: usize, len: usize) -> &[T] {
        let (start, len) = (start * size_of::<T>(), len * size_of::<T>());
        assert!(start + len <= self.len);
        // SAFETY: the range lies in this block, as just checked, and the caller promises that nobody writes it.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.region.as_ptr().add(self.offset + start), len) })
    }

    /// Returns `len` elements from `start` on, for one of several tasks that write to the block at once.
    ///
    /// # Safety
    /// No other live slice overlaps this one.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut<T: Pod>(&self, start: usize, len: usize) -> &mut [T] {
        let (start, len) = (start * size_of::<T>(), len * size_of::<T>());
        assert!(start + len <= self.len);
        // SAFETY: the range lies in this block, as just checked, and the caller promises that it is unshared.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.region.as_mut_ptr().add(self.offset + start), len)
        })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`, and the block is borrowed mutably.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.region.as_mut_ptr().add(self.offset), self.len)
        })
    }
}

pub(super) fn out_of_memory(bytes: usize) -> Error {
    let message = format!(
        "out of memory allocating {} MB; lower kv_cache_bytes or max_batch, or use a smaller model",
        bytes.div_ceil(1 << 20)
    );
    Error::OutOfMemory(message.into())
}
