//! The native target: a model that runs on our own layers.

use std::sync::Arc;

use super::states::{PassStates, States};
use super::{KeptRows, LayoutBuilder, Model, OutputTensors, Pass, Segment, Target, TargetInfo, TargetOutput};
use crate::Result;
use crate::backend::{Backend, Dtype, Tensor};

/// A model with caches of its own.
pub struct NativeTarget<B: Backend> {
    model: Arc<Model<B>>,
    info: TargetInfo,
    pass: Pass<B>,
    states: States,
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
            states: States::new(model.spec.is_recurrent(), model.windowed_cache.and(model.spec.window())),
            model,
            tokens: Default::default(),
            logit_rows: Default::default(),
            logit_inputs: Tensor::default(),
            final_hidden: Tensor::default(),
            output: Arc::default(),
        })
    }

    fn begin_pass(&mut self, segments: &[Segment]) -> Result<()> {
        let (mut tokens, mut logit_rows) = (Vec::new(), Vec::new());
        for segment in segments {
            tokens.extend(&segment.tokens);
            logit_rows.extend((tokens.len() - segment.logit_rows) as u32..tokens.len() as u32);
        }
        let backend = &self.pass.backend;
        backend.upload(&tokens, &mut self.tokens)?;
        backend.upload(&logit_rows, &mut self.logit_rows)?;
        self.logit_inputs.reshape(backend, logit_rows.len(), self.info.hidden)?;

        let (PassStates { sequences, draft_rows }, recurrence) =
            (self.states.begin(segments), &mut self.pass.recurrence);
        recurrence.set_sequences(backend, &sequences)?;
        backend.upload(&draft_rows, &mut recurrence.draft_rows)?;
        recurrence.draft_count = draft_rows.len();

        let window = self.model.spec.window().unwrap_or(usize::MAX);
        for (index, cache) in self.pass.caches.iter_mut().enumerate() {
            let mut layout = LayoutBuilder::default();
            for segment in segments {
                let (pages, origin) = match self.model.windowed_cache == Some(index) {
                    true => self.states.window_pages(segment.request),
                    false => (segment.pages, 0),
                };
                layout.add_causal_sequence(pages, origin, segment.start..segment.start + segment.tokens.len(), window);
            }
            cache.set_layout(backend, &layout)?;
        }
        self.pass.begin()
    }
}

impl<B: Backend> Target<B> for NativeTarget<B> {
    fn info(&self) -> TargetInfo {
        self.info
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        let mut paged =
            self.pass.caches.iter_mut().enumerate().filter(|(index, _)| Some(*index) != self.model.windowed_cache);
        paged.try_for_each(|(_, cache)| cache.grow(&self.pass.backend, pages))
    }

    fn forward(&mut self, segments: &[Segment], layer_ids: &[i32]) -> Result<Arc<dyn TargetOutput<B>>> {
        self.begin_pass(segments)?;
        let Self { model, pass, .. } = self;
        let OutputTensors { logits, features } = OutputTensors::recycle(&mut self.output);
        let spec = &model.spec;
        let backend = pass.backend.clone();
        backend.lookup(&model.tables.embedding, &self.tokens, model.embedding_scale, &mut pass.x)?;
        if let Some(layer_inputs) = &model.layer_inputs {
            layer_inputs.compute(pass, &self.tokens)?;
        }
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

    fn keep(&mut self, kept: &[KeptRows]) -> Result<()> {
        let replays = self.states.keep(kept);
        for sequences in [replays.snapshots, replays.requests].iter().filter(|sequences| !sequences.is_empty()) {
            self.pass.recurrence.set_sequences(&self.pass.backend, sequences)?;
            self.model.layers.iter().try_for_each(|layer| layer.replay(&mut self.pass))?;
        }
        Ok(())
    }

    fn allocate_snapshot(&mut self, snapshot: u64) -> Result<()> {
        let slots = self.states.allocate_snapshot(snapshot).map_or(0, |slot| slot as usize + 1);
        let grown = self.pass.backend.grow_states(&mut self.pass.recurrence.store, slots);
        grown.inspect_err(|_| self.states.drop_snapshot(snapshot))
    }

    fn restore(&mut self, request: u64, snapshot: u64) {
        self.states.restore(request, snapshot);
    }

    fn drop_snapshot(&mut self, snapshot: u64) {
        self.states.drop_snapshot(snapshot);
    }

    fn release(&mut self, request: u64) -> Result<()> {
        self.states.release(request);
        Ok(())
    }
}
