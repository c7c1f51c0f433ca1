//! `SamplingParams` and schedules, as the core takes them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use dspark_core::backend::sampling::Sampling;
use dspark_core::engine::{Lists, Options, Processor};
use dspark_core::schedule::Policy;
use dspark_core::{Error, ensure};
use pyo3::prelude::*;

use crate::cost::PyCostTable;
use crate::dlpack::Array;
use crate::errors::{Result, call_back, invalid};
use crate::grammar::PyGrammar;
use crate::outputs::Library;

/// The fields of a `SamplingParams` that shape the distribution. Its own class has checked their ranges.
#[derive(Clone, Copy, FromPyObject)]
pub struct Params {
    temperature: f32,
    top_k: i64,
    top_p: f32,
    min_p: f32,
    seed: Option<i128>,
    /// Whether the rule is coupled. It is `None` for "auto".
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

/// Returns a noise key from the operating system, so that forked processes do not share it.
pub fn random_key() -> Result<u64> {
    Ok(getrandom::u64().map_err(|e| Error::Device(format!("the system gives no random numbers ({e}); pass a seed")))?)
}

#[derive(FromPyObject)]
struct Fields {
    max_tokens: Option<usize>,
    min_tokens: usize,
    ignore_eos: bool,
    skip_special_tokens: bool,
    include_stop_str_in_output: bool,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    /// −1 stands for all.
    logprobs: Option<i64>,
}

/// A request as `dspark._generation.requests.Submission` gives it.
#[derive(FromPyObject)]
pub struct Submission<'py> {
    pub token_ids: Bound<'py, PyAny>,
    pub params: Bound<'py, PyAny>,
    /// Each is called with the tokens that are new since its last call, and a row of logits.
    processors: Vec<Py<PyAny>>,
    stop_when: Option<Py<PyAny>>,
    scored_prompt_tokens: usize,
    grammar: Option<Bound<'py, PyGrammar>>,
    shown_tokens: Vec<u32>,
    cache_salt: u64,
}

/// The lists of each `SamplingParams` in a call, by its address, so that they are converted and held once.
#[derive(Default)]
pub struct SharedLists(HashMap<usize, Arc<Lists>>);

impl SharedLists {
    fn of(&mut self, params: &Bound<PyAny>) -> Result<Arc<Lists>> {
        Ok(match self.0.entry(params.as_ptr().addr()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let logit_bias: BTreeMap<u32, f32> = params.getattr("logit_bias")?.extract()?;
                let lists = Lists {
                    stop: params.getattr("stop")?.extract()?,
                    stop_tokens: params.getattr("stop_token_ids")?.extract()?,
                    logit_bias: logit_bias.into_iter().collect(),
                };
                new.insert(Arc::new(lists)).clone()
            }
        })
    }
}

impl Submission<'_> {
    pub fn options(&self, lists: &mut SharedLists, needs_coupling: bool) -> Result<Options> {
        let (py, fields) = (self.params.py(), self.params.extract::<Fields>()?);
        let stop_when = self.stop_when.as_ref().map(|function| {
            let function = function.clone_ref(py);
            Box::new(move |tokens: &[u32]| call_back(|py| Ok(function.bind(py).call1((tokens,))?.is_truthy()?))) as _
        });
        let processors = self.processors.iter().map(|function| processor(function.clone_ref(py)));
        Ok(Options {
            sampling: self.params.extract::<Params>()?.sampling(random_key()?, needs_coupling)?,
            max_tokens: fields.max_tokens.unwrap_or(usize::MAX),
            min_tokens: fields.min_tokens,
            lists: lists.of(&self.params)?,
            ignore_eos: fields.ignore_eos,
            skip_special_tokens: fields.skip_special_tokens,
            shown_tokens: self.shown_tokens.clone(),
            include_stop: fields.include_stop_str_in_output,
            grammar: self.grammar.as_ref().map(|grammar| grammar.get().0.for_request()),
            cache_salt: self.cache_salt,
            repetition_penalty: fields.repetition_penalty,
            presence_penalty: fields.presence_penalty,
            frequency_penalty: fields.frequency_penalty,
            logprobs: fields.logprobs.map(|count| usize::try_from(count).unwrap_or(usize::MAX)),
            processors: processors.collect(),
            stop_when,
            scored_prompt_tokens: self.scored_prompt_tokens,
            ..Options::default()
        })
    }
}

fn processor(function: Py<PyAny>) -> Processor {
    let mut seen = 0;
    Box::new(move |tokens, logits| {
        let new_tokens = &tokens[std::mem::replace(&mut seen, tokens.len())..];
        call_back(|py| {
            let result = function.bind(py).call1((new_tokens, numpy::PyArray1::from_slice(py, logits)))?;
            ensure!(!result.is_none(), Invalid, "a logits processor returned None; return the logits");
            let array = Array::new("a logits processor's result", &result, &["V"])?
                .expect(&[logits.len()], "one logit for each token")?;
            logits.copy_from_slice(&array.floats()?);
            Ok(())
        })
    })
}

/// Converts a schedule's name, or `fn(survival, cost) -> lengths`.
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
