//! Dot products of bytes, once for each instruction set that has them.

use std::ops::Range;

use pulp::Simd;

use super::QUADS;
use super::activations::Group;
use super::formats::Format;
use crate::backend::cpu::simd::Isa;

pub(super) type Words<D> = <<D as Dots>::Isa as Simd>::u32s;
pub(super) type Floats<D> = <<D as Dots>::Isa as Simd>::f32s;

/// Proof that the processor has some instructions for dot products of bytes.
pub(super) trait Dots: Copy {
    type Isa: Isa;
    /// Whether both vectors of a panel are multiplied at once. That reads each input once, and takes 16 registers for
    /// the weights, so it is slower where a dot product needs registers of its own.
    const TAKES_WHOLE_PANELS: bool = true;

    fn isa(self) -> Self::Isa;

    /// Returns, as an i32 in each lane, `Σ (code − F::ZERO) · value` over one of a group's runs.
    fn dot<F: Format>(self, codes: &[Words<Self>; QUADS], inputs: &Group, run: usize) -> Words<Self>;

    /// Converts an i32 in each lane.
    fn to_floats(self, integers: Words<Self>) -> Floats<Self>;

    #[inline(always)]
    fn shift_right(self, words: Words<Self>, bits: u32) -> Words<Self> {
        self.isa().wrapping_dyn_shr_u32s(words, self.isa().splat_u32s(bits))
    }
}

/// Returns the quads that make up a run.
#[inline(always)]
fn quads<F: Format>(run: usize) -> Range<usize> {
    run * QUADS / F::RUNS..(run + 1) * QUADS / F::RUNS
}

/// Compiles `body` once for each kind of dot product, and runs the best that `level` has.
macro_rules! dispatch_dots {
    ($level:expr, |$d:ident| $body:expr) => {
        dispatch_dots!(@arms $level, $d, $body,
            #[cfg(target_arch = "x86_64")] Avx512Vnni,
            #[cfg(target_arch = "x86_64")] AvxVnni,
            #[cfg(target_arch = "x86_64")] Avx2,
            #[cfg(target_arch = "aarch64")] NeonDot
        )
    };
    (@arms $level:expr, $d:ident, $body:expr, $(#[$condition:meta] $name:ident),*) => {{
        use $crate::backend::cpu::matrix::quantized::dots;
        use $crate::backend::cpu::simd::ByteDots;
        match $level.byte_dots() {
            // SAFETY: `byte_dots` has detected the instructions.
            $(#[$condition] ByteDots::$name(simd) => unsafe { dots::$name::run(simd, #[inline(always)] |$d| $body) },)*
            ByteDots::Portable => {
                let $d = dots::Portable(pulp::Scalar128b);
                $body
            }
            #[cfg(test)]
            ByteDots::Wide => {
                let $d = dots::Portable(pulp::Scalar512b);
                $body
            }
        }
    }};
}
pub(super) use dispatch_dots;

/// Declares a [`Dots`] token that exists only within its `run`, where the given features are enabled.
macro_rules! token {
    ($(#[$doc:meta])* $name:ident($simd:ty), $features:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name($simd);

        impl $name {
            /// # Safety
            /// The processor has the features.
            #[target_feature(enable = $features)]
            pub unsafe fn run<T>(simd: $simd, work: impl FnOnce(Self) -> T) -> T {
                work(Self(simd))
            }
        }
    };
}

/// Plain Rust, for any processor.
#[derive(Clone, Copy)]
pub(super) struct Portable<S>(pub S);

impl<S: Isa> Dots for Portable<S> {
    type Isa = S;
    // So any machine tests both ways.
    const TAKES_WHOLE_PANELS: bool = S::F32_LANES > 4;

    #[inline(always)]
    fn isa(self) -> S {
        self.0
    }

    #[inline(always)]
    fn dot<F: Format>(self, codes: &[S::u32s; QUADS], inputs: &Group, run: usize) -> S::u32s {
        let mut sums = self.0.splat_u32s(inputs.offsets[run] as u32);
        for quad in quads::<F>(run) {
            let columns: &[[u8; 4]] = bytemuck::cast_slice(&codes[quad..=quad]);
            for (sum, codes) in
                bytemuck::cast_slice_mut::<_, i32>(std::slice::from_mut(&mut sums)).iter_mut().zip(columns)
            {
                for (&code, &value) in codes.iter().zip(&inputs.values[4 * quad..]) {
                    *sum = sum.wrapping_add(i32::from(i16::from(code) * i16::from(value)));
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn to_floats(self, mut integers: S::u32s) -> S::f32s {
        for lane in bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut integers)) {
            *lane = (*lane as i32 as f32).to_bits();
        }
        self.0.transmute_f32s_u32s(integers)
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512Vnni, AvxVnni};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use pulp::cast;
    use pulp::x86::{V3, V4};

    use super::{Dots, Floats, Format, Group, QUADS, Words, quads};

    token! {
        /// `vpdpbusd`, which adds four products of an unsigned and a signed byte to each of 16 lanes.
        Avx512Vnni(V4), "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni,bmi1,bmi2,lzcnt,popcnt"
    }
    token! {
        /// The same instruction for 8 lanes.
        AvxVnni(V3), "avxvnni,avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt"
    }
    token! {
        /// `vpmaddubsw`, which adds two such products in 16 bits, and saturates.
        Avx2(V3), "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt"
    }

    /// Returns four inputs as one word, to be repeated in every lane.
    #[inline(always)]
    fn quad_of(inputs: &Group, quad: usize) -> i32 {
        bytemuck::cast_ref::<_, [i32; 12]>(inputs)[quad]
    }

    impl Dots for Avx512Vnni {
        type Isa = V4;

        #[inline(always)]
        fn isa(self) -> V4 {
            self.0
        }

        #[inline(always)]
        fn dot<F: Format>(self, codes: &[Words<Self>; QUADS], inputs: &Group, run: usize) -> Words<Self> {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let mut sums = _mm512_set1_epi32(inputs.offsets[run]);
                for quad in quads::<F>(run) {
                    sums = _mm512_dpbusd_epi32(sums, cast(codes[quad]), _mm512_set1_epi32(quad_of(inputs, quad)));
                }
                cast(sums)
            }
        }

        #[inline(always)]
        fn to_floats(self, integers: Words<Self>) -> Floats<Self> {
            self.0.convert_i32x16_to_f32x16(cast(integers))
        }
    }

    impl Dots for AvxVnni {
        type Isa = V3;

        #[inline(always)]
        fn isa(self) -> V3 {
            self.0
        }

        #[inline(always)]
        fn dot<F: Format>(self, codes: &[Words<Self>; QUADS], inputs: &Group, run: usize) -> Words<Self> {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let mut sums = _mm256_set1_epi32(inputs.offsets[run]);
                for quad in quads::<F>(run) {
                    sums = _mm256_dpbusd_avx_epi32(sums, cast(codes[quad]), _mm256_set1_epi32(quad_of(inputs, quad)));
                }
                cast(sums)
            }
        }

        #[inline(always)]
        fn to_floats(self, integers: Words<Self>) -> Floats<Self> {
            self.0.convert_i32x8_to_f32x8(cast(integers))
        }
    }

    impl Dots for Avx2 {
        type Isa = V3;
        const TAKES_WHOLE_PANELS: bool = false;

        #[inline(always)]
        fn isa(self) -> V3 {
            self.0
        }

        #[inline(always)]
        fn dot<F: Format>(self, codes: &[Words<Self>; QUADS], inputs: &Group, run: usize) -> Words<Self> {
            // The products of this many quads cannot overflow 16 bits: 2 · (2^BITS − 1) · 127 · stride < 2¹⁵.
            let (stride, run_quads) = ((128 >> F::BITS).max(1), quads::<F>(run));
            // SAFETY: `self` proves the instructions.
            unsafe {
                let mut sums = _mm256_set1_epi32(if F::BITS == 8 || F::ZERO == 0 { 0 } else { inputs.offsets[run] });
                for step in 0..run_quads.len() / stride {
                    let (first, mut pairs) = (run_quads.start + step * stride, _mm256_setzero_si256());
                    for (quad, &codes) in (first..).zip(&codes[first..first + stride]) {
                        let (mut codes, mut values) = (cast(codes), _mm256_set1_epi32(quad_of(inputs, quad)));
                        if F::BITS == 8 {
                            // Even one pair of whole bytes could overflow, so the weight's sign moves to the input.
                            let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                            (codes, values) = (_mm256_abs_epi8(signed), _mm256_sign_epi8(values, signed));
                        }
                        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, values));
                    }
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
                cast(sums)
            }
        }

        #[inline(always)]
        fn to_floats(self, integers: Words<Self>) -> Floats<Self> {
            self.0.convert_i32x8_to_f32x8(cast(integers))
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) use arm::NeonDot;

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;
    use std::arch::asm;

    use pulp::aarch64::Neon;
    use pulp::cast;

    use super::{Dots, Floats, Format, Group, QUADS, Words, quads};

    token! {
        /// `sdot`, which adds four products of signed bytes to each of 4 lanes.
        NeonDot(Neon), "neon,dotprod"
    }

    /// Adds the products of each lane's four weights with the four inputs in lane `LANE` of `values`.
    ///
    /// This is assembly, because the intrinsic is not yet stable.
    #[target_feature(enable = "neon,dotprod")]
    #[inline]
    fn sdot<const LANE: usize>(mut sums: int32x4_t, weights: int8x16_t, values: int8x16_t) -> int32x4_t {
        // SAFETY: it touches only these registers, and the function's features include the instruction.
        unsafe {
            asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
                inout(vreg) sums, in(vreg) weights, in(vreg) values, const LANE,
                options(pure, nomem, nostack),
            );
        }
        sums
    }

    impl Dots for NeonDot {
        type Isa = Neon;

        #[inline(always)]
        fn isa(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn dot<F: Format>(self, codes: &[Words<Self>; QUADS], inputs: &Group, run: usize) -> Words<Self> {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let (values, mut sums): ([int8x16_t; 2], _) = (cast(inputs.values), vdupq_n_s32(0));
                for quad in quads::<F>(run) {
                    let (weights, values) = (vsubq_s8(cast(codes[quad]), vdupq_n_s8(F::ZERO as i8)), values[quad / 4]);
                    sums = match quad % 4 {
                        0 => sdot::<0>(sums, weights, values),
                        1 => sdot::<1>(sums, weights, values),
                        2 => sdot::<2>(sums, weights, values),
                        _ => sdot::<3>(sums, weights, values),
                    };
                }
                cast(sums)
            }
        }

        #[inline(always)]
        fn to_floats(self, integers: Words<Self>) -> Floats<Self> {
            // SAFETY: `self` proves NEON.
            cast(unsafe { vcvtq_f32_s32(cast(integers)) })
        }

        /// pulp shifts these lanes one by one.
        #[inline(always)]
        fn shift_right(self, words: Words<Self>, bits: u32) -> Words<Self> {
            // SAFETY: `self` proves NEON.
            cast(unsafe { vshlq_u32(cast(words), vdupq_n_s32(-(bits as i32))) })
        }
    }
}
