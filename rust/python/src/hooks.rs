//! The Python functions that the binding calls. The package hands them in when it is imported, so that the binding
//! depends on none of its modules.

use std::sync::OnceLock;

use dspark_core::Error;
use pyo3::prelude::*;

use crate::errors::AnyError;

/// The stub of `install_hooks`, in `_core.pyi`, says what each one takes and returns.
pub struct Hooks {
    pub split_params: Py<PyAny>,
    pub load_network: Py<PyAny>,
    pub open_device: Py<PyAny>,
    pub prepare_cuda: Py<PyAny>,
    pub current_stream: Py<PyAny>,
    pub empty_torch_tensor: Py<PyAny>,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

pub fn hooks() -> PyResult<&'static Hooks> {
    let missing = || Error::Invalid("dspark._core was loaded without its package; import dspark".into());
    HOOKS.get().ok_or_else(|| AnyError::from(missing()).into())
}

/// Hands the extension the Python functions that it calls. Only the first call has any effect.
#[pyfunction]
#[pyo3(signature = (*, split_params, load_network, open_device, prepare_cuda, current_stream, empty_torch_tensor))]
pub fn install_hooks(
    split_params: Py<PyAny>,
    load_network: Py<PyAny>,
    open_device: Py<PyAny>,
    prepare_cuda: Py<PyAny>,
    current_stream: Py<PyAny>,
    empty_torch_tensor: Py<PyAny>,
) {
    HOOKS.get_or_init(|| Hooks {
        split_params,
        load_network,
        open_device,
        prepare_cuda,
        current_stream,
        empty_torch_tensor,
    });
}
