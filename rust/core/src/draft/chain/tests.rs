//! Each chain drafter against what its reference code computed. `scripts/record-chain-drafters.py` made the fixtures.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::SafeTensors;

use super::{Chain, ChainDrafter};
use crate::backend::cpu::Cpu;
use crate::backend::sampling::Sampling;
use crate::backend::{Activation, Dtype, HostMatrix, PAGE, Tensor};
use crate::checkpoint::{ChainConfig, StoredChain};
use crate::draft::{Context, Draft, Drafter, Extension};
use crate::model::{Model, Tables};

/// The Eagle3 fixtures were made for a target of this many layers.
const TARGET_LAYERS: usize = 8;

struct Fixture {
    folder: PathBuf,
    expected: Vec<u8>,
}

impl Fixture {
    fn all() -> Vec<Self> {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/chains").read_dir().unwrap();
        let folders = folders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
        folders
            .map(|folder| Self { expected: std::fs::read(folder.join("expected.safetensors")).unwrap(), folder })
            .collect()
    }

    fn floats(&self, name: &str) -> HostMatrix {
        let tensor = SafeTensors::deserialize(&self.expected).unwrap().tensor(name).unwrap();
        HostMatrix::from_f32(bytemuck::pod_collect_to_vec(tensor.data()), *tensor.shape().last().unwrap())
    }

    fn integers(&self, name: &str) -> Vec<u32> {
        let tensor = SafeTensors::deserialize(&self.expected).unwrap().tensor(name).unwrap();
        bytemuck::pod_collect_to_vec::<_, i64>(tensor.data()).into_iter().map(|value| value as u32).collect()
    }

    /// Loads the drafter from each file that holds it.
    fn chains(&self, cpu: &Cpu) -> Vec<Chain<Cpu>> {
        if ChainConfig::is_eagle(&self.folder).unwrap() {
            let stored = StoredChain::open_eagle(&self.folder, TARGET_LAYERS).unwrap();
            assert!(stored.config.layer_ids.iter().map(|&id| id as u32).eq(self.integers("layer_ids")));
            let tables = Tables::new(cpu, &self.floats("embedding"), Some(&self.floats("head")), Activation::Plain);
            return vec![Chain::load(cpu, stored, &tables.unwrap(), None, None).unwrap()];
        }
        let files = [self.folder.clone(), self.folder.join("model.gguf")].into_iter().filter(|path| path.exists());
        let models = files.map(|path| Model::load(cpu, &path, None).unwrap());
        models.map(|model| Chain::load(cpu, model.mtp_head.unwrap(), &model.tables, None, None).unwrap()).collect()
    }
}

fn extend(drafter: &mut ChainDrafter<Cpu>, features: &Tensor<Cpu>, pages: &[u32], tokens: &[u32], cell: usize) {
    let rows = cell..tokens.len();
    let extension = Extension { request: 1, pages, rows, tokens: Some(&tokens[cell..]), cell, position: cell };
    drafter.extend(features.view(), &[extension]).unwrap();
}

/// Returns the logits of a greedy block after all of `tokens`, the last of which is the anchor.
fn draft(drafter: &mut ChainDrafter<Cpu>, cpu: &Cpu, pages: &[u32], tokens: &[u32]) -> Vec<f32> {
    let contexts = [Context {
        request: 1,
        pages,
        cells: tokens.len() - 1,
        positions: None,
        text: None,
        grammar: None,
        anchor: tokens[tokens.len() - 1],
        max_drafts: usize::MAX,
        sampling: Sampling { temperature: 0.0, ..Sampling::default() },
    }];
    let (mut out, mut blocks) = (Draft::default(), [Vec::new()]);
    drafter.propose(&contexts, &mut out).unwrap();
    for _ in 0..drafter.info().num_drafts {
        drafter.step(&contexts, &[0], &mut blocks, &mut out).unwrap();
    }
    out.dense_logits(cpu, drafter.chain.config.spec.vocab).unwrap()
}

fn assert_close(found: &[f32], expected: &[f32], folder: &Path) {
    assert_eq!(found.len(), expected.len(), "{folder:?}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(found == expected || (found - expected).abs() < 1e-4, "{folder:?}[{index}]: {found} for {expected}");
    }
}

#[test]
fn each_layout_matches_its_reference_over_rounds_and_from_a_shared_page() {
    let (cpu, fixtures) = (Cpu::new(Some(1)).unwrap(), Fixture::all());
    assert!(fixtures.len() >= 7);
    for fixture in fixtures {
        let (tokens, lengths, logits) =
            (fixture.integers("tokens"), fixture.integers("lengths"), fixture.floats("logits").to_f32());
        let (stored, mut features) = (fixture.floats("features"), Tensor::default());
        features.upload(&cpu, &stored.to_f32(), stored.cols).unwrap();
        let rounds: Vec<_> =
            lengths.iter().map(|&length| length as usize).zip(logits.chunks(logits.len() / lengths.len())).collect();
        for chain in fixture.chains(&cpu) {
            let mut drafter = ChainDrafter::new(&cpu, Arc::new(chain), Dtype::F32).unwrap();
            drafter.allocate_pages(3).unwrap();
            // The text does not follow the drafts, so each round finds rejected ones in the cache.
            let mut cached = 0;
            for &(length, expected) in &rounds {
                extend(&mut drafter, &features, &[2, 0], &tokens[..length], cached);
                assert_close(&draft(&mut drafter, &cpu, &[2, 0], &tokens[..=length]), expected, &fixture.folder);
                cached = length;
            }
            let (length, expected) = rounds[rounds.len() - 1];
            extend(&mut drafter, &features, &[2, 1], &tokens[..length], PAGE);
            assert_close(&draft(&mut drafter, &cpu, &[2, 1], &tokens[..=length]), expected, &fixture.folder);
        }
    }
}
