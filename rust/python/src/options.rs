//! `SamplingParams` and schedules, as the core takes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use dspark_core::engine::{Options, Processor};
use dspark_core::sampling::Sampling;
use dspark_core::schedule::Policy;
use dspark_core::{Error, ensure};
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::cost::PyCostTable;
use crate::dlpack::Array;
use crate::errors::{Result, call_back, invalid};
use crate::outputs::Library;

/// The fields of a `SamplingParams` that shape the distribution. Its own class has checked their ranges.
#[derive(Clone, Copy, FromPyObject)]
pub struct Params {
    temperature: f32,
    top_k: i64,
    top_p: f32,
    min_p: f32,
    seed: Option<i128>,
    /// Whether the rule is coupled; `None` for "auto".
    #[pyo3(attribute("rule"), from_py_with = couples)]
    coupled: Option<bool>,
}

fn couples(rule: &Bound<PyAny>) -> PyResult<Option<bool>> {
    (!rule.eq("auto")?).then(|| rule.eq("coupled")).transpose()
}

impl Params {
    pub fn is_seeded(&self) -> bool {
        self.seed.is_some()
    }

    pub fn seed_couples(&self) -> bool {
        self.coupled != Some(false)
    }

    /// Sets `top_k` or `seed` from a `SamplingBatch`, where a negative seed stands for none.
    pub fn set_integer(&mut self, name: &str, value: i128) {
        match name {
            "seed" => self.seed = (value >= 0).then_some(value),
            _ => self.top_k = i64::try_from(value).unwrap_or(0),
        }
    }

    /// Sets one of the other fields from a `SamplingBatch`.
    pub fn set_float(&mut self, name: &str, value: f32) -> Result<()> {
        match name {
            "temperature" => self.temperature = value,
            "top_p" => self.top_p = value,
            _ => self.min_p = value,
        }
        ensure!(name != "top_p" || value > 0.0, Invalid, "top_p must be above 0 and at most 1, got {value}");
        Ok(())
    }

    /// `random` is the noise key if there is no seed.
    pub fn sampling(&self, random: u64, needs_coupling: bool) -> Result<Sampling> {
        let coupled = self.coupled.unwrap_or(self.is_seeded() || needs_coupling);
        let sampling = Sampling {
            key: self.seed.map_or(random, |seed| seed as u64),
            coupled: u32::from(coupled),
            temperature: self.temperature,
            top_k: u32::try_from(self.top_k).unwrap_or(0),
            top_p: self.top_p.max(f32::MIN_POSITIVE),
            min_p: self.min_p,
            ..Sampling::default()
        };
        sampling.validate()?;
        Ok(sampling)
    }
}

/// From the operating system, so that forked processes do not share it.
pub fn random_key() -> Result<u64> {
    Ok(getrandom::u64().map_err(|e| Error::Device(format!("the system gives no random numbers ({e}); pass a seed")))?)
}

#[derive(FromPyObject)]
struct Fields {
    max_tokens: usize,
    min_tokens: usize,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    skip_special_tokens: bool,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: BTreeMap<u32, f32>,
    logprobs: Option<usize>,
    logits_processors: Vec<Py<PyAny>>,
}

/// Holds a `KeyboardInterrupt` or `SystemExit` from a request's callback until the round is over.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<Mutex<Option<PyErr>>>);

impl Interrupt {
    pub fn raise(&self) -> PyResult<()> {
        self.0.lock().take().map_or(Ok(()), Err)
    }

    fn call<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        args: impl pyo3::call::PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        function.call1(args).inspect_err(|error| {
            if !error.is_instance_of::<PyException>(function.py()) {
                *self.0.lock() = Some(error.clone_ref(function.py()));
            }
        })
    }
}

/// Everything but `sampling`.
pub fn request_options(params: &Bound<PyAny>, stop_when: Option<Py<PyAny>>, interrupt: &Interrupt) -> Result<Options> {
    let fields: Fields = params.extract()?;
    let stop_when = stop_when.map(|function| {
        let interrupt = interrupt.clone();
        Box::new(move |tokens: &[u32]| call_back(|py| Ok(interrupt.call(function.bind(py), (tokens,))?.is_truthy()?)))
            as _
    });
    Ok(Options {
        max_tokens: fields.max_tokens,
        min_tokens: fields.min_tokens,
        stop: fields.stop,
        stop_tokens: fields.stop_token_ids,
        ignore_eos: fields.ignore_eos,
        skip_special_tokens: fields.skip_special_tokens,
        repetition_penalty: fields.repetition_penalty,
        presence_penalty: fields.presence_penalty,
        frequency_penalty: fields.frequency_penalty,
        logit_bias: fields.logit_bias.into_iter().collect(),
        logprobs: fields.logprobs,
        processors: fields
            .logits_processors
            .into_iter()
            .map(|function| processor(function, interrupt.clone()))
            .collect(),
        stop_when,
        ..Options::default()
    })
}

fn processor(function: Py<PyAny>, interrupt: Interrupt) -> Processor {
    Box::new(move |tokens, logits| {
        call_back(|py| {
            let result = interrupt.call(function.bind(py), (tokens, numpy::PyArray1::from_slice(py, logits)))?;
            ensure!(!result.is_none(), Invalid, "a logits processor returned None; return the logits");
            let array = Array::new("a logits processor's result", &result, &["V"])?
                .expect(&[logits.len()], "one logit for each token")?;
            logits.copy_from_slice(&array.floats()?);
            Ok(())
        })
    })
}

/// A schedule's name, or `fn(survival, cost) -> lengths`.
pub fn policy(schedule: &Bound<PyAny>) -> Result<Policy> {
    if !schedule.is_callable() {
        let name: String = schedule
            .extract()
            .map_err(|_| invalid(format!("schedule must be a name or a function, got {schedule}")))?;
        return Ok(name.parse()?);
    }
    let function = schedule.clone().unbind();
    Ok(Policy::User(Box::new(move |survival, width, cost| {
        call_back(|py| {
            let survival = Library::Other.export(py, survival.to_vec(), &[survival.len() / width, width])?;
            Array::new("the schedule's result", &function.bind(py).call1((survival, PyCostTable(cost)))?, &["R"])?
                .sizes()
        })
    })))
}
