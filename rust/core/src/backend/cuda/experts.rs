//! The launches of a mixture of experts.

use super::Cuda;
use super::matrix::{self, Matrix};
use super::memory::Buffer;
use super::records::{Address, View, WARPS, records};
use crate::Result;
use crate::backend::experts::ChoicesByExpert;
use crate::backend::{Choice, Dtype, Routing, RoutingRule, Scoring};

/// Up to this many choices for each expert, one launch reads the weights once for each choice. Beyond that, the host
/// waits for the choices and sorts them, so that each expert makes one product.
const FEW_CHOICES_PER_EXPERT: usize = 4;

records! {
    Router { biases: Address, scales: Address, top_k: u32, is_softmax: u32, normalizes: u32, eps: f32 }
}

/// Matrices of one shape, with a table by which a kernel finds them.
pub struct Experts {
    matrices: Vec<Matrix>,
    table: Buffer<Address>,
}

/// The working memory of products that are sorted by expert.
#[derive(Default)]
pub(super) struct Scratch {
    ids: Buffer<u32>,
    inputs: Buffer<u8>,
    products: Buffer<f32>,
}

pub(super) fn route(cuda: &Cuda, logits: View, routing: &Routing<Cuda>, choices: &mut Buffer<Choice>) -> Result<()> {
    let (RoutingRule { top_k, scoring, normalization_eps }, rows) = (routing.rule, logits.rows as usize);
    let router = Router {
        biases: routing.biases.address(),
        scales: routing.scales.address(),
        top_k: top_k as u32,
        is_softmax: (scoring == Scoring::Softmax).into(),
        normalizes: normalization_eps.is_some().into(),
        eps: normalization_eps.unwrap_or(0.0),
    };
    cuda.device.launch("route_rows", rows.div_ceil(WARPS), &[&logits, &router, &choices.resize(cuda, rows * top_k)?])
}

impl Experts {
    pub(super) fn new(cuda: &Cuda, matrices: Vec<Matrix>) -> Result<Self> {
        let mut table = Buffer::default();
        table.upload(cuda, &Vec::from_iter(matrices.iter().map(|matrix| matrix.view.data)))?;
        Ok(Self { matrices, table })
    }

    pub(super) fn outputs(&self) -> usize {
        self.matrices[0].outputs()
    }

    pub(super) fn multiply(
        &self,
        cuda: &Cuda,
        (scratch, product_scratch): (&mut Scratch, &mut matrix::Scratch),
        x: View,
        choices: &Buffer<Choice>,
        out: View,
    ) -> Result<()> {
        let (first, count) = (&self.matrices[0], choices.len());
        if count <= FEW_CHOICES_PER_EXPERT * self.matrices.len() {
            let is_wide = u32::from(x.is_wide(Dtype::Bf16) && first.view.is_wide(Dtype::Bf16));
            let (table, epilogue) = (self.table.address(), first.epilogue(false));
            return cuda.device.launch(
                "multiply_experts",
                out.tiles(WARPS),
                &[&x, &first.view, &table, &choices.address(), &is_wide, &epilogue, &out],
            );
        }
        let (sorted, cols) = (ChoicesByExpert::new(&choices.download(cuda, count)?, x.rows as usize), x.cols as usize);
        let inputs =
            View::contiguous(scratch.inputs.resize(cuda, count * cols * cuda.dtype.size())?, cuda.dtype, count, cols);
        let products = scratch.products.resize(cuda, count * self.outputs())?;
        let products = View::contiguous(products, Dtype::F32, count, self.outputs());
        cuda.copy_rows(x, scratch.ids.upload(cuda, &sorted.input_rows)?, 1.0, inputs, 0)?;
        for (expert, rows) in &sorted.experts {
            let (inputs, products) = (inputs.slice(rows, cuda.dtype), products.slice(rows, Dtype::F32));
            self.matrices[*expert].multiply(cuda, product_scratch, inputs, products, false)?;
        }
        cuda.copy_rows(products, scratch.ids.upload(cuda, &sorted.places)?, 1.0, out, 0)
    }
}
