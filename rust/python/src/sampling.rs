//! `dspark.Draft.sample`.

use dspark_core::backend::Tensor;
use dspark_core::backend::cpu::Cpu;
use dspark_core::checkpoint::check_num_drafts;
use dspark_core::draft::{StackSampler, check_positions};
use dspark_core::ensure;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::batch::{Batch, positions_of};
use crate::device::shared_cpu;
use crate::dlpack::Array;
use crate::draft::{DraftCall, DraftSizes, PyDraft};
use crate::draws::Stage;
use crate::errors::Result;
use crate::outputs::Library;

pub fn sample<'py>(
    step: &Bound<'py, PyAny>,
    anchors: &Bound<'py, PyAny>,
    params: Option<&Bound<'py, PyAny>>,
    num_drafts: i64,
    positions: Option<&Bound<'py, PyAny>>,
) -> Result<Bound<'py, PyDraft>> {
    check_num_drafts(num_drafts)?;
    let (py, library, cpu, width) = (step.py(), Library::of(anchors)?, shared_cpu()?, num_drafts as usize);
    let mut previous: Vec<u32> = on_host("anchors", anchors, &["R"])?.indices()?;
    let (requests, why) = (previous.len(), "one for each anchor");
    let positions = positions_of(positions, params)?
        .map(|positions| on_host("positions", &positions, &["R"])?.expect(&[requests], why)?.indices())
        .transpose()?;
    let batch = &Batch::copied_to_host(py, params, requests)?.for_drawing(params)?;
    check_positions(batch.known(), positions.is_some())?;

    let take_step = |depth: usize, previous: &[u32]| -> Result<_> {
        let mut previous = library.export(py, previous.iter().copied().map(i64::from).collect(), &[requests])?;
        if library == Library::Torch {
            previous = previous.call_method1("to", (anchors.getattr("device")?,))?;
        }
        let result = step.call1((depth, previous))?;
        let (logits, confidence) = match result.is_instance_of::<PyTuple>() {
            true => result.extract::<(Bound<PyAny>, Option<Bound<PyAny>>)>()?,
            false => (result, None),
        };
        let confidence =
            confidence.map(|each| on_host("confidence", &each, &["R"])?.expect(&[requests], why)?.floats());
        Ok((on_host("logits", &logits, &["R", "V"])?.expect(&[requests], why)?, confidence.transpose()?))
    };
    let (mut logits, mut confidence) = take_step(0, &previous)?;
    let vocab = logits.shape[1];
    ensure!((1..=1 << 24).contains(&vocab), Invalid, "logits must have from 1 to 16777216 columns, got {vocab}");
    let mut sampler = StackSampler::new(&cpu, batch.on_host()?, &previous, positions.as_deref(), [width, vocab])?;
    let mut converted = Tensor::<Cpu>::default();
    for depth in 0..width {
        if depth > 0 {
            (logits, confidence) = take_step(depth, &previous)?;
            logits = logits.expect(&[requests, vocab], "as at the first depth")?;
        }
        previous = py.detach(|| {
            let rows = match logits.rows() {
                Ok(rows) => rows,
                Err(_) => converted.upload(&cpu, &logits.floats()?, vocab).map(|()| converted.view())?,
            };
            Result::Ok(sampler.draw(depth, rows, confidence.as_deref())?)
        })?;
    }

    let sizes = DraftSizes { vocab, num_drafts: width, hidden: None, has_confidence: true };
    let call = DraftCall {
        py,
        stage: Stage::Sample,
        sizes,
        library,
        requests,
        batch,
        knows_positions: positions.is_some(),
        out: None,
    };
    call.on_cpu(&cpu, |draft| Ok(sampler.finish().map(|drawn| *draft = drawn)?))
}

/// Brings a tensor to the host from any device, even one that only PyTorch knows.
fn on_host(name: &'static str, object: &Bound<PyAny>, axes: &[&str]) -> Result<Array> {
    let object = if Library::of(object)? == Library::Torch { &object.call_method0("cpu")? } else { object };
    Array::anywhere(name, object, axes)?.into_host(object.py())
}
