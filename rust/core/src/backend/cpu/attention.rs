//! The paged KV store, and attention over it.

use std::cell::RefCell;

use super::memory::{Arena, Block};
use super::pool::Disjoint;
use super::simd::{Isa, dispatch, lanes};
use super::tile::{Element, Inputs, Prefetch, accumulate, even_runs, with_element, with_rows};
use super::{Cpu, vector};
use crate::Result;
use crate::backend::{AttentionArgs, Dtype, KvShape, LARGEST_VALUE, PAGE, QueryGrowth, RowPlacement, Tensor};

/// For each layer and head, a page holds panels of keys (a column for each token) and then panels of values
/// (a line for each token), so that both halves of attention are the tile kernel.
pub struct KvStore {
    pub(super) shape: KvShape,
    lanes: usize,
    arena: Arena,
    pages: Vec<Block>,
}

impl KvStore {
    pub(super) fn new(shape: KvShape, lanes: usize) -> Self {
        Self { shape, lanes, arena: Arena::default(), pages: Vec::new() }
    }

    pub(super) fn grow(&mut self, pages: usize) -> Result<()> {
        let bytes = self.keys_at(self.shape.layers, 0) * self.shape.dtype.size();
        // The pages are added all or none, so that a failure does not leave the process with no memory at all.
        let added = (self.pages.len()..pages).map(|_| self.arena.allocate(bytes)).collect::<Result<Vec<_>>>()?;
        self.pages.extend(added);
        Ok(())
    }

    #[inline(always)]
    fn keys_at(&self, layer: usize, head: usize) -> usize {
        let dim = self.shape.head_dim;
        (layer * self.shape.heads + head) * PAGE * (dim + dim.next_multiple_of(2 * self.lanes))
    }

    #[inline(always)]
    fn values_at(&self, layer: usize, head: usize) -> usize {
        self.keys_at(layer, head) + PAGE * self.shape.head_dim
    }

    /// Stores one head's key and value for one token. `narrowed` is scratch, with room for both.
    ///
    /// A value that is not finite would reach queries that do not see its cell, since 0 × NaN is NaN. So it is stored
    /// as zeros under a key of NaN, which fails exactly the queries that do see it. So is a number that the store's
    /// type cannot hold.
    ///
    /// # Safety
    /// No other thread uses this head of the store.
    #[inline(always)]
    unsafe fn write<E: Element>(&self, cell: CellAddress, key: &[f32], value: &[f32], narrowed: &mut [E]) {
        let (dim, lanes, line) = (self.shape.head_dim, self.lanes, 2 * self.lanes);
        let (CellAddress { page, token, layer, head }, dtype) = (cell, self.shape.dtype);
        let largest = if dtype == Dtype::F16 { half::f16::MAX.to_f32_const() } else { LARGEST_VALUE };
        let fits = |numbers: &[f32]| numbers.iter().fold(true, |all, x| all & (x.abs() <= largest));
        let (narrow_key, narrow_value) = narrowed.split_at_mut(dim);
        if fits(key) && fits(value) {
            dtype.narrow(key, bytemuck::cast_slice_mut(narrow_key));
            dtype.narrow(value, bytemuck::cast_slice_mut(narrow_value));
        } else {
            narrow_key.fill(E::narrow(f32::NAN));
            narrow_value.fill(E::narrow(0.0));
        }
        // SAFETY: this is the head's part of the page, for which the caller vouches.
        let data = unsafe { self.pages[page].part_mut::<E>(self.keys_at(layer, head), self.keys_at(0, 1)) };
        let (keys, values) = data.split_at_mut(PAGE * dim);
        let place = E::offset(token % line, lanes);
        for (to, &x) in keys[token / line * dim * line..].chunks_exact_mut(line).zip(&*narrow_key) {
            to[place] = x;
        }
        for (panel, part) in narrow_value.chunks(line).enumerate() {
            let to = &mut values[(panel * PAGE + token) * line..][..line];
            for (column, &x) in part.iter().enumerate() {
                to[E::offset(column, lanes)] = x;
            }
        }
    }
}

/// Where one head's key and value for one token go.
#[derive(Clone, Copy)]
struct CellAddress {
    page: usize,
    token: usize,
    layer: usize,
    head: usize,
}

pub(super) fn store_kv(cpu: &Cpu, qkv: &mut Tensor<Cpu>, args: &AttentionArgs<Cpu>, store: &mut KvStore) {
    let KvShape { heads, head_dim: dim, dtype, .. } = store.shape;
    let heads = if args.has_kv { heads } else { 0 };
    let (width, work, rotated) = (qkv.cols(), 2 * qkv.data.len(), args.rotary.cols());
    assert!(width >= (args.query_heads + 2 * heads) * dim && rotated <= dim && qkv.rows() == args.layout.places.len());
    cpu.pool.rows(&mut qkv.data, width, work, |row, values| {
        let (cos, sin) = args.rotary.data[row * rotated..][..rotated].split_at(rotated / 2);
        for (head, x) in values.chunks_exact_mut(dim).take(args.query_heads + 2 * heads).enumerate() {
            if head >= args.query_heads + heads {
                if args.normalize_values {
                    vector::normalize(cpu.level, x, None, args.eps);
                }
                continue;
            }
            let is_query = head < args.query_heads;
            if let Some(norm) = if is_query { args.query_norm } else { args.key_norm } {
                vector::normalize(cpu.level, x, Some(norm), args.eps);
            }
            if let Some(QueryGrowth { rate, period }) = args.query_growth.filter(|_| is_query) {
                let factor = 1.0 + rate * ((args.layout.places[row].position / period) as f32).ln_1p();
                x.iter_mut().for_each(|x| *x *= factor);
            }
            let (low, high) = x[..rotated].split_at_mut(rotated / 2);
            for ((a, b), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    });
    // A key is spread over `dim` cache lines, so this waits on memory, and even one row is worth sharing out.
    let tasks = (qkv.rows() * heads * dim / 1024).max(1).min(heads.min(cpu.pool.threads()));
    cpu.pool.run(tasks, &|task| {
        with_element!(dtype, |E| vector::vectorized(
            cpu.level,
            #[inline(always)]
            || {
                let mut narrowed = vec![E::narrow(0.0); 2 * dim];
                for head in heads * task / tasks..heads * (task + 1) / tasks {
                    for (row, place) in qkv.data.chunks_exact(width).zip(&args.layout.places) {
                        let (keys, values) = row[(args.query_heads + head) * dim..].split_at(heads * dim);
                        let cell = place.cell as usize;
                        let page = args.layout.pages[place.page_table as usize + cell / PAGE] as usize;
                        let cell = CellAddress { page, token: cell % PAGE, layer: args.layer, head };
                        // SAFETY: each head belongs to one task, and the store is borrowed mutably.
                        unsafe { store.write::<E>(cell, &keys[..dim], &values[..dim], &mut narrowed) };
                    }
                }
            }
        ));
    });
}

/// Queries of one sequence that share a key head. They are numbered row by row.
#[derive(Clone, Copy)]
struct Task {
    head: usize,
    first: usize,
    queries: usize,
}

struct Attention<'a> {
    qkv: &'a Tensor<Cpu>,
    args: &'a AttentionArgs<'a, Cpu>,
    store: &'a KvStore,
    /// The number of query heads for each key head.
    group: usize,
    out: Disjoint<'a, f32>,
}

thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

pub(super) fn attend(cpu: &Cpu, qkv: &Tensor<Cpu>, args: &AttentionArgs<Cpu>, store: &KvStore, out: &mut [f32]) {
    let (lanes, tile_rows) = cpu.level.shape();
    assert_eq!(lanes, store.lanes);
    let group = args.query_heads / store.shape.heads;
    let (mut tasks, mut row) = (Vec::new(), 0);
    for run in args.layout.places.chunk_by(|a, b| a.page_table == b.page_table) {
        for head in 0..store.shape.heads {
            let tiles = even_runs(run.len() * group, tile_rows);
            tasks.extend(tiles.map(|(start, queries)| Task { head, first: row * group + start, queries }));
        }
        row += run.len();
    }
    let attention = Attention { qkv, args, store, group, out: Disjoint::new(out) };
    cpu.pool.run(tasks.len(), &|index| {
        SCRATCH.with_borrow_mut(|scratch| {
            with_element!(store.shape.dtype, |E| dispatch!(cpu.level, |s| attention.run::<_, E>(
                s,
                tasks[index],
                scratch
            )));
        });
    });
}

impl Attention<'_> {
    #[inline(always)]
    fn run<S: Isa, E: Element>(&self, s: S, task: Task, scratch: &mut Vec<f32>) {
        with_rows!(task.queries, S, |ROWS| self.tile::<S, E, ROWS>(s, task, scratch));
    }

    /// Returns the row of a task's query, and where the query starts in that row.
    #[inline(always)]
    fn locate(&self, task: Task, query: usize) -> (usize, usize) {
        let index = task.first + query;
        (index / self.group, (task.head * self.group + index % self.group) * self.store.shape.head_dim)
    }

    #[inline(always)]
    fn tile<S: Isa, E: Element, const ROWS: usize>(&self, s: S, task: Task, scratch: &mut Vec<f32>) {
        let Self { args, store, .. } = *self;
        let (dim, line) = (store.shape.head_dim, 2 * S::F32_LANES);
        let places: [&RowPlacement; ROWS] =
            std::array::from_fn(|query| &args.layout.places[self.locate(task, query).0]);
        let visible = places.map(|place| place.visible[usize::from(args.sliding)].map(|cell| cell as usize));
        let first_page = visible.iter().fold(usize::MAX, |least, [from, _]| least.min(*from)) / PAGE;
        let base = first_page * PAGE;
        let cells = visible.iter().fold(0, |most, [_, to]| most.max(*to)) - base;
        let pages = &args.layout.pages[places[0].page_table as usize + first_page..][..cells.div_ceil(PAGE)];
        let page = |index: usize| store.pages[pages[index] as usize].as_slice::<E>();
        let span = pages.len() * PAGE;

        if scratch.len() < ROWS * (dim + span) {
            scratch.resize(ROWS * (dim + span), 0.0);
        }
        let (scores, queries) = scratch[..ROWS * (dim + span)].split_at_mut(ROWS * span);
        for (query, to) in queries.chunks_exact_mut(dim).enumerate() {
            let (row, column) = self.locate(task, query);
            let from = &self.qkv.data[row * self.qkv.cols() + column..][..dim];
            to.iter_mut().zip(from).for_each(|(to, x)| *to = x * args.scale);
        }

        let zeros = [[[s.splat_f32s(0.0); 2]; 1]; ROWS];
        let step = 2 * line * size_of::<E>();
        let (keys_at, values_at) = (store.keys_at(args.layer, task.head), store.values_at(args.layer, task.head));
        let x = Inputs { start: queries.as_ptr(), stride: dim };
        for index in 0..pages.len() {
            let next = if index + 1 < pages.len() { &page(index + 1)[keys_at..] } else { &page(0)[values_at..] };
            for token in (0..PAGE).step_by(line) {
                let panel = &page(index)[keys_at + token * dim..][..dim * line];
                let ahead = Prefetch { start: next[token * dim..].as_ptr().cast(), step };
                // SAFETY: `queries` has ROWS rows of `dim`, and the panel was just sliced to `dim` lines.
                let sums = unsafe { accumulate::<S, E, ROWS, 1>(s, zeros, x, panel.as_ptr(), dim, ahead) };
                for (query, [sums]) in sums.iter().enumerate() {
                    scores[query * span + index * PAGE + token..][..line].copy_from_slice(bytemuck::cast_slice(sums));
                }
            }
        }

        // Masked cells weigh exactly zero, so they leave every sum as it would be without them.
        let mut totals = [0.0; ROWS];
        for (query, row) in scores.chunks_exact_mut(span).enumerate() {
            row[..visible[query][0] - base].fill(f32::NEG_INFINITY);
            row[visible[query][1] - base..].fill(f32::NEG_INFINITY);
            totals[query] = exponentiate(s, S::as_mut_simd_f32s(row).0);
        }

        for column in (0..dim).step_by(line) {
            let at = values_at + column * PAGE;
            let mut sums = zeros;
            for index in 0..pages.len() {
                let line_count = (cells - index * PAGE).min(PAGE);
                let panel = &page(index)[at..][..line_count * line];
                let x = Inputs { start: scores[index * PAGE..].as_ptr(), stride: span };
                let next = match index + 2 < pages.len() {
                    true => page(index + 2)[at..].as_ptr(),
                    false => page((index + 2) % pages.len())[at..].as_ptr().wrapping_add(line * PAGE),
                };
                // SAFETY: each of the ROWS rows of scores covers this page, and the panel has `line_count` lines.
                sums = unsafe {
                    accumulate::<S, E, ROWS, 1>(
                        s,
                        sums,
                        x,
                        panel.as_ptr(),
                        line_count,
                        Prefetch { start: next.cast(), step },
                    )
                };
            }
            for (query, [halves]) in sums.iter().enumerate() {
                let (row, start) = self.locate(task, query);
                // SAFETY: each query head of each row belongs to one task.
                let out =
                    unsafe { self.out.slice(row * args.query_heads * dim + start + column, line.min(dim - column)) };
                for (to, half) in out.chunks_mut(S::F32_LANES).zip(halves) {
                    let mean = s.div_f32s(*half, s.splat_f32s(totals[query]));
                    to.iter_mut().zip(lanes::<S>(&mean)).for_each(|(to, x)| *to = *x);
                }
            }
        }
    }
}

/// Replaces scores by `exp(score − largest)`, and returns their sum.
#[inline(always)]
fn exponentiate<S: Isa>(s: S, scores: &mut [S::f32s]) -> f32 {
    let mut peak = s.splat_f32s(f32::NEG_INFINITY);
    for score in scores.iter() {
        peak = s.max_f32s(peak, *score);
    }
    let peak = s.splat_f32s(s.reduce_max_f32s(peak));
    let mut total = s.splat_f32s(0.0);
    for score in scores {
        *score = s.exp(s.sub_f32s(*score, peak));
        total = s.add_f32s(total, *score);
    }
    s.reduce_sum_f32s(total)
}
