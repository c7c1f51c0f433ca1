//! The native target: Llama, Qwen2 and Qwen3 on our own layers.

use std::path::Path;
use std::sync::Arc;

use super::{
    ContextSource, Layer, LayoutBuilder, Loader, OutputTensors, Pass, Segment, Tables, Target, TargetInfo,
    TargetOutput, WeightCount,
};
use crate::backend::{Backend, Dtype, Quantization, Tensor};
use crate::checkpoint::{ModelSpec, TargetConfig, Weights};
use crate::{Result, ensure};

/// A target's weights. Any number of [`NativeTarget`]s can share them.
pub struct Model<B: Backend> {
    pub tables: Tables<B>,
    pub weight_counts: Vec<WeightCount>,
    spec: ModelSpec,
    layers: Vec<Layer<B>>,
    norm: B::Buffer<f32>,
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

    /// Loads a draft model, which is rounded to `quantization` unless it is quantised already.
    pub fn load_for_drafting(backend: &B, path: &Path, quantization: Option<Quantization>) -> Result<Self> {
        let (config, weights) = TargetConfig::open(path)?;
        let quantization = quantization.filter(|_| !weights.is_quantized());
        Self::from_weights(backend, config, weights, quantization)
    }

    fn from_weights(
        backend: &B,
        TargetConfig { spec, tied }: TargetConfig,
        weights: Weights,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        let mut loader = Loader::new(backend, weights, quantization);
        // A model that was saved without its head, as `LlamaModel` saves it, has no prefix on its names.
        let prefix =
            if loader.weights.has("norm.weight") && !loader.weights.has("model.norm.weight") { "" } else { "model." };
        // The largest tensors come first, while there is room for their copies on the host.
        let tables = {
            let names = [format!("{prefix}embed_tokens"), "lm_head".into()];
            // Either name of a tied pair may be the one that was stored.
            let mut stored: Vec<_> =
                names.iter().filter(|name| !tied || loader.weights.has(&format!("{name}.weight"))).collect();
            if stored.is_empty() {
                stored.push(&names[0]);
            }
            // Errors in the head go straight into the logits, so it never has fewer than 8 bits.
            let quantization = quantization.map(|_| Quantization::Q8_0);
            let matrices = stored.iter().map(|name| loader.matrix(name, [spec.vocab, spec.hidden], quantization));
            let matrices = matrices.collect::<Result<Vec<_>>>()?;
            Tables::new(backend, &matrices[0], matrices.get(1))?
        };
        let layers = Layer::load_all(&mut loader, prefix, &spec, ContextSource::OwnRows)?;
        let norm = loader.norm(&format!("{prefix}norm"), spec.hidden)?;
        loader.weights.ignore("rotary_emb.inv_freq");
        loader.weights.finish()?;
        Ok(Self { tables, weight_counts: loader.counts, spec, layers, norm })
    }

    pub fn info(&self, kv_dtype: Dtype) -> TargetInfo {
        let spec = &self.spec;
        TargetInfo {
            vocab: spec.vocab,
            hidden: spec.hidden,
            layers: spec.layers.len(),
            max_positions: spec.max_positions,
            page_bytes: spec.kv_shape(kv_dtype).page_bytes(),
            paged: true,
        }
    }
}

/// A model with a KV store of its own.
pub struct NativeTarget<B: Backend> {
    model: Arc<Model<B>>,
    info: TargetInfo,
    pass: Pass<B>,
    tokens: B::Buffer<u32>,
    /// The rows that need logits.
    logit_rows: B::Buffer<u32>,
    /// Those rows of the residual stream after the last layer.
    logit_inputs: Tensor<B>,
    /// Every row after the final norm. It is computed only if the last layer is tapped.
    final_hidden: Tensor<B>,
    output: Arc<OutputTensors<B>>,
}

impl<B: Backend> NativeTarget<B> {
    pub fn new(backend: &B, model: Arc<Model<B>>, kv_dtype: Dtype) -> Result<Self> {
        Ok(Self {
            info: model.info(kv_dtype),
            pass: Pass::new(backend, &model.spec, kv_dtype)?,
            model,
            tokens: Default::default(),
            logit_rows: Default::default(),
            logit_inputs: Tensor::default(),
            final_hidden: Tensor::default(),
            output: Arc::default(),
        })
    }

    fn begin_pass(&mut self, segments: &[Segment]) -> Result<()> {
        let (mut layout, mut tokens, mut logit_rows) = (LayoutBuilder::default(), Vec::new(), Vec::new());
        let window = self.model.spec.window().unwrap_or(usize::MAX);
        for segment in segments {
            let end = segment.start + segment.tokens.len();
            layout.start_sequence(segment.pages, end);
            for cell in segment.start..end {
                layout.add_row(cell, cell, 0..cell + 1, (cell + 1).saturating_sub(window)..cell + 1);
            }
            tokens.extend(&segment.tokens);
            logit_rows.extend((tokens.len() - segment.logit_rows) as u32..tokens.len() as u32);
        }
        let backend = &self.pass.backend;
        backend.upload(&tokens, &mut self.tokens)?;
        backend.upload(&logit_rows, &mut self.logit_rows)?;
        self.logit_inputs.reshape(backend, logit_rows.len(), self.info.hidden)?;
        self.pass.set_layout(&layout)?;
        self.pass.begin()
    }
}

impl<B: Backend> Target<B> for NativeTarget<B> {
    fn info(&self) -> TargetInfo {
        self.info
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.pass.grow(pages)
    }

    fn forward(&mut self, segments: &[Segment], layer_ids: &[i32]) -> Result<Arc<dyn TargetOutput<B>>> {
        self.begin_pass(segments)?;
        let Self { model, pass, .. } = self;
        let OutputTensors { logits, features } = OutputTensors::recycle(&mut self.output);
        let spec = &model.spec;
        let backend = pass.backend.clone();
        backend.lookup(&model.tables.embedding, &self.tokens, 1.0, &mut pass.x)?;
        features.reshape(&backend, pass.x.rows(), layer_ids.len() * spec.hidden)?;
        // The hidden state that enters layer `index` has the id `index − 1`.
        let feature_column =
            |index| layer_ids.iter().position(|&id| id + 1 == index as i32).map(|tap| tap * spec.hidden);
        for (index, layer) in model.layers.iter().enumerate() {
            if let Some(column) = feature_column(index) {
                backend.gather(pass.x.view(), None, features, column)?;
            }
            layer.forward(pass)?;
        }
        if let Some(column) = feature_column(model.layers.len()) {
            backend.norm(&pass.x, &model.norm, spec.norm_eps, &mut self.final_hidden)?;
            backend.gather(self.final_hidden.view(), None, features, column)?;
        }
        backend.gather(pass.x.view(), Some(&self.logit_rows), &mut self.logit_inputs, 0)?;
        backend.norm(&self.logit_inputs, &model.norm, spec.norm_eps, &mut pass.normed)?;
        backend.linear(pass.normed.view(), &model.tables.head, logits)?;
        Ok(self.output.clone())
    }
}
