//! The engine's output, as dictionaries of plain Python values.

use dspark_core::Error;
use dspark_core::engine::{Culprit, Delta, Failure, FinishReason};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::errors::to_exception;

pub fn to_python<'py>(py: Python<'py>, value: &impl serde::Serialize) -> PyResult<Bound<'py, PyAny>> {
    Ok(pythonize::pythonize(py, value)?)
}

pub fn from_python<T: serde::de::DeserializeOwned>(object: &Bound<PyAny>) -> PyResult<T> {
    Ok(pythonize::depythonize(object)?)
}

/// Returns the fields of a `dspark._generation.results.DeltaRecord`.
pub fn delta(py: Python, delta: Delta) -> PyResult<Bound<PyDict>> {
    let (reason, error, failure) = match &delta.finish {
        None => (None, None, None),
        Some(FinishReason::Stop) => (Some("stop"), None, None),
        Some(FinishReason::Length) => (Some("length"), None, None),
        Some(FinishReason::Cut(message)) => (Some("length"), Some(message.clone()), None),
        Some(FinishReason::Abort) => (Some("abort"), None, None),
        Some(FinishReason::Error(failure)) => (Some("error"), Some(failure.error.to_string()), Some(failure)),
    };
    let logprobs = delta.logprobs.into_iter().map(|entry| entry.into_py_dict(py)).collect::<PyResult<Vec<_>>>()?;
    let features = (!delta.features.is_empty()).then(|| numpy::PyArray1::from_vec(py, delta.features));
    let record = PyDict::new(py);
    record.set_item(intern!(py, "request_id"), delta.request)?;
    record.set_item(intern!(py, "text"), delta.text)?;
    record.set_item(intern!(py, "token_ids"), delta.tokens)?;
    record.set_item(intern!(py, "finish_reason"), reason)?;
    record.set_item(intern!(py, "error"), error)?;
    record.set_item(intern!(py, "logprobs"), logprobs)?;
    record.set_item(intern!(py, "stats"), to_python(py, &delta.stats)?)?;
    record.set_item(intern!(py, "prompt_tokens"), delta.prompt_tokens)?;
    record.set_item(intern!(py, "trace"), to_python(py, &delta.trace)?)?;
    record.set_item(intern!(py, "features"), features)?;
    let drafter_error = delta.drafter_error.map(|error| to_exception(py, &error).into_value(py));
    record.set_item(intern!(py, "drafter_error"), drafter_error)?;
    record.set_item(intern!(py, "culprit"), failure.map(culprit))?;
    record
        .set_item(intern!(py, "exception"), failure.map(|failure| to_exception(py, &failure.error).into_value(py)))?;
    Ok(record)
}

fn culprit(failure: &Failure) -> &'static str {
    match (failure.culprit, &*failure.error) {
        (Culprit::Request, Error::Callback(_)) => "callback",
        (Culprit::Request, _) => "logits",
        (Culprit::Target, _) => "target",
        (Culprit::Schedule, _) => "schedule",
    }
}
