//! Sequential temperature scaling (STS): the confidence at each depth of a block has a temperature of its own.

use std::path::Path;

use super::{logit, sigmoid};
use crate::checkpoint::{Json, check_replaceable, check_version, write_json};
use crate::{Result, ensure};

const FORMAT_VERSION: u32 = 1;
const MAX_DRAFTS: usize = 1024;
const BINS: usize = 15;

#[derive(Clone, Debug, PartialEq)]
pub struct Calibration {
    temperatures: Vec<f64>,
}

/// Returns the expected calibration error of (prediction, outcome) pairs, over 15 equal bins.
pub fn calibration_error(pairs: impl Iterator<Item = (f32, bool)>) -> f64 {
    let (mut gaps, mut count) = ([0.0; BINS], 0);
    for (predicted, happened) in pairs {
        gaps[((predicted * BINS as f32) as usize).min(BINS - 1)] += f64::from(predicted) - f64::from(happened);
        count += 1;
    }
    gaps.iter().map(|gap| gap.abs()).sum::<f64>() / f64::from(count.max(1))
}

fn temper(confidence: f32, temperature: f64) -> f32 {
    if temperature == 1.0 { confidence } else { sigmoid(logit(confidence) / temperature as f32) }
}

impl Calibration {
    pub fn new(temperatures: Vec<f64>) -> Result<Self> {
        let count = temperatures.len();
        ensure!(
            count <= MAX_DRAFTS,
            Invalid,
            "there are {count} temperatures; give one for each draft, {MAX_DRAFTS} at most"
        );
        ensure!(
            !temperatures.is_empty() && temperatures.iter().all(|t| (1e-6..=1e6).contains(t)),
            Invalid,
            "temperatures must be positive numbers (1e-6 to 1e6), one for each draft; got {temperatures:?}"
        );
        Ok(Self { temperatures })
    }

    pub fn identity(width: usize) -> Self {
        Self { temperatures: vec![1.0; width] }
    }

    pub fn temperatures(&self) -> &[f64] {
        &self.temperatures
    }

    /// Calibrates the confidence of a draft at that depth.
    pub fn apply(&self, depth: usize, confidence: f32) -> f32 {
        temper(confidence, self.temperatures[depth])
    }

    /// Returns the running product of calibrated confidences. `confidence` is [requests, width].
    pub fn survival(&self, confidence: &[f32]) -> Result<Vec<f32>> {
        check_confidence(confidence)?;
        let mut survival = confidence.to_vec();
        for row in survival.chunks_exact_mut(self.temperatures.len()) {
            let mut product = 1.0;
            for (depth, value) in row.iter_mut().enumerate() {
                product *= self.apply(depth, *value);
                *value = product;
            }
        }
        Ok(survival)
    }

    /// Fits one depth after another, to rounds that were verified at full length: `confidence` is
    /// [rounds, width], and `accepted` says how many drafts each round accepted.
    pub fn fit(confidence: &[f32], width: usize, accepted: &[usize]) -> Result<Self> {
        ensure!(width > 0 && !accepted.is_empty(), Invalid, "fitting needs at least one round and one draft");
        assert_eq!(confidence.len(), accepted.len() * width);
        check_confidence(confidence)?;
        ensure!(
            accepted.iter().all(|&count| count <= width),
            Invalid,
            "accepted counts drafts only, so it must be at most {width}"
        );
        let (mut temperatures, mut before) = (Vec::new(), vec![1.0; accepted.len()]);
        for depth in 0..width {
            let column = || confidence[depth..].iter().step_by(width);
            let error = |temperature: f64| {
                let survival = column().zip(&before).map(|(&c, before)| before * temper(c, temperature));
                calibration_error(survival.zip(accepted.iter().map(|&count| count > depth)))
            };
            // The grid runs from 1/8 to 8, nearest to 1 first, so that a tie changes the least.
            let grid = (0..=72).flat_map(|step| [step, -step]).map(|step| (f64::from(step) / 24.0).exp2());
            let best = grid.map(|t| (error(t), t)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(1.0, |(_, t)| t);
            before.iter_mut().zip(column()).for_each(|(before, &c)| *before *= temper(c, best));
            temperatures.push(best);
        }
        Ok(Self { temperatures })
    }

    /// Reads our file, SGLang's or TensorRT-LLM's.
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_json(&Json::read(path)?)
    }

    fn from_json(json: &Json) -> Result<Self> {
        check_version(json, FORMAT_VERSION)?;
        let key =
            if json.has("sts_temperatures") && !json.has("temperatures") { "sts_temperatures" } else { "temperatures" };
        Self::new(json.required(key)?).map_err(|e| crate::Error::Checkpoint(format!("{}: {e}", json.source)))
    }

    /// Fails if saving at `path` would destroy anything but an earlier calibration.
    pub fn check_replaceable(path: &Path) -> Result<()> {
        let is_own_key = |key: &str| ["format_version", "temperatures", "sts_temperatures"].contains(&key);
        // The settings of an experiment may list "temperatures" too, so those alone count only under the usual name.
        let is_marked = |json: &Json| {
            json.has("format_version") || json.has("sts_temperatures") || path.ends_with("calibration.json")
        };
        check_replaceable(path, "a calibration", |json| {
            Self::from_json(json).is_ok() && json.keys().all(is_own_key) && is_marked(json)
        })
    }

    /// SGLang reads the first list, and TensorRT-LLM the second.
    pub fn save(&self, path: &Path) -> Result<()> {
        Self::check_replaceable(path)?;
        let each = &self.temperatures;
        write_json(
            path,
            &serde_json::json!({"format_version": FORMAT_VERSION, "temperatures": each, "sts_temperatures": each}),
        )
    }
}

/// Fails unless every confidence is a probability.
pub fn check_confidence(confidence: &[f32]) -> Result<()> {
    let bad = confidence.iter().find(|c| !(0.0..=1.0).contains(*c));
    ensure!(
        bad.is_none(),
        Invalid,
        "confidence must hold probabilities from 0 to 1, got {}; apply a sigmoid to logits",
        bad.unwrap_or(&0.0)
    );
    Ok(())
}
