//! Cost tables on disk, in our format and in SGLang's two.

use std::path::Path;

use serde_json::json;

use super::{CostTable, Load, Terms};
use crate::checkpoint::{Json, check_replaceable, check_version, write_json};
use crate::{Error, Result, ensure};

const FORMAT_VERSION: u32 = 1;
/// SGLang's plain table holds a rate until the next entry. Ours is sampled for it at every row up to this many,
/// and then this many times for each factor of e.
const SAMPLES: usize = 512;

impl CostTable {
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_json(&Json::read(path)?)
    }

    /// Fails if saving at `path` would destroy anything but an earlier cost table.
    pub fn check_replaceable(path: &Path) -> Result<()> {
        check_replaceable(path, "a cost table", |json| Self::from_json(json).is_ok())
    }

    fn from_json(json: &Json) -> Result<Self> {
        check_version(json, FORMAT_VERSION)?;
        let table = match (json.has("bias_seconds"), json.has("sample_batch_tokens")) {
            (true, _) => Self::from_additive(json),
            (_, true) => Self::from_steps(json),
            _ => Self::from_ours(json),
        };
        table.map_err(|error| match error {
            Error::Invalid(message) => Error::Checkpoint(format!("{}: {message}", json.source)),
            other => other,
        })
    }

    fn from_ours(json: &Json) -> Result<Self> {
        let rates: Vec<f64> = json.required("steps_per_second")?;
        Self::new(json.required("tokens")?, &rates, json.or("seconds", Terms::default())?)?
            .with_requests(json.or("seconds_by_requests", Vec::new())?)
    }

    /// A step function, which knots on both sides of each step give exactly.
    fn from_steps(json: &Json) -> Result<Self> {
        let mut steps = curve(json, "sample_batch_tokens", "sample_steps_per_sec")?;
        let end = json.or("max_batch_tokens", 0)?.max(steps[steps.len() - 1].0 + 1);
        steps.push((end.saturating_add(1), 0.0));
        let mut knots: Vec<_> = steps.windows(2).flat_map(|pair| [pair[0], (pair[1].0 - 1, pair[0].1)]).collect();
        knots.dedup_by_key(|&mut (rows, _)| rows);
        let (rows, rates): (Vec<_>, Vec<_>) = knots.into_iter().unzip();
        Self::new(rows, &rates, Terms::default())
    }

    /// `bias + alpha(requests) + theta(rows)`, each flat beyond its probes. Either curve may dip below 0.
    fn from_additive(json: &Json) -> Result<Self> {
        let (alpha, mut theta) =
            (curve(json, "bs_probes", "alpha_seconds")?, curve(json, "m_probes", "theta_seconds")?);
        let least = alpha.iter().map(|&(_, seconds)| seconds).fold(f64::INFINITY, f64::min);
        let (bias, (last_rows, last)) = (json.required::<f64>("bias_seconds")? + least, theta[theta.len() - 1]);
        theta.push((last_rows + 1, last));
        ensure!(
            theta.iter().all(|(_, seconds)| bias + seconds > 0.0),
            Invalid,
            "some steps would take no time; profile again"
        );
        let (rows, rates): (Vec<_>, Vec<_>) =
            theta.iter().map(|&(rows, seconds)| (rows, (bias + seconds).recip())).unzip();
        Self::new(rows, &rates, Terms::default())?
            .with_requests(alpha.iter().map(|&(count, seconds)| (count, seconds - least)).collect())
    }

    fn with_requests(self, by_requests: Vec<(usize, f64)>) -> Result<Self> {
        ensure!(
            by_requests.is_sorted_by(|a, b| a.0 < b.0) && by_requests.iter().all(|&(_, seconds)| seconds >= 0.0),
            Invalid,
            "seconds_by_requests must hold increasing counts, each with a time of 0 or more"
        );
        Ok(Self { by_requests, ..self })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut json = json!({
            "format_version": FORMAT_VERSION,
            "tokens": self.rows,
            "steps_per_second": self.steps_per_second(),
            "seconds": self.terms,
        });
        if !self.by_requests.is_empty() {
            json["seconds_by_requests"] = json!(self.by_requests);
        }
        Self::check_replaceable(path)?;
        write_json(path, &json)
    }

    /// SGLang's plain form. It knows only rows, so it gets the whole round of one request with no context.
    pub fn save_for_sglang(&self, path: &Path) -> Result<()> {
        let last = self.rows[self.rows.len() - 1];
        let next = |&rows: &usize| (rows < last).then(|| rows.saturating_add((rows / SAMPLES).max(1)).min(last));
        let mut counts: Vec<_> =
            std::iter::successors(Some(self.rows[0]), next).chain(self.rows.iter().copied()).collect();
        counts.sort_unstable();
        let sample = |rows| {
            let load = Load { requests: 1, rows, ..Load::default() };
            (rows, (self.step_seconds(load) + self.draft_seconds(load)).recip())
        };
        let mut samples: Vec<_> = counts.into_iter().map(sample).collect();
        samples.dedup_by_key(|&mut (_, rate)| rate);
        let (rows, rates): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
        Self::check_replaceable(path)?;
        write_json(path, &json!({"sample_batch_tokens": rows, "sample_steps_per_sec": rates, "max_batch_tokens": last}))
    }
}

/// Increasing counts, each with its value. There is at least one.
fn curve(json: &Json, counts_key: &str, values_key: &str) -> Result<Vec<(usize, f64)>> {
    let (counts, values): (Vec<u32>, Vec<f64>) = (json.required(counts_key)?, json.required(values_key)?);
    ensure!(
        !counts.is_empty() && counts.len() == values.len() && counts.is_sorted_by(|a, b| a < b),
        Invalid,
        "{counts_key} must be increasing counts, one for each of {values_key}"
    );
    Ok(counts.into_iter().map(|count| count as usize).zip(values).collect())
}
