//! A target written in Python, as the torch runtime is.

use std::sync::Arc;

use dspark_core::backend::{PAGE, Rows};
use dspark_core::model::{Segment, StateSize, Target, TargetInfo, TargetOutput};
use pyo3::prelude::*;

use crate::device::PyBackend;
use crate::dlpack::Array;
use crate::errors::{Result, call_back, call_model};

pub struct CallbackTarget<B> {
    backend: B,
    object: Py<PyAny>,
    info: TargetInfo,
    context_limit_reason: Option<String>,
    /// The last pass's logits and features. A GPU may still be reading them after the round, so they last until the
    /// next.
    output: Option<Arc<PythonOutput<B>>>,
    /// The requests that are still to be released. An exception leaves them here for the next call.
    released: Vec<u64>,
}

/// The fields of a `dspark._support.targets.Segment`, which cross as a dictionary.
#[derive(IntoPyObject)]
struct SegmentRecord<'a> {
    request: u64,
    start: usize,
    tokens: &'a [u32],
    logit_rows: usize,
}

pub fn describe(object: &Bound<PyAny>) -> Result<TargetInfo> {
    let size = |name: &str| object.getattr(name)?.extract::<usize>();
    let request_bytes = object.getattr_opt("request_bytes")?.map_or(Ok(0), |bytes| bytes.extract())?;
    Ok(TargetInfo {
        vocab: size("vocab_size")?,
        hidden: size("hidden_size")?,
        layers: size("num_layers")?,
        max_positions: size("max_positions")?,
        page_bytes: size("token_bytes")? * PAGE,
        state: StateSize { running_bytes: request_bytes, ..StateSize::default() },
        paged: false,
    })
}

impl<B: PyBackend> CallbackTarget<B> {
    pub fn new(backend: &B, object: &Bound<PyAny>) -> Result<Self> {
        let (backend, info) = (backend.clone(), describe(object)?);
        let context_limit_reason =
            object.getattr_opt("context_limit_reason")?.map_or(Ok(None), |reason| reason.extract())?;
        Ok(Self {
            backend,
            object: object.clone().unbind(),
            info,
            context_limit_reason,
            output: None,
            released: Vec::new(),
        })
    }
}

impl<B: PyBackend> Target<B> for CallbackTarget<B> {
    fn info(&self) -> TargetInfo {
        self.info
    }

    fn context_limit_reason(&self) -> Option<&str> {
        self.context_limit_reason.as_deref()
    }

    fn forward(&mut self, segments: &[Segment], layer_ids: &[i32]) -> dspark_core::Result<Arc<dyn TargetOutput<B>>> {
        self.output = None;
        let total = |count: fn(&Segment) -> usize| segments.iter().map(count).sum();
        let output = call_model(|py| {
            let records = segments.iter().map(|segment| SegmentRecord {
                request: segment.request,
                start: segment.start,
                tokens: &segment.tokens,
                logit_rows: segment.logit_rows,
            });
            let result = self.object.bind(py).call_method1("forward", (Vec::from_iter(records), layer_ids))?;
            let (logits, features): (Bound<PyAny>, Bound<PyAny>) = result.extract()?;
            let why = "the model does not match its config";
            let logits = Array::anywhere("the model's logits", &logits, &["rows", "V"])?
                .expect(&[total(|segment| segment.logit_rows), self.info.vocab], why)?;
            let features = Array::anywhere("the model's hidden states", &features, &["rows", "m·d"])?
                .expect(&[total(|segment| segment.tokens.len()), layer_ids.len() * self.info.hidden], why)?;
            logits.rows_on(&self.backend)?;
            features.rows_on(&self.backend)?;
            Ok(PythonOutput { backend: self.backend.clone(), logits, features })
        })?;
        Ok(self.output.insert(Arc::new(output)).clone())
    }

    fn release(&mut self, request: u64) -> dspark_core::Result<()> {
        self.released.push(request);
        call_back(|py| Ok(self.object.call_method1(py, "release", (&self.released,)).map(drop)?))?;
        self.released.clear();
        Ok(())
    }
}

struct PythonOutput<B> {
    backend: B,
    logits: Array,
    features: Array,
}

impl<B: PyBackend> TargetOutput<B> for PythonOutput<B> {
    fn logits(&self) -> Rows<'_, B> {
        self.logits.rows_on(&self.backend).ok().expect("checked by the forward pass")
    }

    fn features(&self) -> Rows<'_, B> {
        self.features.rows_on(&self.backend).ok().expect("checked by the forward pass")
    }
}
