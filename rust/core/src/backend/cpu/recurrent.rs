//! The store of recurrent states, and the convolution and the delta rule that advance them.
//!
//! Both take a sequence's rows one after another with one arithmetic, so a state does not depend on how its text was
//! divided into passes.

use super::memory::{Arena, Block};
use super::pool::Disjoint;
use super::simd::{Isa, dispatch};
use super::{Cpu, vector};
use crate::Result;
use crate::backend::sampling::sigmoid;
use crate::backend::{
    Convolution, ConvolutionKind, DeltaRule, DeltaShape, GateFunction, NO_STATE, Rows, StateArgs, StateSequence,
};

/// A task of the convolution takes this many channels of one sequence.
const TASK_CHANNELS: usize = 512;
/// The columns of a delta rule's state do not affect each other. They are stored and advanced in strips of this many
/// vectors, each of which stays in the first-level cache for all the rows.
const STRIP_VECTORS: usize = 4;

pub struct StateStore {
    slot_len: usize,
    arena: Arena,
    slots: Vec<Block>,
}

impl StateStore {
    pub(super) fn new(slot_len: usize) -> Self {
        Self { slot_len, arena: Arena::default(), slots: Vec::new() }
    }

    pub(super) fn grow(&mut self, slots: usize) -> Result<()> {
        let added = (self.slots.len()..slots).map(|_| self.arena.allocate(self.slot_len * size_of::<f32>()));
        let added = added.collect::<Result<Vec<_>>>()?;
        self.slots.extend(added);
        Ok(())
    }

    /// Copies a part of the state that a sequence starts from.
    ///
    /// # Safety
    /// No other thread writes that part meanwhile.
    #[inline(always)]
    unsafe fn read(&self, sequence: &StateSequence, start: usize, to: &mut [f32]) {
        match sequence.from {
            NO_STATE => to.fill(0.0),
            // SAFETY: the caller vouches for the part.
            slot => to.copy_from_slice(unsafe { self.slots[slot as usize].part(start, to.len()) }),
        }
    }

    /// Writes a part of a sequence's new state.
    ///
    /// # Safety
    /// No other thread reads or writes that part meanwhile.
    #[inline(always)]
    unsafe fn write(&self, sequence: &StateSequence, start: usize, from: &[f32]) {
        // SAFETY: the caller vouches for the part.
        unsafe { self.slots[sequence.to as usize].part_mut(start, from.len()) }.copy_from_slice(from);
    }
}

/// What the tasks of either operation share. Each task has its own part of a sequence's state and of its output rows.
struct Operation<'a> {
    store: &'a StateStore,
    offset: usize,
    out: Disjoint<'a, f32>,
}

impl<'a> Operation<'a> {
    /// Checks what keeps tasks apart: that sequences share no rows, and no slot that is written.
    fn new(args: &StateArgs<Cpu>, store: &'a mut StateStore, out: &'a mut [f32]) -> Self {
        let sequences = args.sequences;
        assert!(sequences.is_sorted_by(|a, b| a.first_row + a.rows <= b.first_row));
        let mut is_written = vec![false; store.slots.len()];
        assert!(sequences.iter().all(|each| !std::mem::replace(&mut is_written[each.to as usize], true)));
        assert!(sequences.iter().all(|each| each.from == each.to || is_written.get(each.from as usize) != Some(&true)));
        Self { store, offset: args.offset, out: Disjoint::new(out) }
    }
}

pub(super) fn convolve(
    cpu: &Cpu,
    x: Rows<Cpu>,
    convolution: &Convolution<Cpu>,
    args: &StateArgs<Cpu>,
    store: &mut StateStore,
    out: &mut [f32],
) {
    let (operation, shares) = (Operation::new(args, store, out), convolution.shape.channels.div_ceil(TASK_CHANNELS));
    cpu.pool.run(args.sequences.len() * shares, &|task| {
        let (sequence, first) = (&args.sequences[task / shares], task % shares * TASK_CHANNELS);
        dispatch!(cpu.level, |s| operation.convolve(s, x, convolution, sequence, first));
    });
}

pub(super) fn apply_delta_rule(
    cpu: &Cpu,
    rows: DeltaRows,
    rule: &DeltaRule<Cpu>,
    args: &StateArgs<Cpu>,
    store: &mut StateStore,
    out: &mut [f32],
) {
    let (operation, heads) = (Operation::new(args, store, out), rule.shape.value_heads);
    cpu.pool.run(args.sequences.len() * heads, &|task| {
        let (sequence, head) = (&args.sequences[task / heads], task % heads);
        dispatch!(cpu.level, |s| operation.apply_delta_rule(s, rows, rule, sequence, head));
    });
}

/// The inputs of a delta rule.
#[derive(Clone, Copy)]
pub(super) struct DeltaRows<'a> {
    /// Rows of `[queries; keys; values]`.
    pub qkv: Rows<'a, Cpu>,
    /// Rows of `[z; b; a]`.
    pub gates: Rows<'a, Cpu>,
}

/// One head's inputs in one row. The scales bring the query and the key to their lengths.
struct DeltaStep<'a> {
    query: &'a [f32],
    query_scale: f32,
    key: &'a [f32],
    key_scale: f32,
    value: &'a [f32],
    strength: f32,
    decay: f32,
}

impl Operation<'_> {
    #[inline(always)]
    fn convolve<S: Isa>(
        &self,
        s: S,
        x: Rows<Cpu>,
        Convolution { shape, weights, bias }: &Convolution<Cpu>,
        sequence: &StateSequence,
        first: usize,
    ) {
        let (channels, earlier) = (shape.channels, shape.taps - 1);
        let width = TASK_CHANNELS.min(channels - first);
        let part = |row: usize, which: usize| &x.floats(row)[which * channels + first..][..width];
        let rows = sequence.first_row as usize..(sequence.first_row + sequence.rows) as usize;
        let state_start = self.offset + earlier * first;

        // The inputs of the state come first, and then those of the rows.
        let mut inputs = vec![0.0; (earlier + rows.len()) * width];
        // SAFETY: these channels of this sequence are this task's.
        unsafe { self.store.read(sequence, state_start, &mut inputs[..earlier * width]) };
        for (row, input) in rows.clone().zip(inputs.chunks_exact_mut(width).skip(earlier)) {
            input.copy_from_slice(part(row, 0));
            if shape.kind == ConvolutionKind::Gated {
                input.iter_mut().zip(part(row, 2)).for_each(|(input, x)| *input *= x);
            }
        }
        // SAFETY: as above.
        unsafe {
            self.store.write(
                sequence,
                state_start,
                &inputs[sequence.settled_rows as usize * width..][..earlier * width],
            );
        }

        let mut sums = vec![0.0; width];
        for (index, row) in rows.enumerate() {
            sums.copy_from_slice(&bias[first..][..width]);
            for (weights, input) in weights.chunks_exact(channels).zip(inputs[index * width..].chunks_exact(width)) {
                sums.iter_mut().zip(&weights[first..]).zip(input).for_each(|((sum, weight), x)| *sum += weight * x);
            }
            // SAFETY: these channels of this sequence's rows are this task's.
            let out = unsafe { self.out.slice(row * channels + first, width) };
            out.copy_from_slice(&sums);
            match shape.kind {
                ConvolutionKind::Gated => out.iter_mut().zip(part(row, 1)).for_each(|(out, gate)| *out *= gate),
                ConvolutionKind::Silu => vector::multiply_by_gates(s, GateFunction::Sigmoid, &sums, out),
            }
        }
    }

    #[inline(always)]
    fn apply_delta_rule<S: Isa>(
        &self,
        s: S,
        inputs: DeltaRows,
        rule: &DeltaRule<Cpu>,
        sequence: &StateSequence,
        head: usize,
    ) {
        let (shape, width) = (&rule.shape, STRIP_VECTORS * S::F32_LANES);
        let rows = sequence.first_row as usize..(sequence.first_row + sequence.rows) as usize;
        // SAFETY: this head of this sequence's rows is this task's, and no two of these slices are alive at once.
        let out =
            |row: usize| unsafe { self.out.slice((row * shape.value_heads + head) * shape.value_dim, shape.value_dim) };
        let mut steps = Vec::with_capacity(rows.len());
        for row in rows.clone() {
            steps.push(DeltaStep::read(s, inputs, rule, row, head));
        }

        let mut room = vec![0.0; shape.key_dim * width + S::F32_LANES];
        let aligned = room.as_ptr().align_offset(size_of::<S::f32s>()).min(S::F32_LANES);
        let strip = &mut room[aligned..][..shape.key_dim * width];
        for first in (0..shape.value_dim).step_by(width) {
            let start = self.offset + head * shape.head_state_len() + first * shape.key_dim;
            // SAFETY: this head of this sequence is this task's.
            unsafe { self.store.read(sequence, start, strip) };
            for index in 0..=steps.len() {
                if index == sequence.settled_rows as usize {
                    // SAFETY: as above.
                    unsafe { self.store.write(sequence, start, strip) };
                }
                if let Some(step) = steps.get(index) {
                    let columns = first..shape.value_dim.min(first + width);
                    step.apply(s, strip, &step.value[columns.clone()], &mut out(rows.start + index)[columns]);
                }
            }
        }
        for row in rows {
            let (out, z) = (out(row), &inputs.gates.floats(row)[head * shape.value_dim..][..shape.value_dim]);
            vector::normalize_with(s, out, Some(&rule.norm), rule.eps);
            vector::multiply_by_gates(s, GateFunction::Silu, z, out);
        }
    }
}

impl<'a> DeltaStep<'a> {
    #[inline(always)]
    fn read<S: Isa>(s: S, inputs: DeltaRows<'a>, rule: &DeltaRule<Cpu>, row: usize, head: usize) -> Self {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, is_tiled } = rule.shape;
        let key_head = if is_tiled { head % key_heads } else { head / (value_heads / key_heads) };
        let (qkv, gates) = (inputs.qkv.floats(row), &inputs.gates.floats(row)[value_heads * value_dim..]);
        let (query, key) = (&qkv[key_head * key_dim..][..key_dim], &qkv[(key_heads + key_head) * key_dim..][..key_dim]);
        let step = gates[value_heads + head] + rule.decay_biases[head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        Self {
            query,
            query_scale: ((vector::sum_of_squares(s, query) + DeltaShape::LENGTH_EPS) * key_dim as f32).sqrt().recip(),
            key,
            key_scale: (vector::sum_of_squares(s, key) + DeltaShape::LENGTH_EPS).sqrt().recip(),
            value: &qkv[2 * key_heads * key_dim + head * value_dim..][..value_dim],
            strength: sigmoid(gates[head]),
            decay: (rule.decay_rates[head] * softplus).exp(),
        }
    }

    /// Advances one strip of the state, whose columns of the value are `value`, and writes those of the output.
    #[inline(always)]
    fn apply<S: Isa>(&self, s: S, strip: &mut [f32], value: &[f32], out: &mut [f32]) {
        let lines = S::as_mut_simd_f32s(strip).0.as_chunks_mut::<STRIP_VECTORS>().0;
        let zeros = [s.splat_f32s(0.0); STRIP_VECTORS];
        let (mut recalled, mut change, mut read) = (zeros, zeros, zeros);
        for (line, &key) in lines.iter().zip(self.key) {
            for part in 0..STRIP_VECTORS {
                recalled[part] = s.madd(line[part], s.splat_f32s(key), recalled[part]);
            }
        }
        bytemuck::cast_slice_mut(&mut change)[..value.len()].copy_from_slice(value);
        for part in 0..STRIP_VECTORS {
            let error = s.madd(recalled[part], s.splat_f32s(-self.decay * self.key_scale), change[part]);
            change[part] = s.mul_f32s(error, s.splat_f32s(self.strength * self.key_scale));
        }
        for ((line, &key), &query) in lines.iter_mut().zip(self.key).zip(self.query) {
            for part in 0..STRIP_VECTORS {
                line[part] = s.madd(change[part], s.splat_f32s(key), s.mul_f32s(line[part], s.splat_f32s(self.decay)));
                read[part] = s.madd(line[part], s.splat_f32s(query), read[part]);
            }
        }
        let read: &[f32] = bytemuck::cast_slice(&read);
        out.iter_mut().zip(read).for_each(|(out, read)| *out = read * self.query_scale);
    }
}
