//! What this machine could do at best, for benchmarks to compare with.

use super::simd::{self, Isa, dispatch};
use super::{Cpu, vector};
use crate::Result;

impl Cpu {
    /// Reads `bytes` of memory `passes` times on all threads, and returns the seconds that the fastest
    /// pass took: the floor under a step that reads as many bytes of weights.
    pub fn time_reading(&self, bytes: usize, passes: usize) -> Result<f64> {
        let mut block = self.allocate(bytes.next_multiple_of(1 << 16))?;
        block.as_mut_slice::<u8>().fill(1);
        let chunks: Vec<&[[u64; 8]]> = block.as_slice().chunks(1 << 10).collect();
        let pass = || {
            let start = std::time::Instant::now();
            self.pool.run(chunks.len(), &|index| {
                std::hint::black_box(vector::vectorized(
                    self.level,
                    #[inline(always)]
                    || {
                        chunks[index].iter().fold([0; 8], |sum, line| {
                            simd::prefetch(line.as_ptr().cast::<u8>().wrapping_add(4096));
                            std::array::from_fn(|i| sum[i] ^ line[i])
                        })
                    },
                ));
            });
            start.elapsed().as_secs_f64()
        };
        Ok((0..passes).map(|_| pass()).fold(f64::INFINITY, f64::min))
    }

    /// Measures floating-point operations a second on all threads, in multiply-adds that touch no memory.
    pub fn peak_flops(&self) -> f64 {
        /// Enough independent sums to hide the latency of each.
        const SUMS: usize = 12;
        const STEPS: usize = 1 << 22;
        #[inline(always)]
        fn kernel<S: Isa>(s: S) {
            let [factor, term] = std::hint::black_box([s.splat_f32s(0.5); 2]);
            let mut sums = std::hint::black_box([term; SUMS]);
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = s.madd(factor, term, *sum);
                }
            }
            std::hint::black_box(sums);
        }
        let pass = || {
            let start = std::time::Instant::now();
            self.pool.run(self.threads(), &|_| dispatch!(self.level, |s| kernel(s)));
            start.elapsed().as_secs_f64()
        };
        let operations = 2 * SUMS * STEPS * self.level.shape().0 * self.threads();
        operations as f64 / (0..10).map(|_| pass()).fold(f64::INFINITY, f64::min)
    }
}
