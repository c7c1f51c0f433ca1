//! A drafter written in Python. The object that is called here is a `dspark._generation.engine.drafting.Drafting`.

use std::any::Any;
use std::collections::HashSet;

use dspark_core::backend::sampling::{Rule, Sampling};
use dspark_core::backend::{DraftToken, Tensor};
use dspark_core::draft::{Context, Draft, ForeignDrafter, ForeignNeeds, NewRows, Proposed, Proposer, visible_token};
use dspark_core::ensure;
use dspark_core::model::TargetInfo;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::{PyBackend, with_backend};
use crate::dlpack::Array;
use crate::draft::{Drawn, PyDraft};
use crate::errors::{Result, call_back, invalid};
use crate::outputs::Library;

pub fn drafter<B: PyBackend>(
    backend: &B,
    object: &Bound<PyAny>,
    target: TargetInfo,
    prefix_cache: bool,
) -> Result<ForeignDrafter<B>> {
    let own = object.getattr("own")?;
    let needs = ForeignNeeds {
        layer_ids: own.getattr("layer_ids")?.extract()?,
        num_drafts: own.getattr("num_drafts")?.extract()?,
        token_bytes: own.getattr("token_bytes")?.extract()?,
    };
    let real_tokens = own.getattr("real_tokens")?.extract()?;
    let proposer = PythonProposer {
        backend: backend.clone(),
        object: object.clone().unbind(),
        described: HashSet::new(),
        release_error: None,
    };
    Ok(ForeignDrafter::new(backend, Box::new(proposer), needs, target, real_tokens, prefix_cache)?)
}

struct PythonProposer<B> {
    backend: B,
    object: Py<PyAny>,
    /// The requests whose sampling options the object has been told.
    described: HashSet<u64>,
    /// What interrupted a release, until a call that can report it.
    release_error: Option<dspark_core::Error>,
}

/// The fields of the `SamplingParams` under which a request's drafts are to be drawn.
#[derive(IntoPyObject)]
struct DraftingParams {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    /// Only the coupled rule has one, since a drafter that seeded its own noise with it would repeat that noise.
    seed: Option<u64>,
}

impl DraftingParams {
    fn of(sampling: &Sampling) -> Self {
        let Sampling { temperature, top_k, top_p, min_p, key, .. } = *sampling;
        Self { temperature, top_k, top_p, min_p, seed: (sampling.rule() == Rule::Coupled).then_some(key) }
    }
}

impl<B: PyBackend> Proposer<B> for PythonProposer<B> {
    fn extend(
        &mut self,
        NewRows { requests, positions, counts, tokens, features }: NewRows,
    ) -> dspark_core::Result<()> {
        call_back(|py| {
            let (rows, width) = (tokens.len(), features.len() / tokens.len());
            let features = Library::Other.export(py, features, &[rows, width])?;
            let tokens = numpy::PyArray1::from_iter(py, tokens.into_iter().map(i64::from));
            self.object.call_method1(py, intern!(py, "extend"), (requests, features, counts, tokens, positions))?;
            Ok(())
        })
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> dspark_core::Result<Proposed> {
        self.release_error.take().map_or(Ok(()), Err)?;
        call_back(|py| {
            for context in contexts.iter().filter(|context| !self.described.contains(&context.request)) {
                self.object.call_method1(py, "describe", (context.request, DraftingParams::of(&context.sampling)))?;
            }
            let requests: Vec<_> = contexts.iter().map(|context| context.request).collect();
            self.described.extend(&requests);
            let anchors = numpy::PyArray1::from_iter(py, contexts.iter().map(|context| i64::from(context.anchor)));
            let positions: Vec<_> = contexts.iter().map(|context| context.sampling.position).collect();
            let result = self.object.bind(py).call_method1(intern!(py, "propose"), (requests, anchors, positions))?;
            let Ok(draft) = result.cast::<PyDraft>() else {
                let found = result.get_type().name()?;
                return Err(invalid(format!("propose returned a {found}; return dspark.Draft(tokens)")));
            };
            // Only the rejection rule reads the distributions.
            let needs_q = contexts.iter().any(|context| context.sampling.rule() == Rule::Rejection);
            read_draft(py, &self.backend, draft.get(), needs_q, out)
        })
    }

    fn release(&mut self, request: u64) {
        self.described.remove(&request);
        if let Err(error) = call_back(|py| Ok(self.object.call_method1(py, "release", (request,)).map(drop)?)) {
            self.release_error = Some(error);
        }
    }
}

fn read_draft<B: PyBackend>(
    py: Python,
    backend: &B,
    draft: &PyDraft,
    needs_q: bool,
    out: &mut Draft<B>,
) -> Result<Proposed> {
    let shown = Array::anywhere("draft.tokens", draft.tokens.bind(py), &["R", "K"])?;
    let shown: Vec<u32> = shown.expect(&draft.shape, "it was resized")?.into_host(py)?.indices()?;
    let mut tokens = draft.for_planning(py, &[])?;
    let Some(contents) = &draft.contents else {
        tokens = tokens.iter().zip(shown).map(|(&rated, token)| DraftToken { token, ..rated }).collect();
        let spare = out.probabilities.take().unwrap_or_default();
        let probs = draft.probs.as_ref().filter(|_| needs_q && !tokens.is_empty());
        out.probabilities = probs.map(|probs| copy_rows(py, backend, probs, spare)).transpose()?;
        return Ok(Proposed { shape: draft.shape, tokens, rules: Vec::new() });
    };
    ensure!(
        tokens.iter().map(visible_token).eq(shown),
        Invalid,
        "draft.tokens was changed after it was drawn; wrap other tokens as Draft(tokens)"
    );
    out.probabilities = None;
    let rules = match needs_q {
        true => with_backend!(contents, |drawn| {
            let source = py.detach(|| drawn.read().backend.clone());
            source.run(py, || take_distributions(backend, &drawn.read(), out))
        })?,
        false => Vec::new(),
    };
    Ok(Proposed { shape: draft.shape, tokens, rules })
}

/// Copies the distributions of drafts that one of our stages drew, and returns the rules that they were drawn for.
fn take_distributions<A: PyBackend, B: PyBackend>(
    backend: &B,
    drawn: &Drawn<A>,
    out: &mut Draft<B>,
) -> Result<Vec<Rule>> {
    let source = &drawn.block.draft;
    match (source as &dyn Any).downcast_ref().filter(|_| drawn.backend.location() == backend.location()) {
        Some(source) => out.copy_distributions(backend, source)?,
        None => out.fetch_distributions(backend, source, &drawn.backend)?,
    }
    Ok(drawn.block.rules.clone())
}

/// Copies a tensor to the engine's device, since the drafter may write to it again at any time.
fn copy_rows<B: PyBackend>(py: Python, backend: &B, array: &Array, mut to: Tensor<B>) -> Result<Tensor<B>> {
    if array.location == backend.location() {
        backend.concat(&[array.rows_on(backend)?], &mut to)?;
    } else {
        to.upload(backend, &array.on_host(py)?.floats()?, array.shape[2])?;
    }
    Ok(to)
}
