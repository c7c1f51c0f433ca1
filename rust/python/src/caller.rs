//! `dspark._core.Caller`: one caller's queue in a shared engine.
//!
//! No thread holds the core's mutex while it needs the GIL, so the calls that do not wait keep the GIL.

use std::sync::Arc;
use std::time::Duration;

use dspark_core::Error;
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::Cuda;
use dspark_core::engine::{Caller, Interrupt, Options, Scope};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::device::{PerBackend, current_stream, with_backend};
use crate::dlpack::Array;
use crate::engine::PyEngine;
use crate::errors::{Result, call_back};
use crate::options::{SharedLists, Submission};
use crate::results;

/// Runs a call that waits, without the GIL. On the main thread, a signal handler that raises ends the wait.
pub fn wait<T: Send>(py: Python, call: impl FnOnce(Interrupt) -> dspark_core::Result<T> + Send) -> Result<T> {
    let threading = py.import(pyo3::intern!(py, "threading"))?;
    let main_thread = threading.call_method0(pyo3::intern!(py, "main_thread"))?.getattr(pyo3::intern!(py, "ident"))?;
    let is_main_thread = main_thread.eq(threading.call_method0(pyo3::intern!(py, "get_ident"))?)?;
    let check_signals = || call_back(|py| Ok(py.check_signals()?));
    Ok(py.detach(|| call(if is_main_thread { Some(&check_signals) } else { None }))?)
}

/// A caller's CUDA stream, and a Python context manager for the rest of its thread's state.
struct PyScope {
    key: u64,
    context: Option<Py<PyAny>>,
    stream: Option<(Cuda, usize)>,
}

impl Scope for PyScope {
    fn key(&self) -> u64 {
        self.key
    }

    fn enter(&self, round: &mut (dyn FnMut() + Send)) -> dspark_core::Result<()> {
        let mut on_stream = || {
            on_stream(self.stream.as_ref(), || {
                round();
                Ok(())
            })
        };
        let Some(context) = &self.context else { return on_stream() };
        // The thread stays attached, so that Python keeps its context variables from one callback to the next.
        call_back(|py| {
            context.call_method0(py, "__enter__")?;
            let result = py.detach(on_stream);
            context.call_method1(py, "__exit__", (py.None(), py.None(), py.None()))?;
            Ok(result?)
        })
    }
}

fn on_stream<T>(
    stream: Option<&(Cuda, usize)>,
    work: impl FnOnce() -> dspark_core::Result<T>,
) -> dspark_core::Result<T> {
    match stream {
        Some((cuda, stream)) => cuda.on_stream::<_, Error>(*stream, work),
        None => work(),
    }
}

/// A queue of deltas, for the requests that were added through it. It is internal.
#[pyclass(name = "Caller", module = "dspark._core", frozen)]
pub struct PyCaller {
    pub caller: PerBackend<Caller<Cpu>, Caller<Cuda>>,
    pub engine: Py<PyEngine>,
}

impl PyCaller {
    fn current_stream(&self, py: Python) -> PyResult<Option<(Cuda, usize)>> {
        let cuda = self.engine.get().cuda.as_ref();
        cuda.map(|cuda| Ok((cuda.clone(), current_stream(py, cuda.ordinal())?))).transpose()
    }
}

#[pymethods]
impl PyCaller {
    #[getter]
    fn id(&self) -> u64 {
        with_backend!(&self.caller, |caller| caller.id().0)
    }

    /// Has this caller's rounds run on the current CUDA stream, inside `context`, and only beside equal keys.
    fn set_scope(&self, py: Python, context: Option<Py<PyAny>>, key: u64) -> Result<()> {
        let scope = Arc::new(PyScope { key, context, stream: self.current_stream(py)? });
        Ok(with_backend!(&self.caller, |caller| caller.set_scope(scope))?)
    }

    /// Queues all the requests and returns their ids, or fails and queues none.
    fn add(&self, py: Python, requests: Vec<Submission>, trace: bool, keep_features: bool) -> Result<Vec<u64>> {
        let needs_coupling = with_backend!(&self.engine.get().shared, |shared| shared.factory().needs_coupling());
        let mut lists = SharedLists::default();
        let prompts = requests.iter().map(|request| {
            let options = Options { trace, keep_features, ..request.options(&mut lists, needs_coupling)? };
            Ok((Array::new("the prompt", &request.token_ids, &["tokens"])?.indices()?, options))
        });
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        Ok(py.detach(|| with_backend!(&self.caller, |caller| caller.add(prompts)))?)
    }

    /// Returns whether there are deltas to take, or still to come.
    fn has_unfinished(&self) -> Result<bool> {
        Ok(with_backend!(&self.caller, |caller| caller.has_unfinished())?)
    }

    /// Returns the deltas that are there, without waiting.
    fn take<'py>(&self, py: Python<'py>) -> Result<Vec<Bound<'py, PyDict>>> {
        // A signal that came during a wait is raised first. Raised just after, it would lose the deltas.
        py.check_signals()?;
        let deltas = with_backend!(&self.caller, |caller| caller.take())?;
        Ok(deltas.into_iter().map(|delta| results::delta(py, delta)).collect::<PyResult<_>>()?)
    }

    /// Waits until there are deltas, and returns them. Within `patience` seconds, only a request's last ends the wait.
    fn receive<'py>(&self, py: Python<'py>, patience: f64) -> Result<Vec<Bound<'py, PyDict>>> {
        let patience = Duration::from_secs_f64(patience);
        wait(py, |interrupt| with_backend!(&self.caller, |caller| caller.wait_for_deltas(patience, interrupt)))?;
        self.take(py)
    }

    /// Has one round run, and returns the deltas that are there after it.
    fn step<'py>(&self, py: Python<'py>) -> Result<Vec<Bound<'py, PyDict>>> {
        let stream = self.current_stream(py)?;
        let step = |interrupt: Interrupt| {
            on_stream(stream.as_ref(), || with_backend!(&self.caller, |caller| caller.step(interrupt)))
        };
        wait(py, step)?;
        self.take(py)
    }

    /// Returns True if there are no deltas yet. `Engine.wait_for_subscribers` then names this caller when there are,
    /// but within `patience` seconds only for a request's last delta.
    fn subscribe(&self, patience: f64) -> Result<bool> {
        Ok(with_backend!(&self.caller, |caller| caller.subscribe(Duration::from_secs_f64(patience)))?)
    }

    /// Aborts the unfinished requests without waiting.
    fn leave(&self) {
        with_backend!(&self.caller, |caller| caller.leave());
    }

    /// Aborts the unfinished requests, and waits until the engine has let go of them.
    fn close(&self, py: Python) -> Result<()> {
        wait(py, |interrupt| with_backend!(&self.caller, |caller| caller.close(interrupt)))
    }
}
