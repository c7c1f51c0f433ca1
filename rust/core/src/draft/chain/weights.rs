//! A chain drafter's weights, and what they compute outside its decoder layers.

use std::sync::Arc;

use crate::Result;
use crate::backend::{Activation, Backend, Quantization, Tensor, Vocabulary};
use crate::checkpoint::{ChainConfig, ChainKind, StoredChain, separate_experts};
use crate::draft::tables::DraftTables;
use crate::model::{ContextSource, Layer, Loader, Pass, Tables};

/// A chain drafter's weights. Any number of [`super::ChainDrafter`]s can share them.
pub struct Chain<B: Backend> {
    pub config: ChainConfig,
    /// Ids from here up are never proposed.
    pub real_tokens: usize,
    pub(super) tables: DraftTables<B>,
    pub(super) vocabulary: Arc<Vocabulary<B>>,
    fusion: Fusion<B>,
    pub(super) layers: Vec<Layer<B>>,
    pub(super) norm: B::Buffer<f32>,
}

/// The weights that [`ChainKind`] describes.
enum Fusion<B: Backend> {
    Eagle3 { features_norm: Option<B::Buffer<f32>>, layer_norms: Vec<B::Buffer<f32>>, fc: B::Matrix },
    Mtp { embedding_norm: B::Buffer<f32>, state_norm: B::Buffer<f32>, fc: B::Matrix },
}

/// Activations whose memory is kept from pass to pass.
pub(super) type Spare<B> = [Tensor<B>; 2];

impl<B: Backend> Chain<B> {
    /// Loads a drafter. With `quantization`, its matrices are rounded to that type, and so is a borrowed head of
    /// floats.
    pub fn load(
        backend: &B,
        StoredChain { config, mut weights }: StoredChain,
        target: &Tables<B>,
        real_tokens: Option<usize>,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        separate_experts(&mut weights)?;
        let (spec, mut loader) = (&config.spec, Loader::new(backend, weights, quantization));
        let tables = DraftTables::load(&mut loader, spec, config.draft_vocab, config.softcap, Some(target))?;
        let real_tokens = real_tokens.unwrap_or(usize::MAX).min(spec.vocab);
        let vocabulary = Arc::new(Vocabulary::new(backend, &tables.tokens, spec.vocab, real_tokens.min(target.vocab))?);
        let fusion = Fusion::load(&mut loader, &config)?;
        let layers = Layer::load_all(&mut loader, "", spec, ContextSource::OwnRows)?;
        let norm = loader.norm("norm", spec.hidden)?;
        loader.weights.finish()?;
        Ok(Self { config, real_tokens, tables, vocabulary, fusion, layers, norm })
    }

    /// Turns rows of the target's features into states, in place.
    pub(super) fn make_states(&self, backend: &B, rows: &mut Tensor<B>, [part, normed]: &mut Spare<B>) -> Result<()> {
        let Fusion::Eagle3 { features_norm, layer_norms, fc } = &self.fusion else { return Ok(()) };
        let (eps, width) = (self.config.spec.norm_eps, self.config.target_hidden);
        if let Some(weight) = features_norm {
            backend.norm(rows, weight, eps, normed)?;
            std::mem::swap(rows, normed);
        }
        for (column, weight) in (0..).step_by(width).zip(layer_norms) {
            backend.concat(&[rows.view().columns(column..column + width)], part)?;
            backend.norm(part, weight, eps, normed)?;
            backend.gather(normed.view(), None, rows, column)?;
        }
        backend.linear(rows.view(), fc, part)?;
        std::mem::swap(rows, part);
        Ok(())
    }

    /// Prepares the layers' input from the states in `pass.x`, and the `tokens` that follow them.
    pub(super) fn embed(&self, pass: &mut Pass<B>, tokens: &B::Buffer<u32>, spare: &mut Spare<B>) -> Result<()> {
        let (backend, eps) = (&pass.backend, self.config.spec.norm_eps);
        backend.lookup(&self.tables.embedding, tokens, self.config.embedding_scale, &mut pass.embedded)?;
        let Fusion::Mtp { embedding_norm, state_norm, fc } = &self.fusion else { return Ok(()) };
        let [embedded, state] = spare;
        backend.norm(&pass.embedded, embedding_norm, eps, embedded)?;
        backend.norm(&pass.x, state_norm, eps, state)?;
        backend.concat(&[embedded.view(), state.view()], &mut pass.normed)?;
        backend.linear(pass.normed.view(), fc, &mut pass.x)
    }
}

impl<B: Backend> Fusion<B> {
    fn load(loader: &mut Loader<B>, config: &ChainConfig) -> Result<Self> {
        let (hidden, layers) = (config.spec.hidden, config.layer_ids.len());
        let ChainKind::Eagle3 { normalizes_features, normalizes_each_layer } = config.kind else {
            return Ok(Self::Mtp {
                embedding_norm: loader.norm("pre_fc_norm_embedding", hidden)?,
                state_norm: loader.norm("pre_fc_norm_hidden", hidden)?,
                fc: loader.linear("fc", [hidden, 2 * hidden], false, Activation::Plain)?,
            });
        };
        let (width, norms) = (layers * config.target_hidden, if normalizes_each_layer { layers } else { 0 });
        let layer_norms = (0..norms).map(|layer| loader.norm(&format!("fc_norm.{layer}"), config.target_hidden));
        Ok(Self::Eagle3 {
            layer_norms: layer_norms.collect::<Result<_>>()?,
            features_norm: normalizes_features.then(|| loader.norm("input_norm", width)).transpose()?,
            fc: loader.linear("fc", [hidden, width], false, Activation::Plain)?,
        })
    }
}
