//! A native target's weights, and loading them.

use std::path::Path;

use super::layer_inputs::LayerInputs;
use super::{ContextSource, Layer, Loader, StateSize, Tables, TargetInfo, WeightCount};
use crate::backend::{Activation, Backend, Dtype, Quantization};
use crate::checkpoint::{ModelSpec, StoredChain, TargetConfig, Weights};
use crate::{Result, ensure};

/// A target's weights. Any number of [`super::NativeTarget`]s can share them.
pub struct Model<B: Backend> {
    pub tables: Tables<B>,
    pub weight_counts: Vec<WeightCount>,
    /// Its own head for multi-token prediction, which is read only if it is to draft.
    pub mtp_head: Option<StoredChain>,
    pub(super) spec: ModelSpec,
    pub(super) embedding_scale: f32,
    pub(super) layer_inputs: Option<LayerInputs<B>>,
    pub(super) layers: Vec<Layer<B>>,
    pub(super) norm: B::Buffer<f32>,
    /// The cache whose pages the target numbers itself, so that it can give back those that have left the window.
    pub(super) windowed_cache: Option<usize>,
}

impl<B: Backend> Model<B> {
    /// Loads a folder or a GGUF file. With `quantization`, each matrix is rounded to that type as it is read.
    pub fn load(backend: &B, path: &Path, quantization: Option<Quantization>) -> Result<Self> {
        let (config, weights) = TargetConfig::open(path)?;
        ensure!(
            quantization.is_none() || !weights.is_quantized(),
            Invalid,
            "{} is quantised already; leave out quantization, or pass a 16-bit model",
            path.display()
        );
        Self::from_weights(backend, config, weights, quantization)
    }

    /// Loads a draft model, which is rounded to `quantization` unless it is quantised already. It keeps all its keys
    /// and values in the engine's pages, so that it can start again from any token.
    pub fn load_for_drafting(backend: &B, path: &Path, quantization: Option<Quantization>) -> Result<Self> {
        let (config, weights) = TargetConfig::open(path)?;
        ensure!(
            !config.spec.is_recurrent(),
            Invalid,
            "{} has recurrent layers, which a draft model cannot have; use a trained drafter, or drafter=\"copy\"",
            path.display()
        );
        let quantization = quantization.filter(|_| !weights.is_quantized());
        Ok(Self { windowed_cache: None, ..Self::from_weights(backend, config, weights, quantization)? })
    }

    fn from_weights(
        backend: &B,
        TargetConfig { spec, tied, embedding_scale, softcap, mtp_head, .. }: TargetConfig,
        weights: Weights,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        let mut loader = Loader::new(backend, weights, quantization);
        // The largest tensors come first, while there is room for their copies on the host.
        let layer_inputs =
            spec.layer_input_width.map(|width| LayerInputs::load(&mut loader, &spec, width)).transpose()?;
        let tables = {
            let names = ["model.embed_tokens", "lm_head"];
            // Either name of a tied pair may be the one that was stored.
            let mut stored: Vec<_> =
                names.into_iter().filter(|name| !tied || loader.weights.has(&format!("{name}.weight"))).collect();
            if stored.is_empty() {
                stored.push(names[0]);
            }
            let matrices = stored.iter().map(|name| loader.table(name, [spec.vocab, spec.hidden]));
            let matrices = matrices.collect::<Result<Vec<_>>>()?;
            Tables::new(backend, &matrices[0], matrices.get(1), softcap.map_or(Activation::Plain, Activation::Softcap))?
        };
        let layers = Layer::load_all(&mut loader, "model.", &spec, ContextSource::OwnRows)?;
        let norm = loader.norm("model.norm", spec.hidden)?;
        loader.weights.finish()?;
        let windowed_cache = spec.sliding_cache();
        Ok(Self {
            tables,
            weight_counts: loader.counts,
            mtp_head,
            spec,
            embedding_scale,
            layer_inputs,
            layers,
            norm,
            windowed_cache,
        })
    }

    pub fn info(&self, kv_dtype: Dtype) -> TargetInfo {
        let spec = &self.spec;
        let page_bytes = |cache| spec.kv_shape(cache, kv_dtype).page_bytes();
        let slot_bytes = spec.state_before(spec.layers.len()) * size_of::<f32>();
        TargetInfo {
            vocab: spec.vocab,
            hidden: spec.hidden,
            layers: spec.layers.len(),
            max_positions: spec.max_positions,
            page_bytes: (0..spec.caches.len())
                .filter(|&cache| Some(cache) != self.windowed_cache)
                .map(page_bytes)
                .sum(),
            state: StateSize {
                // A pass reads one slot and writes another.
                running_bytes: 2 * slot_bytes,
                snapshot_bytes: slot_bytes,
                window: spec.window().unwrap_or(0),
                window_page_bytes: self.windowed_cache.map_or(0, page_bytes),
            },
            paged: true,
        }
    }
}
