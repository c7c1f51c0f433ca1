//! A trained drafter's embedding and head, each its own or borrowed from the target.

use std::sync::Arc;

use crate::backend::{Activation, Backend};
use crate::checkpoint::{ModelSpec, Weights};
use crate::model::{Loader, Tables};
use crate::{Error, Result, ensure};

pub(super) struct DraftTables<B: Backend> {
    pub embedding: Arc<B::Matrix>,
    pub head: Arc<B::Matrix>,
    /// The token id of each of the head's rows.
    pub tokens: Vec<u32>,
}

impl<B: Backend> DraftTables<B> {
    pub fn load(
        loader: &mut Loader<B>,
        spec: &ModelSpec,
        draft_vocab: usize,
        softcap: Option<f32>,
        target: Option<&Tables<B>>,
    ) -> Result<Self> {
        let tokens = read_vocabulary(&mut loader.weights, draft_vocab, spec.vocab)?;
        let folder = loader.weights.path().display().to_string();
        let lender = |name: &str| {
            let tables = target
                .ok_or_else(|| Error::Invalid(format!("{folder} borrows {name} from its target; pass target=")))?;
            let (own, lent) = ([spec.vocab, spec.hidden], [tables.vocab, tables.hidden]);
            ensure!(
                own == lent,
                Invalid,
                "{folder} needs its target's {name} of shape {own:?}, but this target's is {lent:?}; use the target that it was trained for"
            );
            Ok::<_, Error>(tables)
        };
        let embedding = match loader.weights.has("embed_tokens.weight") {
            true => Arc::new(loader.linear("embed_tokens", [spec.vocab, spec.hidden], false, Activation::Plain)?),
            false => lender("embed_tokens")?.embedding.clone(),
        };
        let activation = softcap.map_or(Activation::Plain, Activation::Softcap);
        let head = match loader.weights.has("lm_head.weight") {
            true => Arc::new(loader.linear("lm_head", [tokens.len(), spec.hidden], false, activation)?),
            false => borrow_head(loader, lender("lm_head")?, &tokens, activation)?,
        };
        Ok(Self { embedding, head, tokens })
    }
}

/// Returns the rows of the target's head for `tokens`. The target's own matrix is shared wherever it will do.
fn borrow_head<B: Backend>(
    loader: &Loader<B>,
    target: &Tables<B>,
    tokens: &[u32],
    activation: Activation,
) -> Result<Arc<B::Matrix>> {
    let backend = loader.backend;
    match loader.quantization.filter(|quantization| quantization.suits(target.head_encoding, target.hidden)) {
        Some(quantization) => {
            backend.pack(&[&target.quantize_head(backend, tokens, quantization)?], None, activation).map(Arc::new)
        }
        None if tokens.len() == target.vocab && activation == target.head_activation => Ok(target.head.clone()),
        None => backend.select(&target.head, tokens, activation).map(Arc::new),
    }
}

/// Returns the token id of each of the head's rows.
fn read_vocabulary(weights: &mut Weights, draft_vocab: usize, vocab: usize) -> Result<Vec<u32>> {
    weights.ignore("t2d");
    if draft_vocab == vocab && !weights.has("d2t") {
        return Ok((0..draft_vocab as u32).collect());
    }
    let offsets = weights.integers("d2t", draft_vocab)?;
    let tokens: Vec<i64> = offsets.iter().zip(0..).map(|(offset, index)| offset.saturating_add(index)).collect();
    ensure!(
        tokens.is_sorted_by(|a, b| a < b) && tokens[0] >= 0 && tokens[tokens.len() - 1] < vocab as i64,
        Checkpoint,
        "tensor d2t in {} must hold offsets that give increasing token ids below vocab_size",
        weights.path().display()
    );
    Ok(tokens.into_iter().map(|token| token as u32).collect())
}
