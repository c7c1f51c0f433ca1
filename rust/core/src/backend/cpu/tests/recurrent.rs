//! The convolution and the delta rule, against their definitions.

use super::*;
use crate::backend::{ConvolutionKind, ConvolutionShape, DeltaShape, NO_STATE, StateSequence};

const ROWS: usize = 13;
/// The rows in each pass, and how many of those it settles. The next pass starts after the settled ones.
const PASSES: [[usize; 2]; 5] = [[5, 1], [4, 0], [1, 1], [8, 6], [5, 5]];

type Operation<'a> = &'a dyn Fn(Rows<Cpu>, &StateArgs<Cpu>, &mut <Cpu as Backend>::StateStore, &mut Tensor<Cpu>);

/// Returns the outputs of all the rows in one pass, after checking that [`PASSES`] give the same bits.
fn run(cpu: &Cpu, x: &[f32], state_len: usize, operation: Operation) -> Vec<f32> {
    let (x, offset) = (tensor(cpu, x, x.len() / ROWS), 16);
    let mut store = cpu.state_store(offset + state_len);
    cpu.grow_states(&mut store, 2).unwrap();
    let mut pass = |first: usize, [rows, settled]: [usize; 2], [from, to]: [u32; 2]| {
        let sequence =
            StateSequence { first_row: first as u32, rows: rows as u32, settled_rows: settled as u32, from, to };
        let mut out = Tensor::default();
        operation(x.view(), &StateArgs { sequences: &vec![sequence], offset }, &mut store, &mut out);
        out.data[first * out.cols()..][..rows * out.cols()].to_vec()
    };
    let (whole, mut first) = (pass(0, [ROWS; 2], [NO_STATE, 0]), 0);
    for (rows, slots) in PASSES.into_iter().zip([[NO_STATE, 0], [0, 1], [1, 1], [1, 0], [0, 0]]) {
        let width = whole.len() / ROWS;
        assert_eq!(pass(first, rows, slots), whole[first * width..][..rows[0] * width]);
        first += rows[1];
    }
    whole
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

#[test]
fn a_convolution_matches_and_does_not_depend_on_the_passes() {
    let mut rng = Rng::with_seed(4);
    for (kind, channels, taps) in
        [(ConvolutionKind::Gated, 531, 3), (ConvolutionKind::Silu, 21, 4), (ConvolutionKind::Silu, 8, 1)]
    {
        let shape = ConvolutionShape { kind, channels, taps };
        let (weights, bias) = (random(&mut rng, taps * channels), random(&mut rng, channels));
        let x = random(&mut rng, ROWS * 3 * channels);
        let at = |row: usize, third: usize, channel: usize| f64::from(x[(row * 3 + third) * channels + channel]);
        let output = |row: usize, channel: usize| {
            let input =
                |row| at(row, 0, channel) * if kind == ConvolutionKind::Gated { at(row, 2, channel) } else { 1.0 };
            let terms = (0..taps.min(row + 1))
                .map(|back| f64::from(weights[(taps - 1 - back) * channels + channel]) * input(row - back));
            let sum = f64::from(bias[channel]) + terms.sum::<f64>();
            if kind == ConvolutionKind::Gated { sum * at(row, 1, channel) } else { silu(sum) }
        };
        let expected = Vec::from_iter((0..ROWS * channels).map(|index| output(index / channels, index % channels)));
        let convolution = Convolution { shape, weights: weights.clone(), bias: bias.clone() };
        for cpu in backends(3) {
            let found = run(&cpu, &x, shape.state_len(), &|x, args, store, out| {
                cpu.convolve(x, &convolution, args, store, out).unwrap()
            });
            assert_close(&found, &expected, (cpu.level(), shape));
        }
    }
}

/// Returns one head's output for every row. A row of `x` is `[queries; keys; values; z; b; a]`.
fn delta_rule_by_definition(rule: &DeltaRule<Cpu>, x: &[f32], head: usize) -> Vec<Vec<f64>> {
    let shape @ DeltaShape { key_heads, value_heads, key_dim, value_dim, is_tiled } = rule.shape;
    let key_head = if is_tiled { head % key_heads } else { head * key_heads / value_heads };
    let unit = |x: &[f32]| Vec::from_iter(x.iter().map(|&value| f64::from(value) / (dot(x, x) + 1e-6).sqrt()));
    let inner = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut columns = vec![vec![0.0; key_dim]; value_dim];
    let outputs = x.chunks(x.len() / ROWS).map(|row| {
        let [query, key] = [key_head, key_heads + key_head].map(|index| unit(&row[index * key_dim..][..key_dim]));
        let values = &row[2 * key_heads * key_dim + head * value_dim..];
        let [b, a] =
            [0, value_heads].map(|start| f64::from(row[shape.qkv_width() + shape.value_width() + start + head]));
        let decay = (f64::from(rule.decay_rates[head]) * (a + f64::from(rule.decay_biases[head])).exp().ln_1p()).exp();
        let mut read = Vec::new();
        for (column, &value) in columns.iter_mut().zip(values) {
            column.iter_mut().for_each(|entry| *entry *= decay);
            let change = (f64::from(value) - inner(&key, column)) / (1.0 + (-b).exp());
            column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * change);
            read.push(inner(&query, column) / (key_dim as f64).sqrt());
        }
        let size = (inner(&read, &read) / value_dim as f64 + f64::from(rule.eps)).sqrt();
        let gated = read.iter().zip(&rule.norm).zip(&values[shape.value_width()..]);
        gated.map(|((read, &weight), &z)| read / size * f64::from(weight) * silu(z.into())).collect()
    });
    outputs.collect()
}

#[test]
fn a_delta_rule_matches_and_does_not_depend_on_the_passes() {
    let mut rng = Rng::with_seed(5);
    for (key_heads, value_heads, key_dim, value_dim, is_tiled) in
        [(2, 4, 128, 128, false), (2, 6, 7, 70, true), (1, 1, 20, 3, false)]
    {
        let shape = DeltaShape { key_heads, value_heads, key_dim, value_dim, is_tiled };
        let decay_rates = random(&mut rng, value_heads).iter().map(|rate| -0.3 * rate.abs()).collect();
        let (decay_biases, norm) = (random(&mut rng, value_heads), random(&mut rng, value_dim));
        let rule = DeltaRule { shape, decay_rates, decay_biases, norm, eps: 1e-4 };
        let x = random(&mut rng, ROWS * (shape.qkv_width() + shape.value_width() + 2 * value_heads));
        let heads = Vec::from_iter((0..value_heads).map(|head| delta_rule_by_definition(&rule, &x, head)));
        let expected = Vec::from_iter((0..ROWS).flat_map(|row| heads.iter().flat_map(move |head| head[row].clone())));
        for cpu in backends(3) {
            let found = run(&cpu, &x, shape.state_len(), &|x, args, store, out| {
                cpu.apply_delta_rule(x, x.columns(shape.qkv_width()..x.cols()), &rule, args, store, out).unwrap();
            });
            assert_close(&found, &expected, (cpu.level(), shape));
        }
    }
}
