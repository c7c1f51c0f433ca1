//! The core's atomic writes, for the files that Python code stores.

use std::path::PathBuf;

use dspark_core::Replacement;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// `with Replacement(path) as temporary:` gives a name to write to, which takes the place of `path` if the block ends
/// well. Links are followed, the mode is kept, and a pipe or a device is written through.
#[pyclass(name = "Replacement", module = "dspark._core")]
pub struct PyReplacement {
    path: PathBuf,
    begun: Option<Replacement>,
}

impl PyReplacement {
    /// Names the destination, since the temporary name means nothing to the user.
    fn failure(&self, error: std::io::Error) -> PyErr {
        match error.raw_os_error() {
            Some(code) => PyOSError::new_err((code, error.kind().to_string(), self.path.clone().into_os_string())),
            None => {
                std::io::Error::new(error.kind(), format!("cannot write {}: {}", self.path.display(), error.kind()))
                    .into()
            }
        }
    }
}

#[pymethods]
impl PyReplacement {
    #[new]
    fn new(path: PathBuf) -> Self {
        Self { path, begun: None }
    }

    fn __enter__(&mut self) -> PyResult<PathBuf> {
        let begun = Replacement::begin(&self.path).map_err(|error| self.failure(error))?;
        Ok(self.begun.insert(begun).path().to_owned())
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(&mut self, kind: &Bound<PyAny>, _value: &Bound<PyAny>, _traceback: &Bound<PyAny>) -> PyResult<()> {
        let Some(begun) = self.begun.take().filter(|_| kind.is_none()) else { return Ok(()) };
        kind.py().detach(|| begun.commit()).map_err(|error| self.failure(error))
    }
}
