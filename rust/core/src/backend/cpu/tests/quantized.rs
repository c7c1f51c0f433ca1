//! The integer kernels, against candle-core's dequantisers and plain f64 arithmetic.

use candle_core::quantized::GgmlDType;
use fastrand::Rng;
use half::f16;

use super::{backends, dot, multiply, product, random, stored, tensor};
use crate::backend::{Activation, Backend, Dtype, Encoding, HostMatrix, Quantization, Tensor};

/// Each type that has a kernel, with the places of the f16 scales in its block, from the format's description.
const TYPES: [(Quantization, &[usize]); 6] = [
    (Quantization::Q4_0, &[0]),
    (Quantization::Q5_0, &[0]),
    (Quantization::Q8_0, &[0]),
    (Quantization::Q4_K, &[0, 2]),
    (Quantization::Q5_K, &[0, 2]),
    (Quantization::Q6_K, &[208]),
];

/// Makes blocks of any bytes, which reach codes that a quantiser avoids. Their scales have either sign, and some are
/// subnormal.
fn any_blocks(rng: &mut Rng, kind: (Quantization, &[usize]), rows: usize, cols: usize, byte: Option<u8>) -> HostMatrix {
    let mut matrix = HostMatrix::zeros(kind.0, rows, cols);
    let block_bytes = matrix.encoding.bytes(matrix.encoding.block_len());
    for block in matrix.bytes_mut().chunks_exact_mut(block_bytes) {
        block.fill_with(|| byte.unwrap_or_else(|| rng.u8(..)));
        for &at in kind.1 {
            block[at..at + 2].copy_from_slice(&f16::from_f32((rng.f32() - 0.5) / 1000.0).to_le_bytes());
        }
    }
    matrix
}

/// Makes inputs that 8 bits hold exactly, with another scale in each group of 32.
fn exact_inputs(rng: &mut Rng, len: usize) -> Vec<f32> {
    let mut inputs = Vec::new();
    while inputs.len() < len {
        let (scale, peak_at) = (0.5f32.powi(rng.i32(4..10)), rng.usize(..32));
        inputs.extend((0..32).map(|at| scale * f32::from(if at == peak_at { -127 } else { rng.i8(-127..) })));
    }
    inputs
}

/// Checks a product to within the rounding of f32 sums, which is relative to the size of the terms.
fn assert_product(actual: &[f32], x: &[f32], weights: &HostMatrix, what: impl std::fmt::Debug) {
    let (exact, cols) = (weights.to_f32(), weights.cols);
    assert_eq!(actual.len(), x.len() / cols * weights.rows);
    let pairs = x.chunks(cols).flat_map(|row| exact.chunks(cols).map(move |column| (row, column)));
    for (&actual, (row, column)) in actual.iter().zip(pairs) {
        let size: f32 = row.iter().zip(column).map(|(a, b)| (a * b).abs()).sum();
        let expected = dot(row, column);
        assert!((f64::from(actual) - expected).abs() <= 2e-6 * f64::from(size), "{what:?}: {actual} != {expected}");
    }
}

#[test]
fn products_match_the_reference_at_awkward_sizes() {
    let mut rng = Rng::with_seed(10);
    for (cpu, kind) in backends(2).flat_map(|cpu| TYPES.map(|kind| (cpu.clone(), kind))) {
        for rows in [0, 1, 2, 3, 8, 33] {
            let (cols, outputs) = (rng.usize(1..4) * Encoding::from(kind.0).block_len(), rng.usize(1..80));
            let (weights, x) = (any_blocks(&mut rng, kind, outputs, cols, None), exact_inputs(&mut rng, rows * cols));
            assert_product(&product(&cpu, &x, &weights, None, Activation::Plain), &x, &weights, (cpu.level, kind.0));
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_saturate() {
    let mut rng = Rng::with_seed(11);
    let x = [[127.0; 256], [-127.0; 256]].concat();
    for (cpu, kind) in backends(1).flat_map(|cpu| TYPES.map(|kind| (cpu.clone(), kind))) {
        for byte in [0xff, 0x80, 0x7f] {
            let weights = any_blocks(&mut rng, kind, 3, 256, Some(byte));
            assert_product(&product(&cpu, &x, &weights, None, Activation::Plain), &x, &weights, (cpu.level, kind.0));
        }
    }
}

#[test]
fn inputs_are_rounded_to_the_nearest_of_255_steps_in_each_group() {
    let mut rng = Rng::with_seed(12);
    // An outlier must coarsen only its own group.
    let x = [random(&mut rng, 31), vec![1000.0], random(&mut rng, 32), vec![0.0; 32], vec![1e-40; 32]].concat();
    let identity: Vec<f32> = (0..128 * 128).map(|at| if at / 128 == at % 128 { 127.0 } else { 0.0 }).collect();
    for cpu in backends(1) {
        let seen = product(&cpu, &x, &stored(&identity, Quantization::Q8_0, 128), None, Activation::Plain);
        for (seen, group) in seen.chunks(32).zip(x.chunks(32)) {
            let step = group.iter().fold(1e-30, |peak: f32, x| peak.max(x.abs())) / 127.0;
            assert!(
                seen.iter().zip(group).all(|(seen, x)| (seen / 127.0 - x).abs() <= 0.501 * step),
                "{:?}",
                cpu.level
            );
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row_and_no_other() {
    let mut rng = Rng::with_seed(13);
    for (cpu, kind) in backends(1).flat_map(|cpu| TYPES.map(|kind| (cpu.clone(), kind))) {
        let (weights, mut x) = (any_blocks(&mut rng, kind, 5, 256, None), random(&mut rng, 3 * 256));
        let clean = product(&cpu, &x, &weights, None, Activation::Plain);
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            x[256 + 77] = bad;
            let out = product(&cpu, &x, &weights, None, Activation::Plain);
            assert!(out[..5] == clean[..5] && out[5..10].iter().all(|x| !x.is_finite()) && out[10..] == clean[10..]);
        }
    }
}

#[test]
fn a_rows_product_depends_on_neither_batch_nor_threads() {
    let mut rng = Rng::with_seed(14);
    for kind in TYPES {
        let (weights, x) = (any_blocks(&mut rng, kind, 74, 768, None), random(&mut rng, 70 * 768));
        for (one, three) in backends(1).zip(backends(3)) {
            let matrix = one.pack(&[&weights], None, Activation::GatedSilu).unwrap();
            let alone: Vec<_> = x.chunks(768).flat_map(|row| multiply(&one, row, &matrix)).collect();
            for rows in (2..10).chain([31, 32, 33, 70]) {
                assert!(multiply(&three, &x[..rows * 768], &matrix) == alone[..rows * 37], "{:?}", (one.level, kind.0));
            }
        }
    }
}

#[test]
fn fused_parts_may_have_any_mixture_of_types() {
    let mut rng = Rng::with_seed(15);
    let encodings = [Quantization::Q4_K.into(), Quantization::Q6_K.into(), Dtype::F16.into(), GgmlDType::Q3K.into()];
    let pairs = encodings.iter().flat_map(|&first: &Encoding| encodings.map(|second| [first, second]));
    for (cpu, pair) in backends(2).flat_map(|cpu| pairs.clone().map(move |pair| (cpu.clone(), pair))) {
        let [a, b] = pair.map(|encoding| stored(&random(&mut rng, 21 * 256), encoding, 256));
        let (x, bias) = (random(&mut rng, 3 * 256), random(&mut rng, 42));
        let alone = |part, bias, activation| product(&cpu, &x, part, Some(bias), activation);
        let (first, second) = (alone(&a, &bias[..21], Activation::Plain), alone(&b, &bias[21..], Activation::Plain));

        let mut sums = tensor(&cpu, &[1.0; 3 * 50], 50);
        let fused = cpu.pack(&[&a, &b], Some(&bias), Activation::Plain).unwrap();
        cpu.linear_add(tensor(&cpu, &x, 256).view(), &fused, &mut sums).unwrap();
        let rows = first.chunks(21).zip(second.chunks(21)).flat_map(|(a, b)| [a, b, &[0.0; 8]].concat());
        assert_eq!(sums.data, rows.map(|sum| 1.0 + sum).collect::<Vec<_>>(), "{:?}", (cpu.level, pair));

        let gated = multiply(&cpu, &x, &cpu.pack(&[&a, &b], Some(&bias), Activation::GatedSilu).unwrap());
        let gates = alone(&a, &bias[..21], Activation::Silu);
        assert_eq!(gated, gates.iter().zip(&second).map(|(gate, value)| gate * value).collect::<Vec<_>>());
    }
}

#[test]
fn rows_are_looked_up_and_selected_exactly() {
    let mut rng = Rng::with_seed(16);
    for (cpu, kind) in backends(1).flat_map(|cpu| TYPES.map(|kind| (cpu.clone(), kind))) {
        let weights = any_blocks(&mut rng, kind, 77, 512, None);
        let table = cpu.pack(&[&weights], None, Activation::Plain).unwrap();
        let (selected, mut out) = (cpu.select(&table, &[3, 40, 76], Activation::Plain).unwrap(), Tensor::default());
        cpu.lookup(&selected, &vec![2, 0], 1.0, &mut out).unwrap();
        assert_eq!(out.data, [&weights.to_f32()[76 * 512..], &weights.to_f32()[3 * 512..4 * 512]].concat());
    }
}
