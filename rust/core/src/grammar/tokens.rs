//! A model's vocabulary, in the form that llguidance reads.

use std::collections::HashMap;
use std::sync::Mutex;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::Result;

/// Forced text is tokenized again for each of its tokens, so text of more bytes than this is spelled greedily instead.
const LONGEST_ENCODED: usize = 1024;
/// This many texts' tokens are remembered, since the same keys of a schema are forced again and again.
const REMEMBERED_TEXTS: usize = 4096;

/// Returns the tokenizer's own tokens for a piece from the middle of a text.
pub type Encode = Box<dyn Fn(&str) -> Result<Vec<u32>> + Send + Sync>;

pub struct Tokens {
    trie: TokTrie,
    encode: Encode,
    encoded: Mutex<HashMap<String, Vec<u32>>>,
}

impl Tokens {
    /// `pieces` has the bytes of each token. `control_tokens` and `end_tokens` match no text, so a grammar allows one
    /// only by its name or id. `vocab` is the number of the target's logits.
    pub fn new(
        mut pieces: Vec<Vec<u8>>,
        control_tokens: &[u32],
        end_tokens: &[u32],
        vocab: usize,
        encode: Encode,
    ) -> Self {
        pieces.resize(vocab, Vec::new());
        let mut end_tokens: Vec<_> = end_tokens.iter().copied().filter(|&token| (token as usize) < vocab).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        if end_tokens.is_empty() {
            // llguidance needs an end token. This one has no logit, so it is never drawn.
            end_tokens.push(vocab as u32);
            pieces.push(b"<end>".to_vec());
        }
        for &token in control_tokens.iter().chain(&end_tokens) {
            if let Some(piece) = pieces.get_mut(token as usize)
                && piece.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER)
            {
                piece.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(pieces.len() as u32, end_tokens[0]), &pieces);
        Self { trie: trie.with_eos_tokens(&end_tokens), encode, encoded: Mutex::default() }
    }

    fn spell(&self, text: &str) -> Vec<u32> {
        // A forked child may inherit the lock while it is held, so nobody waits for it.
        if let Some(tokens) = self.encoded.try_lock().ok().and_then(|encoded| encoded.get(text).cloned()) {
            return tokens;
        }
        // The trait has no way to return an error, but llguidance turns a panic into one.
        let tokens = (self.encode)(text).unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error.to_string())));
        // A tokenizer's normalizer may change the text, and the grammar would then refuse its tokens.
        let is_faithful = self.trie.decode_raw(&tokens) == text.as_bytes();
        let tokens = if is_faithful { tokens } else { self.trie.greedy_tokenize(text.as_bytes()) };
        if let Ok(mut encoded) = self.encoded.try_lock() {
            if encoded.len() == REMEMBERED_TEXTS {
                encoded.clear();
            }
            encoded.insert(text.into(), tokens.clone());
        }
        tokens
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        match bytes.len() {
            ..=LONGEST_ENCODED => self.trie.tokenize_with_greedy_fallback(bytes, |text| self.spell(text)),
            _ => self.trie.greedy_tokenize(bytes),
        }
    }
}
