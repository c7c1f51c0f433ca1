//! The layout of each quantised type's blocks, and how a vector of columns decodes one group of them.
//!
//! In every type a weight is `scale · (code − ZERO) − minimum`, where the code is an unsigned integer of a few bits.

use half::f16;
use pulp::Simd;

use super::QUADS;
use super::dots::{Dots, Floats, Words};
use crate::backend::Quantization;
use crate::backend::cpu::simd::Isa;

/// This has a 1 in each byte, so that a product with it repeats a mask for all four inputs of a quad.
const EACH_BYTE: u32 = 0x0101_0101;

/// A quantised type that has a kernel. Its block is some f16 scales and some 32-bit words, in either order.
pub(super) trait Format {
    /// The number of groups in a block.
    const GROUPS: usize;
    const SCALES: usize;
    const WORDS: usize;
    /// Where the scales start in a block of the file, in bytes.
    const SCALES_AT: usize = 0;
    /// Where the words start.
    const WORDS_AT: usize = 2 * Self::SCALES;
    const BYTES: usize = 2 * Self::SCALES + 4 * Self::WORDS;

    /// The number of bits in a code. Only AVX2's dot products, which can overflow, depend on it.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    const BITS: u32;
    /// The code that stands for zero.
    const ZERO: u8;
    /// A group consists of this many runs of inputs, each with a scale of its own. It is 1 or 2.
    const RUNS: usize = 1;
    const HAS_MINIMUM: bool = false;

    /// Decodes one of a block's groups.
    fn unpack<D: Dots>(block: Block<D>, group: usize) -> Weights<D>;

    /// Rearranges the bits of a block's word `index`, if the file's order is slow to decode.
    fn pack_word(_index: usize, word: u32) -> u32 {
        word
    }

    /// Undoes [`Format::pack_word`].
    fn restore_word(_index: usize, word: u32) -> u32 {
        word
    }
}

/// One group's weights, for a vector of columns.
pub(super) struct Weights<D: Dots> {
    /// Each byte of a lane is the code for one input.
    pub codes: [Words<D>; QUADS],
    /// The scale of each run.
    pub scales: [Floats<D>; 2],
    pub minimum: Floats<D>,
}

/// One block, for one of a panel's two vectors of columns.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, D: Dots> {
    d: D,
    scales: &'a [f16],
    words: &'a [[Words<D>; 2]],
    half: usize,
}

impl<'a, D: Dots> Block<'a, D> {
    /// Views a panel's block as its two halves.
    #[inline(always)]
    pub fn halves<F: Format>(d: D, packed: &'a [[Words<D>; 2]], scales: &'a [Words<D>]) -> [Self; 2] {
        let (scales, words) = (bytemuck::cast_slice(&scales[..F::SCALES]), &packed[..F::WORDS]);
        [Self { d, scales, words, half: 0 }, Self { d, scales, words, half: 1 }]
    }

    #[inline(always)]
    fn scale(self, index: usize) -> Floats<D> {
        let lanes = <D::Isa as Simd>::F32_LANES;
        let scales = &self.scales[(2 * index + self.half) * lanes..][..lanes];
        // SAFETY: the slice has one value for each lane.
        unsafe { self.d.isa().load_f16(scales.as_ptr()) }
    }

    /// Returns `(word >> shift) & mask` for the block's word `index`.
    #[inline(always)]
    fn bits(self, index: usize, shift: usize, mask: u32) -> Words<D> {
        let s = self.d.isa();
        s.and_u32s(self.d.shift_right(self.words[index][self.half], shift as u32), s.splat_u32s(mask))
    }

    /// Returns the low or the high four bits of each byte of a word.
    #[inline(always)]
    fn nibbles(self, index: usize, which: usize) -> Words<D> {
        self.bits(index, 4 * which, 0x0f * EACH_BYTE)
    }

    /// Puts `high` above the four bits of `low`.
    #[inline(always)]
    fn join(self, low: Words<D>, high: Words<D>) -> Words<D> {
        let s = self.d.isa();
        s.or_u32s(low, s.wrapping_dyn_shl_u32s(high, s.splat_u32s(4)))
    }

    /// Returns weights with one scale and no minimum, whose codes the caller fills in.
    #[inline(always)]
    fn scaled(self, scale: Floats<D>) -> Weights<D> {
        let s = self.d.isa();
        Weights { codes: [s.splat_u32s(0); QUADS], scales: [scale; 2], minimum: s.splat_f32s(0.0) }
    }

    /// As [`Block::scaled`], for Q4_K and Q5_K. Their first three words hold a 6-bit multiple of the first f16 for each
    /// group's scale, and one of the second for its minimum.
    #[inline(always)]
    fn scaled_with_minimum(self, group: usize) -> Weights<D> {
        let (d, s, byte) = (self.d, self.d.isa(), 8 * (group % 4));
        let [scale, minimum] = match group < 4 {
            true => [self.bits(0, byte, 63), self.bits(1, byte, 63)],
            false => [
                self.join(self.bits(2, byte, 15), self.bits(0, byte + 6, 3)),
                self.join(self.bits(2, byte + 4, 15), self.bits(1, byte + 6, 3)),
            ],
        };
        let minimum = s.mul_f32s(d.to_floats(minimum), self.scale(1));
        Weights { minimum, ..self.scaled(s.mul_f32s(d.to_floats(scale), self.scale(0))) }
    }
}

/// The low nibbles of four words are inputs 0 to 15, and their high nibbles the rest.
pub(super) struct Q4_0;

impl Format for Q4_0 {
    const GROUPS: usize = 1;
    const SCALES: usize = 1;
    const WORDS: usize = 4;
    const BITS: u32 = 4;
    const ZERO: u8 = 8;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, _: usize) -> Weights<D> {
        let mut weights = block.scaled(block.scale(0));
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            *codes = block.nibbles(quad % 4, quad / 4);
        }
        weights
    }
}

/// The first word holds each input's fifth bit, and the rest are as in Q4_0.
pub(super) struct Q5_0;

impl Format for Q5_0 {
    const GROUPS: usize = 1;
    const SCALES: usize = 1;
    const WORDS: usize = 5;
    const BITS: u32 = 5;
    const ZERO: u8 = 16;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, _: usize) -> Weights<D> {
        let mut weights = block.scaled(block.scale(0));
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            *codes = block.join(block.nibbles(1 + quad % 4, quad / 4), block.bits(0, quad, EACH_BYTE));
        }
        weights
    }

    /// The file has the fifth bits in the order of the inputs. A panel has those of quad `q` in bit `q` of each byte.
    fn pack_word(index: usize, word: u32) -> u32 {
        if index > 0 {
            return word;
        }
        (0..32).fold(0, |packed, input| packed | (word >> input & 1) << (8 * (input % 4) + input / 4))
    }

    fn restore_word(index: usize, packed: u32) -> u32 {
        if index > 0 {
            return packed;
        }
        (0..32).fold(0, |word, input| word | (packed >> (8 * (input % 4) + input / 4) & 1) << input)
    }
}

/// Each byte is a signed integer.
pub(super) struct Q8_0;

impl Format for Q8_0 {
    const GROUPS: usize = 1;
    const SCALES: usize = 1;
    const WORDS: usize = 8;
    const BITS: u32 = 8;
    const ZERO: u8 = 128;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, _: usize) -> Weights<D> {
        let (s, mut weights) = (block.d.isa(), block.scaled(block.scale(0)));
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            *codes = s.xor_u32s(block.words[quad][block.half], s.splat_u32s(0x80 * EACH_BYTE));
        }
        weights
    }
}

/// After three words of scales and minimums, every eight words hold two groups: one in the low nibbles, one in the high.
pub(super) struct Q4K;

impl Format for Q4K {
    const GROUPS: usize = 8;
    const SCALES: usize = 2;
    const WORDS: usize = 3 + 32;
    const BITS: u32 = 4;
    const ZERO: u8 = 0;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, group: usize) -> Weights<D> {
        let mut weights = block.scaled_with_minimum(group);
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            *codes = block.nibbles(3 + group / 2 * QUADS + quad, group % 2);
        }
        weights
    }
}

/// As Q4_K, with eight words of fifth bits before the nibbles. Bit `g` of each byte belongs to group `g`.
pub(super) struct Q5K;

impl Format for Q5K {
    const GROUPS: usize = 8;
    const SCALES: usize = 2;
    const WORDS: usize = 3 + 8 + 32;
    const BITS: u32 = 5;
    const ZERO: u8 = 0;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, group: usize) -> Weights<D> {
        let mut weights = block.scaled_with_minimum(group);
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            let low = block.nibbles(3 + 8 + group / 2 * QUADS + quad, group % 2);
            *codes = block.join(low, block.bits(3 + quad, group, EACH_BYTE));
        }
        weights
    }
}

/// 32 words of low nibbles, 16 of the two high bits, and 4 with a signed multiple of the f16 for every 16 inputs. Each
/// four groups share 16 words of nibbles and 8 of high bits.
pub(super) struct Q6K;

impl Format for Q6K {
    const GROUPS: usize = 8;
    const SCALES: usize = 1;
    const WORDS: usize = 32 + 16 + 4;
    const SCALES_AT: usize = 4 * Self::WORDS;
    const WORDS_AT: usize = 0;
    const BITS: u32 = 6;
    const ZERO: u8 = 32;
    const RUNS: usize = 2;

    #[inline(always)]
    fn unpack<D: Dots>(block: Block<D>, group: usize) -> Weights<D> {
        let (d, s, mut weights) = (block.d, block.d.isa(), block.scaled(block.scale(0)));
        for (run, scale) in weights.scales.iter_mut().enumerate() {
            let byte = block.bits(48 + group / 2, 16 * (group % 2) + 8 * run, 0xff);
            let signed = s.sub_u32s(s.xor_u32s(byte, s.splat_u32s(0x80)), s.splat_u32s(0x80));
            *scale = s.mul_f32s(d.to_floats(signed), *scale);
        }
        let (four, within) = (group / 4, group % 4);
        for (quad, codes) in weights.codes.iter_mut().enumerate() {
            let low = block.nibbles(16 * four + QUADS * (within % 2) + quad, within / 2);
            *codes = block.join(low, block.bits(32 + QUADS * four + quad, 2 * within, 3 * EACH_BYTE));
        }
        weights
    }
}

pub(super) const WITH_KERNELS: [Quantization; 6] = [
    Quantization::Q4_0,
    Quantization::Q5_0,
    Quantization::Q8_0,
    Quantization::Q4_K,
    Quantization::Q5_K,
    Quantization::Q6_K,
];

/// Evaluates `body` with the [`Format`] `F` of a type in [`WITH_KERNELS`].
macro_rules! with_format {
    ($quantization:expr, |$F:ident| $body:expr) => {
        with_format!(@arms $quantization, $F, $body, Q4_0 Q4_0, Q5_0 Q5_0, Q8_0 Q8_0, Q4_K Q4K, Q5_K Q5K, Q6_K Q6K)
    };
    (@arms $quantization:expr, $F:ident, $body:expr, $($constant:ident $format:ident),*) => {
        match $quantization {
            $($crate::backend::Quantization::$constant => {
                type $F = $crate::backend::cpu::matrix::quantized::formats::$format;
                $body
            })*
            other => unreachable!("{other} has no kernel"),
        }
    };
}
pub(super) use with_format;
