//! The arguments of the operations of a mixture of experts.
//!
//! Each row makes a few **choices**, its best first. Its experts' outputs are added in that order, which depends on the
//! row alone, so its result does not depend on the batch.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Backend;

/// An expert that a row has chosen, and the weight of its output.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// How a row chooses its experts, and weighs them.
#[derive(Clone, Copy, Debug)]
pub struct RoutingRule {
    /// The number of choices that a row makes.
    pub top_k: usize,
    pub scoring: Scoring,
    /// If this is set, the chosen scores are divided by their sum plus this number.
    pub normalization_eps: Option<f32>,
}

/// A routing rule with its weights, which have an entry for each expert.
pub struct Routing<B: Backend> {
    pub rule: RoutingRule,
    /// These are added to the scores for choosing, and not for weighing.
    pub biases: B::Buffer<f32>,
    /// These multiply the weights.
    pub scales: B::Buffer<f32>,
}

/// A pass's choices, sorted by expert, so that each expert's weights are read once.
pub(super) struct ChoicesByExpert {
    /// For each sorted choice, the row of the input that it reads.
    pub input_rows: Vec<u32>,
    /// For each choice in its first order, its place among the sorted ones.
    pub places: Vec<u32>,
    /// The experts that were chosen, each with the places of its choices.
    pub experts: Vec<(usize, Range<usize>)>,
}

impl ChoicesByExpert {
    /// Each of the input's `rows` has an equal share of the choices.
    pub fn new(choices: &[Choice], rows: usize) -> Self {
        let mut order = Vec::from_iter(0..choices.len());
        order.sort_by_key(|&choice| choices[choice].expert);
        let (mut places, mut experts) = (vec![0; choices.len()], Vec::<(usize, Range<usize>)>::new());
        for (place, &choice) in order.iter().enumerate() {
            places[choice] = place as u32;
            match (experts.last_mut(), choices[choice].expert as usize) {
                (Some((last, range)), expert) if *last == expert => range.end += 1,
                (_, expert) => experts.push((expert, place..place + 1)),
            }
        }
        let input_rows = order.iter().map(|choice| (choice * rows / choices.len()) as u32).collect();
        Self { input_rows, places, experts }
    }
}
