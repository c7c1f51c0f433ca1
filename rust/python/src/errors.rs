//! Core errors as Python exceptions, and back.

use dspark_core::Error;
use pyo3::prelude::*;

mod classes {
    pyo3::import_exception!(dspark.errors, Error);
    pyo3::import_exception!(dspark.errors, InvalidArgument);
    pyo3::import_exception!(dspark.errors, Unsupported);
}

/// Either kind of error, so that `?` works on both.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::Invalid(message) | Error::Checkpoint(message) => classes::InvalidArgument::new_err(message),
            Error::Unsupported(message) => classes::Unsupported::new_err(message),
            Error::Device(_) | Error::Closed | Error::Panic(_) => classes::Error::new_err(error.to_string()),
            Error::Callback(cause) | Error::OutOfMemory(cause) => {
                cause.downcast().map_or_else(|other| classes::Error::new_err(other.to_string()), |own| *own)
            }
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

pub fn invalid(message: String) -> Failure {
    Error::Invalid(message).into()
}

/// Runs Python code on the core's behalf. An exception travels through the core and comes back unchanged.
pub fn call_back<T>(work: impl FnOnce(Python) -> Result<T>) -> dspark_core::Result<T> {
    Python::attach(work).map_err(|failure| Error::Callback(Box::new(failure.0)))
}
