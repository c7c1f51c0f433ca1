//! A target's embedding and head, which a drafter may borrow.

use std::path::Path;
use std::sync::Arc;

use crate::backend::{Activation, Backend, Encoding, HostMatrix, Quantization, Tensor};
use crate::checkpoint::Weights;
use crate::{Error, Result, ensure};

/// Two matrices of shape [vocab, hidden], which are one if the target ties them.
pub struct Tables<B: Backend> {
    pub embedding: Arc<B::Matrix>,
    pub head: Arc<B::Matrix>,
    pub vocab: usize,
    pub hidden: usize,
    /// How the checkpoint stored the embedding. A device may have converted it since.
    embedding_encoding: Encoding,
    /// The same for the head.
    pub head_encoding: Encoding,
    /// What the head's product applies to the logits. It does not touch rows that are looked up or selected.
    pub head_activation: Activation,
}

/// A few of a target's weights, by which to tell it from others of its shape.
#[derive(serde::Serialize)]
pub struct WeightSample {
    pub values: Vec<f32>,
    /// How far quantisation may have moved them. It is 0 if they are stored as floats.
    pub tolerance: f32,
}

impl<B: Backend> Clone for Tables<B> {
    fn clone(&self) -> Self {
        Self { embedding: self.embedding.clone(), head: self.head.clone(), ..*self }
    }
}

impl<B: Backend> Tables<B> {
    pub fn new(
        backend: &B,
        embedding: &HostMatrix,
        head: Option<&HostMatrix>,
        head_activation: Activation,
    ) -> Result<Self> {
        let (vocab, hidden) = (embedding.rows, embedding.cols);
        ensure!(vocab * hidden > 0, Invalid, "the target's embedding is empty");
        ensure!(
            head.is_none_or(|head| (head.rows, head.cols) == (vocab, hidden)),
            Unsupported,
            "the target's head and embedding differ in shape, so a drafter cannot borrow them"
        );
        let (embedding_encoding, head_encoding) = (embedding.encoding, head.unwrap_or(embedding).encoding);
        let pack = |matrix| backend.pack(&[matrix], None, head_activation).map(Arc::new);
        let embedding = pack(embedding)?;
        let head = head.map_or(Ok(embedding.clone()), pack)?;
        Ok(Self { embedding, head, vocab, hidden, embedding_encoding, head_encoding, head_activation })
    }

    /// Reads just these tensors from a model's folder or GGUF file, whatever its architecture.
    pub fn read(backend: &B, path: &Path) -> Result<Self> {
        let mut weights = Weights::open_model(path)?;
        // Of a tied pair, only the head may have been stored.
        let name =
            ["embed_tokens.weight", "wte.weight", "lm_head.weight"].into_iter().find_map(|name| weights.find(name));
        let Some((&[vocab, hidden], name)) = name.and_then(|name| Some((weights.shape(&name)?, name))) else {
            return Err(Error::Checkpoint(format!(
                "{} has no embed_tokens to lend; pass the loaded model as the target",
                path.display()
            )));
        };
        let embedding = weights.matrix(&name, vocab, hidden)?;
        let head = weights.find("lm_head.weight").map(|name| weights.matrix(&name, vocab, hidden)).transpose()?;
        Self::new(backend, &embedding, head.as_ref(), Activation::Plain)
    }

    /// Returns the start of one embedding.
    pub fn sample(&self, backend: &B) -> Result<WeightSample> {
        let mut values = read_rows(backend, &self.embedding, &[self.vocab as u32 / 64])?;
        let block = values.iter().take(self.embedding_encoding.block_len());
        let peak = block.fold(0.0, |peak: f32, value| peak.max(value.abs()));
        // This is two steps of a grid that spans the block's values. Quantisers clip a little to gain elsewhere.
        let tolerance =
            self.embedding_encoding.quantization().map_or(0.0, |each| 4.0 * peak / (1 << each.bits()) as f32);
        values.truncate(16);
        Ok(WeightSample { values, tolerance })
    }

    /// Copies the embedding or the head to the host.
    pub fn read_matrix(&self, backend: &B, matrix: &B::Matrix) -> Result<Vec<f32>> {
        read_rows(backend, matrix, &(0..self.vocab as u32).collect::<Vec<_>>())
    }

    /// Returns the head's rows for `tokens`, rounded to `quantization`. They are never all held as f32.
    pub fn quantize_head(&self, backend: &B, tokens: &[u32], quantization: Quantization) -> Result<HostMatrix> {
        const ROWS_AT_ONCE: usize = 1024;
        let mut head = HostMatrix::zeros(quantization, tokens.len(), self.hidden);
        let row_bytes = head.row_bytes();
        for (place, tokens) in head.bytes_mut().chunks_mut(ROWS_AT_ONCE * row_bytes).zip(tokens.chunks(ROWS_AT_ONCE)) {
            let rows = HostMatrix::from_f32(read_rows(backend, &self.head, tokens)?, self.hidden);
            place.copy_from_slice(HostMatrix::stack(&[&rows], quantization).bytes());
        }
        Ok(head)
    }
}

fn read_rows<B: Backend>(backend: &B, matrix: &B::Matrix, rows: &[u32]) -> Result<Vec<f32>> {
    let mut values = Tensor::default();
    backend.lookup(matrix, &backend.buffer(rows)?, 1.0, &mut values)?;
    backend.download(values.data())
}
