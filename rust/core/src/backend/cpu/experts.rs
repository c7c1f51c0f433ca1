//! Routing rows to experts, the experts' products, and the sum of their outputs.

use std::sync::OnceLock;

use super::Cpu;
use super::matrix::Matrix;
use super::pool::Disjoint;
use crate::Result;
use crate::backend::experts::ChoicesByExpert;
use crate::backend::sampling::sigmoid;
use crate::backend::{Backend, Choice, Routing, RoutingRule, Rows, Scoring, Tensor};

/// With this many experts for each thread, the threads share out the experts, and not each expert's product.
const EXPERTS_PER_THREAD: usize = 2;

/// Makes one row's choices. Of equal scores, the expert with the lower number wins.
pub(super) fn route(logits: &[f32], routing: &Routing<Cpu>, choices: &mut [Choice]) {
    let RoutingRule { top_k, scoring, normalization_eps } = routing.rule;
    let scores: Vec<f32> = match scoring {
        Scoring::Sigmoid => logits.iter().map(|&logit| sigmoid(logit)).collect(),
        Scoring::Softmax => {
            let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let weights: Vec<_> = logits.iter().map(|logit| (logit - peak).exp()).collect();
            let total: f32 = weights.iter().sum();
            weights.iter().map(|weight| weight / total).collect()
        }
    };
    let merit = |expert: usize| scores[expert] + routing.biases[expert];
    let best_first = |a: &usize, b: &usize| merit(*b).total_cmp(&merit(*a)).then(a.cmp(b));
    let mut experts = Vec::from_iter(0..scores.len());
    experts.select_nth_unstable_by(top_k - 1, best_first);
    experts.truncate(top_k);
    experts.sort_unstable_by(best_first);

    let total = normalization_eps.map_or(1.0, |eps| experts.iter().map(|&expert| scores[expert]).sum::<f32>() + eps);
    for (choice, expert) in choices.iter_mut().zip(experts) {
        *choice = Choice { expert: expert as u32, weight: scores[expert] / total * routing.scales[expert] };
    }
}

pub(super) fn multiply(
    cpu: &Cpu,
    x: Rows<Cpu>,
    experts: &[Matrix],
    choices: &[Choice],
    out: &mut Tensor<Cpu>,
) -> Result<()> {
    let (sorted, outputs) = (ChoicesByExpert::new(choices, x.rows()), experts[0].outputs);
    let (mut inputs, mut products) = (Tensor::default(), Tensor::default());
    inputs.reshape(cpu, choices.len(), x.cols())?;
    products.reshape(cpu, choices.len(), outputs)?;
    cpu.gather(x, Some(&sorted.input_rows), &mut inputs, 0)?;

    let (places, failure) = (Disjoint::new(&mut products.data), OnceLock::new());
    let run_expert = |index: usize| {
        let (expert, rows) = &sorted.experts[index];
        // SAFETY: the experts' ranges of rows do not overlap, and each is run once.
        let products = unsafe { places.slice(rows.start * outputs, rows.len() * outputs) };
        if let Err(error) = experts[*expert].multiply(cpu, inputs.view().slice(rows.clone()), products, outputs, false)
        {
            failure.get_or_init(|| error);
        }
    };
    match sorted.experts.len() {
        // A region that starts within a task runs on that task's thread.
        count if count >= EXPERTS_PER_THREAD * cpu.threads() => cpu.pool.run(count, &run_expert),
        count => (0..count).for_each(run_expert),
    }
    failure.into_inner().map_or(Ok(()), Err)?;
    out.reshape(cpu, choices.len(), outputs)?;
    cpu.gather(products.view(), Some(&sorted.places), out, 0)
}

/// Sums one row's outputs, which lie one after another, in the order of its choices.
pub(super) fn mix(outputs: &[f32], choices: &[Choice], sum: &mut [f32]) {
    sum.fill(0.0);
    for (output, choice) in outputs.chunks_exact(sum.len()).zip(choices) {
        sum.iter_mut().zip(output).for_each(|(sum, value)| *sum += choice.weight * value);
    }
}
