//! A target's embedding and head, which a drafter may borrow.

use std::path::Path;
use std::sync::Arc;

use crate::backend::{Activation, Backend, HostMatrix, Tensor};
use crate::checkpoint::Weights;
use crate::{Error, Result, ensure};

/// Two matrices of shape [vocab, hidden], which are one if the target ties them.
pub struct Tables<B: Backend> {
    pub embedding: Arc<B::Matrix>,
    pub head: Arc<B::Matrix>,
    pub vocab: usize,
    pub hidden: usize,
}

impl<B: Backend> Clone for Tables<B> {
    fn clone(&self) -> Self {
        Self { embedding: self.embedding.clone(), head: self.head.clone(), ..*self }
    }
}

impl<B: Backend> Tables<B> {
    pub fn new(backend: &B, embedding: &HostMatrix, head: Option<&HostMatrix>) -> Result<Self> {
        let (vocab, hidden) = (embedding.rows, embedding.cols);
        ensure!(vocab * hidden > 0, Invalid, "the target's embedding is empty");
        ensure!(
            head.is_none_or(|head| (head.rows, head.cols) == (vocab, hidden)),
            Unsupported,
            "the target's head and embedding differ in shape, so a drafter cannot borrow them"
        );
        let pack = |matrix| backend.pack(matrix, None, Activation::Plain).map(Arc::new);
        let embedding = pack(embedding)?;
        let head = head.map_or(Ok(embedding.clone()), pack)?;
        Ok(Self { embedding, head, vocab, hidden })
    }

    /// Reads just these tensors from a model's folder, whatever its architecture.
    pub fn read(backend: &B, folder: &Path) -> Result<Self> {
        let mut weights = Weights::open(folder)?;
        // Of a tied pair, only the head may have been stored.
        let name =
            ["embed_tokens.weight", "wte.weight", "lm_head.weight"].into_iter().find_map(|name| weights.find(name));
        let Some((&[vocab, hidden], name)) = name.and_then(|name| Some((weights.shape(&name)?, name))) else {
            return Err(Error::Checkpoint(format!(
                "{} has no embed_tokens to lend; pass the loaded model as the target",
                folder.display()
            )));
        };
        let embedding = weights.matrix(&name, vocab, hidden)?;
        let head = weights.find("lm_head.weight").map(|name| weights.matrix(&name, vocab, hidden)).transpose()?;
        Self::new(backend, &embedding, head.as_ref())
    }

    /// Returns a few weights by which to tell this target from others of its shape: the start of one embedding.
    pub fn sample(&self, backend: &B) -> Result<Vec<f32>> {
        let row = self.vocab as u32 / 64;
        Ok(read_rows(backend, &self.embedding, row..row + 1)?.into_iter().take(16).collect())
    }

    /// Copies the embedding or the head to the host.
    pub fn read_matrix(&self, backend: &B, matrix: &B::Matrix) -> Result<Vec<f32>> {
        read_rows(backend, matrix, 0..self.vocab as u32)
    }
}

fn read_rows<B: Backend>(backend: &B, matrix: &B::Matrix, rows: std::ops::Range<u32>) -> Result<Vec<f32>> {
    let mut values = Tensor::default();
    backend.lookup(matrix, &backend.buffer(&rows.collect::<Vec<_>>())?, 1.0, &mut values)?;
    backend.download(values.data())
}
