//! A drafter written in Python. The object that is called here is a `dspark._generation.engine.drafting.Drafting`.

use std::any::Any;
use std::collections::HashSet;

use dspark_core::backend::sampling::{Rule, Sampling};
use dspark_core::backend::{DraftToken, Tensor};
use dspark_core::draft::{
    Context, Draft, ForeignDrafter, ForeignNeeds, HowDrawn, NewRows, Proposed, Proposer, visible_token,
};
use dspark_core::ensure;
use dspark_core::model::TargetInfo;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::{PyBackend, with_backend};
use crate::dlpack::Array;
use crate::draft::{Drawn, PyDraft};
use crate::draws::{self, Stamp};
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
            let noise: Vec<_> = contexts.iter().map(|context| context.sampling.round_key()).collect();
            let arguments = (requests, anchors, positions, noise);
            let (result, draws) =
                draws::watching(|| self.object.bind(py).call_method1(intern!(py, "propose"), arguments));
            let result = result?;
            let Ok(draft) = result.cast::<PyDraft>() else {
                let found = result.get_type().name()?;
                return Err(invalid(format!("propose returned a {found}; return dspark.Draft(tokens)")));
            };
            // Only the rejection rule reads the distributions.
            let needs_q = contexts.iter().any(|context| context.sampling.rule() == Rule::Rejection);
            read_draft(py, &self.backend, draft.get(), needs_q.then_some(&draws[..]), out)
        })
    }

    fn release(&mut self, request: u64) {
        self.described.remove(&request);
        if let Err(error) = call_back(|py| Ok(self.object.call_method1(py, "release", (request,)).map(drop)?)) {
            self.release_error = Some(error);
        }
    }
}

/// `draws` are those of the proposal. They are given only if the drafts' distributions are needed.
fn read_draft<B: PyBackend>(
    py: Python,
    backend: &B,
    draft: &PyDraft,
    draws: Option<&[Stamp]>,
    out: &mut Draft<B>,
) -> Result<Proposed> {
    let read = |name, tensor: &Py<PyAny>| {
        Array::anywhere(name, tensor.bind(py), &["R", "K"])?.expect(&draft.shape, "it was resized")?.into_host(py)
    };
    let (shape, shown, tokens) =
        (draft.shape, read("draft.tokens", &draft.tokens)?.indices()?, draft.for_planning(py, &[])?);
    let spare = out.probabilities.take();
    let Some(contents) = &draft.contents else {
        let probs = draft.probs.as_ref().filter(|_| draws.is_some() && !tokens.is_empty());
        out.probabilities = probs.map(|probs| copy_rows(py, backend, probs, spare.unwrap_or_default())).transpose()?;
        let tokens = tokens.iter().zip(shown).map(|(&rated, token)| DraftToken { token, ..rated }).collect();
        return Ok(Proposed { shape, tokens, drawn: None });
    };
    let confidence = draft.confidence.as_ref().map(|each| read("draft.confidence", each)?.floats()).transpose()?;
    ensure!(
        tokens.iter().map(visible_token).eq(shown)
            && confidence.is_none_or(|shown| tokens.iter().map(|draft| draft.confidence).eq(shown)),
        Invalid,
        "the draft's tokens or confidence were changed after it was drawn; wrap others as Draft(tokens, confidence=...)"
    );
    let drawn = draws.map(|draws| {
        with_backend!(contents, |drawn| {
            let source = py.detach(|| drawn.read().backend.clone());
            source.run(py, || take_distributions(backend, &drawn.read(), draws, out))
        })
    });
    Ok(Proposed { shape, tokens, drawn: drawn.transpose()? })
}

/// Takes the distributions of drafts that one of our stages drew, and returns how they were drawn.
fn take_distributions<A: PyBackend, B: PyBackend>(
    backend: &B,
    drawn: &Drawn<A>,
    draws: &[Stamp],
    out: &mut Draft<B>,
) -> Result<HowDrawn> {
    let source = &drawn.block.draft;
    match (source as &dyn Any).downcast_ref().filter(|_| drawn.backend.location() == backend.location()) {
        Some(source) => out.share_distributions(source),
        None => out.fetch_distributions(backend, source, &drawn.backend)?,
    }
    Ok(HowDrawn {
        rules: drawn.block.rules.clone(),
        is_only_draw: drawn.stamp.is_some_and(|stamp| stamp.is_alone_in(draws)),
    })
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
