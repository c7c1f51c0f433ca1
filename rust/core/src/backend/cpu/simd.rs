//! The instruction sets, chosen at run time, and the arithmetic that all kernels share.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

use half::f16;
use pulp::Simd;

use crate::{Error, Result};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    /// AVX2, with VNNI's dot products of bytes.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
    /// AVX-512's shapes in scalar code, so that any machine tests them.
    #[cfg(test)]
    Wide,
}

/// Proof of AVX2, FMA and F16C. pulp's own token does not cover the last.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub struct Avx2(pulp::x86::V3);

/// The instructions with which products of quantised weights multiply bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum ByteDots {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    NeonDot(pulp::aarch64::Neon),
    Portable,
    #[cfg(test)]
    Wide,
}

impl Level {
    /// Returns every usable level, best first.
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            levels.extend(pulp::x86::V4::try_new().map(Self::Avx512));
            let avx2 = pulp::x86::V3::try_new().map(Avx2);
            levels.extend(avx2.filter(|_| is_x86_feature_detected!("avxvnni")).map(Self::AvxVnni));
            levels.extend(avx2.map(Self::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        levels.extend(pulp::aarch64::Neon::try_new().map(Self::Neon));
        levels.push(Self::Portable);
        #[cfg(test)]
        levels.push(Self::Wide);
        levels
    }

    /// Returns the level that `DSPARK_SIMD` names, or else the best.
    pub fn detect() -> Result<Self> {
        let levels = Self::available();
        let Ok(wanted) = std::env::var("DSPARK_SIMD") else { return Ok(levels[0]) };
        levels.iter().copied().find(|level| level.name() == wanted).ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
            Error::Invalid(format!("DSPARK_SIMD is {wanted:?}; unset it, or use one of {}", names.join(", ")))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable => "portable",
            #[cfg(test)]
            Self::Wide => "wide",
        }
    }

    /// Whether products of bf16 may use [`Isa::dot`]. The portable level imitates it, so that any machine tests them.
    pub(super) fn has_dots(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) | Self::Avx2(_) => false,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => std::arch::is_aarch64_feature_detected!("bf16"),
            _ => true,
        }
    }

    /// Returns the best dot products of bytes that this level has. The first AVX-512 processors have only AVX2's.
    pub(super) fn byte_dots(self) -> ByteDots {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) if is_x86_feature_detected!("avx512vnni") => ByteDots::Avx512Vnni(simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => ByteDots::Avx2(*simd),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(Avx2(simd)) => ByteDots::AvxVnni(simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(Avx2(simd)) => ByteDots::Avx2(simd),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) if std::arch::is_aarch64_feature_detected!("dotprod") => ByteDots::NeonDot(simd),
            #[cfg(test)]
            Self::Wide => ByteDots::Wide,
            _ => ByteDots::Portable,
        }
    }

    /// Says whether products with quantised weights have vector instructions here. Without them, floats are faster.
    pub fn has_byte_dots(self) -> bool {
        !matches!(self.byte_dots(), ByteDots::Portable)
    }

    /// Returns how many f32 values a vector holds, and how many rows a full tile has.
    pub(super) fn shape(self) -> (usize, usize) {
        fn of<S: Isa>(_: S) -> (usize, usize) {
            (S::F32_LANES, S::TILE_ROWS)
        }
        dispatch!(self, |s| of(s))
    }
}

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce(pulp::x86::V3) -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
        fn enabled<T>(simd: pulp::x86::V3, work: impl FnOnce(pulp::x86::V3) -> T) -> T {
            work(simd)
        }
        // SAFETY: `Level::available` makes this token only where it has detected these features.
        unsafe { enabled(self.0, work) }
    }
}

/// pulp's `vectorize` does not ask for `FnOnce` by name. A closure that borrows mutably then reaches it through a shim
/// that is compiled without these features, and in which every instruction is a call.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn run_avx512<T>(simd: pulp::x86::V4, work: impl FnOnce(pulp::x86::V4) -> T) -> T {
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    fn enabled<T>(simd: pulp::x86::V4, work: impl FnOnce(pulp::x86::V4) -> T) -> T {
        work(simd)
    }
    // SAFETY: the token proves these features.
    unsafe { enabled(simd, work) }
}

/// Compiles `body` once for each instruction set, and runs the one that `level` names.
macro_rules! dispatch {
    ($level:expr, |$s:ident| $body:expr) => {{
        use $crate::backend::cpu::Level;
        match $level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(token) => $crate::backend::cpu::simd::run_avx512(
                token,
                #[inline(always)]
                |$s| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Level::AvxVnni(token) | Level::Avx2(token) => token.run(
                #[inline(always)]
                |$s| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Level::Neon($s) => $body,
            Level::Portable => {
                let $s = pulp::Scalar128b;
                $body
            }
            #[cfg(test)]
            Level::Wide => {
                let $s = pulp::Scalar512b;
                $body
            }
        }
    }};
}
pub(super) use dispatch;

/// What the kernels need of an instruction set beyond pulp's operations.
pub(super) trait Isa: Simd {
    /// Rows whose two accumulators each fit in registers beside the operands.
    const TILE_ROWS: usize;

    /// Computes `a · b + c`, fused where the hardware can.
    #[inline(always)]
    fn madd(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        self.mul_add_f32s(a, b, c)
    }

    /// Returns `c` plus, in each lane, the dot product of the two bf16 that `a` and `b` hold there.
    ///
    /// # Safety
    /// [`Level::has_dots`] holds for this instruction set.
    #[inline(always)]
    unsafe fn dot(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        let [a0, a1] = self.widen_pairs(self.transmute_u32s_f32s(a));
        let [b0, b1] = self.widen_pairs(self.transmute_u32s_f32s(b));
        self.madd(a0, b0, self.madd(a1, b1, c))
    }

    /// Returns the first of each lane's two bf16, and the second.
    #[inline(always)]
    fn widen_pairs(self, pairs: Self::u32s) -> [Self::f32s; 2] {
        let low = self.wrapping_dyn_shl_u32s(pairs, self.splat_u32s(16));
        let high = self.and_u32s(pairs, self.splat_u32s(0xffff_0000));
        [self.transmute_f32s_u32s(low), self.transmute_f32s_u32s(high)]
    }

    /// Loads and widens one vector of f16.
    ///
    /// # Safety
    /// `from` points to `F32_LANES` readable values.
    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> Self::f32s {
        let mut wide = self.splat_f32s(0.0);
        for (lane, value) in lanes_mut::<Self>(&mut wide).iter_mut().enumerate() {
            // SAFETY: the caller vouches for one value a lane.
            let bits = u32::from(unsafe { from.add(lane).read() }.to_bits());
            // Moving the fields into place and rebiasing by a product also covers subnormals.
            let magnitude = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits(0x7780_0000);
            let infinite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
            *value = f32::from_bits(magnitude.to_bits() | infinite | (bits & 0x8000) << 16);
        }
        wide
    }

    /// Computes `eˣ` to within about one unit in the last place, for `x ≤ 88`. Below −87 it is 0.
    #[inline(always)]
    fn exp(self, x: Self::f32s) -> Self::f32s {
        // Adding 1.5·2²³ rounds to an integer, which is left in the low bits with the exponent's bias.
        let magic = self.splat_f32s(12_582_912.0 + 127.0);
        let shifted = self.madd(x, self.splat_f32s(std::f32::consts::LOG2_E), magic);
        let n = self.sub_f32s(shifted, magic);
        // ln 2 in two parts, the first short enough for its product with n to be exact.
        let r = self.madd(n, self.splat_f32s(-45_426.0 / 65_536.0), x);
        let r = self.madd(n, self.splat_f32s(-1.428_606_8e-6), r);
        let mut series = self.splat_f32s(1.0 / 5040.0);
        for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.madd(series, r, self.splat_f32s(term));
        }
        let power = self.wrapping_dyn_shl_u32s(self.transmute_u32s_f32s(shifted), self.splat_u32s(23));
        let value = self.mul_f32s(series, self.transmute_f32s_u32s(power));
        self.select_f32s(self.less_than_f32s(x, self.splat_f32s(-87.0)), self.splat_f32s(0.0), value)
    }

    /// Computes `a · σ(x)`.
    #[inline(always)]
    fn times_sigmoid(self, a: Self::f32s, x: Self::f32s) -> Self::f32s {
        let limit = self.splat_f32s(80.0);
        let negated = self.neg_f32s(x);
        let capped = self.select_f32s(self.less_than_f32s(limit, negated), limit, negated);
        self.div_f32s(a, self.add_f32s(self.splat_f32s(1.0), self.exp(capped)))
    }

    /// Computes the tanh approximation of GELU, by way of tanh(y) = 2σ(2y) − 1.
    #[inline(always)]
    fn gelu(self, x: Self::f32s) -> Self::f32s {
        let cubic = self.madd(self.mul_f32s(x, x), self.mul_f32s(x, self.splat_f32s(0.044_715)), x);
        self.times_sigmoid(x, self.mul_f32s(cubic, self.splat_f32s(2.0 * (2.0 / std::f32::consts::PI).sqrt())))
    }
}

#[inline(always)]
pub(super) fn lanes<S: Simd>(vector: &S::f32s) -> &[f32] {
    bytemuck::cast_slice(std::slice::from_ref(vector))
}

#[inline(always)]
pub(super) fn lanes_mut<S: Simd>(vector: &mut S::f32s) -> &mut [f32] {
    bytemuck::cast_slice_mut(std::slice::from_mut(vector))
}

#[cfg(target_arch = "x86_64")]
impl Isa for pulp::x86::V4 {
    const TILE_ROWS: usize = 8;

    #[inline(always)]
    unsafe fn dot(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        use std::arch::x86_64::__m512;
        // The intrinsic would not be inlined into kernels, which are compiled for every AVX-512 processor.
        #[target_feature(enable = "avx512f")]
        #[inline]
        unsafe fn instruction(a: __m512, b: __m512, mut c: __m512) -> __m512 {
            // SAFETY: it touches only these registers, and the caller vouches for AVX512-BF16.
            unsafe {
                asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack));
            }
            c
        }
        // SAFETY: `self` proves AVX-512F, and the caller vouches for the rest.
        pulp::cast(unsafe { instruction(pulp::cast(a), pulp::cast(b), pulp::cast(c)) })
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> Self::f32s {
        use std::arch::x86_64::{_mm256_loadu_si256, _mm512_cvtph_ps};
        // SAFETY: `self` proves AVX-512F, and the caller vouches for 16 values.
        pulp::cast(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }
}

#[cfg(target_arch = "x86_64")]
impl Isa for pulp::x86::V3 {
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> Self::f32s {
        use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps};
        // SAFETY: kernels get a `V3` only from `Avx2::run`, which proves F16C; the caller vouches for 8 values.
        pulp::cast(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }
}

#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {
    const TILE_ROWS: usize = 8;

    #[inline(always)]
    unsafe fn dot(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        let [a, b, mut c]: [std::arch::aarch64::float32x4_t; 3] = pulp::cast([a, b, c]);
        // SAFETY: it touches only these registers, and the caller vouches for the extension.
        unsafe {
            asm!(
                ".arch_extension bf16",
                "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
                inout(vreg) c, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack),
            );
        }
        pulp::cast(c)
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> Self::f32s {
        let wide: std::arch::aarch64::float32x4_t;
        // SAFETY: the caller vouches for 4 values, and the instruction, which is part of NEON, touches only registers.
        unsafe {
            let halves = std::arch::aarch64::vld1_u16(from.cast());
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
        }
        pulp::cast(wide)
    }
}

impl Isa for pulp::Scalar128b {
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn madd(self, a: Self::f32s, b: Self::f32s, c: Self::f32s) -> Self::f32s {
        self.add_f32s(self.mul_f32s(a, b), c)
    }
}

#[cfg(test)]
impl Isa for pulp::Scalar512b {
    const TILE_ROWS: usize = 8;
}

/// Asks for a line in the second-level cache. Any address will do: a prefetch cannot fault.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and the address is not dereferenced.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is only a hint, and the address is not dereferenced.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}

/// As [`prefetch`], for the first-level cache.
#[inline(always)]
pub(super) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and the address is not dereferenced.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is only a hint, and the address is not dereferenced.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
