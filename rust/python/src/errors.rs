//! Core errors as Python exceptions, and back.

use dspark_core::Error;
use pyo3::prelude::*;

mod classes {
    pyo3::import_exception!(dspark.errors, Error);
    pyo3::import_exception!(dspark.errors, InvalidArgument);
    pyo3::import_exception!(dspark.errors, Unsupported);
}

/// Either kind of error, so that `?` works on both.
pub struct AnyError(PyErr);

pub type Result<T> = std::result::Result<T, AnyError>;

/// Returns the exception that stands for an error. One that began as an exception is that very exception.
pub fn to_exception(py: Python, error: &Error) -> PyErr {
    match error {
        Error::Callback(cause) | Error::OutOfMemory(cause) => {
            cause.downcast_ref::<PyErr>().map_or_else(|| new_exception(error), |own| own.clone_ref(py))
        }
        _ => new_exception(error),
    }
}

fn new_exception(error: &Error) -> PyErr {
    match error {
        Error::Invalid(_) | Error::Checkpoint(_) => classes::InvalidArgument::new_err(error.to_string()),
        Error::Unsupported(_) => classes::Unsupported::new_err(error.to_string()),
        _ => classes::Error::new_err(error.to_string()),
    }
}

impl From<Error> for AnyError {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::Callback(cause) | Error::OutOfMemory(cause) if cause.is::<PyErr>() => {
                *cause.downcast().expect("it is an exception")
            }
            _ => new_exception(&error),
        })
    }
}

impl From<PyErr> for AnyError {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<AnyError> for PyErr {
    fn from(error: AnyError) -> Self {
        error.0
    }
}

pub fn invalid(message: String) -> AnyError {
    Error::Invalid(message).into()
}

/// Runs Python code on the core's behalf. An exception travels through the core and comes back unchanged.
pub fn call_back<T>(work: impl FnOnce(Python) -> Result<T>) -> dspark_core::Result<T> {
    // An interpreter that is shutting down runs no more code.
    let result = Python::try_attach(work).ok_or(Error::Closed)?;
    result.map_err(|error| Error::Callback(Box::new(error.0)))
}

/// As [`call_back`], for a model, whose lack of memory the engine can do something about.
pub fn call_model<T>(work: impl FnOnce(Python) -> Result<T>) -> dspark_core::Result<T> {
    let result = call_back(|py| Ok(work(py).map_err(|error| (is_out_of_memory(py, &error.0), Box::new(error.0)))))?;
    result.map_err(|(is_memory, error)| if is_memory { Error::OutOfMemory(error) } else { Error::Callback(error) })
}

/// PyTorch raises `OutOfMemoryError` on a GPU, and a plain `RuntimeError` on a CPU.
fn is_out_of_memory(py: Python, error: &PyErr) -> bool {
    let text = error.to_string();
    error.is_instance_of::<pyo3::exceptions::PyMemoryError>(py)
        || ["OutOfMemoryError", "out of memory", "can't allocate memory"].iter().any(|sign| text.contains(sign))
}
