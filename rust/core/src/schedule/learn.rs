//! A cost table that learns from the steps that it predicts.
//!
//! A Kalman filter holds the table's numbers. A machine's speed wanders far more than the shape of its
//! cost curve does, so most of the process noise scales all the numbers together: a slow spell seen at one
//! row count then does not make that count look worse than the others.

use super::{CostTable, Load, Terms};

const KNOTS: [usize; 22] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048];
const TERMS: usize = KNOTS.len();
const SIZE: usize = TERMS + 6;

/// Standard deviations, as shares of the value: of one timing; of one that includes a prompt, whose rows
/// need no logits; and of a step's change in the machine's speed and in each number alone.
const NOISE: f64 = 0.06;
const PREFILL_NOISE: f64 = 0.5;
const SPEED_DRIFT: f64 = 0.015;
const SHAPE_DRIFT: f64 = 0.001;
/// A surprise counts for at most this many standard deviations, so that one stall does little harm.
const MAX_SURPRISE: f64 = 2.0;

pub struct CostLearner {
    mean: [f64; SIZE],
    covariance: Box<[[f64; SIZE]; SIZE]>,
    /// Each number's typical size.
    scale: [f64; SIZE],
    table: CostTable,
}

impl CostLearner {
    /// Starts from a probe: (rows, seconds) of one request's steps from 1 row up; and the time of its draft, with
    /// what each further request adds to that.
    pub fn new(steps: &[(usize, f64)], [draft, further]: [f64; 2]) -> Self {
        let (rows, seconds): (Vec<_>, Vec<_>) = steps.iter().map(|&(rows, seconds)| (rows, seconds.max(1e-9))).unzip();
        let (first, last) = (seconds[0], rows.len() - 1);
        let per_row = seconds[last] / rows[last].max(8) as f64;
        let probed = CostTable { rows, seconds, terms: Terms::default(), by_requests: Vec::new() };
        let draft = draft.max(1e-3 * first);
        let further = further.clamp(0.01 * draft, 0.9 * draft);
        // Attention is taken to cost as much as the weights at some thousands of tokens, until steps show better.
        let terms = [per_row / 50.0, first / 8000.0, per_row / 6000.0, draft - further, further, draft / 4000.0];
        let mean: [f64; SIZE] =
            std::array::from_fn(|i| KNOTS.get(i).map_or_else(|| terms[i - TERMS], |&rows| probed.row_seconds(rows)));
        let relative = |i: usize, j: usize| {
            let same = f64::from(i == j);
            if i.max(j) >= TERMS {
                return 0.04 + same;
            }
            let octaves = (KNOTS[i] as f64 / KNOTS[j] as f64).log2().abs();
            let unprobed = f64::from(KNOTS[i].min(KNOTS[j]) > probed.rows[last]);
            0.04 + (0.02 + 0.1 * unprobed) * (-octaves / 2.0).exp() + 0.001 * same
        };
        let covariance = Box::new(std::array::from_fn(|i| std::array::from_fn(|j| mean[i] * mean[j] * relative(i, j))));
        let table = CostTable {
            rows: KNOTS.to_vec(),
            seconds: vec![0.0; TERMS],
            terms: Terms::default(),
            by_requests: Vec::new(),
        };
        let mut learner = Self { mean, covariance, scale: mean, table };
        learner.publish();
        learner
    }

    pub fn table(&self) -> &CostTable {
        &self.table
    }

    pub fn observe_step(&mut self, load: Load, seconds: f64, has_prefill: bool) {
        for i in 0..SIZE {
            for j in 0..SIZE {
                self.covariance[i][j] += SPEED_DRIFT.powi(2) * self.mean[i] * self.mean[j];
            }
            self.covariance[i][i] += (SHAPE_DRIFT * self.mean[i].max(self.scale[i])).powi(2);
        }
        let mut weights = [0.0; SIZE];
        let upper = KNOTS.partition_point(|&knot| knot < load.rows).clamp(1, TERMS - 1);
        let share = (load.rows - KNOTS[upper - 1]) as f64 / (KNOTS[upper] - KNOTS[upper - 1]) as f64;
        (weights[upper - 1], weights[upper]) = (1.0 - share, share);
        weights[TERMS..TERMS + 3].copy_from_slice(&[load.requests, load.context, load.row_context].map(|x| x as f64));
        self.observe(&weights, seconds, if has_prefill { PREFILL_NOISE } else { NOISE });
    }

    pub fn observe_draft(&mut self, load: Load, seconds: f64) {
        let mut weights = [0.0; SIZE];
        weights[TERMS + 3..].copy_from_slice(&[1.0, load.requests as f64, load.context as f64]);
        self.observe(&weights, seconds, 4.0 * NOISE);
    }

    fn observe(&mut self, weights: &[f64; SIZE], seconds: f64, noise: f64) {
        let dot = |values: &[f64; SIZE]| values.iter().zip(weights).map(|(a, b)| a * b).sum::<f64>();
        let predicted = dot(&self.mean);
        let spread: [f64; SIZE] = std::array::from_fn(|i| dot(&self.covariance[i]));
        let variance = dot(&spread).max(0.0) + (noise * predicted).powi(2);
        let limit = MAX_SURPRISE * variance.sqrt();
        let surprise = (seconds - predicted).clamp(-limit, limit);
        for i in 0..SIZE {
            self.mean[i] = (self.mean[i] + spread[i] * surprise / variance).max(1e-3 * self.scale[i]);
            for j in 0..SIZE {
                self.covariance[i][j] -= spread[i] * spread[j] / variance;
            }
        }
        self.publish();
    }

    /// No row count is published as dearer than a larger one. An overestimate is then still tried, and corrected.
    fn publish(&mut self) {
        let mut least = f64::INFINITY;
        for (seconds, mean) in self.table.seconds.iter_mut().zip(&self.mean).rev() {
            least = least.min(*mean);
            *seconds = least;
        }
        self.table.terms = Terms::from_array(std::array::from_fn(|i| self.mean[TERMS + i]));
    }
}
