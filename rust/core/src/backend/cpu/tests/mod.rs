//! Every instruction set that this processor has, against plain f64 arithmetic.

mod quantized;
mod recurrent;

use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;

use super::*;
use crate::backend::sampling::{self, Distribution, Gumbel, Sampling};
use crate::backend::{Encoding, PAGE, RowPlacement};

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::Bf16];

/// All of them, unless `DSPARK_SIMD` names one.
fn levels() -> Vec<Level> {
    if std::env::var_os("DSPARK_SIMD").is_some() { vec![Level::detect().unwrap()] } else { Level::available() }
}

fn backends(threads: usize) -> impl Iterator<Item = Cpu> {
    levels().into_iter().map(move |level| Cpu::with_level(level, threads).unwrap())
}

/// Those, and then the ones that have dot products using them.
fn multipliers(threads: usize) -> impl Iterator<Item = Cpu> {
    backends(threads).chain(backends(threads).map(|cpu| cpu.in_bfloat16()).filter(Cpu::uses_dots))
}

fn random(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

fn stored(values: &[f32], encoding: impl Into<Encoding>, cols: usize) -> HostMatrix {
    let mut matrix = HostMatrix::zeros(encoding, values.len() / cols, cols);
    matrix.encoding.encode(values, matrix.bytes_mut());
    matrix
}

fn tensor(cpu: &Cpu, values: &[f32], cols: usize) -> Tensor<Cpu> {
    let mut tensor = Tensor::default();
    tensor.upload(cpu, values, cols).unwrap();
    tensor
}

fn product(cpu: &Cpu, x: &[f32], weights: &HostMatrix, bias: Option<&[f32]>, activation: Activation) -> Vec<f32> {
    multiply(cpu, x, &cpu.pack(&[weights], bias, activation).unwrap())
}

fn multiply(cpu: &Cpu, x: &[f32], matrix: &matrix::Matrix) -> Vec<f32> {
    let mut out = Tensor::default();
    cpu.linear(tensor(cpu, x, matrix.inputs).view(), matrix, &mut out).unwrap();
    out.data
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn assert_close(actual: &[f32], expected: &[f64], what: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    for (&actual, &expected) in actual.iter().zip(expected) {
        assert!(
            (f64::from(actual) - expected).abs() <= 2e-5 * (1.0 + expected.abs()),
            "{what:?}: {actual} != {expected}"
        );
    }
}

/// For `scripts/check-simd`: an emulator that hid the instructions would pass every other test.
#[test]
#[ignore = "needs a processor that has them"]
fn dot_products_are_available() {
    let (level, byte_dots) = (levels()[0], format!("{:?}", levels()[0].byte_dots()));
    assert!(byte_dots.contains("Vnni") || byte_dots.starts_with("NeonDot"), "{byte_dots}");
    assert!(level.has_dots() || level.name() == "avx-vnni");
}

#[test]
fn products_match_at_awkward_sizes() {
    let mut rng = Rng::with_seed(0);
    let silu = |x: f64| x / (1.0 + (-x).exp());
    let gelu = |x: f64| 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    for (cpu, dtype) in multipliers(2).flat_map(|cpu| DTYPES.map(|dtype| (cpu.clone(), dtype))) {
        for activation in [
            Activation::Plain,
            Activation::Silu,
            Activation::Softcap(3.0),
            Activation::GatedSilu,
            Activation::GatedGelu,
        ] {
            for rows in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 23] {
                let (inputs, outputs) = (rng.usize(1..70), 2 * rng.usize(1..70));
                let weights = stored(&random(&mut rng, inputs * outputs), dtype, inputs);
                let (x, bias, exact) = (random(&mut rng, rows * inputs), random(&mut rng, outputs), weights.to_f32());
                let mut expected = Vec::new();
                let seen = stored(&x, if cpu.dots && dtype == Dtype::Bf16 { dtype } else { Dtype::F32 }, inputs);
                for row in seen.to_f32().chunks(inputs) {
                    let sum = |output: usize| dot(row, &exact[output * inputs..]) + f64::from(bias[output]);
                    expected.extend((0..if activation.is_gated() { outputs / 2 } else { outputs }).map(|i| {
                        match activation {
                            Activation::Plain => sum(i),
                            Activation::Silu => silu(sum(i)),
                            Activation::Softcap(_) => 3.0 * (sum(i) / 3.0).tanh(),
                            Activation::GatedSilu => silu(sum(i)) * sum(outputs / 2 + i),
                            Activation::GatedGelu => gelu(sum(i)) * sum(outputs / 2 + i),
                        }
                    }));
                }
                let case = (cpu.level, cpu.dots, dtype, activation);
                assert_close(&product(&cpu, &x, &weights, Some(&bias), activation), &expected, case);
            }
        }
    }
}

#[test]
fn every_f16_is_widened_exactly() {
    let values: Vec<f32> =
        (0..=u16::MAX).map(|bits| half::f16::from_bits(bits).to_f32()).filter(|x| !x.is_nan()).collect();
    for cpu in backends(1) {
        assert!(
            product(&cpu, &[1.0], &stored(&values, Dtype::F16, 1), None, Activation::Plain) == values,
            "{:?}",
            cpu.level
        );
    }
}

#[test]
fn a_rows_product_depends_on_neither_batch_nor_threads() {
    let mut rng = Rng::with_seed(1);
    // Wide enough that 70 rows make several blocks.
    let (weights, x) = (stored(&random(&mut rng, 2001 * 75), Dtype::Bf16, 2001), random(&mut rng, 70 * 2001));
    for (one, three) in multipliers(1).zip(multipliers(3)) {
        let alone: Vec<_> =
            x.chunks(2001).flat_map(|row| product(&one, row, &weights, None, Activation::Silu)).collect();
        for rows in [2, 3, 8, 13, 70] {
            assert!(product(&three, &x[..rows * 2001], &weights, None, Activation::Silu) == alone[..rows * 75]);
        }
    }
}

#[test]
fn rows_can_be_looked_up_and_selected() {
    let mut rng = Rng::with_seed(2);
    for (cpu, dtype) in multipliers(1).flat_map(|cpu| DTYPES.map(|dtype| (cpu.clone(), dtype))) {
        let weights = stored(&random(&mut rng, 77 * 5), dtype, 5);
        let selected = cpu
            .select(&cpu.pack(&[&weights], None, Activation::Plain).unwrap(), &[3, 40, 76], Activation::Plain)
            .unwrap();
        let mut out = Tensor::default();
        cpu.lookup(&selected, &vec![2, 0], 1.0, &mut out).unwrap();
        assert_eq!(out.data, [&weights.to_f32()[380..], &weights.to_f32()[15..20]].concat());
    }
}

const CELLS: usize = 150;

/// Runs one sequence through a layer in passes of the given sizes, on scattered pages, with no rotation.
fn attention(cpu: &Cpu, shape: KvShape, heads: usize, window: usize, qkv: &[f32], passes: &[usize]) -> Vec<f32> {
    let (mut store, mut all, mut start) = (cpu.kv_store(shape), Vec::new(), 0);
    cpu.grow(&mut store, 7).unwrap();
    let width = qkv.len() / CELLS;
    for &rows in passes {
        let place = |cell: u32| RowPlacement {
            page_table: 0,
            position: 0,
            cell,
            row_in_sequence: cell - start as u32,
            visible: [[(cell + 1).saturating_sub(window as u32), cell + 1]; 2],
        };
        let layout = BatchLayout {
            places: (start as u32..(start + rows) as u32).map(place).collect(),
            pages: vec![4, 0, 6, 2, 5],
        };
        let (mut rotary, mut out) = (Tensor::default(), Tensor::default());
        cpu.rotary(&layout, &vec![0.0; shape.head_dim / 2], 1.0, &mut rotary).unwrap();
        let args = AttentionArgs {
            layout: &layout,
            rotary: &rotary,
            layer: 1,
            query_heads: heads,
            sliding: false,
            scale: 0.7,
            has_kv: true,
            query_growth: None,
            query_norm: None,
            key_norm: None,
            normalize_values: false,
            eps: 0.0,
        };
        let mut x = tensor(cpu, &qkv[start * width..][..rows * width], width);
        cpu.store_kv(&mut x, &args, &mut store).unwrap();
        cpu.attend(&x, &args, &store, &mut out).unwrap();
        all.extend(out.data);
        start += rows;
    }
    all
}

#[test]
fn attention_matches_and_does_not_depend_on_the_passes() {
    const { assert!(CELLS > 4 * PAGE) };
    let mut rng = Rng::with_seed(3);
    for (heads, kv_heads, dim, window, dtype) in [
        (9, 3, 64, CELLS, Dtype::F32),
        (2, 2, 6, 40, Dtype::F32),
        (5, 1, 44, 7, Dtype::Bf16),
        (8, 8, 80, 99, Dtype::F16),
    ] {
        let width = (heads + 2 * kv_heads) * dim;
        let qkv = stored(&random(&mut rng, CELLS * width), dtype, width).to_f32();
        let part = |cell: usize, head: usize| &qkv[cell * width + head * dim..][..dim];
        let mut expected = Vec::new();
        for (cell, head) in (0..CELLS).flat_map(|cell| (0..heads).map(move |head| (cell, head))) {
            let (seen, key) = ((cell + 1).saturating_sub(window)..=cell, heads + head / (heads / kv_heads));
            let weights: Vec<_> = seen.map(|at| (at, (0.7 * dot(part(cell, head), part(at, key))).exp())).collect();
            let mix = |i: usize| {
                weights.iter().map(|&(at, weight)| weight * f64::from(part(at, key + kv_heads)[i])).sum::<f64>()
            };
            expected.extend((0..dim).map(|i| mix(i) / weights.iter().map(|(_, weight)| weight).sum::<f64>()));
        }
        let shape = KvShape { layers: 2, heads: kv_heads, head_dim: dim, dtype };
        for (one, three) in backends(1).zip(backends(3)) {
            let stepwise = attention(&one, shape, heads, window, &qkv, &[1; CELLS]);
            assert_close(&stepwise, &expected, (one.level, dim));
            assert!(attention(&three, shape, heads, window, &qkv, &[61, 8, 2, 79]) == stepwise);
        }
    }
}

#[test]
fn a_key_or_value_too_large_for_f16_fails_only_the_rows_that_see_it() {
    let (shape, width) = (KvShape { layers: 2, heads: 1, head_dim: 4, dtype: Dtype::F16 }, 12);
    for (cpu, column) in backends(1).flat_map(|cpu| [(cpu.clone(), 4), (cpu, 8)]) {
        let mut qkv = vec![1.0; CELLS * width];
        // As −∞, such a key would only have dropped out of the softmax, unnoticed.
        qkv[70 * width + column] = -1e5;
        let out = attention(&cpu, shape, 1, CELLS, &qkv, &[CELLS]);
        assert!(out[..70 * 4].iter().all(|&x| (x - 1.0).abs() < 1e-6) && out[70 * 4..].iter().all(|x| x.is_nan()));
    }
}

#[test]
fn weights_are_exponentials_to_f32_precision() {
    let logits: Vec<f32> = (0..100_003).map(|step| step as f32 * -9e-4).collect();
    for level in levels() {
        let (mut weights, mut sums) = (Vec::new(), Vec::new());
        vector::weigh(level, &logits, [0.0, 1.0, f32::NEG_INFINITY], &mut weights, &mut sums);
        for (&logit, &weight) in logits.iter().zip(&weights) {
            let exact = if logit < -87.0 { 0.0 } else { f64::from(logit).exp() };
            assert!((f64::from(weight) - exact).abs() <= 3e-7 * exact, "{level:?}: exp({logit}) = {weight}");
        }
        assert_close(&sums[..1], &[weights[..vector::BLOCK].iter().copied().map(f64::from).sum()], level);
    }
}

#[test]
fn argmax_finds_the_first_peak_and_any_nan() {
    for level in levels() {
        for at in 0..203 {
            let mut row = vec![-1.0; 203];
            (row[at], row[202]) = (0.5, 0.5);
            assert_eq!(sampling::argmax(level, &row), Some(at));
            row[at] = f32::NAN;
            assert_eq!(sampling::argmax(level, &row), None);
        }
    }
}

#[test]
fn filters_keep_what_sorting_would() {
    let mut rng = Rng::with_seed(4);
    for level in levels().into_iter().cycle().take(300) {
        let len = rng.usize(1..3000);
        let logits: Vec<f32> = random(&mut rng, len).iter().map(|x| 6.0 * x).collect();
        let top_k = if rng.bool() { rng.usize(1..=len) } else { len };
        let sampling = Sampling {
            temperature: 0.3 + rng.f32(),
            top_k: top_k as u32,
            top_p: 0.01 + 0.98 * rng.f32(),
            ..Sampling::default()
        };
        let mut order: Vec<_> = (0..len).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let weight = |index: &usize| f64::from(logits[*index] / sampling.temperature).exp();
        let mut needed = f64::from(sampling.top_p) * order[..top_k].iter().map(weight).sum::<f64>();
        let kept = 1 + order.iter().position(|index| (needed -= weight(index), needed <= 0.0).1).unwrap();
        let mut p = Distribution::default();
        p.fill(level, &logits, &sampling).unwrap();
        assert!(order.iter().enumerate().all(|(rank, &index)| (p.probability(index) > 0.0) == (rank < kept)));
    }
}

#[test]
fn the_pruned_search_is_the_full_gumbel_argmax() {
    let mut rng = Rng::with_seed(5);
    for (level, key) in levels().into_iter().cycle().zip(0..400) {
        let spread = [0.1, 5.0, 60.0][key as usize / 7 % 3];
        let logits: Vec<f32> = random(&mut rng, 1500).iter().map(|x| spread * x).collect();
        let (sampling, stride) = (Sampling { key, ..Sampling::default() }, rng.u32(1..3));
        let (mut p, noise, token) = (Distribution::default(), sampling.gumbel(0), |index: usize| stride * index as u32);
        p.fill(level, &logits, &sampling).unwrap();
        let score = |index: usize| p.probability(index) / Gumbel::exponential(noise.bits(token(index)));
        assert_eq!(Some(p.gumbel_max(level, noise, token)), (0..1500).max_by(|&a, &b| score(a).total_cmp(&score(b))));
    }
}

#[test]
fn a_uniform_of_zero_never_gives_an_impossible_token() {
    assert!(!verify::accepts(0.0, 0.0, 1.0));
    let mut p = Distribution::default();
    p.fill(Level::Portable, &[f32::NEG_INFINITY, 0.0, f32::NEG_INFINITY], &Sampling::default()).unwrap();
    assert_eq!([p.invert(0.0), p.invert(1.0f64.next_down())], [1, 1]);
}

#[test]
fn the_pool_runs_each_task_once_for_several_callers_and_survives_a_panic() {
    let pool = pool::Pool::new(4).unwrap();
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pool.run(9, &|task| assert_ne!(task, 8)))).is_err()
    );
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for tasks in (0..20_000).map(|round| round % 23) {
                    let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                    pool.run(tasks, &|task| _ = counts[task].fetch_add(1, Ordering::Relaxed));
                    assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 1));
                }
            });
        }
    });
}
