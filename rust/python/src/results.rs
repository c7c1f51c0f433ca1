//! The engine's output, as the plain Python records of `dspark._generation.results`.

use dspark_core::engine::{Delta, FinishReason, RoundTrace, Stats};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyType};

pub fn to_python<'py>(py: Python<'py>, value: &impl serde::Serialize) -> PyResult<Bound<'py, PyAny>> {
    Ok(pythonize::pythonize(py, value)?)
}

pub fn from_python<T: serde::de::DeserializeOwned>(object: &Bound<PyAny>) -> PyResult<T> {
    Ok(pythonize::depythonize(object)?)
}

macro_rules! record {
    ($py:expr, $class:literal, $fields:expr) => {{
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        CLASS.import($py, "dspark._generation.results", $class)?.call1($fields)
    }};
}

pub fn delta(py: Python, delta: Delta) -> PyResult<Bound<PyAny>> {
    let (reason, error) = match delta.finish {
        None => (None, None),
        Some(FinishReason::Stop) => (Some("stop"), None),
        Some(FinishReason::Length) => (Some("length"), None),
        Some(FinishReason::Cut(message)) => (Some("length"), Some(message)),
        Some(FinishReason::Abort) => (Some("abort"), None),
        Some(FinishReason::Error(message)) => (Some("error"), Some(message)),
    };
    let Stats { rounds, drafted, verified, accepted, emitted } = delta.stats;
    let stats = record!(py, "Stats", (rounds, drafted, verified, accepted, emitted))?;
    let logprobs = delta.logprobs.into_iter().map(|entry| entry.into_py_dict(py)).collect::<PyResult<Vec<_>>>()?;
    let trace = delta.trace.into_iter().map(
        |RoundTrace { drafts, confidence, matched, survival, verified, accepted, emitted }| {
            record!(py, "Round", (drafts, confidence, matched, survival, verified, accepted, emitted))
        },
    );
    let trace = trace.collect::<PyResult<Vec<_>>>()?;
    let features = (!delta.features.is_empty()).then(|| numpy::PyArray1::from_vec(py, delta.features));
    record!(
        py,
        "Delta",
        (delta.request, delta.text, delta.tokens, reason, error, logprobs, stats, delta.prompt_tokens, trace, features)
    )
}
